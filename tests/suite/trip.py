"""A round trip through an executor, checked bit for bit against the oracle."""

import math
import random
import time
from dataclasses import replace

import torch
from torch.nn.functional import pad

from tests.suite.format_oracle import block_cast, unswizzled
from tests.suite.inputs import make_inputs
from tests.suite.oracle import Oracle, packed, quantized

MODES = {
    "grouped": {},
    "plain": {"layout": "plain"},
    "grouped-fixed": {"align": 4, "spare_rows": 8},
    "plain-fixed": {"layout": "plain", "spare_rows": 3},
    "grouped-decode": {"low_latency": True},
    "plain-decode": {"layout": "plain", "low_latency": True},
    "batched-decode": {"layout": "batched", "low_latency": True},
}
"""The options of a `Trip`, for each layout under each way to size its output."""


class Rig:
    """An executor and its sizes. It is shared between tests unless `fresh`."""

    def __init__(self, world, fresh=False, members=None, **overrides):
        self.ep = (world.executor if fresh else world.shared)(**overrides)
        vars(self).update({**world.defaults, **overrides})
        members = members or list(range(world.size))
        self.rank, self.size = members.index(world.rank), len(members)
        nodes = ([members.index(r) for r in node if r in members] for node in world.cluster.nodes)
        self.nodes = [node for node in nodes if node]
        even = sorted(expert % self.size for expert in range(self.num_experts))
        self.owners = overrides.get("placement", even)
        self.masked = []

    def round_trips(self, seed=0, modes=MODES, **options):
        """A checked trip in each mode."""
        for step, mode in enumerate(modes):
            Trip(self, 100 * seed + step, **MODES[mode], **options).run()

    def delay(self, rank, seconds=0.02):
        """Holds up one rank: its host, and then its stream."""
        if self.rank == rank % self.size:
            time.sleep(seconds)
            if self.device.type == "cuda":
                torch.cuda._sleep(int(seconds * 1e9))


class Trip:
    """Seeded inputs for all ranks, the calls that send them, and the checks on what comes back.

    `tokens` is a count, a count for each rank, or None for uneven counts. `spare_rows` sets
    `max_rows` to that much more than the busiest rank needs. `options` go to dispatch.
    """

    def __init__(self, rig, seed, tokens=None, routing="uniform", spare_rows=None, **options):
        self.rig, self.options = rig, options
        self.layout = options.get("layout", "grouped")
        self.low_latency = options.get("low_latency", False)
        owners = options.get("placement", rig.owners)
        counts = self._token_counts(seed, tokens, routing)
        counts = [0 if rank in rig.masked else count for rank, count in enumerate(counts)]
        inputs = make_inputs(seed, counts, rig.hidden, rig.top_k, owners, rig.dtype, routing)
        # The oracle's slots choose nobody where the executor's choose a masked rank's expert.
        lost = torch.tensor([owner in rig.masked for owner in [*owners, None]])
        served = [replace(one, ids=one.ids.masked_fill(lost[one.ids], -1)) for one in inputs]

        def oracle():
            batched = self.layout == "batched"
            limit = options.get("max_rows", rig.size * rig.decode_tokens if batched else None)
            align = options.get("align", 1)
            return Oracle(served, owners, rig.nodes, self.layout, align, limit, self.low_latency)

        self.oracle = oracle()
        if spare_rows is not None:
            needed = max(self.oracle.table(rank).needed for rank in range(rig.size))
            options["max_rows"] = max(needed + spare_rows, options.get("align", 1))
            self.oracle = oracle()
        self.table = self.oracle.table(rig.rank)
        mine = inputs[rig.rank]
        self.x, self.ids, self.weights, self.bias = (
            tensor.to(rig.device, copy=True)
            for tensor in (mine.x, mine.ids, mine.weights, mine.bias)
        )

    def _token_counts(self, seed, tokens, routing):
        rig = self.rig
        if tokens is not None:
            return [tokens] * rig.size if isinstance(tokens, int) else tokens
        most = rig.decode_tokens if self.low_latency else rig.max_tokens
        if self.low_latency and routing == "duplicates":
            most //= rig.top_k  # The default room is for distinct ids.
        draw = random.Random(seed)
        counts = [draw.randint(0, most) for _ in range(rig.size)]
        counts[seed % rig.size] = most
        return counts

    def run(self):
        got = self.dispatch()
        weighted = self.layout != "plain"
        out = self.combine(got, weights=got.weights if weighted else None)
        self.check_dispatch(got)
        self.check_combine(out, weighted)
        return got

    def dispatch(self, start=False):
        call = self.rig.ep.start_dispatch if start else self.rig.ep.dispatch
        return call(self.x, self.ids, self.weights, **self.options)

    def combine(self, got, start=False, **options):
        call = self.rig.ep.start_combine if start else self.rig.ep.combine
        return call(self.answers(got), got.handle, **options)

    def answers(self, got):
        """The experts' output, with NaN in every row that combine must not read."""
        rig = self.rig
        y = torch.full((*got.x.shape[:-1], rig.hidden), math.nan, dtype=rig.dtype)
        rows, values = self.oracle.answers(rig.rank)
        y.view(-1, rig.hidden)[rows] = values
        return y.to(rig.device)

    def check_combine(self, out, weighted=False, bias=False, fp8=False):
        assert_same(out, self.oracle.combined(self.rig.rank, weighted, bias, fp8), "combined rows")

    def check_dispatch(self, got, weights=True):
        self.check_sizes(got)
        if name := self.options.get("quantize"):
            x = self.oracle.everyone("x")
            if name == "fp8":
                x, scales = quantized(x, self.options.get("round_scale", False))
            else:
                x, scales = block_cast(x, name, self.options.get("global_scale"))
            self.check_rows(got.x, x)
            self.check_scales(got.scales, scales, got.x.shape[-2])
        else:
            self.check_rows(got.x, self.oracle.everyone("x"))
        if weights:
            expected = self.spread(self.oracle.everyone("weights"), got, 0)
            assert_same(got.weights, expected, "weights")
        if self.layout == "plain":
            local = torch.full((len(self.oracle.owners),), -1)
            held = self.oracle.experts(self.rig.rank)
            local[held] = torch.arange(len(held))
            expected = self.spread(local[self.oracle.everyone("ids")], got, -1)
            assert_same(got.topk_ids.long(), expected, "topk_ids")

    def check_sizes(self, got):
        rig, table = self.rig, self.table
        assert_same(got.counts, torch.tensor(table.counts, dtype=torch.int32), "counts")
        assert_same(got.handle.rows_needed, torch.tensor(table.needed).int(), "rows_needed")
        if self.layout == "grouped":
            assert_same(got.offsets, torch.tensor(table.offsets, dtype=torch.int32), "offsets")
        else:
            assert got.offsets is None
        exact = not self.low_latency and "max_rows" not in self.options
        assert got.host_counts in (table.counts, None if not exact else table.counts), (
            f"host_counts are {got.host_counts}, not {table.counts}"
        )
        if self.layout == "batched":
            shape = (len(table.counts), self.options.get("max_rows", rig.size * rig.decode_tokens))
        elif self.low_latency and "max_rows" not in self.options:
            shape = (max(table.needed, len(got.x)),)
        else:
            shape = (self.options.get("max_rows", table.needed),)
        width = math.ceil(rig.hidden / (2 if got.x.dtype == torch.float4_e2m1fn_x2 else 1))
        assert got.x.shape == (*shape, width), f"x is {got.x.shape}, with rows {shape} due"

    def check_rows(self, rows, sent, what="rows"):
        """`rows` has the rows of `sent`, which has one for every rank's every token."""
        assert rows.dtype == sent.dtype, f"{what} are {rows.dtype}, not {sent.dtype}"
        row, token, _ = self.oracle.index(self.rig.rank)
        rows = bits(rows).flatten(0, -2)
        assert_same(rows[row], bits(sent)[token], f"{what} (by cell)")
        assert not rows[self.table.padding].any(), f"{what} have padding that is not zero"

    def check_scales(self, scales, sent, slab_rows=None):
        if self.options.get("scale_layout") == "swizzled":
            size = (128 * math.ceil(slab_rows / 128), 4 * math.ceil(sent.shape[1] / 4))
            assert scales.shape[-2:] == size and scales.is_contiguous()
            table = unswizzled(scales)
            assert not bits(table)[..., slab_rows:, :].any(), "the last tiles' padding is not zero"
            padded = pad(bits(sent), (0, size[1] - sent.shape[1])).view(sent.dtype)
            return self.check_rows(table[..., :slab_rows, :], padded, "scales")
        if self.options.get("scale_dtype") == "ue8m0" and sent.dtype == torch.float32:
            sent = packed(sent)
        self.check_rows(scales, sent, "scales")
        rows, columns = scales.shape[-2:]
        if self.options.get("scale_layout") != "column_major":
            assert scales.is_contiguous()
        elif rows > 1 and columns > 1:
            assert scales.stride()[-2:] == (1, 4 * math.ceil(rows / 4)), scales.stride()

    def spread(self, values, got, fill):
        """A value for every slot of every token, laid out as `got`'s weights are."""
        row, token, slot = self.oracle.index(self.rig.rank)
        if self.layout == "plain":
            expected = values.new_full((len(got.x), self.rig.top_k), fill)
            expected[row, slot] = values[token, slot]
        else:
            expected = values.new_full(got.x.shape[:-1], fill)
            expected.view(-1)[row] = values[token, slot]
        return expected


def bits(tensor):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()]).cpu()


def assert_same(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{what}: {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
    )
    wrong = (bits(actual) != bits(expected)).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        rows = wrong[:, 0].unique().tolist() if first else []
        raise AssertionError(
            f"{what}: {len(wrong)} of {expected.numel()} differ, in rows {rows[:16]}; "
            f"at {first} it is {actual[first].item()}, not {expected[first].item()}"
        )
