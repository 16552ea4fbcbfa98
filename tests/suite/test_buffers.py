"""Zero-copy buffers."""

import pytest

from tests.suite.trip import MODES, Rig, Trip


def roomy(world):
    """Room for the largest output of any mode."""
    sizes = world.defaults
    return Rig(world, buffer_rows=world.size * sizes["max_tokens"] * sizes["top_k"] + 64)


def send(trip, start=False):
    trip.x = trip.rig.ep.dispatch_buffer(len(trip.x)).copy_(trip.x)
    return trip.dispatch(start)


def fill(trip, got):
    buffer = trip.rig.ep.combine_buffer(got.handle)
    assert (buffer.shape, buffer.dtype) == (got.x.shape, trip.rig.dtype)
    return buffer.copy_(trip.answers(got))


@pytest.mark.parametrize("mode", MODES)
def test_buffers_are_reused_only_when_read(world, mode):
    rig, done = roomy(world), []
    for seed, routing in enumerate(("uniform", "one_expert", "duplicates", "nowhere", "sparse")):
        fp8 = {"quantize": "fp8"} if seed == 2 else {}
        trip = Trip(rig, seed, routing=routing, **fp8, **MODES[mode])
        got = send(trip)
        weights = got.weights if seed % 2 == 0 and trip.layout != "plain" else None
        y = fill(trip, got)
        rig.delay(seed, 0.003)
        done.append((trip, got, rig.ep.combine(y, got.handle, weights=weights), weights))
    for trip, got, out, weights in done:
        trip.check_dispatch(got)
        trip.check_combine(out, weighted=weights is not None)


@pytest.mark.parametrize("mode", ["grouped", "batched-decode"])
def test_two_buffers_at_once(world, mode):
    rig = roomy(world)
    trips = [Trip(rig, seed, **MODES[mode]) for seed in (1, 2)]
    gots = [sending.wait() for sending in [send(trip, start=True) for trip in trips]]
    ys = [fill(trip, got) for trip, got in zip(trips, gots, strict=True)]
    returning = [rig.ep.start_combine(y, got.handle) for y, got in zip(ys, gots, strict=True)]
    for trip, got, pending in zip(trips, gots, returning, strict=True):
        trip.check_dispatch(got)
        trip.check_combine(pending.wait())
