"""The shapes of what a backend hands out: a dispatch's outputs, and the zero-copy buffers."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hybrid_ep.backend.interface import BufferKind, Context, DispatchCall, Fp8, Layout
from hybrid_ep.backend.scales import ROW_DTYPES, SCALE_DTYPES, swizzled_size
from hybrid_ep.plan import WireFormat
from hybrid_ep.plan.wire import block_count
from hybrid_ep.runtime.torch_compat import Empty, Size, alias

TensorSpec = tuple[Size, Size, torch.dtype]
"""A size, strides and a dtype."""


@dataclass(slots=True)
class Outputs:
    """Those of a dispatch with `rows` rows, or as many for each expert. None where it has none.

    `scale_room` counts the scales' values with their padding, and is None if they have none.
    """

    rows: int
    x: TensorSpec | None
    scales: TensorSpec | None
    weights: TensorSpec | None
    topk_ids: TensorSpec | None
    scale_room: int | None

    def new_scales(self, empty: Empty) -> Tensor:
        assert self.scales is not None
        if self.scale_room is None:
            return empty(*self.scales)
        size, strides, dtype = self.scales
        return alias(empty((self.scale_room,), (1,), dtype), size, strides, 0)


@dataclass(frozen=True, slots=True)
class OutputSpec:
    """What a dispatch returns, whatever its number of rows. `wire` is a row on its way there."""

    layout: Layout
    experts: int
    top_k: int
    wire: WireFormat
    dtype: torch.dtype
    scale_columns: int = 0
    scale_dtype: torch.dtype = torch.float32
    packs_scales: bool = False
    column_major: bool = False
    swizzled: bool = False

    @classmethod
    def of(
        cls,
        context: Context,
        layout: Layout,
        experts: int,
        x: Tensor | None,
        weights: Tensor | None,
        scales: Tensor | None,
        fp8: Fp8 | None,
    ) -> Self:
        """Of a dispatch that sends these tensors to `experts` local experts."""
        shape, weighted = context.plan.shape, weights is not None
        if fp8 is None:
            wire = WireFormat.of(shape, rows=x is not None, weights=weighted)
            return cls(layout, experts, shape.top_k, wire, context.dtype)
        columns = block_count(shape, fp8.format) if scales is None else scales.shape[1]
        wire = WireFormat.of(shape, weights=weighted, format=fp8.format, scales=columns)
        scale_dtype = SCALE_DTYPES[fp8.format] if scales is None else scales.dtype
        if packs := fp8.pack and scale_dtype is torch.float32:
            columns, scale_dtype = wire.packed_scale_words, torch.int32
        form = (columns, scale_dtype, packs, fp8.column_major, fp8.swizzled)
        return cls(layout, experts, shape.top_k, wire, ROW_DTYPES[fp8.format], *form)

    @classmethod
    def of_call(cls, context: Context, call: DispatchCall) -> Self:
        layout, experts = call.spec.layout, len(call.spec.placement.experts[context.peers.rank])
        return cls.of(context, layout, experts, call.x, call.weights, call.scales, call.fp8)

    def outputs(self, rows: int) -> Outputs:
        """`rows` may be symbolic. A batched layout has that many for each expert."""
        wire, top_k = self.wire, self.top_k
        size = leading_shape(self.layout, self.experts, rows)
        dims = len(size) + 1
        x = scales = weights = topk_ids = scale_room = None
        if wire.item_bytes:
            x = (*size, wire.items), (rows * wire.items, wire.items, 1)[-dims:], self.dtype
        if self.swizzled:
            tiled = swizzled_size((*size, self.scale_columns))
            scales = tiled, (tiled[-2] * tiled[-1], tiled[-1], 1)[-dims:], self.scale_dtype
        elif width := self.scale_columns:
            strides = (rows * width, width, 1)
            if self.column_major:
                step = (rows + 3) // 4 * 4
                strides = (step * width, 1, step)
                if isinstance(step, int):
                    strides = (step * width, 1, step or 1)
                    if step != rows:
                        scale_room = step * width * (self.experts if dims == 3 else 1)
            scales = (*size, width), strides[-dims:], self.scale_dtype
        if self.layout == "plain":
            topk_ids = (rows, top_k), (top_k, 1), torch.int64
        if wire.weights:
            cells = (size, (rows, 1)[1 - dims :]) if topk_ids is None else topk_ids[:2]
            weights = *cells, torch.float32
        return Outputs(rows, x, scales, weights, topk_ids, scale_room)


def leading_shape(layout: Layout, experts: int, rows: int) -> Size:
    """The shape of dispatched rows without their last dimension."""
    return (experts, rows) if layout == "batched" else (rows,)


def buffer_rows(context: Context, kind: BufferKind) -> int:
    shape = context.plan.shape
    return context.buffer_rows if kind == "combine" else max(shape.max_tokens, shape.decode_tokens)


def private_buffer(context: Context, kind: BufferKind) -> Tensor:
    """In place of a zero-copy buffer, where no peer can read one."""
    size = (buffer_rows(context, kind), context.plan.shape.hidden)
    with torch.inference_mode(False):
        return torch.empty(size, dtype=context.dtype, device=context.device)
