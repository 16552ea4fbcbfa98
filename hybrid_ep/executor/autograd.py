"""The backward passes, each of them one turn, and the nodes that join transfers to the graph.

The engine runs nodes in the reverse of the order in which they were made, so all ranks take their
backward turns in one order. Under activation checkpointing every node saves a tensor, and unpacks
it before its turn: recomputation then starts and stops between the same two calls on every rank,
whatever a rank's own experts saved.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from hybrid_ep.errors import InputError
from hybrid_ep.executor.handle import Handle, RouteRecord
from hybrid_ep.executor.sequencer import Sequencer
from hybrid_ep.executor.validate import as_rows
from hybrid_ep.runtime.tensors import as_plain, first_order, require_eager
from hybrid_ep.runtime.torch_compat import (
    backward_keeps_graph,
    bare_apply,
    empty_on_current,
    saved_tensor_hooks,
)

# Products are taken in float32, this many at a time, so that the temporaries stay small.
_PRODUCTS = 1 << 25
_NOT_ZEROED = (
    "these experts train on rows that were dispatched for inference, so unused rows may put NaN "
    "in their gradients: dispatch in grad mode, and in a captured low-latency call let x "
    "require grad"
)
_empty_on_host = empty_on_current(torch.device("cpu"))


def dispatch_backward(
    sequencer: Sequencer, route: RouteRecord, grad_rows: Tensor | None, grad_weights: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the `[T, H]` rows and the `[T, K]` weights."""
    rows = values = None
    if grad_rows is not None:
        rows = as_rows(_plain_gradient(sequencer, route, grad_rows))
    if grad_weights is not None:
        values = _plain_gradient(sequencer, route, grad_weights).contiguous()
    return sequencer.combine_along(route, rows, values)[:2]


def combine_backward(
    sequencer: Sequencer,
    route: RouteRecord,
    grad_out: Tensor,
    y: Tensor | None,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the rows and, given `y`, of their weights. Zero where no real row is."""
    grad_out, ones = _plain_gradient(sequencer, route, grad_out), None
    if weights is not None or route.layout.spec.max_rows is not None:
        # These arrive as one on real rows, and zero on the others, which may hold anything.
        ones = grad_out.new_ones(route.routing.tokens, route.slots.top_k, dtype=torch.float32)
    _, grad_y, _, arrived, _ = sequencer.dispatch_along(route, as_rows(grad_out), ones)
    assert grad_y is not None
    if route.layout.spec.max_rows is not None and not route.zeroed:
        warnings.warn(_NOT_ZEROED, RuntimeWarning, stacklevel=1)
    if arrived is None:
        return grad_y, None
    unreal = arrived == 0
    if route.layout.spec.layout == "plain":
        unreal = unreal.all(-1)
    grad_weights = None if y is None else _dots(grad_y, y).masked_fill_(unreal, 0)
    if weights is not None:
        grad_y.mul_(weights.unsqueeze(-1))
    return grad_y.masked_fill_(unreal.unsqueeze(-1), 0), grad_weights


def values_backward(sequencer: Sequencer, route: RouteRecord, grad_values: Tensor) -> Tensor:
    """The gradient of the values that `combine_weights` returned to their sources."""
    grad_values = _plain_gradient(sequencer, route, grad_values).contiguous()
    *_, weights, _ = sequencer.dispatch_along(route, None, grad_values)
    assert weights is not None
    return weights


def _plain_gradient(sequencer: Sequencer, route: RouteRecord, grad: Tensor) -> Tensor:
    """Refuses the backward pass's turn, if no kernel can read `grad`."""
    try:
        require_eager()
        return as_plain("a gradient", grad)
    except InputError:
        sequencer.refuse(route.layout.spec.low_latency, False)
        raise


def _dots(first: Tensor, second: Tensor) -> Tensor:
    step = max(1, _PRODUCTS // first.shape[-1])
    pairs = zip(first.flatten(0, -2).split(step), second.flatten(0, -2).split(step), strict=True)
    return torch.cat([(a.float() * b).sum(-1) for a, b in pairs]).view(first.shape[:-1])


def needs_grad(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator would add a microsecond to every call)
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def anchor_of(handle: Handle) -> Tensor | None:
    """None if the dispatch made no graph, or a backward pass has freed it."""
    anchor = handle._anchor
    return None if anchor is None or hasattr(anchor.grad_fn, "freed") else anchor


class GraphBuilder:
    """Each method gives the results of a finished transfer their history. Grad mode must be on.

    Results reach `forward` inside tuples, and never leave it as views. Autograd would otherwise
    forbid the caller to change them in place.
    """

    def __init__(self, sequencer: Sequencer, device: torch.device) -> None:
        self.sequencer = sequencer
        with torch.inference_mode(False):
            self.blank = torch.empty(0, dtype=torch.float32, device=device)

    def dispatch(
        self,
        route: RouteRecord,
        x: Tensor | None,
        topk_weights: Tensor | None,
        rows: Tensor | None,
        weights: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """The first two were sent. Gives the two that were received, and the handle's anchor."""
        # Each argument and result of a node costs time, even if it is None.
        if topk_weights is None or not topk_weights.requires_grad:
            rows, anchor = _attach_dispatch((self, route, rows, None), x)
        elif x is None or not x.requires_grad:
            weights, anchor = _attach_dispatch((self, route, None, weights), topk_weights)
        else:
            rows, weights, anchor = _attach_dispatch((self, route, rows, weights), x, topk_weights)
        return rows, weights, anchor

    def combine(
        self, handle: Handle, out: Tensor, y: Tensor, weights: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        return _attach_combine((self, handle._route, out), y, weights, bias, anchor_of(handle))

    def values(self, handle: Handle, returned: Tensor, values: Tensor) -> Tensor:
        return _attach_values((self, handle._route, returned), values, anchor_of(handle))


class _DispatchNode(Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: tuple[GraphBuilder, RouteRecord, Tensor | None, Tensor | None],
        *sent: Tensor,
    ) -> tuple[Tensor | None, ...]:
        graph, route, rows, weights = results
        ctx.along = graph.sequencer, route, rows is not None, weights is not None
        if saved_tensor_hooks(True):  # As under checkpointing. Nothing else needs it.
            ctx.save_for_backward(graph.blank)
        anchor = _empty_on_host((0,), (1,), torch.float32)
        if weights is None:
            return rows if rows is None or rows._base is None else rows.detach(), anchor
        if rows is None:
            return _no_view(weights), anchor
        return _no_view(rows), _no_view(weights), anchor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # An earlier pass may have freed this node, while a second combine still leads here.
        if not hasattr(ctx, "freed"):
            _unpack(ctx)
            if not backward_keeps_graph():
                ctx.freed = True
        sequencer, route, has_rows, has_weights = ctx.along
        given = grads[0] if has_rows else None, grads[-2] if has_weights else None
        results = first_order(partial(dispatch_backward, sequencer, route), *given)
        return None, *(grad for grad in results if grad is not None)


class _CombineNode(Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: tuple[GraphBuilder, RouteRecord, Tensor],
        y: Tensor,
        weights: Tensor | None,
        bias: Tensor | None,
        anchor: Tensor | None,
    ) -> Tensor:
        graph, route, out = results
        ctx.along = graph.sequencer, route
        ctx.save_for_backward(y if needs_grad(weights) else None, weights, graph.blank)
        return _no_view(out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        y, weights, _ = _unpack(ctx)
        # The turn is taken even if this rank needs nothing from it, because a peer may.
        grad_y, grad_weights = first_order(
            partial(combine_backward, *ctx.along), grad_out, y, weights
        )
        return None, grad_y, grad_weights, grad_out if ctx.needs_input_grad[3] else None, None


class _ValuesNode(Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: tuple[GraphBuilder, RouteRecord, Tensor],
        values: Tensor,
        anchor: Tensor | None,
    ) -> Tensor:
        graph, route, returned = results
        ctx.along = graph.sequencer, route
        ctx.save_for_backward(graph.blank)
        return _no_view(returned)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _unpack(ctx)
        return None, first_order(partial(values_backward, *ctx.along), grad), None


_attach_dispatch = bare_apply(_DispatchNode)
_attach_combine = bare_apply(_CombineNode)
_attach_values = bare_apply(_ValuesNode)


def _no_view(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor.detach()


def _unpack(ctx: Any) -> tuple[Any, ...]:
    """Under checkpointing, this is what starts the recomputation."""
    return ctx.saved_tensors
