"""What calls return, and what the executor remembers of a dispatch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from hybrid_ep.backend import RouteSpec, Routing
from hybrid_ep.errors import Error, InputError
from hybrid_ep.runtime.torch_compat import Size, outside_graph

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class LayoutSpec:
    """A dispatch's layout options, checked. `key` covers those that all ranks must share.

    `rows_shape` is that of the dispatched rows, or None if each call counts them.
    """

    spec: RouteSpec
    experts: int
    key: int
    rows_shape: Size | None


@dataclass(frozen=True, slots=True)
class Slots:
    """How the `width` columns of the caller's weights lie in a token's `top_k` slots.

    They are its first slots, unless `picks` has the column of each slot, or -1 for an empty one.
    """

    top_k: int
    width: int
    picks: Tensor | None = None

    def pack(self, weights: Tensor) -> Tensor:
        """`[T, width]` as contiguous float32 `[T, top_k]`."""
        if self.picks is not None:
            weights = weights.gather(1, self.picks.clamp(min=0)).masked_fill(self.picks < 0, 0)
        elif self.width != self.top_k:
            weights = pad(weights, (0, self.top_k - self.width))
        return as_float32(weights)

    def unpack(self, values: Tensor) -> Tensor:
        """`[T, top_k]`, with zeros in empty slots, as `[T, width]`."""
        if self.picks is not None:
            spread = values.new_zeros(values.shape[0], self.width)
            return spread.scatter_add_(1, self.picks.clamp(min=0), values)
        return values if self.width == self.top_k else values[:, : self.width].contiguous()


@dataclass(slots=True, eq=False)
class RouteRecord:
    """A routing, with its dispatch's `sequence_number`. `owner` stands for the executor.

    `zeroed` says that a dispatch along it has zeroed its unused rows.
    """

    owner: object
    sequence_number: int
    layout: LayoutSpec
    slots: Slots
    routing: Routing
    rows_shape: Size
    zeroed: bool = False

    @property
    def leading_shape(self) -> Size:
        return self.rows_shape[:-1]

    @property
    def weights_shape(self) -> Size:
        if self.layout.spec.layout == "plain":
            return (*self.leading_shape, self.slots.top_k)
        return self.leading_shape


class Handle:
    """A dispatch's routing. It may be used any number of times, and any number may be alive."""

    __slots__ = ("__weakref__", "_anchor", "_route")

    def __init__(self, route: RouteRecord, anchor: Tensor | None = None) -> None:
        """`anchor` is an empty output of the dispatch's autograd node, for combines to lead to."""
        self._route = route
        self._anchor = anchor

    @property
    def rows_needed(self) -> Tensor:
        """The rows that all tokens need here, padding included: a 0-d int32 on the device."""
        return self._route.routing.rows_needed


@dataclass(slots=True, eq=False)
class Dispatched:
    """The rows that reached this rank. docs/api.md describes the fields of each layout."""

    x: Tensor
    scales: Tensor | None
    counts: Tensor
    host_counts: list[int] | None
    offsets: Tensor | None
    weights: Tensor | None
    topk_ids: Tensor | None
    grad_proxy: Tensor | None
    handle: Handle


class Pending(Generic[T]):
    """A started call. It holds one of the executor's `in_flight` slots until `wait`."""

    __slots__ = ("__weakref__", "_arguments", "_collect", "_error", "_result")
    _result: T

    def __init__(self, collect: Callable[..., T], arguments: tuple[object, ...] = ()) -> None:
        self._collect: Callable[..., T] | None = collect
        self._arguments = arguments
        self._error: Error | None = None

    def wait(self) -> T:
        """Orders the current stream after the transfer, and gives its result. May be repeated."""
        return outside_graph(self._wait) if is_compiling() else self._wait()

    def _wait(self) -> T:
        if (collect := self._collect) is not None:
            arguments, self._collect, self._arguments = self._arguments, None, ()
            try:
                self._result = result = collect(*arguments)
                return result
            except Error as error:
                self._error = error
        if self._error is not None:
            raise self._error
        if not hasattr(self, "_result"):
            raise InputError("an earlier wait() for this call was interrupted: its result is lost")
        return self._result


def as_float32(tensor: Tensor) -> Tensor:
    """Contiguous too. Looking at the dtype is several times quicker than an idle conversion."""
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()
