"""What a dispatch sends for each token."""

import torch

from hybrid_ep.backend.interface import Delivery, DispatchCall, Routing
from hybrid_ep.backend.outputs import OutputSpec
from hybrid_ep.backend.reference import block_formats, fp8
from hybrid_ep.backend.reference.layout import RowPermutation
from hybrid_ep.runtime.torch_compat import empty_on

ALIGNMENT = 16


class Payload:
    """`table` has a row of bytes for each token, so that one exchange carries all its fields."""

    def __init__(self, call: DispatchCall, output_spec: OutputSpec, rank: int) -> None:
        self._output_spec = output_spec
        x, scales = call.x, call.scales
        if x is not None and call.fp8 is not None and call.fp8.cast:
            if call.fp8.format == "nvfp4":
                assert call.global_scale is not None
                x, scales = block_formats.to_nvfp4(x, call.global_scale)
            elif call.fp8.format == "mxfp8":
                x, scales = block_formats.to_mxfp8(x)
            else:
                x, scales = fp8.cast(x, output_spec.wire, call.fp8.round_scale)
        if scales is not None and output_spec.packs_scales:
            scales = fp8.pack(scales)
        ids = origins = None
        if call.ids is not None:
            ids = call.ids.int()
            origins = ids.new_full((len(ids), 2), rank)
            origins[:, 1] = torch.arange(len(ids), device=ids.device)
        given = {"x": x, "ids": ids, "origins": origins, "weights": call.weights, "scales": scales}
        fields = {name: _bytes(field) for name, field in given.items() if field is not None}
        self._columns: dict[str, tuple[slice, torch.dtype]] = {}
        width = 0
        for name, field in fields.items():
            nbytes = field.shape[1] * field.element_size()
            self._columns[name] = slice(width, width + nbytes), field.dtype
            width += nbytes + -nbytes % ALIGNMENT
        first = next(iter(fields.values()))
        self.table = first.new_empty((len(first), width), dtype=torch.uint8)
        for name, field in fields.items():
            self._field(name).copy_(field)

    @property
    def has_rows(self) -> bool:
        return "x" in self._columns

    @property
    def ids(self) -> torch.Tensor:
        return self._field("ids")

    @property
    def origins(self) -> torch.Tensor:
        """A copy, which does not keep the rows alive."""
        return self._field("origins").long()

    def empty(self, tokens: int) -> None:
        """Replaces the payload with zeros, for a call that is skipped."""
        self.table = self.table.new_zeros((tokens, self.table.shape[1]))

    def deliver(self, routing: Routing, permutation: RowPermutation) -> Delivery:
        """Lays out the payload, once it has arrived."""
        outputs = self._output_spec.outputs(permutation.slab_rows)
        empty = empty_on(self.table.device)
        x = scales = weights = None
        if outputs.x is not None:
            x = empty(*outputs.x)
            permutation.spread(self._field("x"), _bytes(x))
        if outputs.scales is not None:
            cells = _bytes(scales := outputs.new_scales(empty))
            dense = cells if cells.is_contiguous() else cells.new_empty(cells.shape)
            cells.copy_(permutation.spread(self._field("scales"), dense))
        if outputs.weights is not None:
            weights = permutation.spread_cells(self._field("weights"), empty(*outputs.weights))
        return Delivery(routing, x, scales, weights)

    def _field(self, name: str) -> torch.Tensor:
        columns, dtype = self._columns[name]
        return self.table[:, columns].view(dtype)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The one-byte floats lack most operators."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
