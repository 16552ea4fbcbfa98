"""The layer in waves. `--rounds` sets the length of its soak."""

import os
import random
import signal
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hybrid_ep import CapacityError, InputError, PeerError
from hybrid_ep.analysis.layer import Schedule
from hybrid_ep.executor.side import SideStream
from hybrid_ep.nn import local, overlap
from hybrid_ep.plan.waves import MOST_WAVES
from tests.nn.dense import GPT_OSS, Problem
from tests.nn.test_layer import MISTAKES, fails_on_rank_0, one_bed, room, same_bits
from tests.suite.test_soak import pause, random_delay

ROUNDS_PER_LOOK = 64


@pytest.mark.parametrize(("waves", "routing"), [(2, "one_expert"), (MOST_WAVES, "sparse")])
def test_only_the_matrices_gradients_depend_on_the_waves(world, waves, routing):
    ep = world.shared()
    problem = Problem(ep, routing=routing, tokens=[48, 0, 3], gate=GPT_OSS, bias=True)
    found, fixed = problem.run(waves=waves), problem.run(waves=waves, max_rows=room(ep))
    if ep.device.type == "cuda":  # On a CPU, torch's last bits depend on a tensor's number of rows.
        assert same_bits(found, fixed)
        assert same_bits(found[:4], problem.step(waves=1)[:4])


@one_bed
@pytest.mark.parametrize("wanted", [0, 2, 3, 6])
def test_one_gradient_alone(world, wanted):
    problem = Problem(world.shared(), bias=True)
    inputs = [t.requires_grad_(place == wanted) for place, t in enumerate(problem.inputs())]
    found = problem.step(inputs=inputs, waves=3)
    assert [grad is not None for grad in found[1:]] == [place == wanted for place in range(7)]
    problem.check(found)


@one_bed
def test_spares_checkpointing_and_compiling(world):
    problem = Problem(world.executor(), routing="skewed", bias=True)
    layer = partial(problem.layer, waves=3, spare_experts=1)
    found = problem.run(layer=layer)
    for reentrant in (False, True):
        assert same_bits(found, problem.step(partial(checkpoint, layer, use_reentrant=reentrant)))
    torch.compiler.reset()
    fixed = partial(problem.layer, waves=3, max_rows=room(problem.ep))
    problem.run(layer=torch.compile(fixed, backend="aot_eager"))


@one_bed
def test_what_waves_do_not_take(world):
    problem = Problem(world.shared(), tokens=[8])
    for options in ({"waves": 0}, {"waves": MOST_WAVES + 1}, {"waves": 2, "low_latency": True}):
        with pytest.raises(InputError, match="waves="):
            problem.step(**options)
    with pytest.raises(CapacityError, match="x has 49 tokens"):
        Problem(problem.ep, tokens=[49]).step(waves=2)
    problem.run()


@pytest.mark.only(when=lambda bed: bed.has_kernels)
def test_a_rank_with_wrong_matrices_refuses_as_many_waves_as_the_planner_gives_its_peers(world):
    def schedule(traffic, topology, inner, sms, waves):
        return Schedule(3 if inner == problem.inner else 1, 1, 0, 0, 0, 0)

    problem = Problem(world.shared(), tokens=[30, 8])
    with (
        mock.patch.object(overlap, "schedule", schedule),
        mock.patch.object(overlap, "_PLANNERS", {}),
        mock.patch.object(overlap, "is_fast", return_value=True),
    ):
        before = problem.ep._calls.sequencer.count
        problem.run()
        assert problem.ep._calls.sequencer.count - before == 12
        narrow = (4, lambda down: down[..., :5], "gate_up has shape")
        for place, spoil, message in (MISTAKES["transposed"], narrow):
            inputs = problem.inputs()
            inputs[place] = inputs[place] if world.rank else spoil(inputs[place])
            message = None if place == 3 else message
            fails_on_rank_0(world, partial(problem.layer, *inputs), InputError, message)
        problem.run()


@pytest.mark.parametrize("backward", [False, True])
def test_a_gemm_that_fails_in_a_later_wave_leaves_nobody_waiting(world, backward):
    owner, name = (local.Backward, "add") if backward else (local, "forward")
    problem, original, calls = Problem(world.shared(), tokens=[9]), getattr(owner, name), []

    def second_fails(*arguments):
        calls.append(None)
        if len(calls) == 2 and world.rank == 0:
            raise torch.OutOfMemoryError("no room")
        return original(*arguments)

    step = problem.step if backward else partial(problem.layer, *problem.inputs())
    with mock.patch.object(owner, name, second_fails):
        fails_on_rank_0(world, partial(step, waves=3), torch.OutOfMemoryError, "no room")
    problem.run(waves=3)


@pytest.mark.only(when=lambda bed: bed.has_kernels and bed.size > 1)
def test_a_peer_that_stalls_while_a_gemm_waits_for_its_wave(world):
    ep = world.executor(timeout=2)
    problem, stalled = Problem(ep, tokens=[9]), ep.ranks - 1
    problem.run(waves=2)
    inputs, options = problem.inputs(), {"max_rows": room(ep)}
    world.gather(None)
    if ep.rank == stalled:  # It takes part in the first wave's dispatch alone.
        ep.dispatch(*(t.detach() for t in inputs[:3]), **options)
    else:
        with pytest.raises(PeerError) as caught:
            problem.layer(*inputs, waves=2, **options)
            ep.check()
        assert stalled in caught.value.ranks
    world.gather(None)


def lose_a_rank(world, victim, backward):
    """The victim dies at its first GEMM of a pass, with the second wave yet to travel."""
    Problem(world.executor(), tokens=[9]).run(waves=2)  # Whatever is slow the first time is done.
    problem = Problem(world.executor(timeout=3), tokens=[9])
    if world.rank == victim:
        owner, name = (local.Backward, "add") if backward else (local, "forward")
        setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(PeerError) as caught:
        problem.step(waves=2)
        problem.ep.check()
    assert caught.value.ranks == [victim], caught.value


@pytest.mark.beds("torch:2x2", "emulated:1x3")
@pytest.mark.parametrize("backward", [False, True])
def test_a_peer_that_dies_between_waves(ranks, backward):
    ranks.start(lose_a_rank, 2, backward)
    ranks.results(lost=[2])


@pytest.mark.only(when=lambda bed: bed.cuda and bed.has_kernels)
def test_waves_in_a_cuda_graph(world):
    ep = world.executor()
    options = {"max_rows": room(ep), "waves": 3}
    first, second = (Problem(ep, tokens=[30], seed=seed) for seed in (0, 1))
    first.run(**options)
    inputs, grad = first.inputs(), second.batches[ep.rank][3].to(ep.device, ep.dtype)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = first.layer(*inputs, **options)
        grads = torch.autograd.grad(out, [inputs[place] for place in (0, 2, 3, 4)], grad)
    for static, new in zip(inputs[:5], second.inputs(), strict=False):
        static.detach().copy_(new.detach())
    graph.replay()
    second.check([out.detach(), grads[0], None, *grads[1:]])
    ep.check()


def soak(world, rounds):
    """Steps in a random order, each of which must repeat the bits of a checked one.

    Each rank holds up its own stream or the side stream at random, wherever the two meet.
    """
    ep, shared, own = world.executor(), random.Random(0), random.Random(world.rank)
    routings, cases = ("uniform", "skewed", "sparse", "one_expert"), []
    for seed, routing in enumerate(routings[: max(2, rounds // 8)]):
        problem, options = Problem(ep, routing=routing, seed=seed), {"waves": MOST_WAVES - seed}
        options["max_rows"] = room(ep) if seed % 2 else None
        options["spare_experts"] = 2 * (routing in ("skewed", "sparse"))
        grad = problem.batches[ep.rank][3].to(ep.device, ep.dtype)
        wanted = [t for t in problem.run(**options) if t is not None]
        cases.append((partial(problem.layer, **options), problem.inputs(), grad, wanted))

    def delayed(method):
        def call(side, *arguments):
            pause(ep.device, 20 * random_delay(own, ep.ranks))
            if ep.device.type == "cuda":
                with torch.cuda.stream(side._stream):
                    pause(ep.device, 20 * random_delay(own, ep.ranks))
            return method(side, *arguments)

        return call

    wrong = torch.zeros((), dtype=torch.int64, device=ep.device)
    delays = {name: delayed(getattr(SideStream, name)) for name in ("mark", "after", "join")}
    with mock.patch.multiple(SideStream, **delays):
        for number in range(1, rounds + 1):
            layer, inputs, grad, wanted = shared.choice(cases)
            out = layer(inputs[0].clone(), *inputs[1:])
            grads = torch.autograd.grad(out, [inputs[place] for place in (0, 2, 3, 4)], grad)
            for found, right in zip((out.detach(), *grads), wanted, strict=True):
                wrong += (found != right).sum()
                found.fill_(torch.nan)  # The next step may get this memory.
            if number % ROUNDS_PER_LOOK == 0 or number == rounds:
                ep.check()
                assert wrong == 0, f"by round {number}"


@pytest.mark.only(when=lambda bed: bed.has_kernels)
def test_every_step_of_a_long_run_is_right(ranks, pytestconfig):
    ranks.run(soak, pytestconfig.getoption("rounds") // 4)
