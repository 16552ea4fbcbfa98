"""Weights, bias, and the order of sums."""

import math

import pytest
import torch

from tests.suite.trip import MODES, Rig, Trip, assert_same


@pytest.mark.parametrize("mode", [mode for mode in MODES if "plain" not in mode])
def test_weights_from_either_end(world, mode):
    trip = Trip(Rig(world), 1, routing="duplicates", **MODES[mode])
    got = trip.dispatch()
    weights = trip.spread(trip.oracle.everyone("weights"), got, math.nan).to(world.device)
    trip.check_combine(trip.combine(got, weights=weights), weighted=True)
    for grad in (True, False):  # Without, a low-latency combine carries the weights itself.
        with torch.set_grad_enabled(grad):
            trip.check_combine(trip.combine(got, topk_weights=trip.weights), weighted=True)
            started = trip.combine(got, start=True, topk_weights=trip.weights)
            trip.check_combine(started.wait(), weighted=True)
    trip.check_combine(trip.combine(got))


@pytest.mark.parametrize("mode", MODES)
def test_bias_and_out(world, mode):
    trip = Trip(Rig(world), 2, routing="sparse", **MODES[mode])
    got = trip.dispatch()
    trip.check_combine(trip.combine(got, bias=trip.bias), bias=True)
    out = torch.full_like(trip.x, math.nan)
    assert trip.combine(got, out=out).data_ptr() == out.data_ptr()
    trip.check_combine(out)
    trip.combine(got, bias=trip.bias, out=trip.bias)
    trip.check_combine(trip.bias, bias=True)


@pytest.mark.parametrize("mode", MODES)
def test_combine_weights(world, mode):
    rig = Rig(world)
    for routing in ("sparse", "duplicates"):
        trip = Trip(rig, 3, routing=routing, **MODES[mode])
        got = trip.dispatch()
        values = trip.spread(trip.oracle.everyone("weights"), got, math.nan).to(world.device)
        expected = torch.where(trip.ids >= 0, trip.weights, 0)
        assert_same(rig.ep.combine_weights(values, got.handle), expected, "values")


def test_order_of_sums(world):
    """In float32 no later rounding hides a sum that was taken in another order, or fused."""
    rig = Rig(world, dtype=torch.float32, top_k=8, num_experts=4 * world.size, hidden=36)
    for mode in ("grouped", "plain", "batched-decode"):
        for routing in ("uniform", "duplicates"):
            trip = Trip(rig, 4, routing=routing, **MODES[mode])
            got = trip.run()
            trip.check_combine(trip.combine(got, bias=trip.bias), bias=True)
