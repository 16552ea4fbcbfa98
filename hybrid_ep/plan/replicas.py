"""Which experts to copy into other ranks' spare slots, so that a call's load is even.

Within each NVLink domain, the busiest rank gives rows of its largest expert to the emptiest rank
that has a slot left, until that one is at the mean. A donor may end up below the mean, and then
takes rows in turn: with few slots, that evens out more than giving only the surplus would.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hybrid_ep.plan.cluster import Cluster

SLACK = 25
"""A rank that is above the mean by no more than one part in this many gives nothing away."""
MOST_COPIES = 64
"""Of one expert. Its weights travel as tokens do, and that is the largest top-k."""
MOST_IDS = 8192
"""Of experts and slots together."""
_FEW_SPARES = 16


class Replica(NamedTuple):
    """A slot takes `rows` of its expert's rows from `start` on, counting through all sources."""

    expert: int
    start: int
    rows: int


EMPTY = Replica(-1, 0, 0)


def most_lent(spares: int) -> int:
    """Different experts that one rank lends in a call. It sets the size of their buffer."""
    return 2 * spares


def most_copies(cluster: Cluster) -> int:
    """Of one expert. A plan never gives a rank two, so a domain has room for no more."""
    return min(max(cluster.node_sizes), MOST_COPIES)


def most_spares(experts: int, ranks: int) -> int:
    """Slots on a rank, for whose ids every executor has room. Few beyond its experts can help."""
    return min(max(_FEW_SPARES, -(-experts // ranks)), max(0, MOST_IDS - experts) // ranks)


def most_ids(experts: int, ranks: int) -> int:
    return experts + ranks * most_spares(experts, ranks)


def loans_of(
    slots: Sequence[int], own: Sequence[int], most: int, copies: int
) -> tuple[list[int], list[list[int]]]:
    """The places among `own` of the experts that lie in `slots`, and the slots of each.

    They are padded with -1, to `most` experts of `copies` slots.
    """
    found: dict[int, list[int]] = {}
    for slot, expert in enumerate(slots):
        found.setdefault(expert, []).append(slot)
    places = [place for place, expert in enumerate(own) if expert in found]
    targets = [found[own[place]] for place in places] + [[]] * (most - len(places))
    padded = [row + [-1] * (copies - len(row)) for row in targets]
    return places + [-1] * (most - len(places)), padded


def plan_replicas(
    totals: Sequence[int], owners: Sequence[int], cluster: Cluster, spares: int
) -> list[Replica]:
    """`spares` slots for each rank, which it fills in order. `totals` are each expert's rows."""
    slots: list[list[Replica]] = [[] for _ in range(cluster.ranks)]
    left, copies = list(totals), [0] * len(totals)
    held: list[list[int]] = [[] for _ in slots]
    for expert, owner in enumerate(owners):
        held[owner].append(expert)
    for domain in cluster.live:
        load = {rank: sum(left[expert] for expert in held[rank]) for rank in domain}
        mean = -(-sum(load.values()) // max(1, len(domain)))
        donors = list(domain)
        while donors:
            donor = max(donors, key=load.__getitem__)
            takers = [rank for rank in domain if len(slots[rank]) < spares and load[rank] < mean]
            if load[donor] - mean <= mean // SLACK or not takers:
                break
            may_lend = sum(copies[expert] > 0 for expert in held[donor]) < most_lent(spares)
            choices = [e for e in held[donor] if left[e] and (may_lend or copies[e])]
            choices = [expert for expert in choices if copies[expert] < MOST_COPIES]
            if not choices:
                donors.remove(donor)
                continue
            expert, taker = max(choices, key=left.__getitem__), min(takers, key=load.__getitem__)
            rows = min(left[expert], mean - load[taker])
            left[expert] -= rows
            copies[expert] += 1
            load[donor] -= rows
            load[taker] += rows
            slots[taker].append(Replica(expert, left[expert], rows))
    return [replica for own in slots for replica in own + [EMPTY] * (spares - len(own))]
