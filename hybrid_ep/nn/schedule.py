"""The layer's transfers and GEMMs in their order, as one node of the autograd graph.

Each wave of tokens has a dispatch, two GEMMs and a combine. With several waves, the transfers run
on a side stream and the GEMMs leave them their SMs. Backward sends the output's gradient along the
same handles, and computes the matrices' gradients last, over all waves, beside its combines. With
spare slots, each pass fills them while its first rows travel, and backward ends by returning their
gradients.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid_ep.errors import InputError
from hybrid_ep.executor import Dispatched, Handle, Pending
from hybrid_ep.executor.side import IN_ORDER, SideStream
from hybrid_ep.executor.turns import Turns
from hybrid_ep.executor.validate import DispatchArgs
from hybrid_ep.executor.waves import Trip, combine_gradients, side_of
from hybrid_ep.nn import local
from hybrid_ep.nn.call import Call
from hybrid_ep.nn.gemms import Gemms
from hybrid_ep.nn.overlap import Overlap
from hybrid_ep.nn.plain import PlainGemms
from hybrid_ep.nn.replicas import Spares
from hybrid_ep.nn.replicas.passes import Filled, Replicas, forward_turns, spares_in_call
from hybrid_ep.plan.waves import wave_sizes
from hybrid_ep.runtime.tensors import as_plain


class _Wave(NamedTuple):
    """What backward needs of a wave, besides the tensors that autograd saves."""

    gemms: Gemms
    handle: Handle


def run(
    call: Call, overlap: Overlap, x: Tensor, ids: Tensor, weights: Tensor, matrices: local.Matrices
) -> Tensor:
    return _Layer.apply(call, overlap, torch.is_grad_enabled(), ids, x, weights, *matrices)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, overlap: Overlap, tracked: bool, *tensors: Any) -> Tensor:
        (ids, x, weights), matrices = tensors[:3], local.Matrices(*tensors[3:])
        ep, routing, keep = call.ep, call.routing, tracked and any(ctx.needs_input_grad)
        count = 0
        if call.slots is not None:
            count = call.slots.number
            Spares.of(ep, call.slots)
        fixed = routing["max_rows"] is not None or routing["low_latency"]
        spares = spares_in_call(ep, count, fixed)
        replicas = filled = None
        waves: list[_Wave] = []
        saved: list[Tensor | None] = []
        with Turns(forward_turns(ep, spares, overlap.waves), routing["low_latency"]) as turns:
            if spares is not None:
                replicas = Replicas(spares, ep, turns, ids, routing["placement"], count)
                ids, routing = replicas.ids, routing | {"placement": replicas.placement}
            side = _side(call, overlap.waves > 1 or replicas is not None)
            args = DispatchArgs(x, ids, weights, **routing)
            trip = Trip(ep, turns, side, args, overlap.waves, overlap.span)
            if replicas is not None:
                filled = replicas.fill(turns, matrices, Pending(side.join), call.sms)
            while (got := trip.receive()) is not None:
                assert got.weights is not None
                gemms = _gemms(call, got, _sms(call, overlap.waves > 1))
                y, both = local.forward(gemms, got.x, got.weights, matrices, keep, _slots(filled))
                trip.answer(y)
                waves.append(_Wave(gemms, got.handle))
                if keep:
                    saved += [got.x if matrices.gate_up.requires_grad else None, both, got.weights]
                del got, y
            out = trip.finish()
        if keep:
            ctx.call, ctx.overlap, ctx.waves = call, overlap, waves
            ctx.replicas = replicas if count else None
            ctx.save_for_backward(*saved, *matrices)
        return out.detach()  # Autograd would forbid changing it in place, if it were a view.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        call, replicas, count = ctx.call, ctx.replicas, len(ctx.waves)
        wants_x, wants_weights, *wanted = ctx.needs_input_grad[4:]
        owed = [call.ep] * count * (1 + (wants_x or wants_weights))
        if replicas is not None:
            owed = [call.ep, replicas.executor, *owed[1:], *[replicas.executor] * any(wanted)]
        with Turns(owed, call.routing["low_latency"]) as turns:
            # Under checkpointing this recomputes, so it must come before the first turn.
            saved = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise InputError("the layer has no second derivative: leave out create_graph=True")
            backward = _Backward(ctx, turns, local.Matrices(*saved[-4:]))
            grads = backward.run(as_plain("the output's gradient", grad_out), saved[:-4])
        return None, None, None, None, *grads


class _Backward:
    """One backward pass. Its dispatches all go before its combines, as in forward."""

    def __init__(self, ctx: Any, turns: Turns, matrices: local.Matrices) -> None:
        self._call: Call = ctx.call
        self._overlap: Overlap = ctx.overlap
        self._waves: list[_Wave] = ctx.waves
        self._replicas: Replicas | None = ctx.replicas
        self._wants_x, self._wants_weights, *self._wanted = ctx.needs_input_grad[4:]
        self._turns, self._matrices = turns, matrices

    def run(self, grad_out: Tensor, saved: tuple[Any, ...]) -> list[Tensor | None]:
        """The gradients of the rows, the routing weights and the matrices."""
        call, overlap, matrices, wanted = self._call, self._overlap, self._matrices, self._wanted
        sizes = wave_sizes(len(grad_out), overlap.waves, overlap.span)
        grad_x = grad_out.new_empty(grad_out.shape) if self._wants_x else None
        places = [None] * len(sizes) if grad_x is None else grad_x.split(sizes)
        beside = overlap.beside if self._wants_x and any(wanted) else 0
        inward = _side(call, overlap.waves > 1 or self._replicas is not None)
        outward = _side(call, overlap.waves > 1 or beside > 0)

        forked, returns = inward.mark(grad_out), []
        for number, (wave, part) in enumerate(zip(self._waves, grad_out.split(sizes), strict=True)):
            with inward.after(forked):
                grad_y = self._turns.take().dispatch(part, handle=wave.handle).x
            if number == 0:
                filled = self._fill(inward)
                grads = local.Backward(matrices, tuple(wanted), call.scale, _slots(filled))
            inward.join(grad_y)
            x, both, weights = saved[3 * number : 3 * number + 3]
            wants = (self._wants_x, self._wants_weights)
            found = grads.add(wave.gemms, x, both, weights, grad_y, *wants)
            returns.append((outward.mark(*found, grad_x), wave.handle, found))
            del grad_y, found

        by_slot = []
        for place in places if self._wants_x or self._wants_weights else ():
            mark, handle, found = returns.pop(0)
            with outward.after(mark):
                by_slot.append(combine_gradients(self._turns.take(), handle, *found, place))
            del found

        def sms(gemm: int) -> int:
            if gemm == beside:
                outward.join()
            return _sms(call, gemm < beside)

        down, down_bias = grads.down(sms(0))
        gate_up, gate_up_bias = grads.gate_up(sms(1))
        outward.join(*by_slot)
        of_matrices = [gate_up, down, gate_up_bias, down_bias]
        if self._replicas is not None and filled is not None and any(wanted):
            self._replicas.settle(self._turns, filled, matrices, of_matrices)
        parts = [part for part in by_slot if part is not None]
        grad_weights = torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)
        return [grad_x, grad_weights, *of_matrices]

    def _fill(self, side: SideStream) -> Filled | None:
        if self._replicas is None:
            return None
        return self._replicas.fill(self._turns, self._matrices, Pending(side.join), self._call.sms)


def _side(call: Call, wanted: bool) -> SideStream:
    return side_of(call.ep) if wanted and not call.routing["low_latency"] else IN_ORDER


def _sms(call: Call, beside_transfer: bool) -> int:
    """A persistent GEMM's block that had to wait for a transfer's SM would end last by far."""
    return call.sms - call.ep.sms if beside_transfer and call.ep.sms < call.sms else call.sms


def _gemms(call: Call, got: Dispatched, sms: int) -> Gemms:
    assert got.offsets is not None
    gemms = call.path.gemms(got.offsets, len(got.x), call.gate, sms)
    if isinstance(gemms, PlainGemms) and got.host_counts is not None:
        gemms.bounds = [0, *accumulate(got.host_counts)]
    return gemms


def _slots(filled: Filled | None) -> local.Matrices | None:
    return None if filled is None else filled.matrices
