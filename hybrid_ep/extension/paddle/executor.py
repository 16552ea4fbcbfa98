"""The executor, as Paddle sees it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import paddle
import torch

from hybrid_ep import executor
from hybrid_ep.errors import ConfigError, InputError
from hybrid_ep.executor import Pending
from hybrid_ep.executor.autograd import combine_backward, dispatch_backward, values_backward
from hybrid_ep.executor.setup import DEFAULT_TIMEOUT, checked_timeout
from hybrid_ep.executor.validate import DispatchArgs
from hybrid_ep.extension.paddle.autograd import Tensors, attach, needs_grad
from hybrid_ep.extension.paddle.group import peers_of
from hybrid_ep.extension.paddle.tensors import (
    DTYPES,
    current_device,
    on_paddle_stream,
    to_paddle,
    to_torch,
    torch_dtype,
)
from hybrid_ep.topology import Topology

T = TypeVar("T")

_SHARED = frozenset(
    {"backend", "topology", "plan", "memory_bytes", "local_experts", "placement", "rank", "ranks"}
    | {"hidden", "num_experts", "top_k", "max_tokens", "decode_tokens", "in_flight", "sms"}
    | {"timeout", "record_routing"}
)


class Handle:
    """A dispatch's routing. It may be used any number of times, and any number may be alive."""

    def __init__(self, inner: executor.Handle) -> None:
        self._inner = inner
        # An output of the dispatch's node, which leads each combine's backward on to it, even on a
        # rank whose rows are detached. Gone once that node has run.
        self._anchor: paddle.Tensor | None = None

    @property
    def rows_needed(self) -> paddle.Tensor:
        """The rows that all tokens need here, padding included: a 0-d int32 on the device."""
        needed = self._inner.rows_needed
        with on_paddle_stream(needed.device):
            return to_paddle(needed.clone())


@dataclass(slots=True, eq=False)
class Dispatched:
    """The fields of `hybrid_ep.Dispatched`, as Paddle tensors."""

    x: paddle.Tensor
    scales: paddle.Tensor | None
    counts: paddle.Tensor
    host_counts: list[int] | None
    offsets: paddle.Tensor | None
    weights: paddle.Tensor | None
    topk_ids: paddle.Tensor | None
    grad_proxy: paddle.Tensor | None
    handle: Handle


class Executor:
    """`hybrid_ep.Executor` on Paddle's current device, with the same options and attributes.

    Args:
        group: A Paddle group, or None for all ranks.
        topology: A `Topology`, the path or name of its file, or None to detect it.
        dtype: Of the rows: paddle.bfloat16, paddle.float16 or paddle.float32, or its name.
        options: Those of `hybrid_ep.Executor`, from `hidden` on, but for `device`.
    """

    def __init__(
        self,
        group: Any = None,
        topology: Topology | str | os.PathLike[str] | None = None,
        *,
        dtype: Any = paddle.bfloat16,
        **options: Any,
    ) -> None:
        timeout = DEFAULT_TIMEOUT
        with suppress(ConfigError):  # The executor raises it, on every rank.
            timeout = checked_timeout(options.get("timeout"), None)
        peers = peers_of(group, timeout)
        self._inner = executor.Executor(
            peers, topology, dtype=torch_dtype(dtype), device=current_device(), **options
        )
        self._sequencer = self._inner._calls.sequencer

    def dispatch(
        self, x: paddle.Tensor, topk_ids: Any = None, topk_weights: Any = None, **options: Any
    ) -> Dispatched:
        """Sends each row of `x` to its experts, and returns the rows that reach this rank."""
        got = self._dispatch(False, x, topk_ids, topk_weights, options)
        return self._dispatched(x, topk_weights, options, got)

    def combine(
        self,
        y: paddle.Tensor,
        handle: Handle,
        *,
        weights: Any = None,
        topk_weights: Any = None,
        bias: Any = None,
    ) -> paddle.Tensor:
        """Returns `[T, hidden]`: the sum of each token's rows in `y`, or zeros if it has none."""
        options = {"weights": weights, "topk_weights": topk_weights, "bias": bias}
        out = self._run(self._inner.combine, y, handle, **options)
        return self._combined(y, handle, weights, topk_weights, bias, out)

    def start_dispatch(
        self, x: paddle.Tensor, topk_ids: Any = None, topk_weights: Any = None, **options: Any
    ) -> Pending[Dispatched]:
        """Like `dispatch`, but returns with the transfer running. Leave the inputs unchanged."""
        pending = self._dispatch(True, x, topk_ids, topk_weights, options)
        return self._later(pending, partial(self._dispatched, x, topk_weights, options))

    def start_combine(
        self,
        y: paddle.Tensor,
        handle: Handle,
        *,
        weights: Any = None,
        topk_weights: Any = None,
        bias: Any = None,
    ) -> Pending[paddle.Tensor]:
        """Like `combine`, but returns with the transfer running. Leave the inputs unchanged."""
        options = {"weights": weights, "topk_weights": topk_weights, "bias": bias}
        pending = self._run(self._inner.start_combine, y, handle, **options)
        return self._later(pending, partial(self._combined, y, handle, weights, topk_weights, bias))

    def combine_weights(self, w: paddle.Tensor, handle: Handle) -> paddle.Tensor:
        """Returns a value for each dispatched weight to its source, shaped as that was sent."""
        returned = self._run(self._inner.combine_weights, w, handle)
        sequencer, route = self._sequencer, handle._inner._route

        def backward(grads: Any, _: Tensors) -> Tensors:
            return values_backward(sequencer, route, route.slots.pack(grads[0])), grads[
                0
            ].new_zeros(1)

        return attach([returned], [w, handle._anchor], backward)[0]

    def check(self) -> None:
        """Waits for all calls so far, and raises the first fault that they found."""
        self._run(self._inner.check)

    def stats(self) -> dict[str, Any]:
        """What the transport has moved to this rank since construction."""
        return self._run(self._inner.stats)

    def close(self) -> None:
        """Frees everything, in bounded time, even if peers are gone. May be repeated."""
        self._run(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model share its executor."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED:
            raise AttributeError(f"the Paddle Executor has no attribute {name!r}")
        return getattr(self._inner, name)

    @property
    def dtype(self) -> Any:
        return next(ours for ours, theirs in DTYPES.items() if theirs is self._inner.dtype)

    def _run(self, method: Callable[..., T], *arguments: Any, **options: Any) -> T:
        with on_paddle_stream(self._inner.device):
            return method(*map(_lowered, arguments), **{k: _lowered(v) for k, v in options.items()})

    def _dispatch(
        self, started: bool, x: Any, ids: Any, weights: Any, options: dict[str, Any]
    ) -> Any:
        args = self._run(DispatchArgs, x, ids, weights, **options)
        if args.quantize in ("mxfp8", "nvfp4"):
            self._run(self._inner._calls.refuse, args.handle, bool(args.low_latency), started)
            raise InputError(f"Paddle has no dtypes for quantize={args.quantize!r}: use 'fp8'")
        with torch.no_grad():  # Only Paddle's mode counts.
            return self._run(self._inner._calls.dispatch, started, args, paddle.is_grad_enabled())

    def _later(self, pending: Pending[Any], finish: Callable[[Any], T]) -> Pending[T]:
        tracked = paddle.is_grad_enabled()

        def collect() -> T:
            result = self._run(pending.wait)
            with paddle.set_grad_enabled(tracked):
                return finish(result)

        return Pending(collect)

    def _dispatched(
        self, x: Any, sent_weights: Any, options: dict[str, Any], got: executor.Dispatched
    ) -> Dispatched:
        sequencer, route = self._sequencer, got.handle._route
        source = x if options.get("scales") is None else options.get("grad_proxy")
        wanted = needs_grad(source), needs_grad(sent_weights)
        handle = Handle(got.handle)
        owner = weakref.ref(handle)  # The handle holds the node, which must not hold it in turn.

        def backward(grads: Tensors, _: Tensors) -> Tensors:
            if alive := owner():
                alive._anchor = None
            rows, weights = dispatch_backward(sequencer, route, grads[0], grads[1])
            return rows, None if weights is None else route.slots.unpack(weights)

        with on_paddle_stream(self._inner.device):
            # It would otherwise reach Paddle at one address in several calls.
            proxy = None if got.grad_proxy is None else got.grad_proxy.new_zeros(())
            anchor = got.counts.new_empty(1, dtype=torch.float32) if any(wanted) else None
        rows = got.x if proxy is None else proxy.expand(got.x.shape)
        outputs = [rows if wanted[0] else None, got.weights if wanted[1] else None, anchor]
        carrier, weights, handle._anchor = attach(outputs, [source, sent_weights], backward)
        carrier = carrier if wanted[0] else to_paddle(rows)
        counts, offsets, topk_ids = map(to_paddle, (got.counts, got.offsets, got.topk_ids))
        return Dispatched(
            carrier if proxy is None else to_paddle(got.x),
            to_paddle(got.scales),
            counts,
            got.host_counts,
            offsets,
            weights if wanted[1] else to_paddle(got.weights),
            topk_ids,
            None if proxy is None else carrier,
            handle,
        )

    def _combined(
        self, y: Any, handle: Handle, weights: Any, topk_weights: Any, bias: Any, out: torch.Tensor
    ) -> paddle.Tensor:
        sequencer, route = self._sequencer, handle._inner._route
        from_sender = topk_weights is not None
        factors = topk_weights if from_sender else weights

        def backward(grads: Any, saved: Tensors) -> Tensors:
            rows, by_row = saved
            if by_row is not None and from_sender:
                by_row = values_backward(sequencer, route, route.slots.pack(by_row))
            by_row = None if by_row is None else by_row.float()
            grad_y, grad_factors = combine_backward(sequencer, route, grads[0], rows, by_row)
            if grad_factors is not None and from_sender:
                returned = dispatch_backward(sequencer, route, None, grad_factors)[1]
                assert returned is not None
                grad_factors = route.slots.unpack(returned)
            grad_bias = grads[0].clone() if biased else None  # Paddle may add to it in place.
            return grad_y, grad_factors, grad_bias, grads[0].new_zeros(1, dtype=torch.float32)

        biased = needs_grad(bias)
        saved = [y if needs_grad(factors) else None, factors]
        return attach([out], [y, factors, bias, handle._anchor], backward, saved)[0]


def _lowered(value: Any) -> Any:
    """An argument in torch's terms."""
    if isinstance(value, Handle):
        return value._inner
    return torch.float32 if value is paddle.float32 else to_torch(value)
