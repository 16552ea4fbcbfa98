"""Runs a prepared call on a backend that has only `dispatch` and `combine`.

What the kernels do for the executor on their way, torch's operators do here afterwards.
"""

from dataclasses import fields, replace

import torch
from torch import Tensor

from hybrid_ep.backend.interface import (
    Backend,
    CombineCall,
    CombineResult,
    Delivery,
    DispatchCall,
    DispatchResult,
    Fp8,
    RouteSpec,
    Routing,
    Turn,
)
from hybrid_ep.backend.scales import SCALE_DTYPES, swizzle, swizzled_size
from hybrid_ep.errors import ConfigError


def run_dispatch(
    backend: Backend,
    fp8: Fp8 | None,
    signature: int,
    lane: int | None,
    started: bool,
    spec: RouteSpec,
    x: Tensor | None,
    ids: Tensor | None,
    routing: Routing | None,
    weights: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    tables: bool,
    zero_unused: bool,
) -> DispatchResult:
    turn, (x, weights, scales) = Turn(signature, lane, started), _detached(x, weights, scales)
    routing = routing and _original(routing)
    form = fp8 and replace(fp8, swizzled=False)
    call = DispatchCall(turn, spec, x, ids, routing, weights, scales, form, global_scale)
    transfer = backend.dispatch(call)
    got, transfer_finish = transfer.result, transfer.finish
    if fp8 is not None and fp8.format != "fp8" and not _has_format(got, fp8):
        if transfer_finish is not None:
            transfer_finish()
        raise ConfigError(
            f"the backend {backend.name!r} does not know {fp8.format}: use FP8, or another backend"
        )
    copy = _CopiedRouting(got.routing) if routing is None or tables else None
    tiles = None
    if fp8 is not None and fp8.swizzled and got.scales is not None:
        tiles = got.scales.new_empty(swizzled_size(got.scales.shape))

    def finish() -> None:
        if transfer_finish is not None:
            transfer_finish()
        with torch.inference_mode():  # The only mode that may write to every kind of tensor.
            if copy is not None:
                copy.fill()
            if zero_unused and spec.max_rows is not None:
                _zero_unused(got, spec.max_rows)
            if tiles is not None and got.scales is not None:
                tiles.view(torch.uint8).copy_(swizzle(got.scales.view(torch.uint8)))

    if transfer_finish is None:
        finish()
    scales = got.scales if tiles is None else tiles
    return copy or got.routing, got.x, scales, got.weights, transfer_finish and finish


class _CopiedRouting(Routing):
    """A backend's routing, with tensors of its own for the caller to overwrite."""

    def __init__(self, original: Routing) -> None:
        super().__init__(*(getattr(original, field.name) for field in fields(Routing)))
        self.original = original
        self._tables = [
            n for n in ("counts", "offsets", "topk_ids") if getattr(self, n) is not None
        ]
        for name in self._tables:
            setattr(self, name, torch.empty_like(getattr(original, name)))

    def fill(self) -> None:
        for name in self._tables:
            getattr(self, name).copy_(getattr(self.original, name))


def _original(routing: Routing) -> Routing:
    return routing.original if isinstance(routing, _CopiedRouting) else routing


def _has_format(got: Delivery, fp8: Fp8) -> bool:
    """A backend that is older than a format takes it for FP8."""
    return got.scales is not None and got.scales.dtype is SCALE_DTYPES[fp8.format]


def _zero_unused(got: Delivery, rows: int) -> None:
    routing = got.routing
    used = routing.counts[:, None] if routing.spec.layout == "batched" else routing.rows_needed
    unused = (torch.arange(rows, device=used.device) >= used).unsqueeze(-1)
    for tensor in (got.x, got.scales):
        if tensor is not None:  # FP8 tensors have no masked_fill_.
            (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).masked_fill_(unused, 0)


def run_combine(
    backend: Backend,
    sum_slots: bool,
    fp8: bool,
    signature: int,
    lane: int | None,
    started: bool,
    routing: Routing,
    *tensors: Tensor | None,
) -> CombineResult:
    routing = _original(routing)
    y, *rest = _detached(*tensors)
    y = y.flatten(0, 1) if y is not None and y.dim() == 3 else y
    call = CombineCall(Turn(signature, lane, started), routing, y, *rest)  # type: ignore[arg-type]
    call.sum_slots, call.fp8 = sum_slots, fp8
    transfer = backend.combine(call)
    return transfer.result.out, transfer.result.values, transfer.finish


def _detached(*tensors: Tensor | None) -> list[Tensor | None]:
    return [t.detach() if t is not None and t.requires_grad else t for t in tensors]
