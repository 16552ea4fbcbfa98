"""What a rank computes between its transfers, forward and backward."""

from typing import NamedTuple

from torch import Tensor

from hybrid_ep.nn.gemms import Gemms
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
    `slots` take their matrices' place, so ask for the rows' and the weights' gradients first.
    """

    def __init__(
        self,
        gemms: Gemms,
        grad_y: Tensor,
        both: Tensor,
        weights: Tensor,
        matrices: Matrices,
        wanted: tuple[bool, ...],
        scale: float,
        slots: Matrices | None = None,
    ) -> None:
        self._gemms, self._weights, self._matrices = gemms, weights, matrices
        self._wanted, self._scale, self._dtype = wanted, scale, grad_y.dtype
        self._slots, self._held = slots, _Held(matrices, slots)
        self._grad_y = grad_y.to(both.dtype)
        self._grad_both, self._grad_weights, self._hidden = gemms.gate_up_grad(
            self._grad_y, self._held.down, both, weights
        )

    def rows(self) -> Tensor:
        return self._gemms.project(self._grad_both, self._held.gate_up.mT).to(self._dtype)

    def weights(self) -> Tensor:
        bias = self._held.down_bias
        if bias is None:
            return self._grad_weights
        return self._grad_weights + self._gemms.project(self._grad_y, Stack(bias[:, None]))[:, 0]

    def down(self, spared: int = 0) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the second matrices and their biases. Call it once."""
        grad, hidden = self._grad_y, self._hidden
        del self._grad_y, self._hidden
        return (
            self._of("down", grad, hidden, spared) if self._wanted[1] else None,
            self._sums("down_bias", grad, self._weights, spared) if self._wanted[3] else None,
        )

    def gate_up(self, x: Tensor | None, spared: int = 0) -> tuple[Tensor | None, Tensor | None]:
        """Those of the first. `x` is None if the matrices want none."""
        grad, biased = self._grad_both, self._wanted[2]
        return (
            None if x is None else self._of("gate_up", grad, x.to(grad.dtype), spared),
            self._sums("gate_up_bias", grad, grad.new_ones(len(grad)), spared) if biased else None,
        )

    def _of(self, name: str, grad: Tensor, x: Tensor, spared: int) -> Tensor:
        """Laid out as the matrices are, or autograd would copy it."""
        like, of = getattr(self._matrices, name), self._gemms.matrices_grad
        own = range(len(like))
        if self._slots is not None:
            out = getattr(self._slots, name)
            of(grad, x, range(own.stop, own.stop + len(out)), self._scale, spared, out)
        if like.mT.is_contiguous():
            return of(x, grad, own, self._scale, spared).mT
        return of(grad, x, own, self._scale, spared)

    def _sums(self, name: str, grad: Tensor, factors: Tensor, spared: int) -> Tensor:
        """Each expert's sum of `grad * factors`. Eight columns are the fewest that kernels take."""
        columns = factors.to(grad.dtype)[:, None].repeat(1, 8)
        experts, own = range(len(self._held.down)), len(self._matrices.down)
        sums = self._gemms.matrices_grad(grad, columns, experts, self._scale, spared)[..., 0]
        if self._slots is not None:
            getattr(self._slots, name).copy_(sums[own:])
        return sums[:own]
