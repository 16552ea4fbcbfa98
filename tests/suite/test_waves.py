"""A round trip in waves gives what one dispatch and one combine do."""

from contextlib import suppress

import numpy as np
import pytest
import torch

from hybrid_ep import Error, InputError, PeerError, Pending
from tests.suite.trip import Rig, Trip


def experts(got):
    """Each multiplies its rows by its own number, from 1."""
    rows = torch.arange(len(got.x), dtype=torch.int32, device=got.x.device)
    return got.x * torch.bucketize(rows, got.offsets, right=True)[:, None].to(got.x.dtype)


def at_once(ep, *tokens, **options):
    got = ep.dispatch(*tokens, **options)
    return ep.combine(experts(got), got.handle, weights=got.weights)


def in_waves(ep, *tokens, between=lambda: None, **options):
    pending = ep.start_waves(*tokens, **options)
    assert isinstance(pending, Pending)
    for got in pending:
        between()
        pending.combine(experts(got), weights=got.weights)
    return pending.wait()


@pytest.mark.parametrize(("waves", "fixed"), [(1, False), (2, True), (4, False)])
def test_the_same_bits_as_one_call(world, waves, fixed):
    rig = Rig(world)
    trip = Trip(rig, waves, tokens=[rig.max_tokens, *[3, 0, 17] * rig.size][: rig.size])
    tokens = (trip.x, trip.ids, trip.weights)
    options = {"align": 4, "max_rows": 4 * rig.size * rig.max_tokens} if fixed else {}
    wanted = at_once(rig.ep, *tokens, **options)
    with torch.no_grad():
        out = in_waves(rig.ep, *tokens, waves=waves, between=lambda: rig.delay(-1, 2e-3), **options)
    assert out.equal(wanted)
    rig.ep.check()


@pytest.mark.only(when=lambda bed: not bed.has_kernels)
def test_rows_and_sums_that_are_cast(world):
    rig = Rig(world)
    ep, trip = rig.ep, Trip(rig, 6)

    def unscaled(got):
        return got.x.to(ep.dtype) * got.scales[:, :1].to(ep.dtype)

    got = ep.dispatch(trip.x, trip.ids, quantize="fp8")
    wanted = ep.combine(unscaled(got), got.handle, quantize="fp8")
    pending = ep.start_waves(trip.x, trip.ids, waves=2, quantize="fp8")
    for got in pending:
        pending.combine(unscaled(got), quantize="fp8")
    assert pending.wait().equal(wanted)


def test_gradients(world):
    rig, found = Rig(world), []
    trip = Trip(rig, 5)
    for layer in (at_once, in_waves):
        x, weights = trip.x.clone().requires_grad_(), trip.weights.clone().requires_grad_()
        out = layer(rig.ep, x, trip.ids, weights)
        found.append([out, *torch.autograd.grad(out, (x, weights), trip.bias)])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("mistake", ["ids", "y", "unanswered", "unasked"])
def test_a_mistake_is_named_and_keeps_the_ranks_in_step(world, mistake):
    rig = Rig(world)
    trip, wrong = Trip(rig, 2, tokens=8), mistake if rig.rank == 0 else None
    message = {
        "ids": r"topk_ids has shape \[9, 3\], but must be \[8,",
        "y": "y has dtype torch.float64",
        "unanswered": "1 of the waves have had no combine",
        "unasked": "no wave awaits an answer",
    }.get(wrong)
    with pytest.raises(InputError if wrong else PeerError, match=message):
        ids = torch.cat([trip.ids, trip.ids[:1]]) if wrong == "ids" else trip.ids
        pending = rig.ep.start_waves(trip.x, ids, waves=2)
        for wave, got in enumerate(pending):
            if not (wrong == "unanswered" and wave):
                pending.combine(got.x.double() if wrong == "y" else got.x)
            if wrong == "unasked":
                pending.combine(got.x)
        pending.wait()
        rig.ep.check()
    with suppress(Error):
        rig.ep.check()
    Trip(rig, 3).run()


@pytest.mark.only(when=lambda bed: not bed.has_kernels)
def test_what_waves_do_not_take(world):
    rig = Rig(world)
    ep, trip = rig.ep, Trip(rig, 1, tokens=4)
    for options in ({"waves": 0}, {"waves": 2.0}, {"low_latency": True}):
        with pytest.raises(InputError, match=next(iter(options))):
            ep.start_waves(trip.x, trip.ids, **options)
    with pytest.raises(InputError, match="handle="):
        ep.start_waves(trip.x, handle=trip.dispatch().handle)
    with pytest.raises(InputError, match="dispatch_buffer"):
        ep.start_waves(ep.dispatch_buffer(4), trip.ids)
    trip.run()


@pytest.mark.only(when=lambda bed: not bed.has_kernels)
def test_a_recording_has_the_whole_batch(world, tmp_path):
    rig = Rig(world)
    trip = Trip(rig, 1, tokens=12)
    with rig.ep.record_routing(tmp_path / "ids.npz"):
        in_waves(rig.ep, trip.x, trip.ids)
    recorded = np.load(tmp_path / "ids.npz")["topk_ids"]
    assert recorded[:, rig.rank].tolist() == [trip.ids.tolist()]


@pytest.mark.only(when=lambda bed: bed.cuda and bed.has_kernels)
def test_the_next_wave_travels_while_this_one_is_computed(world):
    """The caller's stream is held up from the first wave on, and the last still lands."""
    rig = Rig(world)
    trip = Trip(rig, 1)
    wanted = in_waves(rig.ep, trip.x, trip.ids)  # Loading a kernel would wait for the device.
    torch.cuda._sleep(1)
    pending, computed = rig.ep.start_waves(trip.x, trip.ids), torch.cuda.Event()
    for wave, got in enumerate(pending):  # The host waits for each one's counts.
        if wave == 0:
            torch.cuda._sleep(10**9)
            computed.record()
        assert not computed.query()
        pending.combine(experts(got))
    assert pending.wait().equal(wanted)
