"""What a rank computes between its transfers, forward and backward."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid_ep.nn.gemms import Gemms, Term
from hybrid_ep.nn.stack import Stack


class Matrices(NamedTuple):
    """This rank's experts, or those in its spare slots, or their gradients."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class _Held:
    """A rank's experts and its slots' as the GEMMs take them. Only the biases are copied."""

    def __init__(self, own: Matrices, slots: Matrices | None) -> None:
        gate_up, down, *biases = zip(*([own] if slots is None else [own, slots]), strict=True)
        self.gate_up, self.down = Stack(*gate_up), Stack(*down)
        self.gate_up_bias, self.down_bias = (
            None if parts[0] is None else Stack(*parts).joined() for parts in biases
        )


def forward(
    gemms: Gemms,
    x: Tensor,
    weights: Tensor,
    matrices: Matrices,
    keep: bool,
    slots: Matrices | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Gives the weighted rows for combine, and with `keep` the first GEMM's output."""
    dtype, held = matrices.down.dtype, _Held(matrices, slots)
    hidden, both = gemms.gate_up(x.to(dtype), held.gate_up, held.gate_up_bias, weights, keep)
    return gemms.project(hidden, held.down, held.down_bias, weights).to(x.dtype), both


class Backward:
    """The gradients, in pieces that the caller may put beside its transfers.

    `wanted` says which of the matrices need theirs, which are multiplied by `scale`. Those of the
    `slots` take their matrices' place, so `add` all waves first.
    """

    def __init__(
        self,
        matrices: Matrices,
        wanted: tuple[bool, ...],
        scale: float,
        slots: Matrices | None = None,
    ) -> None:
        self._matrices, self._slots, self._held = matrices, slots, _Held(matrices, slots)
        self._wanted = {name for name, wants in zip(Matrices._fields, wanted, strict=True) if wants}
        self._scale = scale
        self._terms: dict[str, list[Term]] = {name: [] for name in Matrices._fields}

    def add(
        self,
        gemms: Gemms,
        x: Tensor | None,
        both: Tensor,
        weights: Tensor,
        grad_y: Tensor,
        wants_x: bool,
        wants_weights: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Gives the gradients of a wave's rows and weights. Only that of `gate_up` needs `x`."""
        held, dtype, grad_y = self._held, grad_y.dtype, grad_y.to(both.dtype)
        grad_both, grad_weights, hidden = gemms.gate_up_grad(grad_y, held.down, both, weights)
        if wants_weights and held.down_bias is not None:
            grad_weights = (
                grad_weights + gemms.project(grad_y, Stack(held.down_bias[:, None]))[:, 0]
            )
        grad_x = gemms.project(grad_both, held.gate_up.mT).to(dtype) if wants_x else None

        def keep(name: str, grad: Tensor, factor: Tensor | None) -> None:
            if name in self._wanted:
                assert factor is not None
                self._terms[name].append(Term(gemms, grad, factor))

        keep("gate_up", grad_both, x)
        keep("down", grad_y, hidden)
        keep("gate_up_bias", grad_both, weights)
        keep("down_bias", grad_y, weights)
        return grad_x, grad_weights if wants_weights else None

    def down(self, sms: int) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the second matrices and their biases, on `sms` SMs. Call it once."""
        return self._of("down", sms), self._sums("down_bias", sms, lambda weights: weights)

    def gate_up(self, sms: int) -> tuple[Tensor | None, Tensor | None]:
        """Those of the first."""
        return self._of("gate_up", sms), self._sums("gate_up_bias", sms, torch.ones_like)

    def _of(self, name: str, sms: int) -> Tensor | None:
        """Laid out as the matrices are, or autograd would copy it."""
        terms = [Term(gemms, grad, x.to(grad.dtype)) for gemms, grad, x in self._terms.pop(name)]
        if not terms:
            return None
        like, of = getattr(self._matrices, name), terms[0].gemms.matrices_grad
        own = range(len(like))
        if self._slots is not None:
            out = getattr(self._slots, name)
            of(terms, range(own.stop, own.stop + len(out)), self._scale, sms, out)
        if like.mT.is_contiguous():
            return of([Term(gemms, x, grad) for gemms, grad, x in terms], own, self._scale, sms).mT
        return of(terms, own, self._scale, sms)

    def _sums(self, name: str, sms: int, factors: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Each expert's sum of `grad * factors(weights)`. Kernels take eight columns or more."""
        terms = [
            Term(gemms, grad, factors(weights).to(grad.dtype)[:, None].repeat(1, 8))
            for gemms, grad, weights in self._terms.pop(name)
        ]
        if not terms:
            return None
        experts, own = range(len(self._held.down)), len(self._matrices.down)
        sums = terms[0].gemms.matrices_grad(terms, experts, self._scale, sms)[..., 0]
        if self._slots is not None:
            getattr(self._slots, name).copy_(sums[own:])
        return sums[:own]
