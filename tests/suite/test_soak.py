"""Long runs, wrapping counters and large offsets. `--rounds` sets the soak's length."""

import itertools
import random
import time
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from hybrid_ep.backend.cuda import dev_comm, runtime
from hybrid_ep.plan import planner

pytestmark = pytest.mark.only(when=lambda bed: bed.has_kernels)

TOKENS, DECODE_TOKENS, TOP_K, LOCAL_EXPERTS = 24, 8, 3, 2
SMALL_RINGS = {"decode_sms": 2, "nvlink_depth": 8, "chunk_tokens": 2, "rail_depth": 2}
BATCH_ROUNDS = 48
GRAPHS = 3
BATCHES_PER_LOOK = 50


class Kind(NamedTuple):
    """What all ranks agree on about a round.

    Weights that wait at their source make it three calls, so that dispatch meets both parities.
    But in `inference` a low-latency combine carries them itself.
    """

    low_latency: bool
    started: bool
    zero_copy: bool
    weights_at_home: bool
    inference: bool


def schedule(rounds):
    # `inference` alternates, so that 16 rounds have all mixes of the other flags.
    mixes = list(itertools.product((False, True), repeat=4))
    kinds = [Kind(*flags, flags[2] == turn) for turn in (False, True) for flags in mixes]
    kinds = list(itertools.islice(itertools.cycle(kinds), rounds))
    random.Random(0).shuffle(kinds)
    return kinds


def soak_executor(world, **kernels):
    return world.executor(
        topology=world.topology(kernels=SMALL_RINGS | kernels),
        num_experts=LOCAL_EXPERTS * world.size,
        top_k=TOP_K,
        max_tokens=TOKENS,
        decode_tokens=DECODE_TOKENS,
        buffer_rows=world.size * TOKENS * TOP_K,
    )


def rank_factor(rank):
    """An expert adds this times its local id, counted from 1. No sum passes 256, so none rounds."""
    return rank % 16 + 1


class Batch:
    """Rounds that draw their inputs and check their outputs on the device, all in one go.

    So a CUDA graph can hold them, and each replay has new rows and routing. `totals` counts the
    items that were checked, and those that were wrong. Token counts and delays come from `draw`.
    """

    def __init__(self, ep, kinds, draw, totals):
        self.ep, self.kinds, self.totals = ep, kinds, totals
        rooms = [DECODE_TOKENS if kind.low_latency else TOKENS for kind in kinds]
        self.tokens = [room if draw.random() < 0.7 else draw.randrange(room) for room in rooms]
        self.delays = [[random_delay(draw, ep.ranks) for _ in range(2)] for _ in kinds]
        self.items = sum(self.tokens) * ep.hidden
        self.live = (torch.arange(TOKENS) < torch.tensor(self.tokens)[:, None]).to(ep.device)
        self.row_numbers = torch.arange(ep.buffer_rows, dtype=torch.int32, device=ep.device)

    def run(self):
        x, ids, weights = self.draw_inputs()
        out = torch.full_like(x, torch.nan)
        for number, (kind, tokens) in enumerate(zip(self.kinds, self.tokens, strict=True)):
            tensors = (tensor[number, :tokens] for tensor in (x, ids, weights, out))
            self.round(kind, self.delays[number], *tensors)

        added = rank_factor(ids // LOCAL_EXPERTS) * (ids % LOCAL_EXPERTS + 1)
        weights = weights * (ids >= 0)
        expected = x * weights.sum(-1, keepdim=True) + (weights * added).sum(-1, keepdim=True)
        live = self.live[..., None].expand_as(out)
        self.totals += torch.stack([live.sum(), (live & (out != expected)).sum()])

    def draw_inputs(self):
        """A round's ids come from a run of experts, so that some are skewed and sparse."""
        ep, rounds = self.ep, len(self.kinds)

        def integers(low, high, *shape):
            return torch.randint(low, high, (rounds, *shape), device=ep.device)

        experts = ep.num_experts
        first, width = integers(0, experts, 1, 1), integers(1, 2 * experts, 1, 1)
        steps = integers(0, 2**30, TOKENS, TOP_K) % (width + 1)
        ids = ((first + steps) % experts).masked_fill(steps == 0, -1)
        x = integers(-8, 8, TOKENS, ep.hidden).to(ep.dtype)
        return x, ids, integers(1, 3, TOKENS, TOP_K).float()

    def round(self, kind, delays, x, ids, weights, out):
        ep = self.ep

        def call(name, *args, **options):
            if kind.started:
                return getattr(ep, f"start_{name}")(*args, **options).wait()
            return getattr(ep, name)(*args, **options)

        pause(ep.device, delays[0])
        if kind.zero_copy:
            x = ep.dispatch_buffer(len(x)).copy_(x)
        sent = None if kind.weights_at_home else weights
        got = call("dispatch", x, ids, sent, low_latency=kind.low_latency, max_rows=ep.buffer_rows)
        pause(ep.device, delays[1])
        y = self.experts(got, ep.combine_buffer(got.handle) if kind.zero_copy else got.x)
        factors = {"topk_weights": weights} if kind.weights_at_home else {"weights": got.weights}
        with torch.set_grad_enabled(not kind.inference):
            call("combine", y, got.handle, out=out, **factors)

    def experts(self, got, y):
        expert = torch.bucketize(self.row_numbers, got.offsets, right=True)
        torch.add(got.x, expert[:, None], alpha=rank_factor(self.ep.rank), out=y)
        return y


def random_delay(draw, ranks):
    """In microseconds. About every third call finds some rank late."""
    return draw.randrange(2, 50) if draw.random() < 0.4 / ranks else 0


def pause(device, microseconds):
    if microseconds and device.type == "cuda":
        torch.cuda._sleep(microseconds * 1700)  # In cycles.
    elif microseconds:
        time.sleep(microseconds / 1000)  # Emulated kernels are about that much slower.


def soak(world, ep, rounds, batch_type=Batch):
    """Runs at least `rounds`. Returns the count of wrong items as soon as it finds any."""
    torch.manual_seed(world.rank)
    draw = random.Random(world.rank)
    kinds = schedule(min(rounds, BATCH_ROUNDS))
    totals = torch.zeros(2, dtype=torch.int64, device=ep.device)
    batches = [batch_type(ep, kinds, draw, totals) for _ in range(GRAPHS)]
    batches[0].run()  # Nothing may be compiled or allocated during a capture.
    items, remaining = batches[0].items, (rounds - 1) // len(kinds)
    runs = [captured(batch.run) if world.bed.cuda and remaining else batch.run for batch in batches]
    while True:
        for _ in range(min(remaining, BATCHES_PER_LOOK)):
            # Each rank makes its own choice, so their delays meet in ever new ways.
            choice = draw.randrange(GRAPHS)
            pause(ep.device, 10 * random_delay(draw, ep.ranks))
            runs[choice]()
            items += batches[choice].items
            remaining -= 1
        ep.check()
        checked, wrong = totals.tolist()
        assert checked == items
        if wrong or not remaining:
            return wrong


def captured(run):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def soak_rank(world, rounds):
    assert soak(world, soak_executor(world), rounds) == 0


def test_every_round_of_a_long_run_is_right(ranks, pytestconfig):
    ranks.run(soak_rank, pytestconfig.getoption("rounds"))


def soak_pushed_sums(world, rounds):
    # The planner would pull sums through rings as short as the soak's.
    with mock.patch.object(planner, "_SHORTEST_WINDOW", 0):
        ep = soak_executor(world, nvlink_depth=8 * world.bed.nodes)
    assert 0 < ep.plan.tuning.push_window < TOKENS / ep.plan.sms
    assert soak(world, ep, rounds) == 0


def test_a_long_run_with_pushed_sums(ranks, pytestconfig):
    ranks.run(soak_pushed_sums, pytestconfig.getoption("rounds"))


class StaleBatch(Batch):
    """One rank answers once with the rows that it got in the round before."""

    rounds = 0

    def experts(self, got, y):
        self.rounds += 1
        fresh = got.x.clone()
        if self.rounds == 2 and self.ep.rank == 0:
            got.x.copy_(self.earlier)
        self.earlier = fresh
        return super().experts(got, y)

    def draw_inputs(self):
        x, ids, weights = super().draw_inputs()
        return x, torch.zeros_like(ids), weights


def test_the_soak_notices_stale_rows(world):
    assert sum(world.gather(soak(world, soak_executor(world), 2, StaleBatch))) > 0


# A stamp is the epoch shifted left. By however many bits, it wraps when the epoch reaches 2**63.
@pytest.mark.parametrize("wrap", [2**64, 2**63], ids=["epochs", "stamps"])
def test_counters_wrap(world, wrap):
    built = []

    def remember(*args):
        built.append(dev_comm.DevComms(*args))
        return built[-1]

    first = torch.tensor(wrap - 16, dtype=torch.uint64).view(torch.int64).item()
    with (
        mock.patch.object(dev_comm, "FIRST_EPOCH", first),
        mock.patch.object(runtime, "DevComms", remember),
    ):
        ep = soak_executor(world)
    assert soak(world, ep, 128 if world.bed.cuda else BATCH_ROUNDS) == 0
    past_the_wrap = [(epoch - wrap) % 2**64 for epoch in built[0].epochs[:, 0].tolist()]
    # The normal workspace, and the low-latency workspaces of started and of blocking calls.
    assert sum(0 < calls < 1000 for calls in past_the_wrap) == 3


def numbered_rows(numbers, ep):
    """Each row spells its number over and over, in three digits of base 128."""
    digits = numbers[:, None] >> torch.arange(0, 21, 7, device=ep.device) & 127
    return digits.to(ep.dtype)[:, torch.arange(ep.hidden, device=ep.device) % 3]


def send_all_to_one_rank(world, tokens, hidden, least_items):
    # A power of two, so that the sum of a token's copies is exact.
    top_k = next(k for k in (1, 2, 4, 8) if world.size * tokens * k * hidden > least_items)
    ep = world.executor(hidden=hidden, top_k=top_k, max_tokens=tokens, decode_tokens=0, sms=4)
    x = numbered_rows(world.rank * tokens + torch.arange(tokens, device=ep.device), ep)
    got = ep.dispatch(x, torch.zeros(tokens, top_k, dtype=torch.int32, device=ep.device))
    out = ep.combine(got.x, got.handle)
    ep.check()

    assert len(got.x) == (world.size * tokens * top_k if world.rank == 0 else 0)
    for first in range(0, len(got.x), tokens):
        numbers = (first + torch.arange(tokens, device=ep.device)) // top_k
        right = torch.equal(got.x[first : first + tokens], numbered_rows(numbers, ep))
        assert right, f"the rows from {first} on"
    right = torch.equal(out, x.mul_(top_k))
    assert right, "the sums"


@pytest.mark.only(when=lambda bed: bed.cuda)
def test_row_offsets_pass_32_bits(world):
    send_all_to_one_rank(world, tokens=40960, hidden=7168, least_items=2**31)
    torch.cuda.empty_cache()
