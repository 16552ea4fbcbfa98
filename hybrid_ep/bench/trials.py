"""Each operation, as calls of the executor."""

from typing import Any

import torch
import torch.nn.functional as F

from hybrid_ep.bench import reference
from hybrid_ep.bench.cases import Case
from hybrid_ep.bench.inputs import Inputs
from hybrid_ep.bench.layer import Layer
from hybrid_ep.bench.reference import Trial
from hybrid_ep.executor import Dispatched, Executor, Handle

_AMAX = 10.0
"""Above all values of the inputs' rows."""


def prepare(case: Case, inputs: Inputs, ep: Executor) -> Trial:
    """Collective."""
    return _OPERATIONS[case.operation](case, inputs, ep)


def _dispatch(case: Case, inputs: Inputs, ep: Executor) -> Trial:
    x, ids, weights = inputs.x, inputs.ids, inputs.weights if case.weighted else None
    options: dict[str, Any] = {"layout": case.layout}
    if case.low_latency:
        options |= {"low_latency": True, "quantize": "fp8"}
    elif case.fp8:
        x, options["scales"] = inputs.fp8_rows(inputs.numbers)
    elif case.quantize:
        options["quantize"] = case.quantize
        if case.quantize == "nvfp4":
            options["global_scale"] = torch.tensor(_AMAX / (6 * 448), device=inputs.device)
    elif case.host:
        options["max_rows"] = inputs.all_ids.numel()

    def check(got: Dispatched) -> None:
        reference.check_counts(inputs, got.counts)
        if case.low_latency:
            assert got.scales is not None
            reference.check_cast_rows(inputs, got.x, got.scales)
        elif case.quantize:
            assert got.scales is not None
            reference.check_block_cast_rows(inputs, got.x, got.scales, options.get("global_scale"))
        else:
            rows = got.x[: len(inputs.slots)] if case.host else got.x
            reference.check_rows(inputs, case.layout, rows, got.scales)

    return Trial(lambda: ep.dispatch(x, ids, weights, **options), check)


def _combine(case: Case, inputs: Inputs, ep: Executor) -> Trial:
    got = _dispatch(case, inputs, ep).call()
    handle, weights, rows = got.handle, got.weights, len(got.x)
    del got
    y = _outputs(case, inputs, ep, handle, rows)
    quantize = "fp8" if case.fp8_sums else None
    tolerance = reference.SUM_TOLERANCE + case.fp8_sums * reference.FP8_TOLERANCE

    def call() -> torch.Tensor:
        sent = ep.combine_buffer(handle) if y is None else y
        return ep.combine(sent, handle, weights=weights, quantize=quantize)

    return Trial(
        call, lambda out: reference.check_sums(inputs, case.layout, out, case.weighted, tolerance)
    )


def _round_trip(case: Case, inputs: Inputs, ep: Executor) -> Trial:
    dispatch = _dispatch(case, inputs, ep)
    first = dispatch.call()
    y = _outputs(case, inputs, ep, first.handle, len(first.x))

    def call() -> tuple[Dispatched, torch.Tensor]:
        got = dispatch.call()
        rows = ep.combine_buffer(got.handle) if y is None else y
        return got, ep.combine(rows, got.handle, weights=got.weights)

    def check(result: tuple[Dispatched, torch.Tensor]) -> None:
        dispatch.check(result[0])
        reference.check_sums(inputs, case.layout, result[1], weighted=case.weighted)

    return Trial(call, check)


def _outputs(
    case: Case, inputs: Inputs, ep: Executor, handle: Handle, rows: int
) -> torch.Tensor | None:
    """The experts' output, or None once it lies in the zero-copy buffer, where it stays."""
    y = reference.expert_outputs(inputs, case.layout)
    if rows > len(y):
        y = F.pad(y, (0, 0, 0, rows - len(y)), value=torch.nan)
    if not case.zero_copy:
        return y
    ep.combine(ep.combine_buffer(handle).copy_(y), handle)
    return None


def _layer(case: Case, inputs: Inputs, ep: Executor) -> Trial:
    hidden, inner = case.work.hidden, case.intermediate
    seeded = torch.Generator(inputs.device).manual_seed(0)
    up, down = (
        (torch.randn(size, generator=seeded, device=inputs.device) * size[1] ** -0.5).bfloat16()
        for size in ((2 * inner, hidden), (hidden, inner))
    )
    # Alike but for a factor, so that one product checks them all. Each still has its own memory.
    factors = reference.factor(torch.tensor(inputs.local_experts, device=inputs.device))
    ups, downs = up.repeat(len(factors), 1, 1).mT, (down * factors[:, None, None]).mT
    tensors = (inputs.x, inputs.ids, inputs.weights)
    batches = list(zip(*(t.tensor_split(case.micro_batches) for t in tensors), strict=True))

    def experts(got: Dispatched) -> torch.Tensor:
        assert got.offsets is not None
        ends = got.offsets[1:]
        return torch._grouped_mm(_swiglu(torch._grouped_mm(got.x, ups, ends)), downs, ends)

    def serial() -> list[torch.Tensor]:
        got = ep.dispatch(*tensors)
        return [ep.combine(experts(got), got.handle, weights=got.weights)]

    def overlapped() -> list[torch.Tensor]:
        combines = []
        for pending in [ep.start_dispatch(*batch) for batch in batches]:
            got = pending.wait()
            combines.append(ep.start_combine(experts(got), got.handle, weights=got.weights))
        return [pending.wait() for pending in combines]

    def check(parts: list[torch.Tensor]) -> None:
        reference.check_layer(inputs, torch.cat(parts), _swiglu(inputs.x @ up.T) @ down.T)

    return Trial(serial if case.micro_batches == 1 else overlapped, check)


def _expert_layer(case: Case, inputs: Inputs, ep: Executor) -> Trial:
    return Layer(case, inputs, ep).trial()


def _swiglu(rows: torch.Tensor) -> torch.Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return F.silu(gate) * up


_OPERATIONS = {
    "dispatch": _dispatch,
    "combine": _combine,
    "round_trip": _round_trip,
    "layer": _layer,
    "forward": _expert_layer,
    "step": _expert_layer,
}
