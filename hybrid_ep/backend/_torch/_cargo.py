"""What a dispatch sends for each token."""

import torch

from hybrid_ep.backend._interface import Delivery, DispatchCall, Routing
from hybrid_ep.backend._torch import _fp8
from hybrid_ep.backend._torch._layout import Arrangement


class Cargo:
    """`tables` has the rows, if any, and one int32 table of all else: ids, weights and scales."""

    def __init__(self, call: DispatchCall) -> None:
        self._fp8 = call.fp8
        x, scales = call.x, call.scales
        if x is not None and call.fp8 is not None and call.fp8.cast:
            x, scales = _fp8.cast(x, call.fp8.round_scale)
        packs = call.fp8 is not None and call.fp8.pack
        if scales is not None and packs and scales.dtype == torch.float32:
            scales = _fp8.pack(scales)
        ids = None if call.ids is None else call.ids.int()
        self._x = x
        self._fields: dict[str, tuple[slice, torch.dtype]] = {}
        columns, start = [], 0
        for name, field in {"ids": ids, "weights": call.weights, "scales": scales}.items():
            if field is not None:
                self._fields[name] = slice(start, start + field.shape[1]), field.dtype
                columns.append(field.view(torch.int32))
                start += field.shape[1]
        self.tables = [torch.cat(columns, 1)] if columns else []
        if x is not None:
            # FP8 tensors lack most indexing operations.
            self.tables.append(x.view(torch.uint8) if x.element_size() == 1 else x)

    @property
    def has_rows(self) -> bool:
        return self._x is not None

    @property
    def ids(self) -> torch.Tensor:
        return self._field("ids")

    def empty(self, tokens: int) -> None:
        """Replaces the load with zeros, for a call that is skipped."""
        self.tables = [table.new_zeros((tokens, table.shape[1])) for table in self.tables]

    def deliver(self, routing: Routing, arrangement: Arrangement) -> Delivery:
        """Lays out the load, once it has arrived."""
        x = scales = weights = None
        if self._x is not None:
            x = arrangement.spread(self.tables[-1]).view(self._x.dtype)
        if "scales" in self._fields:
            scales = arrangement.spread(self._field("scales"))
            if self._fp8 is not None and self._fp8.column_major:
                scales = _fp8.column_major(scales)
        if "weights" in self._fields:
            weights = arrangement.spread_cells(self._field("weights"))
        return Delivery(routing, x, scales, weights)

    def _field(self, name: str) -> torch.Tensor:
        columns, dtype = self._fields[name]
        return self.tables[0][:, columns].view(dtype)
