"""Started calls, mixed protocols and ranks that drift apart."""

from unittest import mock

import pytest
import torch

from hybrid_ep import InputError
from tests.suite.schedule import interleave
from tests.suite.trip import MODES, Rig, Trip


@pytest.mark.parametrize("modes", [("grouped", "plain-fixed"), ("batched-decode", "plain-decode")])
def test_two_micro_batches(world, modes):
    rig = Rig(world)
    for slow in (0, -1):
        a, b = (Trip(rig, seed, **MODES[mode]) for seed, mode in enumerate(modes))
        sending_a = a.dispatch(start=True)
        rig.delay(slow)
        sending_b = b.dispatch(start=True)
        got_a = sending_a.wait()
        returning_a = a.combine(got_a, start=True)
        rig.delay(slow)
        got_b = sending_b.wait()
        returning_b = b.combine(got_b, start=True)
        out_b, out_a = returning_b.wait(), returning_a.wait()
        for trip, got, out in ((a, got_a, out_a), (b, got_b, out_b)):
            trip.check_dispatch(got)
            trip.check_combine(out)


def test_whole_calls_pass_started_ones(world):
    rig = Rig(world)
    trips = [Trip(rig, seed, low_latency=True) for seed in range(rig.in_flight)]
    started = [trip.dispatch(start=True) for trip in trips]
    rig.round_trips(modes=("batched-decode", "grouped", "plain-decode"))
    for trip, sending in zip(trips, started, strict=True):
        trip.check_dispatch(sending.wait())


@pytest.mark.only(when=lambda bed: bed.has_kernels)
def test_a_replay_over_an_unfinished_call_is_an_error(world):
    """A replay is a graph's launches over again, so this needs no graph."""
    rig = Rig(world, fresh=True)
    replayed, eager = (Trip(rig, seed, 4, low_latency=True) for seed in (1, 2))
    queue = rig.ep._backend._runtime.decode[0]
    with mock.patch.object(queue, "dispatch", wraps=queue.dispatch) as kernel:
        started = replayed.dispatch(start=True)
        rig.delay(0, 0.1)  # The others must not send over what it has yet to read.
        got = started.wait()
    launches = list(kernel.call_args_list)
    pending = eager.dispatch(start=True)
    got.x.zero_()
    for launch in launches:
        queue.dispatch(*launch.args)
    lost = pending.wait()
    with pytest.raises(InputError, match="replayed"):
        rig.ep.check()
    assert not lost.counts.any()
    replayed.check_dispatch(got)
    eager.check_dispatch(eager.dispatch(start=True).wait())
    rig.ep.check()


@pytest.mark.only(when=lambda bed: bed.has_kernels)
def test_calls_that_do_not_fit_together_take_turns(world):
    gpu_type = type(Rig(world).ep._backend._gpu)
    with mock.patch.object(gpu_type, "sms", mock.PropertyMock(return_value=3), create=True):
        rig = Rig(world, fresh=True)
    normal = Trip(rig, 1)
    with mock.patch.object(gpu_type, "fork", side_effect=AssertionError("it left the stream")):
        sending = normal.dispatch(start=True)
    Trip(rig, 2, low_latency=True).run()
    normal.check_dispatch(sending.wait())


@pytest.mark.parametrize("seed", range(4))
def test_any_interleaving(world, seed):
    rig = Rig(world)
    trips = [Trip(rig, seed + step, **MODES[mode]) for step, mode in enumerate(MODES)]
    trips += [Trip(rig, seed, quantize="fp8", low_latency=decode) for decode in (False, True)]
    interleave(rig, trips, seed)


@pytest.mark.parametrize("mode", ["grouped-fixed", "grouped-decode"])
def test_a_fast_rank_does_not_overwrite_a_slow_one(world, mode):
    """Small FP8 calls and large ones alternate, in case a region moves with the size."""
    rig = Rig(world)
    small = {"tokens": [1] + [0] * (world.size - 1), "quantize": "fp8"}
    trips = [Trip(rig, seed, **(small if seed % 3 else {}), **MODES[mode]) for seed in range(9)]
    gots = []
    for step, trip in enumerate(trips):
        rig.delay(step // 3, 0.003)
        gots.append(trip.dispatch())
    answers = [trip.answers(got) for trip, got in zip(trips, gots, strict=True)]
    outs = []
    for step, (got, y) in enumerate(zip(gots, answers, strict=True)):
        rig.delay(step // 3, 0.003)
        outs.append(rig.ep.combine(y, got.handle))
    for trip, got, out in zip(trips, gots, outs, strict=True):
        trip.check_dispatch(got)
        trip.check_combine(out)


@pytest.mark.only(when=lambda bed: bed.cuda)
@pytest.mark.parametrize("mode", ["grouped-fixed", "grouped-decode"])
def test_arguments_outlive_their_kernels(world, mode):
    rig = Rig(world)
    trip = Trip(rig, 1, **MODES[mode])
    y = trip.answers(trip.dispatch())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        rig.delay(0, 0.05)
        sending = rig.ep.start_dispatch(trip.x.clone(), trip.ids.clone(), **trip.options)
        scribbles = [torch.full_like(tensor, 1) for tensor in (trip.x, trip.ids) * 4]
        got = sending.wait()
        x, returning = got.x, rig.ep.start_combine(y.clone(), got.handle)
        del got, sending
        scribbles += [torch.full_like(tensor, 1) for tensor in (y, trip.ids) * 4]
        trip.check_combine(returning.wait())
        trip.check_rows(x, trip.oracle.everyone("x"))
