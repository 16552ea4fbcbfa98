"""What dispatch and combine must give, by plain loops in one process. It imports no backend."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import torch

from tests.suite.format_oracle import through_mxfp8


@dataclass
class Table:
    """A rank's output. `cells` has `(row, source, token, slot)` for every slot that got a row."""

    cells: list
    padding: list
    counts: list
    offsets: list | None
    needed: int
    dropped: int


class Oracle:
    """`nodes` lists the ranks of each node. `limit` is the room for rows (batched: an expert's)."""

    def __init__(self, inputs, owners, nodes, layout, align, limit, low_latency):
        self.inputs, self.owners, self.nodes = inputs, owners, nodes
        self.layout, self.align, self.low_latency = layout, align, low_latency
        self.limit = math.inf if limit is None else limit
        self.slots = [[] for _ in owners]
        for source, mine in enumerate(inputs):
            for token, ids in enumerate(mine.ids.tolist()):
                for slot, expert in enumerate(ids):
                    if expert >= 0:
                        self.slots[expert].append((source, token, slot))
        self.table = cache(self._plain if layout == "plain" else self._by_expert)

    def experts(self, rank):
        return [expert for expert, owner in enumerate(self.owners) if owner == rank]

    def tokens(self, rank):
        """The `(source, token)` pairs with an expert on `rank`."""
        return {cell[:2] for expert in self.experts(rank) for cell in self.slots[expert]}

    def _by_expert(self, rank):
        cells, padding, counts, sizes = [], [], [], []
        batched = self.layout == "batched"
        demand = [len(self.slots[expert]) for expert in self.experts(rank)]
        for local, expert in enumerate(self.experts(rank)):
            start = local * self.limit if batched else sum(sizes)
            end = start + self.limit if batched else self.limit
            kept = [(row, *cell) for row, cell in enumerate(self.slots[expert], start) if row < end]
            cells += kept
            counts.append(len(kept))
            sizes.append(math.ceil(demand[local] / self.align) * self.align)
            padding += range(start + demand[local], min(start + sizes[-1], end))
        dropped = sum(demand) - len(cells)
        if batched:
            return Table(cells, [], counts, None, max(demand, default=0), dropped)
        offsets = [min(offset, self.limit) for offset in accumulate(sizes, initial=0)]
        return Table(cells, padding, counts, offsets, sum(sizes), dropped)

    def _plain(self, rank):
        tokens = sorted(self.tokens(rank))
        row_of = {token: row for row, token in enumerate(tokens) if row < self.limit}
        kept = [
            [(row_of[cell[:2]], *cell) for cell in self.slots[expert] if cell[:2] in row_of]
            for expert in self.experts(rank)
        ]
        cells = [cell for cells in kept for cell in cells]
        return Table(cells, [], list(map(len, kept)), None, len(tokens), len(tokens) - len(row_of))

    def index(self, rank):
        """`rank`'s cells as tensors: the row, the token among all ranks' tokens, and the slot."""
        cells = torch.tensor(self.table(rank).cells, dtype=torch.long).view(-1, 4)
        row, source, token, slot = cells.unbind(1)
        starts = torch.tensor([0, *accumulate(len(mine.ids) for mine in self.inputs)])
        return row, starts[source] + token, slot

    def everyone(self, field):
        """A field of the inputs, for all ranks' tokens."""
        return torch.cat([getattr(mine, field) for mine in self.inputs])

    def answers(self, rank):
        """The rows of `rank`'s output that are real, and what its experts put in them."""
        row, token, slot = self.index(rank)
        x = self.everyone("x")[token]
        gains = rank + 1.25 if self.layout == "plain" else self.everyone("gains")[token, slot, None]
        return row, (x.float() * gains).to(x.dtype)

    def served(self, source):
        """For each of `source`'s slots, the rank that has a row for it, or -1."""
        served = [[-1] * len(ids) for ids in self.inputs[source].ids.tolist()]
        for rank in range(len(self.inputs)):
            for _, sender, token, slot in self.table(rank).cells:
                if sender == source:
                    served[token][slot] = rank
        return torch.tensor(served, dtype=torch.long).view(self.inputs[source].ids.shape)

    def combined(self, source, weighted=False, bias=False, fp8=False):
        """The exact bits of `source`'s sums, with every partial sum rounded."""
        mine, served = self.inputs[source], self.served(source)
        dtype, zero = mine.x.dtype, torch.zeros(mine.x.shape)

        def rounded(rows):
            return rows.to(dtype).float()

        def rank_sum(rank):
            here = served == rank
            if self.layout == "plain":
                return torch.where(here.any(1)[:, None], rounded(mine.x.float() * (rank + 1.25)), 0)
            total = zero
            for slot in here.any(0).nonzero()[:, 0].tolist():
                term = rounded(mine.x.float() * mine.gains[:, slot, None])
                term = term * mine.weights[:, slot, None] if weighted else term
                total = total + torch.where(here[:, slot, None], term, 0)
            return rounded(total)

        if self.low_latency or len(self.nodes) == 1:
            terms = map(rank_sum, range(len(self.inputs)))
        else:
            terms = (rounded(sum(map(rank_sum, node), zero)) for node in self.nodes)
        total = sum(map(through_mxfp8, terms) if fp8 else terms, zero)
        return (total + mine.bias.float() if bias else total).to(dtype)

    def crossings(self):
        """The least that the link rule allows: `(link, sender, receiver, source, token)`."""
        node_of = {rank: node for node in self.nodes for rank in node}
        found = set()
        for rank, node in node_of.items():
            for source, token in self.tokens(rank):
                path = [source, rank]
                if source not in node and not self.low_latency:
                    path.insert(1, node[node_of[source].index(source) % len(node)])
                for sender, receiver in pairwise(path):
                    if sender != receiver:
                        link = "nvlink" if sender in node else "rail"
                        found.add((link, sender, receiver, source, token))
        return found


def quantized(x, round_scale):
    """FP8 rows, and a float32 scale for each 128 channels."""
    rows, scales = [], []
    for group in x.float().split(128, dim=1):
        scale = torch.from_numpy(group.abs().amax(1).clamp(min=1e-4).numpy() / np.float32(448))
        if round_scale:
            scale = torch.tensor([2.0 ** math.ceil(math.log2(value)) for value in scale.tolist()])
        rows.append((group * (1 / scale)[:, None]).clamp(-448, 448))
        scales.append(scale)
    return torch.cat(rows, 1).to(torch.float8_e4m3fn), torch.stack(scales, 1)


def packed(scales):
    """Scales that are powers of two, as their biased exponents, four to an int32."""
    tokens, groups = scales.shape
    exponents = np.zeros((tokens, 4 * math.ceil(groups / 4)), np.uint8)
    exponents[:, :groups] = np.frexp(scales.numpy())[1] + 126
    return torch.from_numpy(exponents.view("<i4"))
