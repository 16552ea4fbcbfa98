"""The layer's transfers and GEMMs in their order, as one node of the autograd graph.

Forward is dispatch, two GEMMs and a combine. Backward dispatches the output's gradient along the
same handle, and combines the rows' gradient while it computes those of the matrices. With
spare slots, each pass fills them while its rows travel, and backward ends by returning their
gradients.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hybrid_ep.errors import InputError
from hybrid_ep.executor import Dispatched
from hybrid_ep.nn import local
from hybrid_ep.nn.call import Call
from hybrid_ep.nn.gemms import FAST
from hybrid_ep.nn.overlap import gemms_beside_combine
from hybrid_ep.nn.plain import PlainGemms
from hybrid_ep.nn.replicas import Spares
from hybrid_ep.nn.replicas.passes import Filled, Replicas, forward_turns, slots_for, spares_in_call
from hybrid_ep.nn.turns import Turns


def run(call: Call, x: Tensor, ids: Tensor, weights: Tensor, matrices: local.Matrices) -> Tensor:
    return _Layer.apply(call, torch.is_grad_enabled(), ids, x, weights, *matrices)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, tracked: bool, ids: Tensor, x: Tensor, weights: Tensor, *rest: Any
    ) -> Tensor:
        matrices, keep = local.Matrices(*rest), tracked and any(ctx.needs_input_grad)
        routing, replicas = call.routing, None
        if call.spares:
            Spares.of(call.ep, slots_for(call.spares, matrices))
        fixed = routing["max_rows"] is not None or routing["low_latency"]
        spares = spares_in_call(call.ep, call.spares, fixed)
        with Turns(forward_turns(call.ep, spares), routing["low_latency"]) as turns:
            if spares is not None:
                replicas = Replicas(spares, call.ep, turns, ids, routing["placement"], call.spares)
                ids, routing = replicas.ids, routing | {"placement": replicas.placement}
            got, filled = _dispatch(call, turns, replicas, matrices, x, ids, weights, **routing)
            assert got.offsets is not None and got.weights is not None
            gemms = call.path.gemms(got.offsets, len(got.x), call.gate, call.sms)
            if isinstance(gemms, PlainGemms) and got.host_counts is not None:
                gemms.bounds = [0, *accumulate(got.host_counts)]
            y, both = local.forward(gemms, got.x, got.weights, matrices, keep, _slots(filled))
            out = turns.take().combine(y, got.handle)
        if keep:
            ctx.call, ctx.gemms, ctx.handle = call, gemms, got.handle
            ctx.replicas = replicas if call.spares else None
            rows = got.x if matrices.gate_up.requires_grad else None
            ctx.save_for_backward(rows, both, got.weights, *matrices)
        return out.detach()  # Autograd would forbid changing it in place, if it were a view.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        call, handle, replicas = ctx.call, ctx.handle, ctx.replicas
        wants_x, wants_weights, *wanted = ctx.needs_input_grad[3:]
        owed = [call.ep] * (1 + wants_x + wants_weights)
        if replicas is not None:
            owed = [call.ep, replicas.executor, *owed[1:], *[replicas.executor] * any(wanted)]
        with Turns(owed, call.routing["low_latency"]) as turns:
            # Under checkpointing this recomputes, so it must come before the first turn.
            rows, both, weights, *rest = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise InputError("the layer has no second derivative: leave out create_graph=True")
            matrices = local.Matrices(*rest)
            got, filled = _dispatch(call, turns, replicas, matrices, grad_out, handle=handle)
            grads = local.Backward(
                ctx.gemms, got.x, both, weights, matrices, tuple(wanted), call.scale, _slots(filled)
            )
            del got
            by_row = grads.weights() if wants_weights else None
            pending, beside = None, 0
            if wants_x:
                grad_rows = grads.rows()
                pending = turns.take().start_combine(grad_rows, handle)
                beside = _gemms_beside_combine(call, both.shape[1] // 2)

            def spared(gemm: int) -> int:
                if gemm >= beside and pending is not None:
                    pending.wait()
                return call.ep.sms if gemm < beside else 0

            try:
                down, down_bias = grads.down(spared(0))
                gate_up, gate_up_bias = grads.gate_up(rows, spared(1))
            finally:
                grad_x = None if pending is None else pending.wait()
            by_slot = None if by_row is None else turns.take().combine_weights(by_row, handle)
            of_matrices = [gate_up, down, gate_up_bias, down_bias]
            if filled is not None and any(wanted):
                replicas.settle(turns, filled, matrices, of_matrices)
        return None, None, None, grad_x, by_slot, *of_matrices


def _dispatch(
    call: Call,
    turns: Turns,
    replicas: Replicas | None,
    matrices: local.Matrices,
    *tensors: Tensor,
    **options: Any,
) -> tuple[Dispatched, Filled | None]:
    if replicas is None:
        return turns.take().dispatch(*tensors, **options), None
    pending = turns.take().start_dispatch(*tensors, **options)
    try:
        filled = replicas.fill(turns, matrices, pending, call.sms)
    finally:
        got = pending.wait()
    return got, filled


def _slots(filled: Filled | None) -> local.Matrices | None:
    return None if filled is None else filled.matrices


def _gemms_beside_combine(call: Call, inner: int) -> int:
    """torch's own GEMMs are not persistent: they take SMs as they find them free."""
    return gemms_beside_combine(call.ep, inner, call.sms) if call.path is FAST else 2
