"""Replica experts: the plan by itself, and the layer with spare slots against a dense one."""

import random
import re
from contextlib import nullcontext, suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from hybrid_ep import ConfigError, Error, InputError, PeerError
from hybrid_ep.analysis.recording import read_routing
from hybrid_ep.nn import Experts, ReplicaPlan
from hybrid_ep.nn.replicas import Spares, packing, routing
from hybrid_ep.nn.replicas.balance import Balance
from hybrid_ep.nn.replicas.routing import Counts, DeviceRouter, Router
from hybrid_ep.nn.sharding import local_of
from hybrid_ep.plan import Cluster, Placement
from hybrid_ep.plan.replicas import EMPTY, most_lent, plan_replicas
from tests.nn.dense import GPT_OSS, Problem
from tests.nn.test_kernels import compiled_for_hopper, interpreted, problem_of
from tests.nn.test_layer import one_bed, room, same_bits

NODE = Cluster((8,))


def loads(totals, owners, plan, ranks):
    load = np.bincount(owners, totals, ranks)
    for slot, (expert, _, rows) in enumerate(plan):
        load[owners[expert]] -= rows
        load[slot * ranks // len(plan)] += rows
    return load


def skew(totals, spares, cluster=NODE):
    owners = Placement.contiguous(len(totals), cluster.ranks).owners
    load = loads(totals, owners, plan_replicas(totals, owners, cluster, spares), cluster.ranks)
    return load.max() / load.mean()


def recorded():
    return [np.bincount(layer.flatten(), minlength=32).tolist() for layer in read_routing().ids]


def test_recorded_layers_come_close_to_the_mean():
    assert len(recorded()) == 4
    for totals in recorded():
        assert max(skew(totals, spares) for spares in (1, 2, 4)) <= 1.05


def test_one_hot_expert_spreads_over_its_domain_with_one_slot():
    assert skew([0] * 31 + [8000], 1) == 1
    assert skew([0] * 31 + [8000], 1, Cluster((4, 4))) == 2


def test_balanced_routing_moves_nothing():
    totals = np.random.default_rng(0).multinomial(8 * 4096 * 8, [1 / 128] * 128).tolist()
    assert set(plan_replicas(totals, Placement.contiguous(128, 8).owners, NODE, 4)) == {EMPTY}


def situation(seed):
    draw = random.Random(seed)
    cluster = Cluster(tuple(draw.randint(1, 5) for _ in range(draw.randint(1, 3))))
    owners = [draw.randrange(cluster.ranks) for _ in range(draw.randint(1, 40))]
    power = draw.choice([0, 1, 8])
    return [int(300 * draw.random() ** power) for _ in owners], owners, cluster, draw.randint(1, 3)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 2**32))
def test_any_plan_is_sound(seed):
    totals, owners, cluster, spares = situation(seed)
    plan = plan_replicas(totals, owners, cluster, spares)
    assert loads(totals, owners, plan, cluster.ranks).max() <= np.bincount(owners, totals).max()
    taken = [(e, row) for e, start, rows in plan for row in range(start, start + rows)]
    assert len(set(taken)) == len(taken) and all(0 <= row < totals[e] for e, row in taken)
    for rank in range(cluster.ranks):
        own = plan[rank * spares :][:spares]
        assert own == sorted(own, key=EMPTY.__eq__), "slots are filled in order"
        lenders = {owners[replica.expert] for replica in own if replica != EMPTY}
        assert lenders <= set(cluster.nodes[cluster.node_of[rank]]) - {rank}
        assert len({e for e, _, rows in plan if rows and owners[e] == rank}) <= most_lent(spares)


def routed(kind, ids, owners, rank, cluster, spares, device, senders):
    """What a rank makes of the `ids` of the ranks whose counts arrive."""
    router = kind(owners, rank, cluster, spares, device)
    totals = torch.zeros(cluster.ranks, len(owners) + 3, dtype=torch.int32, device=device)
    totals[:, : len(owners)] = torch.stack(
        [own[(own >= 0) & (own < len(owners))].bincount(minlength=len(owners)) for own in ids]
    )
    own, computed = ids[rank].to(device), torch.zeros(len(owners), dtype=torch.int64, device=device)
    counted = router.count(own, totals[rank].zero_())
    totals[:, len(owners)] = torch.arange(cluster.ranks)
    arrived = torch.cat([totals[senders], totals])
    tables = router.plan(Counts(arrived, totals.new_tensor([len(senders)]), 1), computed)
    return [t.tolist() for t in (totals, *tables, computed, router.reroute(own, counted, tables))]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_route_as_the_host_does(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(routing, "_BLOCK_IDS", 256)
    owners = list(Placement.contiguous(32, 8).owners)
    cases = [(torch.tensor(layer).long(), owners, NODE, 4) for layer in read_routing().ids[1:3]]
    for seed in range(2 if device == "cuda" else 12):
        totals, owners, cluster, spares = situation(seed)
        odds = torch.tensor([20.0, *totals, 5])  # Of -1, of each expert, and of an id too large.
        seeded = torch.Generator().manual_seed(seed)
        sizes = [300 * (seed != rank) for rank in range(cluster.ranks)]
        ids = [odds.multinomial(301, True, generator=seeded)[:size].int() - 1 for size in sizes]
        cases.append(([own.view(-1, 3) for own in ids], owners, cluster, spares))
    for number, (ids, owners, cluster, spares) in enumerate(cases):
        everyone = list(range(cluster.ranks))
        some = everyone[:: 1 + number % 3] * (number != 3)
        for rank, arrived in ((number % cluster.ranks, everyone), (0, some)):
            given = (ids, owners, rank, cluster, spares)
            with interpreted() if device == "cpu" else nullcontext():
                found = routed(DeviceRouter, *given, torch.device(device), arrived)
            assert found == routed(Router, *given, torch.device("cpu"), arrived)


def test_the_kernels_compile_for_hopper(monkeypatch):
    monkeypatch.setattr(routing, "has_kernels", lambda _: True)
    owners, ids = list(Placement.contiguous(128, 8).owners), torch.zeros(8, 64, 8).long()
    with compiled_for_hopper() as built:
        routed(DeviceRouter, ids, owners, 0, NODE, 4, torch.device("cpu"), [0])
        packing.add(torch.empty(2, 8192), torch.zeros(1).int(), torch.empty(1, 8192))
    assert set(built) == {"count", "plan", "reroute", "move"}
    assert not any(re.search(r"\b(atom|red)\.\S*f(16|32)", k.asm["ptx"]) for k in built.values())


@pytest.mark.parametrize("spares", [1, 3])
def test_any_skew_gives_the_dense_result(world, spares):
    """The beds vary the topology."""
    ep, draw = world.executor(), random.Random(spares)
    for seed in range(6):
        placement = [draw.randrange(ep.ranks) for _ in ep.placement] if seed % 2 else None
        problem = Problem(
            *(ep, 24, [draw.choice([0, 5, 8]) * (1 + 5 * (seed < 4)) for _ in range(ep.ranks)]),
            *(draw.choice(["uniform", "sparse", "one_expert", "skewed"]), GPT_OSS, True),
            *(seed == 1, placement, None, seed),
        )
        options = [{}, {"max_rows": room(ep)}, {"low_latency": True}][seed // 2]
        if options.get("low_latency") and problem.routing == "one_expert":
            options = {}  # Its room is for distinct ids.
        found = problem.run(spare_experts=spares, **options)
        with pytest.MonkeyPatch.context() as patch:
            if ep.rank % 2:  # As on a GPU whose host has not yet seen the plan.
                patch.setattr(Balance, "_known", lambda _: None)
            assert same_bits(found, problem.step(spare_experts=spares, **options))
    ep.check()


@pytest.mark.beds("torch:1x4:cpu")
@pytest.mark.parametrize("seed", range(4))
def test_any_topology_gives_the_dense_result(world, seed):
    draw, size = random.Random(seed), (4, 3, 2, 1)[seed]
    topology = world.topology(nodes=-(-world.size // size), ranks_per_node=size)
    ep = world.executor(topology=topology, num_experts=draw.randint(4, 12))
    spares = draw.randint(1, 4)
    for routing_kind in ("skewed", "one_expert"):
        Problem(ep, routing=routing_kind, seed=seed).run(spare_experts=spares)


@pytest.mark.beds("torch:1x2:cpu")
@pytest.mark.parametrize("shape", ["gpt_oss", "odd"])
def test_the_fast_path_reads_slots_where_they_lie(world, shape):
    """The rank that borrows has experts of its own too."""
    problem = problem_of(
        world, shape, torch.float16, [40], routing="skewed", placement=[0] * 4 + [1]
    )
    with interpreted(), mock.patch.object(routing, "has_kernels", lambda _: True):
        problem.run(sms=3, spare_experts=2)
    assert world.gather(problem.ep.stats()["expert_rows"])[1][:4] != [0] * 4


def test_balanced_routing_moves_no_weights(world):
    ep = world.executor(num_experts=3 * world.size)
    problem = Problem(ep, tokens=[4 * ep.ranks])
    for _, ids, _, _ in problem.batches:
        ids.copy_(torch.arange(ids.numel()).view_as(ids) % ep.num_experts)
    assert same_bits(problem.run(spare_experts=2), problem.step())
    carried = Spares.made(ep).courier.ep.stats()
    assert sum(carried["expert_rows"]) == ep.ranks, "a row of counts from each rank, and no more"


@pytest.mark.only(when=lambda bed: bed.size > 2)
def test_a_masked_rank_neither_lends_nor_borrows(world):
    ep, gone = world.executor(masking=True), 1
    problem = Problem(ep, routing="skewed")
    ep.set_mask([gone])
    with pytest.raises(InputError, match="needs every rank"):
        problem.step(spare_experts=2)
    ep.set_mask()
    problem.run(spare_experts=2)
    ep.set_mask([gone])
    if ep.rank != gone:
        lesser = Problem(ep, routing="skewed", tokens=[48 * (r != gone) for r in range(ep.ranks)])
        inputs = lesser.inputs()
        for _, ids, _, _ in lesser.batches:
            ids[torch.tensor(ep.placement)[ids] == gone] = -1
        lesser.run(inputs=inputs, spare_experts=2)
    ep.set_mask()
    problem.run(spare_experts=2)


@pytest.mark.only(when=lambda bed: bed.has_kernels and bed.size > 2)
def test_a_rank_that_stalls_is_masked_once(world):
    world.executor(masking=True)  # Whatever is slow the first time is done.
    ep, stalled = world.executor(timeout=2, masking=True), 0
    problem = Problem(ep, routing="one_expert", tokens=[0, *[20] * ep.ranks])
    problem.run(spare_experts=1)
    world.gather(None)
    if ep.rank != stalled:
        with pytest.raises(PeerError, match=r"The mask is now \[0\]"):
            problem.layer(*problem.inputs(), spare_experts=1)
        problem.run(spare_experts=1)
        ep.check()
    world.gather(None)


def test_a_recording_has_the_callers_ids(world, tmp_path):
    ep, path = world.executor(), world.gather(tmp_path / "routing.npz")[0]
    problem = Problem(ep, routing="one_expert", tokens=[9])
    problem.run(spare_experts=1)
    with ep.record_routing(path):
        problem.run(spare_experts=1)
        problem.run()
    assert np.load(path)["topk_ids"].tolist() == [[b[1].tolist() for b in problem.batches]] * 2


@pytest.mark.parametrize("grad_dtype", [None, torch.float32], ids=str)
def test_a_caller_with_its_own_gemms(world, grad_dtype):
    """An expert multiplies by a matrix and by an FP8 factor, which takes no gradient."""
    ep = world.executor()
    problem, own = Problem(ep, 72, routing="skewed"), ep.local_experts
    x, ids, *_ = (t if t is None else t.detach() for t in problem.inputs())
    matrices, factors = problem.matrices[0].sign(), torch.arange(ep.num_experts) % 3 + 1.0
    weights = [matrices[own].bfloat16(), factors[own].to(torch.float8_e4m3fn)]
    weights = [tensor.to(ep.device) for tensor in weights]

    plan = ReplicaPlan(ep, ids, weights, 2, grad_dtype=grad_dtype)
    pending = ep.start_dispatch(x, plan.topk_ids, placement=plan.placement)
    slots = plan.copy_weights(weights)
    got = pending.wait()
    experts = [expert for part in (weights, slots) for expert in zip(*part, strict=True)]
    groups = zip(got.x.float().split(got.host_counts), experts, strict=True)
    y = torch.cat([rows @ m.float() * f.float() for rows, (m, f) in groups])
    found = ep.combine(y.to(ep.dtype), got.handle).float().cpu()
    each = torch.einsum("th,tkhi,tk->ti", x.float().cpu(), matrices[ids.cpu()], factors[ids.cpu()])
    assert (found - each).abs().max() <= 0.02 * each.abs().max()

    held = [*own, *plan.slot_experts[ep.rank].tolist()]
    assert [expert >= 0 for expert in held[-2:]] == [rows > 0 for rows in got.host_counts[-2:]]
    counts = torch.tensor(got.host_counts, dtype=grad_dtype or ep.dtype, device=ep.device)
    grads, slot_grads = (counts[:, None, None] * torch.ones_like(weights[0][0])).split(
        [len(own), 2]
    )
    plan.return_grads([slot_grads, None], [grads, None])
    totals = torch.cat([batch[1] for batch in problem.batches]).flatten().bincount()
    assert grads.flatten(1).unique(dim=1).flatten().tolist() == totals[own].tolist()

    with pytest.raises(Error, match="slot_grads must be a list of 2" if ep.rank else "rank"):
        plan.return_grads([slot_grads, None][ep.rank > 0 :], [grads, None])
        ep.check()
    with suppress(Error):
        ep.check()
    with pytest.raises(InputError, match=r"weights\[0\] has shape"):
        ReplicaPlan(ep, ids, [weights[0][1:]], 2)


def test_the_executor_accounts_for_its_spares(world):
    ep = world.executor()
    problem, before = Problem(ep, routing="one_expert", tokens=[48]), ep.memory_bytes
    problem.layer(*problem.inputs(), spare_experts=1)
    assert ep.memory_bytes > before + 3 * 24 * ep.hidden * 2 or not before
    rows = world.gather(ep.stats()["expert_rows"])
    domain = world.cluster.nodes[-1]
    share = room(ep) // len(domain)
    assert rows == [[0] * (ep.num_experts - 1) + [share * (r in domain)] for r in range(ep.ranks)]
    ep.close()
    assert ep.memory_bytes == 0
    with pytest.raises(ConfigError, match="closed"):
        problem.layer(*problem.inputs(), spare_experts=1)


@pytest.mark.parametrize("recompute", [False, True])
def test_calls_that_are_alive_together_share_the_slots(world, recompute):
    ep = world.shared(in_flight=1)
    problems = [Problem(ep, routing="skewed", seed=seed) for seed in range(3)]
    inputs, outs = [problem.inputs() for problem in problems], []
    for problem, leaves in zip(problems, inputs, strict=True):
        layer = partial(problem.layer, spare_experts=2)
        outs.append(
            checkpoint(layer, *leaves, use_reentrant=False) if recompute else layer(*leaves)
        )
    for problem, leaves, out in zip(problems, inputs, outs, strict=True):
        problem.check(problem.step(lambda *_, out=out: out, leaves))


@pytest.mark.parametrize("wanted", [0, 4])
def test_one_gradient_alone(world, wanted):
    problem = Problem(world.shared(in_flight=1), routing="skewed")
    inputs = [
        t if t is None else t.requires_grad_(i == wanted) for i, t in enumerate(problem.inputs())
    ]
    found = problem.step(inputs=inputs, spare_experts=2)
    assert found[1 + wanted] is not None
    problem.check(found)


@one_bed
def test_an_optimiser_takes_the_same_steps(world):
    ep, ends = world.executor(dtype=torch.float32), []
    x, ids, weights, *_ = Problem(ep, routing="skewed").inputs()
    for spares in (0, 2):
        torch.manual_seed(0)
        layer = Experts(ep, 8, spare_experts=spares)
        with torch.inference_mode():
            layer(x, ids, weights)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(3):
            (layer(x, ids, weights) - x).square().sum(1).mean().backward()
            optimizer.step()
        ends.append([local_of(parameter) for parameter in layer.parameters()])
    torch.testing.assert_close(*ends)


@one_bed
def test_modules_that_disagree_are_refused(world):
    with pytest.raises(ConfigError, match="spare_experts=0, and the first rank has 2"):
        Experts(world.shared(), 8, spare_experts=0 if world.rank else 2)


def test_ranks_that_disagree_are_told(world):
    ep = world.executor()
    problem = Problem(ep, routing="skewed")

    def errors(first, others, inputs=None):
        with pytest.raises(Error) as caught:
            problem.layer(*inputs or problem.inputs(), spare_experts=others if ep.rank else first)
            ep.check()
        with suppress(Error):
            ep.check()
        return world.gather((caught.type, str(caught.value)))

    (kind, message), (theirs, _), *_ = errors(-1, 2)
    assert (kind, theirs) == (InputError, PeerError) and "spare_experts=-1 must be" in message
    assert "the same spare_experts" in errors(0, 2)[1][1]
    assert "rank 0 has spare_experts=1 of" in errors(1, 2)[1][1]
    problem.run(spare_experts=2)
    (kind, message), (theirs, _), *_ = errors(1, 2)
    assert (kind, theirs) == (InputError, PeerError) and "share its spare_experts=2" in message
    problem.run(spare_experts=2)
    assert {kind for kind, _ in errors(0, 2)} == {PeerError}
    problem.run(spare_experts=2)
    problem.run()
    inputs = problem.inputs()
    inputs[1][0, 0] = ep.num_experts
    assert {kind for kind, _ in errors(2, 2, inputs)} == {InputError}
    problem.run(spare_experts=2)


@pytest.mark.only(when=lambda bed: bed.cuda and bed.has_kernels)
def test_the_host_never_waits(world):
    ep = world.executor()
    problem, options = Problem(ep, routing="skewed"), {"max_rows": room(ep), "spare_experts": 2}
    wanted, inputs = problem.run(**options), problem.inputs()
    grad = problem.batches[ep.rank][3].to(ep.device, ep.dtype)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = problem.layer(*inputs, **options)
        grads = torch.autograd.grad(out, inputs[3:5], grad)
    graph.replay()
    assert same_bits([out, *grads], [wanted[0], *wanted[4:6]])
    ep.check()
