"""The link rule, and the other counters."""

import pytest

from tests.suite.trip import MODES, Rig, Trip


def grown(before, after, operation):
    return {
        link: after[operation][f"{link}_rows"] - before[operation][f"{link}_rows"]
        for link in ("nvlink", "rail")
    }


def least(trip, end):
    """The crossings whose sender (end 1) or receiver (end 2) is this rank."""
    links = [found[0] for found in trip.oracle.crossings() if found[end] == trip.rig.rank]
    return {link: links.count(link) for link in ("nvlink", "rail")}


@pytest.mark.parametrize("mode", ["grouped", "plain-fixed", "grouped-decode", "batched-decode"])
def test_the_least_possible_rows_move(world, mode):
    rig = Rig(world)
    for seed, routing in enumerate(("uniform", "duplicates", "one_rank", "nowhere")):
        trip = Trip(rig, seed, routing=routing, **MODES[mode])
        before = rig.ep.stats()
        got = trip.run()
        rig.ep.combine_weights(got.weights, got.handle)
        after = rig.ep.stats()
        assert grown(before, after, "dispatch") == least(trip, 2)
        assert grown(before, after, "combine") == least(trip, 1)

        rig.ep.dispatch(trip.x, handle=got.handle)
        last = rig.ep.stats()
        assert grown(after, last, "dispatch") == least(trip, 2)
        for expert, slots in enumerate(trip.oracle.slots):
            rows = len(slots) if rig.owners[expert] == rig.rank else 0
            assert last["expert_rows"][expert] - before["expert_rows"][expert] == rows


@pytest.mark.only(when=lambda bed: bed.size > 1)
def test_waiting_is_put_down_to_the_late_rank(world):
    rig = Rig(world)
    trip = Trip(rig, 1)
    before = rig.ep.stats()["wait_seconds"]
    assert len(before) == world.size
    late = world.size - 1
    world.gather(None)
    rig.delay(late, 0.5)
    trip.run()
    # A rank of another node may be heard only through its forwarder.
    forwarder = world.cluster.forwarder(late, world.cluster.node_of[world.rank])
    after = rig.ep.stats()["wait_seconds"]
    assert world.rank == late or any(after[rank] > before[rank] for rank in (late, forwarder))
