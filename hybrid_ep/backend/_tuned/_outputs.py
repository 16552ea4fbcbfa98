"""Allocates what a dispatch returns."""

from typing import NamedTuple

import torch

from hybrid_ep.backend._interface import DispatchCall
from hybrid_ep.backend._tuned import _abi
from hybrid_ep.plan import Shape, round_up


class Wire(NamedTuple):
    """How a call's rows and notes lie between ranks: these fields of a `Call`."""

    item_bytes: int
    pitch: int
    note_pitch: int
    fp8: int
    scale_words: int


def wire_of(call: DispatchCall, shape: Shape) -> Wire:
    x, fp8 = call.x, call.fp8
    flags = scale_words = 0
    if fp8 is not None:
        flags = fp8.cast * _abi.CAST | fp8.round_scale * _abi.ROUND_SCALE
        scale_words = shape.scale_groups if call.scales is None else call.scales.shape[1]
        if fp8.pack and (call.scales is None or call.scales.dtype == torch.float32):
            flags |= _abi.PACK_SCALES
    item_bytes = 0 if x is None else 1 if fp8 else x.element_size()
    note_words = scale_words + (0 if call.weights is None else shape.top_k)
    pitch, note_pitch = round_up(shape.hidden * item_bytes, 16), round_up(4 * note_words, 16)
    return Wire(item_bytes, pitch, note_pitch, flags, scale_words)


def new_scales(
    call: DispatchCall, wire: Wire, rows: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """`rows` is the output's shape without its last dimension."""
    words, dtype = wire.scale_words, torch.float32 if call.scales is None else call.scales.dtype
    if wire.fp8 & _abi.PACK_SCALES:
        words, dtype = -(-words // 4), torch.int32
    if call.fp8 is None or not call.fp8.column_major:
        return torch.empty((*rows, words), dtype=dtype, device=device)
    columns = torch.empty((*rows[:-1], words, round_up(rows[-1], 4)), dtype=dtype, device=device)
    return columns[..., : rows[-1]].transpose(-1, -2)
