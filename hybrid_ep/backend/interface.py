"""What the executor asks of a backend. The executor has checked every argument by then."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar, overload

import torch

from hybrid_ep.errors import Error
from hybrid_ep.plan import Format, Placement, Plan
from hybrid_ep.runtime.bootstrap import Bootstrap

T = TypeVar("T")
_Optional = torch.Tensor | None
Layout = Literal["grouped", "plain", "batched"]
BufferKind = Literal["dispatch", "combine"]


@dataclass(frozen=True)
class Context:
    """What a backend is built from."""

    plan: Plan
    peers: Bootstrap
    device: torch.device
    dtype: torch.dtype
    timeout: float
    buffer_rows: int


@dataclass(frozen=True, slots=True)
class RouteSpec:
    """How a routing's rows are laid out on the ranks that receive them.

    `max_rows` None means exactly the rows needed, which the host waits for. A low-latency spec
    always has one; in the batched layout it is the rows of each expert.
    """

    layout: Layout
    align: int
    max_rows: int | None
    drop: bool
    low_latency: bool
    placement: Placement


@dataclass(slots=True)
class Routing:
    """A routing that a dispatch worked out. It owns its memory and never changes.

    `rows` counts the output's rows, over all experts if batched. `rows_needed` is the true demand,
    padding included (batched: that of the busiest expert), as a 0-d int32 tensor. `state` is the
    backend's own, and does not depend on the other tensors, which the caller may overwrite.
    """

    spec: RouteSpec
    tokens: int
    rows: int
    counts: torch.Tensor
    host_counts: list[int] | None
    offsets: torch.Tensor | None
    topk_ids: torch.Tensor | None
    rows_needed: torch.Tensor
    state: object


@dataclass(frozen=True, slots=True)
class Fp8:
    """How quantized rows are made, and how their scales come out.

    With `cast`, each group's scale is `max(amax, 1e-4) / 448` in float32, lifted to a power of two
    if `round_scale`, and its values are `x * (1 / scale)`, rounded to nearest and saturated.
    `pack` turns float32 scales into their exponent bytes, four to an int32, the first lowest, with
    zeros after the last. Column-major scales have a row stride of 1 and a column stride of the rows
    (batched: of each expert's rows) rounded up to 4.

    All that is for the `format` "fp8". The others take only `cast`, and docs/formats.md defines
    them. Only `prepare` sees `swizzled`: the default one swizzles the row-major scales itself.
    """

    cast: bool
    round_scale: bool
    pack: bool
    column_major: bool
    format: Format = "fp8"
    swizzled: bool = False


@dataclass(slots=True)
class Turn:
    """A call's place among the others.

    Ranks that agree on the call have the same `signature`, a 63-bit number. A low-latency call
    takes a `lane`, the number of a workspace from 0 to `in_flight`, that no other unfinished one
    holds. Other calls have None, and run one after another. `started` says that the result is
    collected later.
    """

    signature: int
    lane: int | None
    started: bool


@dataclass(slots=True)
class DispatchCall:
    """Sends rows, weights or both, along new `ids` or along an earlier `routing`.

    `x` is `[T, H]` with a unit column stride, in the executor's dtype, or in float8_e4m3fn with
    `scales`: `[T, at most ceil(H / 128)]`, float32 or int32, at any strides. `ids` (int16, int32 or
    int64, values unchecked) and `weights` (float32) are contiguous `[T, K]`.

    Rows in MXFP8 or NVFP4 have their format's dtypes, and one of `scales` for each block.
    `global_scale` is NVFP4's: one float32, unchecked. Ranks that differ in it made different calls,
    and one that is not positive, normal and finite is like an id out of range.
    """

    turn: Turn
    spec: RouteSpec
    x: torch.Tensor | None
    ids: torch.Tensor | None = None
    routing: Routing | None = None
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    fp8: Fp8 | None = None
    global_scale: torch.Tensor | None = None


@dataclass(slots=True)
class Delivery:
    """A dispatch's output, in new tensors with the layout's final shapes."""

    routing: Routing
    x: torch.Tensor | None
    scales: torch.Tensor | None
    weights: torch.Tensor | None


@dataclass(slots=True)
class CombineCall:
    """Sums the rows of `y` for each token, returns `values` to their slots, or both.

    `y` is `[routing.rows, H]` with a unit column stride. `weights` and `values` are contiguous
    float32, shaped like a dispatch's weights. `bias` and `out` are contiguous `[T, H]`. In place of
    `weights`, a low-latency call may have `slot_weights`: the sender's own, contiguous `[T, K]`.
    With `sum_slots`, in the plain layout and normal mode, a slot gets the sum of its `values` on
    all ranks that the token came to, in the order of the rows' sums, and not just its own rank's.

    All sums are float32 and start from zero. A rank adds a token's rows in slot order, each times
    its weight (rounded, not fused). A forwarder adds its node's ranks, and the source the nodes,
    both ascending. Every partial sum is rounded to the dtype, whether or not it crosses a link, so
    that a token's bits do not depend on its source. The last sum adds `bias` last, and rounds once.
    On one node the forwarder's sum is the last. A low-latency call sums on ranks, then the source.

    With `fp8`, the partial sums that the last sum adds are cast to MXFP8 once they are rounded.
    """

    turn: Turn
    routing: Routing
    y: torch.Tensor | None
    weights: torch.Tensor | None = None
    values: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    out: torch.Tensor | None = None
    slot_weights: torch.Tensor | None = None
    sum_slots: bool = False
    fp8: bool = False


@dataclass(slots=True)
class Combined:
    """`out` is `[T, H]`. `values` is float32 `[T, K]`, zero in slots that have no row."""

    out: torch.Tensor | None
    values: torch.Tensor | None


@dataclass(slots=True)
class Transfer(Generic[T]):
    """A call under way. `result` exists at once, and holds its values after `finish`.

    `finish`, called once, orders the current stream after the transfer. It is None where that
    is so already, as it always is for a call that was not `started`.
    """

    result: T
    finish: Callable[[], None] | None = None


Finish = Callable[[], None]
DispatchResult = tuple[Routing, _Optional, _Optional, _Optional, Finish | None]
"""The fields of a `Delivery`, and its transfer's `finish`."""
CombineResult = tuple[_Optional, _Optional, Finish | None]
"""The fields of a `Combined`, likewise."""


class RunDispatch(Protocol):
    """A prepared dispatch. It takes a turn and a call apart: building them costs a tenth more.

    The counts, offsets and ids of a new routing are the caller's to overwrite. With `tables`, so
    are those that it gives along an earlier one. With `zero_unused`, all rows and scales that hold
    no token are zero.
    """

    def __call__(
        self,
        signature: int,
        lane: int | None,
        started: bool,
        spec: RouteSpec,
        x: _Optional,
        ids: _Optional,
        routing: Routing | None,
        weights: _Optional,
        scales: _Optional,
        global_scale: _Optional,
        tables: bool,
        zero_unused: bool,
        /,
    ) -> DispatchResult: ...


class RunCombine(Protocol):
    """A prepared combine."""

    def __call__(
        self,
        signature: int,
        lane: int | None,
        started: bool,
        routing: Routing,
        y: _Optional,
        weights: _Optional,
        values: _Optional,
        bias: _Optional,
        out: _Optional,
        slot_weights: _Optional,
        /,
    ) -> CombineResult: ...


class Backend(ABC):
    """Moves rows between ranks. Construction and every call are collective.

    Each call begins by comparing the ranks' signatures. If a rank refused its input, has an id
    out of range or made another call, all ranks skip the call and stay in step: a new routing is
    empty everywhere, other outputs are unspecified, and each rank has a fault (its own `InputError`
    if its ids were wrong, else a `PeerError`).

    A dispatch that waits on the host raises its own fault. Other calls leave theirs for `fault`.
    Rows that do not fit are dropped; unless the spec says `drop`, the rank that lost them has a
    `CapacityError`, and a later call along that routing is skipped, with the same error there
    and a `PeerError` on the rest.

    A wait that passes its deadline breaks the backend: from then on `fault` returns that
    `PeerError` every time, and calls raise it.
    """

    name: ClassVar[str]

    @abstractmethod
    def __init__(self, context: Context) -> None: ...

    @classmethod
    @abstractmethod
    def unusable(cls, context: Context) -> str | None:
        """Why this backend cannot run here, and what to change; None if it can.

        Collective, and the same answer on every rank.
        """

    @abstractmethod
    def dispatch(self, call: DispatchCall) -> Transfer[Delivery]: ...

    @abstractmethod
    def combine(self, call: CombineCall) -> Transfer[Combined]: ...

    @overload
    def prepare(self, call: DispatchCall) -> RunDispatch: ...

    @overload
    def prepare(self, call: CombineCall) -> RunCombine: ...

    def prepare(self, call: DispatchCall | CombineCall) -> RunDispatch | RunCombine:
        """Gives the function that makes `call` and all later calls like it. Local, and internal.

        Those differ from it only in their turn, their tensors' memory and strides, their numbers of
        tokens and rows (`max_rows` too, unless it is None), the dtype of `ids`, which routing they
        follow, and `bias` and `out`. Their tensors may require grad, and a contiguous batched `y`
        may have its three dimensions. The default undoes both, for `dispatch` and `combine`.
        """
        from hybrid_ep.backend import unprepared  # It imports this module.

        if isinstance(call, DispatchCall):
            return partial(unprepared.run_dispatch, self, call.fp8)
        return partial(unprepared.run_combine, self, call.sum_slots, call.fp8)

    @abstractmethod
    def refuse(self, lane: int | None) -> None:
        """Takes this rank's turn in a call whose input it rejects, so that its peers fail at once.

        Leaves no fault on this rank.
        """

    @abstractmethod
    def buffer(self, kind: BufferKind, index: int) -> torch.Tensor:
        """Zero-copy buffer number `index`, below `in_flight`, free for the current stream to write.

        It is contiguous, and always the same memory: `[max(max_tokens, decode_tokens), H]` for
        dispatch, `[buffer_rows, H]` for combine. Collective, since the first use allocates. Calls
        recognise its leading rows by their address.
        """

    @abstractmethod
    def fault(self) -> Error | None:
        """Takes the oldest fault found so far, without waiting, and forgets any later ones."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits on the host for all that has been launched."""

    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """Totals since construction.

        `dispatch` and `combine` each map `nvlink_rows` and `rail_rows` to the rows that reached
        this rank over that link; calls that move only weights count nothing. `dispatch` also has
        `dropped_rows`. `expert_rows` lists, for all E experts, the rows that new routings sent to
        it on this rank. `wait_seconds` lists, by rank, the time spent waiting for it to begin
        calls. A wait for a rank of another node may be put down to its forwarder.
        """

    @abstractmethod
    def memory_bytes(self) -> int:
        """The device memory that the backend holds between calls."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything, in bounded time, even if peers are gone. May be repeated."""

    def release(self) -> None:  # noqa: B027 (by default the garbage collector does it all)
        """In place of `close`, for an executor that was dropped. Local, and internal."""
