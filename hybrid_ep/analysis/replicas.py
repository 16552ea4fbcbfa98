"""What spare slots would do to a recorded layer's load, and to the time of a training step."""

from copy import copy
from typing import Any

import numpy as np

from hybrid_ep.analysis.demand import tally
from hybrid_ep.analysis.layer import as_planned
from hybrid_ep.analysis.traffic import Traffic
from hybrid_ep.plan import Placement
from hybrid_ep.plan.replicas import plan_replicas
from hybrid_ep.topology import Topology


def study_replicas(
    ids: np.ndarray, traffic: Traffic, topology: Topology, spares: int, inner: int | None
) -> dict[str, Any]:
    """`ids` is `[ranks, tokens, top_k]`, cut short or repeated to fit, and `traffic` is theirs.

    Spares move rows between ranks, but we take the links' loads to stay as they are. They add three
    trips of the weights. Two are beside the rows', but share their links. The time to trade counts
    and to plan is left out.
    """
    shape, cluster = traffic.plan.shape, traffic.plan.cluster
    owners = Placement.contiguous(shape.num_experts, cluster.ranks).owners
    counts = [tally(own[np.arange(shape.max_tokens) % len(own)], shape.num_experts) for own in ids]
    totals = sum(counts[rank % len(counts)] for rank in range(cluster.ranks))
    after = np.bincount(owners, totals, cluster.ranks).astype(np.int64)
    copies = np.zeros((2, cluster.ranks), dtype=np.int64)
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
    if inner:
        report["weight_bytes"] = moved = 3 * inner * shape.row_bytes * int(copies.max())
        spared = copy(traffic)
        spared.expert_rows = after.astype(np.float64)
        old, new = (as_planned(rows, topology, inner)[1].step for rows in (traffic, spared))
        new += 3 * moved / topology.links.nvlink.bandwidth
        report["estimated_step_gain"] = round(float(1 - new / old), 4)
    return report
