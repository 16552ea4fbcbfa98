"""What spare slots would do to a recorded layer's load, and to the time of a training step."""

from typing import Any

import numpy as np

from hybrid_ep.analysis.demand import tally
from hybrid_ep.plan import Cluster, Placement
from hybrid_ep.plan.replicas import plan_replicas
from hybrid_ep.topology import Model, Topology

_FLOPS = 600e12
"""The rough rate of one Hopper GPU's grouped GEMMs."""


def study_replicas(
    ids: np.ndarray,
    tokens: int,
    spares: int,
    model: Model,
    cluster: Cluster,
    topology: Topology,
    round_trip: float,
) -> dict[str, Any]:
    """`ids` is `[ranks, tokens, top_k]`, cut short or repeated to fit. `round_trip` is in seconds.

    A step is the busiest rank's six GEMMs and two round trips, which we take to stay as they are.
    Spares add three trips of the weights. Two are beside the rows', but share their links. The time
    to trade counts and to plan is left out.
    """
    owners = Placement.contiguous(model.num_experts, cluster.ranks).owners
    counts = [tally(own[np.arange(tokens) % len(own)], model.num_experts) for own in ids]
    totals = sum(counts[rank % len(counts)] for rank in range(cluster.ranks))
    before = np.bincount(owners, totals, cluster.ranks).astype(np.int64)
    after, copies = before.copy(), np.zeros((2, cluster.ranks), dtype=np.int64)
    plan = plan_replicas(np.asarray(totals).tolist(), owners, cluster, spares)
    for slot, (expert, _, rows) in enumerate(plan):
        if rows:
            for way, (rank, sign) in enumerate(((owners[expert], -1), (slot // spares, 1))):
                after[rank] += sign * rows
                copies[way, rank] += 1
    report: dict[str, Any] = {
        "spare_experts": spares,
        "replicas": int(copies[0].sum()),
        "expert_rows": after.tolist(),
        "skew": round(float(after.max() / after.mean()), 3) if after.any() else 1.0,
        "weight_bytes": None,
        "estimated_step_gain": None,
    }
    if model.intermediate:
        values = 3 * model.intermediate * model.hidden
        report["weight_bytes"] = moved = 2 * values * int(copies.max())
        old, new = (
            6 * values * int(load.max()) / _FLOPS + 2 * round_trip for load in (before, after)
        )
        new += 3 * moved / topology.links.nvlink.bandwidth
        report["estimated_step_gain"] = round(1 - new / old, 4)
    return report
