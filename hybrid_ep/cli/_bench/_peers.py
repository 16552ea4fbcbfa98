"""Times other implementations on the same inputs, with the same checks and clock."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from hybrid_ep.cli._bench import _all_to_all, _deep_ep, _timing
from hybrid_ep.cli._bench._cases import Case
from hybrid_ep.cli._bench._crew import Result, Skip
from hybrid_ep.cli._bench._inputs import Inputs
from hybrid_ep.cli._bench._runner import Bench


def measure_peers(bench: Bench, cases: list[Case]) -> Iterator[tuple[str, Case | None, Result]]:
    """Each peer's name, case and result. One that cannot run at all has no case. Collective."""
    cases = [c for c in cases if not (c.host or c.nodes or c.drop_in or c.operation == "layer")]
    cases = [case for case in cases if case.work.routing != "unseen"]  # They place no experts.
    if not cases:
        return
    bench.close()
    world = bench.world
    group, why_not = _obtain(bench, lambda: _all_to_all.native_group(world, bench.timeout))
    if why_not:
        yield "all_to_all", None, why_not
    else:
        for case in filter(_all_to_all.covers, cases):
            yield "all_to_all", case, bench.attempt(case, partial(_baseline, bench, case, group))

    deep_ep, why_not = _obtain(bench, _deep_ep.installed)
    if why_not:
        yield "deep_ep", None, why_not
        return
    their_group: Any = group or dist.group.WORLD  # Two of its lines need it for set-up only.
    for line in _deep_ep.LINES:
        for case in filter(line.covers, cases if hasattr(deep_ep, line.buffer) else []):
            work = partial(_library, bench, case, deep_ep, line, their_group)
            yield line.name, case, bench.attempt(case, work)


def _obtain(bench: Bench, make: Callable[[], Any]) -> tuple[Any, Result]:
    """What `make` returns, or why some rank could not make it."""
    result = bench.crew.attempt(lambda: {"made": make()})
    return result.pop("made", None), result


def _baseline(bench: Bench, case: Case, group: dist.ProcessGroup, inputs: Inputs) -> Result:
    trial = _all_to_all.prepare(case, inputs, group)
    return {"us": round(_timing.check_and_time(bench.crew, trial), 1)}


def _library(
    bench: Bench,
    case: Case,
    deep_ep: Any,
    line: _deep_ep.Line,
    group: dist.ProcessGroup,
    inputs: Inputs,
) -> Result:
    ids = inputs.all_ids.sort().values
    if case.work.num_experts % inputs.ranks or ((ids.diff() == 0) & (ids[:, 1:] >= 0)).any():
        raise Skip("it needs as many experts on every rank, and no expert twice for a token")
    sms = bench.world.sms(bench.topology, case.sms) or 16
    try:
        with line.trial(_deep_ep.Setting(deep_ep, case, inputs, group, sms)) as trial:
            graph = case.low_latency and bench.world.on_gpu
            return {"us": round(_timing.check_and_time(bench.crew, trial, graph), 1), "sms": sms}
    except (RuntimeError, AssertionError) as error:
        # This is how it refuses a shape or a machine.
        raise Skip(f"{type(error).__name__}: {error}") from error
