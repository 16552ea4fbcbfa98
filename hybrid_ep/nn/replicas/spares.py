"""An executor's spare slots, which all of its layers share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid_ep.errors import ConfigError, InputError, PeerError
from hybrid_ep.executor import Executor
from hybrid_ep.executor.companion import (
    Companion,
    companion_of,
    gather,
    record,
    set_companion,
    sibling,
)
from hybrid_ep.executor.turns import Turns
from hybrid_ep.nn.replicas import routing
from hybrid_ep.nn.replicas.balance import Balance
from hybrid_ep.nn.replicas.courier import Courier
from hybrid_ep.nn.replicas.packing import ROW_BYTES, Packing
from hybrid_ep.plan.limits import make_placement
from hybrid_ep.plan.replicas import most_copies, most_lent, most_spares


class Slots(NamedTuple):
    """`number` on each rank, each for an expert that is packed so, with gradients in `dtype`."""

    number: int
    packing: Packing
    dtype: torch.dtype

    def __str__(self) -> str:
        parts = ", ".join(f"{list(shape)} {dtype}" for shape, dtype in self.packing.parts)
        return f"spare_experts={self.number} of {parts}, with gradients in {self.dtype}"


class Spares(Companion):
    """Tokens travel on the executor itself. Counts and weights take the `courier`'s."""

    def __init__(self, ep: Executor, slots: Slots) -> None:
        self.slots, self.slot_ids = slots, ep.ranks * slots.number
        self._cluster, self._routers = ep.plan.cluster, dict[tuple[int, ...], routing.Router]()
        with torch.inference_mode(False):  # A later call may train.
            self._computed = torch.zeros(ep.num_experts, dtype=torch.int64, device=ep.device)
        self._count_rows = -(-4 * (ep.num_experts + 1) // ROW_BYTES)
        words = self._count_rows * ROW_BYTES // 4
        self._no_counts = torch.zeros(words, dtype=torch.int32, device=ep.device)
        self._no_counts[ep.num_experts] = ep.rank
        copies = most_copies(self._cluster)
        first_slots = [*range(0, self.slot_ids, slots.number), *[-1] * (-ep.ranks % copies)]
        everyone = torch.tensor(first_slots, device=ep.device).view(-1, copies)
        self._to_everyone = everyone.repeat_interleave(self._count_rows, 0)
        carrier = sibling(
            ep,
            hidden=ROW_BYTES // slots.dtype.itemsize,
            num_experts=self.slot_ids,
            top_k=copies,
            max_tokens=max(most_lent(slots.number) * slots.packing.rows, len(self._to_everyone)),
            dtype=slots.dtype,
        )
        self.courier = Courier(carrier, slots.packing.rows)

    @staticmethod
    def made(ep: Executor) -> "Spares | None":
        companion = companion_of(ep)
        return companion if isinstance(companion, Spares) else None

    @classmethod
    def check_call(
        cls, ep: Executor, slots: Slots, ids: Tensor, placement: Sequence[int] | None
    ) -> None:
        """The plan reads the ids and the placement before the executor has seen them."""
        if ids.dtype not in (torch.int64, torch.int32, torch.int16) or ids.device != ep.device:
            raise InputError(
                f"topk_ids are {ids.dtype} on {ids.device}: "
                f"give int16, int32 or int64 on {ep.device}"
            )
        if ids.dim() != 2 or ids.shape[1] > ep.top_k:
            raise InputError(
                f"topk_ids has shape {list(ids.shape)}, but must be [tokens, at most {ep.top_k}]"
            )
        spares = cls.made(ep)
        if placement is not None and (spares is None or tuple(placement) not in spares._routers):
            make_placement(tuple(placement), ep.num_experts, ep.ranks, InputError)
        if spares is None and ep.masked_ranks:
            raise InputError(
                f"the first call with spare_experts needs every rank, and {ep.masked_ranks} are "
                "masked: make it before any is"
            )
        if slots.number > (most := most_spares(ep.num_experts, ep.ranks)):
            raise InputError(
                f"spare_experts={slots.number} is too many for {ep.num_experts} experts on "
                f"{ep.ranks} ranks: give at most {most}"
            )
        if spares is not None and _key(slots) != _key(spares.slots):
            raise InputError(
                f"this call wants {slots}, but all layers of an executor share its "
                f"{spares.slots}: use another executor for this layer"
            )

    @classmethod
    def of(cls, ep: Executor, slots: Slots) -> "Spares":
        """Makes them on first use, which is collective."""
        spares = cls.made(ep)
        if spares is None:
            _agree(ep, slots)
            set_companion(ep, spares := cls(ep, slots))
        return spares

    def balance(
        self, ep: Executor, turns: Turns, ids: Tensor, placement: Sequence[int] | None
    ) -> Balance:
        """Trades counts, which takes a turn, and plans."""
        router, ids = self._router(placement or ep.placement), ids.contiguous()
        carrier, everyone = self.courier.ep, self._to_everyone
        record(ep, ids)
        own = self._no_counts.clone()
        counted = router.count(ids, own)
        rows = own.view(carrier.dtype).expand(len(everyone) // self._count_rows, -1)
        rows, room = rows.reshape(len(everyone), -1), ep.ranks * self._count_rows
        got = turns.take().dispatch(rows, everyone, max_rows=room)
        by_rank = got.x.view(torch.int32).view(ep.ranks, -1)
        tables = router.plan(routing.Counts(by_rank, got.counts, self._count_rows), self._computed)
        return Balance(router, router.reroute(ids, counted, tables), tables, ep.rank)

    def idle(self, turns: Turns) -> None:
        """Takes a turn in a way that no call with spares does."""
        ep = self.courier.ep
        nothing = torch.empty(0, ep.hidden, dtype=ep.dtype, device=ep.device)
        turns.take().dispatch(nothing, self._to_everyone[:0], layout="plain", max_rows=0)

    def memory_bytes(self) -> int:
        return self.courier.ep.memory_bytes

    def add_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        """A slot's rows count for the expert that it held. Ranks also wait to trade counts."""
        more = self.courier.ep.stats() | {"expert_rows": self._computed.tolist()}
        for key in ("expert_rows", "wait_seconds"):
            stats[key] = list(map(sum, zip(stats[key], more[key], strict=True)))
        return stats

    def check(self) -> None:
        self.courier.ep.check()

    def close(self) -> None:
        self.courier.ep.close()

    def _router(self, owners: Sequence[int]) -> routing.Router:
        if (key := tuple(owners)) not in self._routers:
            ep = self.courier.ep
            kind = routing.DeviceRouter if routing.has_kernels(ep.device) else routing.Router
            with torch.inference_mode(False):
                self._routers[key] = kind(
                    list(key), ep.rank, self._cluster, self.slots.number, ep.device
                )
        return self._routers[key]


def _key(slots: Slots) -> tuple[object, ...]:
    return slots.number, slots.packing.parts, slots.dtype


def _agree(ep: Executor, slots: Slots) -> None:
    """Takes a forward pass's turns in a way that none does, so a rank that makes one is seen."""
    nothing = torch.empty(0, ep.hidden, dtype=ep.dtype, device=ep.device)
    try:
        with Turns([ep, ep], False) as turns:
            got = turns.take().dispatch(nothing, nothing[:, :1].long(), layout="plain")
            turns.take().combine(got.x, got.handle)
    except PeerError as error:
        hint = f"{error}. All ranks must give the same spare_experts, which is {slots.number} here"
        raise PeerError(hint, error.ranks) from None
    everyones = gather(ep, str(slots), "the first call with spare_experts")
    for rank, theirs in enumerate(everyones):
        if theirs != everyones[0]:
            raise ConfigError(
                f"the ranks differ: rank 0 has {everyones[0]}, and rank {rank} {theirs}"
            )
