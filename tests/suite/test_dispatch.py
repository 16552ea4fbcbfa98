"""Layouts, routings, handles and placements."""

import pytest
import torch

from tests.suite.inputs import ROUTINGS
from tests.suite.trip import MODES, Rig, Trip, assert_same


@pytest.mark.parametrize("mode", MODES)
def test_every_routing(world, mode):
    rig = Rig(world)
    for seed, routing in enumerate(ROUTINGS):
        Trip(rig, seed, routing=routing, **MODES[mode]).run()
    rig.ep.check()


def test_ranks_without_tokens(world):
    rig = Rig(world)
    rig.round_trips(tokens=0)
    rig.round_trips(tokens=[0] * (world.size - 1) + [5])
    rig.round_trips(tokens=[0] + [1] * (world.size - 1))


@pytest.mark.parametrize("options", [{}, {"spare_rows": 0}, {"low_latency": True}], ids=str)
def test_alignment(world, options):
    for align in (2, 16, 128):
        Trip(Rig(world), align, routing="sparse", align=align, **options).run()


def test_id_types(world):
    for dtype in (torch.int16, torch.int32):
        for mode in ("grouped", "plain", "batched-decode"):
            trip = Trip(Rig(world), 1, routing="sparse", **MODES[mode])
            trip.ids = trip.ids.to(dtype)
            trip.run()


def test_without_weights(world):
    for options in MODES.values():
        trip = Trip(Rig(world), 2, **options)
        trip.weights = None
        got = trip.dispatch()
        assert got.weights is None
        trip.check_dispatch(got, weights=False)
        trip.check_combine(trip.combine(got))


def test_outputs_belong_to_the_caller(world):
    rig = Rig(world)
    trips = [Trip(rig, seed, **options) for seed, options in enumerate(2 * list(MODES.values()))]
    gots = [trip.dispatch() for trip in trips]
    outs = [trip.combine(got) for trip, got in zip(trips[::-1], gots[::-1], strict=True)]
    for trip, got, out in zip(trips, gots, outs[::-1], strict=True):
        trip.check_dispatch(got)
        trip.check_combine(out)


@pytest.mark.parametrize("mode", MODES)
def test_a_handle_owns_its_routing(world, mode):
    rig = Rig(world)
    trip = Trip(rig, 3, routing="duplicates", **MODES[mode])
    first = trip.dispatch()
    trip.check_dispatch(first)
    trip.ids.fill_(0)
    Trip(rig, 4, **MODES[mode]).run()
    again = rig.ep.dispatch(trip.bias, topk_weights=-trip.weights, handle=first.handle)
    assert again.x.shape == first.x.shape
    trip.check_rows(again.x, trip.oracle.everyone("bias"))
    assert_same(again.counts, first.counts, "counts")
    assert_same(again.weights, trip.spread(-trip.oracle.everyone("weights"), again, 0), "weights")
    for tensor in (first.counts, first.offsets, first.topk_ids):
        if tensor is not None:
            tensor.fill_(1)
    trip.check_combine(trip.combine(first))
    trip.check_combine(trip.combine(again))


def placements(world):
    """Scattered, with the first rank idle, and all on one rank."""
    experts, size = range(world.defaults["num_experts"]), world.size
    return [
        [(5 * expert + 1) % size for expert in reversed(experts)],
        [size - 1 - expert % max(1, size - 1) for expert in experts],
        [0 for _ in experts],
    ]


def test_placement_of_a_call(world):
    rig = Rig(world)
    for seed, placement in enumerate(placements(world)):
        rig.round_trips(seed, placement=placement)
    Trip(rig, 0).run()


def test_placement_of_an_executor(world):
    placement = placements(world)[1]
    rig = Rig(world, fresh=True, placement=placement)
    assert list(rig.ep.local_experts) == [e for e, r in enumerate(placement) if r == world.rank]
    rig.round_trips()


def misaligned(tensor):
    """A contiguous copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def strided(tensor):
    """A copy with a gap after each row."""
    wide = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + 3))
    return wide[..., 1:-2].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.parametrize("form", ["misaligned", "strided", "transposed"])
@pytest.mark.parametrize("hidden", [144, 130])
def test_tensors_in_any_form(world, form, hidden):
    rig, reform = Rig(world, hidden=hidden), globals()[form]
    for mode in ("grouped", "plain-fixed", "batched-decode"):
        trip = Trip(rig, 5, **MODES[mode])
        trip.x, trip.ids, trip.weights = map(reform, (trip.x, trip.ids, trip.weights))
        got = trip.dispatch()
        trip.check_dispatch(got)
        weights = None if trip.layout == "plain" else reform(got.weights)
        y, bias, out = reform(trip.answers(got)), reform(trip.bias), misaligned(trip.bias)
        rig.ep.combine(y, got.handle, weights=weights, bias=bias, out=out)
        trip.check_combine(out, weights is not None, bias=True)


def test_one_row_for_all_tokens(world):
    """The gradient of a sum looks like this."""
    rig = Rig(world)
    for mode in ("grouped", "grouped-decode"):
        trip = Trip(rig, 6, **MODES[mode])
        row = torch.arange(rig.hidden).to(rig.dtype)
        trip.x = row.to(rig.device).expand_as(trip.x)
        trip.check_rows(trip.dispatch().x, row.expand_as(trip.oracle.everyone("x")))
