"""What follows from how the kernels trade notifies."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist

from hybrid_ep import PeerError
from tests.suite.trip import Rig, Trip

kernels = pytest.mark.only(when=lambda bed: bed.has_kernels and bed.size > 1)


@kernels
@pytest.mark.parametrize(
    ("usual", "odd"),
    [("normal", "blocking"), ("blocking", "normal"), ("started", "blocking")],
)
def test_a_call_that_goes_to_another_workspace(world, usual, odd):
    rig, culprit = Rig(world), world.size - 1
    kind = odd if world.rank == culprit else usual
    trip = Trip(rig, 1, 5, low_latency=kind != "normal")
    with pytest.raises(PeerError, match="made another call") as caught:
        trip.dispatch(start=True).wait() if kind == "started" else trip.dispatch()
        rig.ep.check()
    assert caught.value.ranks == [culprit]
    rig.round_trips(modes=("grouped", "grouped-decode"))
    trip = Trip(rig, 2, low_latency=True)
    trip.check_dispatch(trip.dispatch(start=True).wait())
    rig.ep.check()


@kernels
def test_a_combine_that_awaits_weights_from_another_workspace(world):
    """With 8 of few experts, a token has several rows on a rank, whose sum needs its weights."""
    rig = Rig(world, dtype=torch.float32, top_k=8, num_experts=4 * world.size, hidden=36)
    trip, culprit = Trip(rig, 1, 5, low_latency=True), world.size - 1
    got = trip.dispatch()
    weighted = torch.no_grad()(partial(trip.combine, got, topk_weights=trip.weights))
    odd_calls = [
        Trip(rig, 2).dispatch,
        lambda: trip.combine(got, start=True).wait(),
        lambda: weighted(start=True).wait(),
    ]
    for odd in odd_calls:
        rig.delay(culprit, seconds=0.1)
        with pytest.raises(PeerError, match="made another call") as caught:
            odd() if world.rank == culprit else weighted()
            rig.ep.check()
        assert caught.value.ranks == [culprit]
        trip.check_combine(weighted(), weighted=True)
    rig.ep.check()


@kernels
def test_a_late_rank_is_no_mismatch(world):
    rig = Rig(world)
    for late, mode in enumerate(("grouped", "grouped-decode")):
        rig.delay(late, seconds=0.3)
        rig.round_trips(modes=(mode,))
    rig.ep.check()


@kernels
def test_a_started_combine_is_done_with_its_rows(world):
    trip = Trip(Rig(world), 3, low_latency=True)
    got = trip.dispatch()
    for weights in (None, trip.weights.clone()):
        y = trip.answers(got)
        with torch.no_grad():
            pending = trip.rig.ep.start_combine(y, got.handle, topk_weights=weights)
            y.data.fill_(math.nan)
            trip.check_combine(pending.wait(), weighted=weights is not None)


@kernels
def test_a_started_weighted_combine_sends_without_its_peers(world):
    rig = Rig(world, dtype=torch.float32, top_k=8, num_experts=4 * world.size, hidden=36)
    trip = Trip(rig, 4, low_latency=True)
    got = trip.dispatch()
    with torch.no_grad():
        for rank in range(world.size):
            if world.rank == rank:
                pending = trip.combine(got, start=True, topk_weights=trip.weights)
                rig.ep.check()
            world.gather(None)
        trip.check_combine(pending.wait(), weighted=True)


@kernels
@pytest.mark.parametrize("tokens", [400, 1100])
def test_more_positions_than_a_block_has_threads(world, tokens):
    """A thread then lists several sources' tokens, and a rail takes several batches of slots."""
    rig = Rig(world, hidden=16, max_tokens=1100, decode_tokens=100)
    counts = [tokens - 37 * rank for rank in range(world.size)]
    trip = Trip(rig, 5, counts)
    trip.check_dispatch(trip.dispatch())
    Trip(rig, 6, [count // 11 for count in counts], low_latency=True).run()


@pytest.mark.only(when=lambda bed: bed.has_kernels and bed.size > 2 and not bed.one_world)
def test_rows_go_apart_between_uneven_nodes(world):
    members = list(range(1, world.size))
    group = dist.new_group(members)
    if world.rank in members:
        rig = Rig(world, fresh=True, members=members, group=group, top_k=5)
        trip = Trip(rig, 8, low_latency=True)
        with torch.no_grad():
            pending = trip.combine(trip.dispatch(), start=True, topk_weights=trip.weights)
            trip.check_combine(pending.wait(), weighted=True)
        rig.ep.close()
        dist.destroy_process_group(group)
    world.gather(None)


@kernels
def test_a_started_weighted_combine_of_dropped_rows(world):
    options = {"low_latency": True, "max_rows": 7, "overflow": "drop"}
    trip = Trip(Rig(world), 7, 8, **options)
    got = trip.dispatch()
    with torch.no_grad():
        pending = trip.combine(got, start=True, topk_weights=trip.weights)
        trip.check_combine(pending.wait(), weighted=True)
