"""An expert's tensors, side by side in the rows that travel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hybrid_ep.nn.replicas import routing
from hybrid_ep.plan import round_up

ROW_BYTES = 8192
_ALIGNMENT = 128
_PROGRAMS, _BLOCK_VALUES = 256, 4096
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Packing:
    """For tensors like these, whose first axis is the expert. `dtype` stands in for their own."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        self.parts = [(tuple(t.shape[1:]), dtype or t.dtype) for t in tensors]
        self._spans, end = [], 0
        for shape, kind in self.parts:
            start = round_up(end, _ALIGNMENT)
            end = start + math.prod(shape) * kind.itemsize
            self._spans.append(slice(start, end))
        self.rows = max(1, -(-end // ROW_BYTES))

    def views(self, packed: Tensor) -> list[Tensor]:
        """The tensors that lie in `packed`, which has each expert's bytes in a row."""
        return [
            packed[:, span].view(dtype).view(len(packed), *shape)
            for span, (shape, dtype) in zip(self._spans, self.parts, strict=True)
        ]


def take(experts: Tensor, places: Tensor, out: Tensor) -> None:
    """`out[i] = experts[places[i]]`, of any dtype. Where a place is -1, it holds anything."""
    words = _WORDS[experts.itemsize]
    experts, out = experts.view(words), out.view(words)
    if len(experts) and not _launch(experts, out, places, add=False):
        torch.index_select(experts, 0, places.clamp(min=0), out=out)


def add(experts: Tensor, places: Tensor, parts: Tensor) -> None:
    """`experts[places[i]] += parts[i]`, apart from places of -1."""
    if not len(experts) or _launch(experts, parts, places, add=True):
        return
    if places.is_cpu:
        for place, part in zip(places.tolist(), parts, strict=True):
            if place >= 0:
                experts[place] += part
        return
    for place, part in zip(places.clamp(min=0).split(1), parts, strict=True):
        experts[place] += part  # That of an unused place is a sum of nothing.


def _launch(experts: Tensor, packed: Tensor, places: Tensor, add: bool) -> bool:
    """False if the kernel cannot do it."""
    values = math.prod(experts.shape[1:])
    if not (routing.has_kernels(experts.device) and experts[0].is_contiguous() and values < 2**30):
        return False
    from hybrid_ep.nn.replicas.kernels import move

    grid = (min(_PROGRAMS, -(-values // _BLOCK_VALUES)), len(places))
    with torch.cuda.device_of(experts):
        pitches = (experts.stride(0), packed.stride(0))
        move[grid](experts, packed, places, *pitches, values, add, _BLOCK_VALUES)
    return True
