"""The layer of fixed size as `torch.compile` sees it: the executor's calls, and two operators."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from hybrid_ep.nn import local
from hybrid_ep.nn.call import Call
from hybrid_ep.nn.gate import Gate
from hybrid_ep.nn.gemms import Gemms, path_for


def run(call: Call, x: Tensor, ids: Tensor, weights: Tensor, matrices: local.Matrices) -> Tensor:
    got, gate = call.ep.dispatch(x, ids, weights, **call.routing), call.gate
    tensors = (got.x, got.weights, *matrices)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    settings = (float(gate.alpha), gate.limit, float(gate.shift), gate.interleaved, call.sms)
    y, _ = _experts(*tensors, got.offsets, keep, call.scale, *settings)
    return call.ep.combine(y, got.handle)


def _gemms(x: Tensor, down: Tensor, offsets: Tensor, *settings: Any) -> Gemms:
    *gate, sms = settings
    return path_for(x.device, down.dtype).gemms(offsets, len(x), Gate(*gate), sms)


@custom_op("hybrid_ep::experts", mutates_args=())
def _experts(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    offsets: Tensor,
    keep: bool,
    scale: float,
    alpha: float,
    limit: float | None,
    shift: float,
    interleaved: bool,
    sms: int,
) -> tuple[Tensor, Tensor]:
    gemms = _gemms(x, down, offsets, alpha, limit, shift, interleaved, sms)
    matrices = local.Matrices(gate_up, down, gate_up_bias, down_bias)
    y, both = local.forward(gemms, x, weights, matrices, keep)
    return y.contiguous(), down.new_empty(0, gate_up.shape[1]) if both is None else both


@_experts.register_fake
def _experts_shapes(x: Tensor, _: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    keep = rest[4]
    return x.new_empty(x.shape), gate_up.new_empty(x.shape[0] if keep else 0, gate_up.shape[1])


@custom_op("hybrid_ep::experts_backward", mutates_args=())
def _experts_backward(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    offsets: Tensor,
    both: Tensor,
    grad_y: Tensor,
    wanted: list[bool],
    scale: float,
    alpha: float,
    limit: float | None,
    shift: float,
    interleaved: bool,
    sms: int,
) -> list[Tensor]:
    """The `wanted` gradients of the first six arguments."""
    gemms = _gemms(x, down, offsets, alpha, limit, shift, interleaved, sms)
    matrices = local.Matrices(gate_up, down, gate_up_bias, down_bias)
    grads = local.Backward(matrices, tuple(wanted[2:]), scale)
    of_rows = grads.add(gemms, x, both, weights, grad_y, wanted[0], wanted[1])
    second, first = grads.down(sms), grads.gate_up(sms)
    found = (*of_rows, first[0], second[0], first[1], second[1])
    return [grad.contiguous() for grad in found if grad is not None]


@_experts_backward.register_fake
def _experts_backward_shapes(*inputs: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, wants in zip(inputs[:6], inputs[9], strict=True) if wants]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[8:]
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in inputs[:6]]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:7], output[1])


def _grads(ctx: Any, grad_y: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(_experts_backward(*ctx.saved_tensors, grad_y, ctx.wanted, *ctx.settings))
    return *(next(found) if wants else None for wants in ctx.wanted), *[None] * 8


_experts.register_autograd(_grads, setup_context=_remember)
