"""DeepEP 2.5's redundant experts: the caller plans, and the replicas' courier moves the bytes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid_ep.errors import ConfigError, InputError, PeerError
from hybrid_ep.executor import Executor
from hybrid_ep.executor.turns import Turns
from hybrid_ep.extension.deep_ep.pool import ExecutorPool
from hybrid_ep.nn.replicas.courier import Courier, Loans
from hybrid_ep.nn.replicas.packing import ROW_BYTES, Packing
from hybrid_ep.plan import round_up
from hybrid_ep.plan.replicas import MOST_COPIES, loans_of
from hybrid_ep.runtime.bootstrap import Bootstrap
from hybrid_ep.runtime.capture import capturing
from hybrid_ep.runtime.tensors import is_plain

_ALIGNMENT = 256
_MEETING = "a deep_ep buffer's first lb_* call"
_ROWS = 8192
"""That a rank sends in one turn. Larger loans take more turns."""


class BufferAllocator:
    """Hands out meta tensors, which become real ones when an `EPBuffer` is constructed with it."""

    def __init__(self) -> None:
        self.num_bytes, self.materialized = 0, False
        self._planned: list[tuple[Tensor, slice]] = []

    def allocate(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        self._require_unused()
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._planned.append((tensor, slice(self.num_bytes, self.num_bytes + tensor.nbytes)))
        self.num_bytes += round_up(tensor.nbytes, _ALIGNMENT)
        return tensor

    def materialize(self, storage: Tensor) -> None:
        """`storage` is `num_bytes` of uint8."""
        self._require_unused()
        self.materialized = True
        for tensor, span in self._planned:
            torch.utils.swap_tensors(tensor, storage[span].view(tensor.dtype).view(tensor.shape))

    def _require_unused(self) -> None:
        if self.materialized:
            raise InputError("this BufferAllocator already belongs to a buffer: make a new one")


def reserve(plan: object) -> Tensor | None:
    """The memory for `lb_allocation_plan_or_num_bytes`. Replicas may lie anywhere else too."""
    size = plan.num_bytes if isinstance(plan, BufferAllocator) else plan
    if type(size) is not int or size < 0:
        raise ConfigError(
            f"lb_allocation_plan_or_num_bytes={plan!r} must be a BufferAllocator, or at least 0"
        )
    if not (size or isinstance(plan, BufferAllocator)):
        return None
    device = "cuda" if torch.cuda.is_available() else "cpu"
    storage = torch.empty(size, dtype=torch.uint8, device=device)
    if isinstance(plan, BufferAllocator):
        plan.materialize(storage)
    return storage


class Redundancy:
    """The transfers among one node's ranks. An executor is built for each number of slots."""

    def __init__(self, pool: ExecutorPool) -> None:
        node, peers = pool.node, pool.peers
        store = dist.PrefixStore(f"redundancy/{node.start}", peers.store)
        members = peers.global_ranks[node.start : node.stop]
        self._peers = Bootstrap(store, peers.rank - node.start, members, peers.timeout)
        self._topology = topology = pool.topology
        if topology is not None:
            backend = "auto" if topology.backend in ("nvshmem", "ibgda") else topology.backend
            self._topology = topology.replace(nodes=1, ranks_per_node=len(node), backend=backend)
        self._executors: dict[tuple[int, torch.device], Executor] = {}
        self._latest: Executor | None = None
        self._closed = False

    def prefetch(self, slots: object, experts: object, mapping: object, sms: int) -> None:
        targets, sources, table = self._checked("weights", slots, experts, mapping)
        courier, loans, filled = self._plan(table, sources[0], sms)
        packing = Packing(sources)
        with courier.turns(packing) as turns:
            packed, _ = courier.lend(turns, loans, packing, sources)
        for target, part in zip(targets, packing.views(packed), strict=True):
            for slot, expert in zip(filled, part, strict=True):
                target[slot].view(-1).view(torch.uint8).copy_(expert.view(-1).view(torch.uint8))

    def reduce(self, slots: object, experts: object, mapping: object, sms: int) -> None:
        sources, targets, table = self._checked("grads", slots, experts, mapping)
        courier, loans, filled = self._plan(table, targets[0], sms)
        packing = Packing(targets)
        with courier.turns(packing, routes=True) as turns:
            trip = courier.route(turns, loans, packing)
            packed = courier.empty(len(filled), packing, trip.rows)
            for source, part in zip(sources, packing.views(packed), strict=True):
                for slot, expert in zip(filled, part, strict=True):
                    expert.copy_(source[slot].view(expert.shape))
            courier.settle(turns, trip, packing, packed, targets)

    def close(self) -> None:
        self._closed = True
        while self._executors:
            self._executors.popitem()[1].close()

    def _checked(
        self, kind: str, slots: object, experts: object, mapping: object
    ) -> tuple[list[Tensor], list[Tensor], list[list[int]]]:
        """Ranks meet in the first call, and later refuse a turn, so that none is left waiting."""
        if self._closed:
            raise ConfigError("the buffer is destroyed: construct a new one")
        try:
            checked = _checked(kind, slots, experts, mapping, self._peers.size)
        except InputError as error:
            if self._latest is None:
                self._peers.gather(str(error), _MEETING)
            else:
                Turns([self._latest], False).refuse()
            raise
        if self._latest is None:
            complaints = self._peers.gather(None, _MEETING)
            if bad := [rank for rank, complaint in enumerate(complaints) if complaint]:
                raise PeerError(f"ranks {bad} rejected their input: {complaints[bad[0]]}", bad)
        return checked

    def _plan(
        self, table: list[list[int]], like: Tensor, sms: int
    ) -> tuple[Courier, Loans, list[int]]:
        """The last result lists this rank's slots that hold an expert."""
        rank, local = self._peers.rank, len(like)
        ep = self._latest = self._executor(len(table[0]), like.device, sms)
        flat = [expert for row in table for expert in row]
        owners = Counter(expert // local for expert in set(flat) - {-1})
        own = range(rank * local, (rank + 1) * local)
        places, targets = loans_of(flat, own, owners[rank], ep.top_k)
        filled = [slot for slot, expert in enumerate(table[rank]) if expert >= 0]
        tables = [torch.tensor(t, dtype=torch.int32).to(ep.device) for t in (places, targets)]
        loans = Loans(tables[0], tables[1].view(-1, ep.top_k), len(filled))
        return Courier(ep, _ROWS // max(owners.values(), default=1)), loans, filled

    def _executor(self, slots: int, device: torch.device, sms: int) -> Executor:
        if (slots, device) not in self._executors:
            peers, topology = self._peers, self._topology
            file_decides = topology is not None and isinstance(topology.kernels.sms, int)
            self._executors[slots, device] = Executor(
                Bootstrap(peers.store, peers.rank, peers.global_ranks, peers.timeout),
                topology,
                hidden=ROW_BYTES // 4,
                num_experts=peers.size * slots,
                top_k=min(peers.size * slots, MOST_COPIES),
                max_tokens=_ROWS,
                dtype=torch.float32,
                device=device,
                sms=None if file_decides else sms or None,
                timeout=peers.timeout,
            )
        return self._executors[slots, device]


def _checked(
    kind: str, slots: object, experts: object, mapping: Any, ranks: int
) -> tuple[list[Tensor], list[Tensor], list[list[int]]]:
    if capturing():
        raise InputError(
            "the lb_* calls read their mapping on the host, which no graph can capture"
        )
    names = (f"redundant_expert_{kind}", f"expert_{kind}")
    redundant, own = map(_tensors, names, (slots, experts))
    if not (isinstance(mapping, Tensor) and mapping.dim() == 2 and mapping.dtype == torch.int32):
        raise InputError("redundancy_mapping must be an int32 tensor with two dimensions")
    wanted = [ranks, len(redundant[0])]
    if list(mapping.shape) != wanted:
        raise InputError(
            f"redundancy_mapping has shape {list(mapping.shape)}, but must be {wanted}"
        )
    if len(redundant) != len(own):
        raise InputError(f"{names[0]} has {len(redundant)} tensors, and {names[1]} {len(own)}")
    for pair in zip(redundant, own, strict=True):
        sizes = {math.prod(tensor.shape[1:]) * tensor.itemsize for tensor in pair}
        places = {tensor.device for tensor in (*pair, own[0])}
        if len(sizes) + len(places) > 2 or [*map(len, pair)] != [wanted[1], len(own[0])]:
            raise InputError(
                f"{names[0]} has {list(pair[0].shape)} {pair[0].dtype}, and {names[1]} "
                f"{list(pair[1].shape)} {pair[1].dtype}: give {wanted[1]} slots and {len(own[0])} "
                "experts of equally many bytes, on one device"
            )
        if kind == "grads" and {tensor.dtype for tensor in pair} != {torch.float32}:
            raise InputError(f"{names[0]} and {names[1]} must be float32")
    table = mapping.tolist()
    for expert, copies in Counter(expert for row in table for expert in row).items():
        if not -1 <= expert < ranks * len(own[0]):
            raise InputError(
                f"redundancy_mapping names expert {expert}: "
                f"ids must be from 0 to {ranks * len(own[0]) - 1}, or -1 for none"
            )
        if expert >= 0 and copies > MOST_COPIES:
            raise InputError(f"expert {expert} has {copies} replicas: give at most {MOST_COPIES}")
    return redundant, own, table


def _tensors(name: str, given: object) -> list[Tensor]:
    tensors: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not tensors or not all(
        isinstance(t, Tensor) and is_plain(t) and t.is_contiguous() and t.dim() and t.numel()
        for t in tensors
    ):
        raise InputError(f"{name} must be a contiguous tensor with values, or a list of such")
    return [tensor.detach() for tensor in tensors]
