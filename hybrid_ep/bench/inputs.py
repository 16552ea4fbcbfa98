"""A workload's tensors. Any rank can make any other's rows, so checking needs no communication."""

from functools import cached_property

import numpy as np
import torch

from hybrid_ep.analysis.placement import propose
from hybrid_ep.analysis.recording import Recording
from hybrid_ep.bench.cases import Workload
from hybrid_ep.bench.rank_sync import RankSync, Skip
from hybrid_ep.executor.setup import covered_cluster
from hybrid_ep.plan import SCALE_GROUP, Placement
from hybrid_ep.topology import Topology

_POOL_ROWS = 251


class Inputs:
    """Making them is collective. A token's number is `rank * tokens + its place on that rank`."""

    def __init__(
        self, sync: RankSync, work: Workload, recording: Recording, topology: Topology
    ) -> None:
        world = sync.world
        self.work, self.rank, self.ranks, self.device = work, world.rank, world.size, world.device
        self.sm_limit = world.sm_limit
        self.placement = Placement.contiguous(work.num_experts, world.size)
        if work.placed:
            seen = np.stack(sync.gather(self._recorded(recording, half=0).cpu().numpy()))
            cluster = covered_cluster(topology, tuple(range(world.size)))
            self.placement = propose(seen, work.num_experts, cluster)
        self.owners = torch.tensor([*self.placement.owners, -1], device=self.device)
        self.local_experts = self.placement.experts[self.rank]
        self.numbers = torch.arange(work.tokens, device=self.device) + self.rank * work.tokens

        everyone = sync.gather(self._route(recording).to("cpu", torch.int32).numpy())
        self.all_ids = torch.cat([torch.from_numpy(ids) for ids in everyone]).to(self.owners)
        self.ids = self.all_ids[self.numbers]

        seeded = torch.Generator().manual_seed(0)
        weights = torch.rand(self.all_ids.shape, generator=seeded) + 0.5
        self.all_weights = weights.to(self.device)
        self.weights = self.all_weights[self.numbers]
        pool_rows = _POOL_ROWS + len(self.all_ids) // _POOL_ROWS + 1
        pool = torch.randn(pool_rows, work.hidden, generator=seeded)
        self._pool = pool.to(self.device, torch.bfloat16)

    def rows(self, numbers: torch.Tensor) -> torch.Tensor:
        """These tokens' rows: each is the sum of its own pair of random rows."""
        return self._pool[numbers % _POOL_ROWS] + self._pool[_POOL_ROWS + numbers // _POOL_ROWS]

    def fp8_rows(self, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """These tokens' rows as FP8, with scales that differ from token to token."""
        rows = self.rows(numbers)
        scales = rows[:, ::SCALE_GROUP].float().abs() + 1
        return rows.to(torch.float8_e4m3fn), scales.contiguous()

    @cached_property
    def x(self) -> torch.Tensor:
        return self.rows(self.numbers)

    @cached_property
    def all_owners(self) -> torch.Tensor:
        """The rank of each slot of each token, or -1."""
        return self.owners[self.all_ids]

    @cached_property
    def slots(self) -> torch.Tensor:
        """The slots, of all tokens, whose rows this rank gets, in the grouped layout's order."""
        slots = (self.all_owners.flatten() == self.rank).nonzero().flatten()
        return slots[self.all_ids.flatten()[slots].argsort(stable=True)]

    def arrivals(self, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Each arriving row's token, and its holder: an expert, or if plain this rank."""
        if layout == "grouped":
            return self.slots // self.work.top_k, self.all_ids.flatten()[self.slots]
        numbers = (self.all_owners == self.rank).any(1).nonzero().flatten()
        return numbers, torch.full_like(numbers, self.rank)

    def _route(self, recording: Recording) -> torch.Tensor:
        work = self.work
        if work.routing in ("recorded", "unseen"):
            ids = self._recorded(recording, half=1 if work.routing == "unseen" else None)
            return ids[torch.arange(work.tokens, device=self.device) % len(ids)]
        seeded = torch.Generator(self.device).manual_seed(1 + self.rank)
        experts = work.num_experts if work.routing == "uniform" else len(self.placement.experts[0])
        scores = torch.rand(
            work.tokens, max(experts, work.top_k), generator=seeded, device=self.device
        )
        return scores.topk(work.top_k).indices % experts

    def _recorded(self, recording: Recording, half: int | None) -> torch.Tensor:
        """This rank's tokens in the most skewed layer, fitted so that each rank keeps its share.

        A recorded expert stands for its fraction of the workload's experts, and slots repeat.
        """
        work, tokens = self.work, recording.ids.shape[2]
        if half is not None and tokens < 2:
            raise Skip(f"{recording.name} has one token a rank, which cannot be halved")
        size = work.tokens if half is None else tokens
        layer = recording.tiled(recording.most_skewed_layer(self.ranks), self.ranks, size)
        ids = torch.from_numpy(layer[self.rank]).to(self.device, torch.int64)
        ids = ids[:, torch.arange(work.top_k, device=self.device) % ids.shape[1]]
        seeded = torch.Generator(self.device).manual_seed(1 + self.rank)
        within = torch.randint(work.num_experts, ids.shape, generator=seeded, device=self.device)
        ids = torch.where(ids < 0, -1, (ids * work.num_experts + within) // recording.num_experts)
        return ids if half is None else ids.tensor_split(2)[half]
