"""A buffer's executors: built on first use, and outgrown by all ranks together.

Only the rank that brings too many tokens knows that an executor is too small. It says so and
refuses its turn, which fails the call on every rank. All then meet, build a larger executor and
repeat the call. A dispatch that waits for its counts sees the refusal at once, so it pays nothing
for this. One that does not wait asks the other hosts, while its kernels are already on their way.
"""

import os
import uuid
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from hybrid_ep.errors import ConfigError, InputError, PeerError
from hybrid_ep.executor import Executor
from hybrid_ep.executor.setup import DEFAULT_TIMEOUT, covered_cluster
from hybrid_ep.extension.deep_ep.entry import Kind, Need, PoolEntry, close_executors, idle_executors
from hybrid_ep.extension.deep_ep.groups import bootstrap_of
from hybrid_ep.extension.deep_ep.host_all_reduce import HostAllReduce
from hybrid_ep.extension.deep_ep.masks import Masks
from hybrid_ep.plan import Cluster
from hybrid_ep.plan.limits import LIMITS, MAX_INDEX
from hybrid_ep.runtime.bootstrap import Bootstrap
from hybrid_ep.runtime.capture import capturing
from hybrid_ep.topology import Topology, detect_node_sizes

T = TypeVar("T")
Send = Callable[[PoolEntry], T]
Prepare = Callable[[], tuple[Need, Send[T]]]
"""Checks a dispatch's arguments, and gives what it needs and how to make it."""

_LEAST_TOKENS = 256
_DECODES_IN_FLIGHT = 2
_MEETING = "the sizing of a deep_ep buffer"


class ExecutorPool:
    """Construction is collective. `topology` may be replaced until the first dispatch.

    With `masking`, the low-latency executors can mask ranks, and `masks` has them. `timeout`
    overrides the topology's from the end of construction, at which ranks may arrive far apart.
    """

    lb_storage: Tensor | None = None
    """What an `EPBuffer` has reserved for redundant experts. DeepEP's callers look for it here."""

    def __init__(self, group: object, masking: bool = False, timeout: float | None = None) -> None:
        path = os.environ.get("HYBRID_EP_TOPOLOGY")
        self.topology = Topology.load(path) if path else None
        self.peers = bootstrap_of(
            group, self.topology.timeout if self.topology else DEFAULT_TIMEOUT
        )
        if self.topology is None:
            self.cluster = Cluster(tuple(detect_node_sizes(self.peers)))
        else:
            self.cluster = covered_cluster(self.topology, self.peers.global_ranks)
        self.masks = Masks(self.peers.size) if masking else None
        self.peers.timeout, self._timeout = timeout or self.peers.timeout, timeout
        self._entries: dict[Kind, PoolEntry] = {}
        self._latest: dict[bool, PoolEntry] = {}  # By whether it is for low latency.
        self._names: list[str] = []
        self._routings = 0
        self._closed = False

    @property
    def node(self) -> range:
        """The ranks of this rank's node."""
        return self.cluster.nodes[self.cluster.node_of[self.peers.rank]]

    @cached_property
    def host_all_reduce(self) -> HostAllReduce:
        """Its first use is collective."""
        return HostAllReduce(self.peers)

    def declared(self, prepare: Prepare[T], low_latency: bool = False, started: bool = False) -> T:
        """Makes a dispatch whose need is the same on all ranks, so that none has to ask."""
        self._require_open()
        if low_latency and self.masks:
            self.masks.catch_up()
        try:
            need, send = prepare()
        except Exception as error:
            latest = self._latest.get(low_latency)
            if (latest is None or latest.provisional) and self._obstacle() is None:
                self._meet(error)
            elif latest is not None:
                latest.refuse(started=started)
            raise
        entry = self._latest[low_latency] = self._fitting(need) or self._grow(need)
        return entry.run(send, started=started)

    def undeclared(self, prepare: Prepare[T], waits: bool) -> T:
        """Makes a dispatch whose size only this rank knows. `waits`: on the host, for counts."""
        # With no executor yet, every rank is short and knows that the others are.
        if False not in self._latest or capturing():
            return self.declared(prepare)
        result = self._attempt(prepare, waits)
        if result is not None:
            return result
        need, send = prepare()
        return self._grow(need).run(send)

    def prebuild(self, need: Need | None) -> PoolEntry | None:
        """Collective. Builds an executor before any call, if all ranks expect the same `need`."""
        sizes = need and (need.kind.hidden, need.kind.num_experts, need.capacity)
        agreed = len(set(self.peers.gather(sizes, _MEETING))) == 1
        return self._grow(need) if need and agreed else None

    def check_handle(
        self, handle: Any, kind: type[T], low_latency: bool | None = False, started: bool = False
    ) -> T:
        """`handle`, if it is of `kind`. `low_latency` is None for a call that takes no turn."""
        self._require_open()
        if isinstance(handle, kind):
            return handle
        if low_latency is not None and low_latency in self._latest:
            self._latest[low_latency].refuse(started)
        raise InputError(
            f"handle is a {type(handle).__name__}: pass the one that this call's dispatch returned"
        )

    def close(self) -> None:
        """Collective, and may be repeated."""
        self._closed = True
        self._entries.clear()
        self._latest.clear()
        vars(self).pop("host_all_reduce", None)
        close_executors(self._names)

    def _require_open(self) -> None:
        if self._closed:
            raise ConfigError("the buffer is destroyed: construct a new one")

    def _fitting(self, need: Need) -> PoolEntry | None:
        entry = self._entries.get(need.kind)
        if entry is None or entry.provisional or not entry.holds(need):
            return None
        while entry.smaller is not None and entry.smaller.holds(need):
            entry = entry.smaller
        return entry

    def _attempt(self, prepare: Prepare[T], waits: bool) -> T | None:
        """The dispatch's result, or None on all ranks if one is short."""
        self._routings += 1
        trouble: Exception | None = None
        short = False
        try:
            need, send = prepare()
            self._latest[False] = self._entries.get(need.kind, self._latest[False])
            short = self._fitting(need) is None
        except Exception as error:
            trouble = error
        entry = self._latest[False]
        anyone_short = self._poll(short, waits, entry)
        if short or trouble is not None:
            entry.refuse()
        else:
            try:
                result = entry.run(send)
            except Exception as error:
                trouble = error
            if trouble is None and (waits or not anyone_short()):
                return result

        fault = entry.settle() if waits or anyone_short() else None
        if trouble is not None and not anyone_short():
            raise trouble
        trouble = trouble or fault
        # Those that are not short saw the refusal. Any other trouble must reach the caller.
        if trouble is not None and (short or not isinstance(trouble, PeerError)):
            self._meet(trouble)
            raise trouble
        return None

    def _poll(self, short: bool, waits: bool, entry: PoolEntry) -> Callable[[], bool]:
        """Says if this rank is short, and returns what tells whether any is.

        If the call `waits`, the answer holds once the call has failed and all have taken its turn.
        """
        if not waits:
            return partial(_any, self.host_all_reduce.start([short]), entry)
        store, number = self.peers.store, self._routings
        if short:
            store.add(f"short/{number}", 1)  # Unlike `set`, this returns only once it is stored.
        return lambda: store.check([f"short/{number}"])

    def _meet(self, offer: Need | Exception) -> list[Any]:
        """Every rank's sizes, whether it has captured, and a new name. Or else its complaint."""
        if isinstance(offer, Exception):
            return self.peers.gather(str(offer), _MEETING)
        sizes = (offer.capacity, offer.tokens, offer.top_k, offer.sms or 0)
        captured = offer.kind in self._entries and self._entries[offer.kind].captured
        return self.peers.gather((*sizes, captured, uuid.uuid4().hex), _MEETING)

    def _grow(self, need: Need) -> PoolEntry:
        kind, old = need.kind, self._entries.get(need.kind)
        if obstacle := self._obstacle():
            if old is None or not old.holds(need):
                raise ConfigError(f"the buffer must allocate for {_describe(need)}, {obstacle}")
            # Ranks that replay a graph must meet the others' eager calls on the same executor.
            old.provisional &= not capturing()
            return old
        offers = self._meet(need)
        if bad := [rank for rank, offer in enumerate(offers) if isinstance(offer, str)]:
            raise PeerError(f"ranks {bad} rejected their input: {offers[bad[0]]}", bad)
        capacity, tokens, top_k, sms, captured, name = map(max, zip(*offers, strict=True))
        top_k = max(top_k, 1 if old is None or old.provisional else old.top_k)
        if old is not None and capacity <= old.capacity and top_k == old.top_k:
            entry = old
        else:
            ep = self._build(kind, self._capacity(kind, capacity, top_k), top_k, sms)
            entry = PoolEntry(ep, name, self.peers.global_ranks)
            if kind.low_latency and old is not None and old.top_k == top_k:
                entry.smaller = old if captured else old.smaller
            self._names.append(name)
            if self.masks and kind.low_latency:
                self.masks.add(ep)
        entry.provisional = not tokens and (old is None or old.provisional)
        self._entries[kind] = self._latest[kind.low_latency] = entry
        if entry is not old:
            del old  # Or it would not be idle.
            idle = self.peers.gather(idle_executors(self.peers.global_ranks), _MEETING)
            close_executors(sorted(set.intersection(*idle)))
        return entry

    def _obstacle(self) -> str | None:
        """Why the ranks cannot meet now, and what to do about it."""
        if capturing():
            return (
                "which a CUDA graph cannot capture, and it could not know that earlier: on every "
                "rank, run the largest call once before capturing, as a warm-up forward does"
            )
        if self.masks and self.masks.ranks:
            return (
                f"which takes every rank, and {sorted(self.masks.ranks)} are masked: "
                "make the largest call before that"
            )
        return None

    def _capacity(self, kind: Kind, tokens: int, top_k: int) -> int:
        """Doubling keeps a slowly rising size from growing at every step."""
        old = self._entries.get(kind)
        if old is not None and tokens <= old.capacity:
            return old.capacity
        if old is None and kind.low_latency:
            return tokens  # Most callers never declare another.
        limit = LIMITS["decode_tokens" if kind.low_latency else "max_tokens"][1]
        least = 1 if kind.low_latency else _LEAST_TOKENS
        doubled = max(least, 1 << (tokens - 1).bit_length())
        return max(tokens, min(doubled, limit, MAX_INDEX // (self.peers.size * top_k)))

    def _build(self, kind: Kind, capacity: int, top_k: int, sms: int) -> Executor:
        peers = self.peers
        file_decides = self.topology is not None and isinstance(self.topology.kernels.sms, int)
        return Executor(
            Bootstrap(peers.store, peers.rank, peers.global_ranks, peers.timeout),
            self.topology,
            hidden=kind.hidden,
            num_experts=kind.num_experts,
            top_k=top_k,
            max_tokens=1 if kind.low_latency else capacity,
            dtype=kind.dtype,
            device=kind.device,
            decode_tokens=capacity if kind.low_latency else 0,
            in_flight=_DECODES_IN_FLIGHT if kind.low_latency else 1,
            sms=None if file_decides else sms or None,
            timeout=self._timeout,
            masking=self.masks is not None and kind.low_latency,
        )


def _describe(need: Need) -> str:
    kind = need.kind
    return (
        f"{need.capacity} tokens of {kind.hidden} x {kind.dtype}, "
        f"each for {need.top_k} of {kind.num_experts} experts"
    )


def _any(sums: Callable[[], list[int]], entry: PoolEntry) -> bool:
    try:
        return sums()[0] > 0
    except PeerError:
        entry.settle()  # The executor waits for the same rank, and can name it.
        raise
