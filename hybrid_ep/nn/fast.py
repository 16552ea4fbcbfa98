"""Launches the fast path's kernels: their tiles, and the descriptors of their tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid_ep.nn import kernels
from hybrid_ep.nn.gate import Gate
from hybrid_ep.nn.gemms import BLOCK_ROWS
from hybrid_ep.nn.stack import Stack
from hybrid_ep.plan.waves import MOST_WAVES
from hybrid_ep.runtime.tensors import as_plain


class Tile(NamedTuple):
    """Its most columns, the terms that a step adds, and the steps whose loads are under way."""

    columns: int = 256
    depth: int = 64
    stages: int = 4

    def fitted(self, width: int) -> int:
        """Its columns in a result of this width."""
        return min(self.columns, max(64, 1 << (width - 1).bit_length()))


TILES = {
    "gate_up": Tile(),
    "project": Tile(),
    "gate_up_grad": Tile(),
    "matrices_grad": Tile(),
}
_SLICE = 64
"""Columns that backward's epilogue stores at a time. Shared memory has room for no more."""
_WARPS = 8
_FEWEST_LEVELS = 5
"""Of the search for a tile's expert, so that one build serves up to 32."""
_TMA_BYTES = 16


class TritonGemms:
    """See `Gemms`. Nothing here waits for the device."""

    def __init__(self, offsets: Tensor, rows: int, gate: Gate, sms: int) -> None:
        self._offsets, self._gate, self._sms = offsets, gate, sms
        experts = offsets.shape[0] - 1
        self._idle = not rows or not experts
        self._blocks = (offsets, experts, rows, max(_FEWEST_LEVELS, (experts - 1).bit_length()))
        limit = None if gate.limit is None else float(gate.limit)
        self._activation = (float(gate.alpha), limit, float(gate.shift))

    def gate_up(
        self, x: Tensor, matrices: Stack, bias: Tensor | None, weights: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        (rows, width), inner = x.shape, matrices.shape[1] // 2
        hidden, both = _empty(x, rows, inner), _empty(x, rows, 2 * inner) if keep else None
        if self._idle or not matrices:
            return hidden, both
        tile = TILES["gate_up"]
        columns = tile.fitted(2 * inner) // 2
        if self._gate.interleaved:
            right, layout = _matrices(matrices, 2 * columns, tile.depth)
        else:
            halves = [_readable(part).unflatten(1, (2, inner)) for part in matrices.parts]
            right, layout = _own_and_slots(halves, 1, 2, columns, tile.depth), "2nk"
        self._launch(
            "gate_up",
            *(_rows(_readable(x), tile.depth), *right, _dense(bias), weights),
            _rows(hidden, columns),
            *((None, None) if both is None else _halves(both, columns)),
            *(*self._blocks, width, inner, layout, *self._activation),
        )
        return hidden, both

    def project(
        self, x: Tensor, matrices: Stack, bias: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        _, width, depth = matrices.shape
        out = _empty(x, len(x), width)
        if self._idle or not matrices:
            return out
        tile = TILES["project"]
        columns = tile.fitted(width)
        right, layout = _matrices(matrices, columns, tile.depth)
        self._launch(
            "project",
            *(_rows(_readable(x), tile.depth), *right),
            *((None, None) if bias is None else (_dense(bias), weights)),
            *(_rows(out, columns // 2), *self._blocks, depth, width, layout),
        )
        return out

    def gate_up_grad(
        self, grad_y: Tensor, down: Stack, both: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (rows, width), inner = grad_y.shape, down.shape[2]
        tile = TILES["gate_up_grad"]
        columns = tile.fitted(inner)
        hidden, grad_both = _empty(both, rows, inner), _empty(both, rows, 2 * inner)
        parts = weights.new_empty(rows, -(-inner // columns))
        if down and not self._idle:
            right, layout = _matrices(down.mT, columns, tile.depth)
            if self._gate.interleaved:
                step, grads = _SLICE // 2, [_rows(grad_both, _SLICE), None]
            else:
                step, grads = _SLICE, [*_halves(grad_both, _SLICE)]
            self._launch(
                "gate_up_grad",
                *(_rows(_readable(grad_y), tile.depth), *right, weights),
                *(*_halves(_readable(both), step), _rows(hidden, step), *grads),
                *(parts, *self._blocks, width, inner, layout, *self._activation),
            )
        return grad_both, parts.sum(1), hidden

    @classmethod
    def matrices_grad(
        cls,
        terms: Sequence[tuple[Self, Tensor, Tensor]],
        experts: range,
        scale: float,
        sms: int,
        out: Tensor | None = None,
    ) -> Tensor:
        first, grad, x = terms[0]
        height, width = grad.shape[1], x.shape[1]
        if out is None:
            out = _empty(x, len(experts), height, width)
        busy = [term for term in terms if not term[0]._idle]
        if not busy or not experts:
            return out.zero_()
        if not _suits_tma(out):
            return out.copy_(cls.matrices_grad(terms, experts, scale, sms))
        tile = TILES["matrices_grad"]
        columns, waves = tile.fitted(width), list[Any]()
        for gemms, grad, x in busy:
            waves.append(_describe(_readable(grad), tile.depth, BLOCK_ROWS))
            waves.append(_describe(_readable(x), tile.depth, columns))
            waves.append(gemms._offsets[experts.start :])
        first._launch(
            "matrices_grad",
            *(*waves, *[None] * (3 * MOST_WAVES - len(waves))),
            _describe(out, 1, BLOCK_ROWS, columns // 2),
            *(len(experts), float(scale), height, width),
            sms=sms,
        )
        return out

    def _launch(self, name: str, *arguments: Any, sms: int | None = None) -> None:
        with torch.cuda.device_of(self._offsets):
            getattr(kernels, name)[(sms or self._sms,)](
                *arguments, num_warps=_WARPS, num_stages=TILES[name].stages
            )


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`_readable` has made Triton's checks. The GPU may be idle until a launch is done."""


def _describe(tensor: Tensor, *block: int) -> TensorDescriptor:
    return _Descriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))


def _rows(tensor: Tensor, columns: int) -> TensorDescriptor:
    return _describe(tensor, BLOCK_ROWS, columns)


def _halves(both: Tensor, columns: int) -> list[TensorDescriptor]:
    return [_rows(half, columns) for half in both.chunk(2, dim=1)]


def _own_and_slots(parts: list[Tensor], *block: int) -> list[TensorDescriptor | None]:
    return [*(_describe(part, *block) for part in parts), None][:2]


def _matrices(
    matrices: Stack, columns: int, depth: int
) -> tuple[list[TensorDescriptor | None], str]:
    """Describes `[L, N, K]` matrices as the first of them lie in memory, and names that layout."""
    first = matrices.parts[0]
    if first.stride(2) != 1 and first.stride(1) == 1:
        return _own_and_slots([*map(_readable, matrices.mT.parts)], 1, depth, columns), "kn"
    return _own_and_slots([*map(_readable, matrices.parts)], 1, columns, depth), "nk"


def _empty(like: Tensor, *shape: int) -> Tensor:
    """A tensor whose rows start where TMA needs them to."""
    spare = -shape[-1] % (_TMA_BYTES // like.element_size())
    whole = torch.empty(*shape[:-1], shape[-1] + spare, dtype=like.dtype, device=like.device)
    return whole[..., : shape[-1]] if spare else whole


def _readable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if TMA cannot read it where it is."""
    tensor = as_plain("a tensor that the layer saved", tensor)
    return tensor if _suits_tma(tensor) else _empty(tensor, *tensor.shape).copy_(tensor)


def _suits_tma(tensor: Tensor) -> bool:
    *outer, last = tensor.stride()
    common = math.gcd(tensor.data_ptr(), math.gcd(*outer) * tensor.itemsize)
    return last == 1 and 0 not in outer and common % _TMA_BYTES == 0


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else as_plain("a bias", bias).contiguous()
