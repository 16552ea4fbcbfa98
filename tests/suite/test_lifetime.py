"""Executors come and go, side by side and on parts of the world."""

import copy
import gc
import os
import pickle
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from hybrid_ep import ConfigError, Executor
from hybrid_ep.backend.cuda import placements as placements_module
from hybrid_ep.executor import sequencer
from hybrid_ep.runtime import dropped
from tests.suite.trip import Rig, Trip
from tests.unit.executor_cases import assert_in_step, batch, echoed, leaves


def cycle(world):
    rig = Rig(world, fresh=True)
    trip = Trip(rig, 1, 2)
    trip.x = rig.ep.dispatch_buffer(2).copy_(trip.x)
    trip.run()
    rig.ep.close()
    rig.ep.close()


def holdings(world):
    """Descriptors, and the memory in use on the GPU that all ranks share."""
    gc.collect()
    if world.bed.cuda:
        torch.cuda.empty_cache()
    world.gather(None)
    free, total = torch.cuda.mem_get_info() if world.bed.cuda else (0, 0)
    descriptors = len(os.listdir("/dev/fd"))
    world.gather(None)
    return descriptors, total - free


def create_and_close(world, cycles):
    cycle(world)
    descriptors, memory = holdings(world)
    for _ in range(cycles):
        cycle(world)
    descriptors_now, memory_now = holdings(world)
    assert descriptors_now <= descriptors
    # The smallest known leak is that of an unloaded module: 0.5 MiB on each rank, in every cycle.
    assert memory_now - memory < cycles * 2**19


def test_closing_frees_everything(ranks, pytestconfig):
    ranks.run(create_and_close, pytestconfig.getoption("cycles"))


def test_two_executors_side_by_side(world):
    rigs = Rig(world), Rig(world, hidden=16, max_tokens=600, decode_tokens=70)
    trips = [Trip(rig, 1, 5, low_latency=decode) for decode in (False, True) for rig in rigs]
    started = [trip.dispatch(start=True) for trip in trips[2:]]
    gots = [trip.dispatch() for trip in trips[:2]] + [sending.wait() for sending in started]
    for trip, got in zip(trips, gots, strict=True):
        trip.check_dispatch(got)
        trip.check_combine(trip.combine(got))


@pytest.mark.only(when=lambda bed: bed.has_kernels and bed.nodes > 1)
def test_a_backend_with_rails_serves_one_node(world):
    rig = Rig(world, fresh=True, topology=world.topology(nodes=1, ranks_per_node=world.size))
    rig.nodes = [list(range(world.size))]
    rig.round_trips(modes=("grouped", "batched-decode"))


@pytest.mark.only(when=lambda bed: bed.has_kernels)
def test_placements_that_pass_are_freed(world):
    rig = Rig(world, fresh=True)
    prepared, placements = rig.ep._calls.sequencer.prepared, rig.ep._backend._runtime.placements
    with mock.patch.object(placements_module, "_ALWAYS_KEPT", 1):
        Trip(rig, 0, 2).run()
        trip = Trip(rig, 1, low_latency=True, placement=rig.owners[::-1])
        sending = trip.dispatch(start=True)
        prepared.clear()  # As if many other placements had come since.
        assert len(placements._tables) == 2
        trip.check_dispatch(sending.wait())
        del sending
        gc.collect()
        assert len(placements._tables) == 1
        trip.run()


@pytest.mark.only(when=lambda bed: bed.size > 1 and not bed.one_world)
@pytest.mark.parametrize("part", [slice(1, None), slice(None, -1), slice(None, None, 2)], ids=str)
def test_a_subgroup_needs_no_other_rank(world, part):
    """Without its first or last rank, a cluster's nodes are uneven."""
    members = list(range(world.size))[part]
    group = dist.new_group(members)
    if world.rank in members:
        rig = Rig(world, fresh=True, members=members, group=group)
        rig.round_trips()
        rig.ep.close()
    world.gather(None)
    if world.rank in members:
        dist.destroy_process_group(group)


def unmanaged(world, **overrides):
    """An executor that the harness neither keeps nor closes."""
    return Executor(topology=world.topology(), **world.defaults | overrides)


def monitors():
    return sum(thread.name == "hybrid_ep monitor" for thread in threading.enumerate())


@pytest.mark.parametrize("masking", [False, True])
def test_a_dropped_executor_is_freed_on_each_rank_alone(world, masking):
    before, ep = monitors(), unmanaged(world, masking=masking)
    x, ids, _ = batch(world, ep)
    (x,) = leaves(x)
    got, backend = ep.dispatch(x, ids), weakref.ref(ep._backend)
    out = ep.combine(got.x, got.handle)
    del ep, got
    out.sum().backward()  # The autograd graph has kept it.
    assert torch.equal(x.grad, echoed(torch.ones_like(x), ids, 1))
    assert monitors() == before + 1
    for rank in range(world.size):
        if rank == world.rank:
            del out
            assert monitors() == before
        world.gather(None)
    gc.collect()
    assert backend() is None


@pytest.mark.only(when=lambda bed: bed.nodes == 1)
def test_no_executor_is_freed_during_a_capture_or_on_another_thread(world):
    before, held = monitors(), [unmanaged(world), unmanaged(world)]
    with mock.patch.object(dropped, "capturing", return_value=True):
        held.pop()
    thread = threading.Thread(target=held.pop)
    thread.start()
    thread.join()
    assert monitors() == before + 2
    unmanaged(world).close()
    assert monitors() == before


@pytest.mark.only(when=lambda bed: bed.nodes == 1 and not bed.cuda)
def test_a_capture_keeps_its_executor_and_the_routings_from_before_it(world):
    """Which are kept. test_graphs.py replays real graphs."""
    ep = unmanaged(world)
    x, ids, _ = batch(world, ep)
    eager = ep.dispatch(x, ids, low_latency=True)
    with (
        mock.patch.multiple(ep._calls.sequencer, _on_gpu=True, capturing=lambda: True),
        mock.patch.object(sequencer, "raw_stream", return_value=7),
    ):
        inner = ep.dispatch(x, ids, low_latency=True)
        for got in (eager, inner):
            ep.combine(got.x, got.handle)
    memory = [weakref.ref(got.handle._route.routing.counts) for got in (eager, inner)]
    kept = weakref.ref(ep._calls.sequencer)
    del ep, eager, inner, got
    gc.collect()
    assert [reference() is not None for reference in memory] == [True, False]
    kept().close()
    assert memory[0]() is None and kept() is None


@pytest.mark.only(when=lambda bed: not bed.has_kernels and bed.size > 1)
def test_no_rank_closes_while_another_connects(world):
    """Gloo's constructor may return on one rank while a peer's is still at work."""
    connect, store = dist.ProcessGroupGloo, dist.group.WORLD.get_group_store()

    def slowly(*arguments):
        group = connect(*arguments)
        if world.rank == 0:
            time.sleep(0.3)
            store.set(key, "")
        return group

    key = world.gather(f"connected/{time.time_ns()}")[0]
    with mock.patch.object(dist, "ProcessGroupGloo", slowly), unmanaged(world):
        assert store.check([key])


def test_pickling_names_the_way(world):
    model = torch.nn.Module()
    model.ep = ep = world.shared()
    with pytest.raises(TypeError, match=r"Executor .* state_dict\(\)"):
        pickle.dumps(model)
    assert copy.deepcopy(model).ep is copy.copy(ep) is ep


@pytest.mark.only(when=lambda bed: bed.size == 4 and not bed.one_world)
def test_a_device_mesh_is_a_group(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    with pytest.raises(ConfigError, match=r"2 dimensions.*mesh\['ep'\]"):
        world.executor(group=mesh)
    ep = world.executor(group=mesh["ep"])
    assert (ep.rank, ep.ranks) == (world.rank % 2, 2)
    assert_in_step(world, ep)
