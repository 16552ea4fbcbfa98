"""The grouped GEMMs as torch's own operators, for every device and dtype."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from hybrid_ep.nn.gate import Gate, activate, differentiate
from hybrid_ep.nn.stack import Stack


class PlainGemms:
    """See `Gemms`. torch chooses the SMs. Products are written with `out=`, which autocast skips.

    A GPU's offsets stay on it. Where torch has no grouped kernel there, each expert therefore
    multiplies all rows and keeps its own, unless `bounds` has been set from the host's counts.
    """

    def __init__(self, offsets: Tensor, rows: int, gate: Gate, sms: int) -> None:
        self._offsets, self._rows, self._gate = offsets, rows, gate
        self.bounds: list[int] | None = offsets.tolist() if offsets.is_cpu else None

    def gate_up(
        self, x: Tensor, matrices: Stack, bias: Tensor | None, weights: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        both = self.project(x, matrices, bias)
        hidden = activate(self._gate, both).mul_(weights[:, None])
        return hidden.to(x.dtype), both if keep else None

    def project(
        self, x: Tensor, matrices: Stack, bias: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        y = self._multiply(x, matrices.mT)
        if bias is not None and len(bias):
            added = bias[self._expert_of_row.clamp(max=len(bias) - 1)]
            y += added if weights is None else added * weights[:, None]
        return y

    def gate_up_grad(
        self, grad_y: Tensor, down: Stack, both: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, weights = self._multiply(grad_y, down).float(), weights[:, None]
        activation = activate(self._gate, both)
        grad_weights = (grad * activation).sum(1)
        hidden = activation.mul_(weights).to(both.dtype)
        return differentiate(self._gate, both, grad.mul_(weights)), grad_weights, hidden

    @classmethod
    def matrices_grad(
        cls,
        terms: Sequence[tuple[Self, Tensor, Tensor]],
        experts: range,
        scale: float,
        sms: int,
        out: Tensor | None = None,
    ) -> Tensor:
        (first, grad, x), *rest = terms
        out = first._product(grad, x, experts, out)
        if rest:
            total = out.float()
            for gemms, grad, x in rest:
                total += gemms._product(grad, x, experts, None)
            out.copy_(total)
        return out if scale == 1 else out.mul_(scale)

    def _product(self, grad: Tensor, x: Tensor, experts: range, out: Tensor | None) -> Tensor:
        shape = (grad.shape[1], x.shape[1])
        if experts and has_grouped_kernel(x, (experts.stop, *shape)):
            # Its first group begins at row 0, so the rows of earlier experts make one too.
            earlier = int(experts.start > 0)
            ends = self._offsets[experts.start + 1 - earlier : experts.stop + 1]
            found = torch._grouped_mm(grad.contiguous().T, x.contiguous(), ends)[earlier:]
            out = found if out is None else out.copy_(found)
        else:
            out = x.new_empty(len(experts), *shape) if out is None else out
            for expert, matrix in zip(experts, out, strict=True):
                torch.mm(self._own(grad, expert).T, self._own(x, expert), out=matrix)
        return out

    def _multiply(self, x: Tensor, stack: Stack) -> Tensor:
        if has_grouped_kernel(x, stack.shape):
            whole = stack.joined()
            dense = whole if whole.mT.is_contiguous() else whole.contiguous()
            return torch._grouped_mm(x.contiguous(), dense, self._offsets[1 : len(stack) + 1])
        matrices = [matrix for part in stack.parts for matrix in part]
        y = x.new_empty(len(x), stack.shape[2])
        if self.bounds is not None:
            for (start, end), matrix in zip(pairwise(self.bounds), matrices, strict=False):
                torch.mm(x[start:end], matrix, out=y[start:end])
            return y
        product = torch.empty_like(y)
        for expert, matrix in enumerate(matrices):
            torch.mm(x, matrix, out=product)
            torch.where(self._expert_of_row[:, None] == expert, product, y, out=y)
        return y

    def _own(self, rows: Tensor, expert: int) -> Tensor:
        """An expert's rows, alone or among zeros."""
        if self.bounds is None:
            return rows.where(self._expert_of_row[:, None] == expert, 0)
        return rows[self.bounds[expert] : self.bounds[expert + 1]]

    @cached_property
    def _expert_of_row(self) -> Tensor:
        """Past the last expert's rows, it is their number."""
        rows = torch.arange(self._rows, dtype=torch.int32, device=self._offsets.device)
        return torch.searchsorted(self._offsets[1:], rows, right=True, out_int32=True)


def has_grouped_kernel(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `torch._grouped_mm` has a kernel for these rows, and matrices of this shape."""
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and len(x) > 0
        and 0 < shape[0] < 1024
        and shape[1] % 8 == shape[2] % 8 == 0
        and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    )
