"""A case's bytes and estimated times, as `hybrid-ep plan` counts and estimates them."""

from collections.abc import Collection
from typing import Any

from hybrid_ep.analysis.demand import recorded
from hybrid_ep.analysis.estimate import Estimate, estimate
from hybrid_ep.analysis.traffic import CALLS, LINKS, Call, Mode, Traffic
from hybrid_ep.bench.cases import Case
from hybrid_ep.bench.inputs import Inputs
from hybrid_ep.plan import Plan
from hybrid_ep.topology import Topology


def count(
    case: Case,
    inputs: Inputs,
    plan: Plan,
    topology: Topology,
    limits: Collection[str],
    memory_rate: float,
) -> dict[str, Any]:
    """`moved_bytes` sums reads and writes over all ranks. Those of links are the busiest rank's.

    `estimated_us` is for the bed: it counts the parts of an estimate that are among its `limits`,
    and the bytes a second that all its memory moves.
    """
    cluster, tokens = plan.cluster, case.work.tokens
    ids = inputs.all_ids.view(cluster.ranks, tokens, -1).cpu().numpy()
    cast = case.quantize or ("fp8" if case.low_latency else None)
    rows = "fp8" if case.fp8 else cast
    mode = Mode(case.layout, case.low_latency, rows, bool(cast), case.zero_copy, case.fp8_sums)
    demands = recorded(ids, tokens, inputs.placement, cluster)
    traffic = Traffic(plan, inputs.placement, demands, mode)
    calls = [call for call in CALLS if case.operation in (call, "round_trip")]
    times = [estimate(traffic, call, topology) for call in calls]

    def seconds(call: Call, time: Estimate) -> float:
        busy = max((time.busy[part] for part in limits), default=0.0)
        return time.latency + max(busy, traffic.memory_bytes(call) / memory_rate)

    return {
        "moved_bytes": round(sum(map(traffic.memory_bytes, calls))),
        "link_bytes": {
            link: sum(
                round(traffic.rows(c, link).busiest) * traffic.row_bytes(c, link) for c in calls
            )
            for link in LINKS
        },
        "greeting_bytes": {
            link: sum(round(traffic.notify_bytes(call, link).busiest) for call in calls)
            for link in LINKS
        },
        "estimated_link_us": round(1e6 * sum(time.link_seconds for time in times), 1),
        "estimated_sm_us": round(1e6 * sum(time.busy["sms"] for time in times), 1),
        "estimated_us": round(1e6 * sum(map(seconds, calls, times)), 1),
    }
