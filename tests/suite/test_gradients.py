"""Gradients of rows and weights."""

import operator
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hybrid_ep import InputError
from tests.suite.trip import MODES, Rig, Trip, assert_same
from tests.unit.executor_cases import assert_in_step, batch, gradients, leaves, poisoned_memory


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fp8", [{}, {"quantize": "fp8"}], ids=["", "fp8"])
def test_dispatch_runs_backward_as_a_combine(world, mode, fp8):
    trip = Trip(Rig(world), 1, routing="sparse", **fp8, **MODES[mode])
    trip.x.requires_grad_()
    trip.weights.requires_grad_()
    got = trip.dispatch()
    gains = trip.spread(trip.oracle.everyone("gains"), got, torch.nan).to(world.device)
    rows = got.grad_proxy if fp8 else got.x
    torch.autograd.backward([rows, got.weights], [trip.answers(got), gains])
    trip.check_combine(trip.x.grad)
    mine = trip.oracle.inputs[world.rank]
    assert_same(trip.weights.grad, mine.gains.where(mine.ids >= 0, 0), "the weights' gradient")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weighting", ["weights", "topk_weights"])
def test_a_layer_matches_dense_autograd(world, mode, weighting):
    rig = Rig(world, dtype=torch.float32, top_k=8, num_experts=4 * world.size, hidden=36)
    trip = Trip(rig, 2, routing="sparse", **MODES[mode])
    gains = torch.linspace(-1, 2, rig.num_experts)
    upstream = trip.oracle.inputs[rig.rank].x.flip(1)

    leaves = [tensor.cpu().clone().requires_grad_() for tensor in (trip.x, trip.weights, trip.bias)]
    x, weights, bias = leaves
    ids = trip.ids.cpu()
    terms = (x[:, None] * gains[ids, None]).tanh() * (weights * (ids >= 0))[..., None]
    dense = terms.sum(1) + bias
    dense.backward(upstream)

    inputs = [tensor.requires_grad_() for tensor in (trip.x, trip.weights, trip.bias)]
    got = trip.dispatch()
    gain = trip.spread(gains[trip.oracle.everyone("ids")], got, 0).to(rig.device)
    if trip.layout == "plain":
        y = ((got.x[:, None] * gain[..., None]).tanh() * got.weights[..., None]).sum(1)
        options = {}
    else:
        y = (got.x * gain[..., None]).tanh()
        options = {weighting: got.weights if weighting == "weights" else trip.weights}
    out = rig.ep.combine(y, got.handle, bias=trip.bias, **options)
    out.backward(upstream.to(rig.device))

    torch.testing.assert_close(out.cpu(), dense, rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(inputs, leaves, strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("call", ["dispatch", "combine", "weights", "combine_weights"])
def test_a_second_derivative_is_an_error(world, call):
    ep = world.shared()
    x, ids, weights = batch(world, ep)
    got = ep.dispatch(x, ids, weights)
    given, through = {
        "dispatch": (x, lambda x: ep.dispatch(x, ids).x ** 2),
        "combine": (got.x, lambda y: ep.combine(y, got.handle) ** 2),
        "weights": (got.x, lambda y: ep.combine(y, got.handle, weights=y[:, 0])),
        "combine_weights": (got.weights, lambda w: ep.combine_weights(w, got.handle) ** 2),
    }[call]
    (leaf,) = leaves(given)
    loss = through(leaf).sum() + (leaf**2).sum()
    (want,) = torch.autograd.grad(loss, leaf, retain_graph=True)
    (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
    assert torch.equal(first, want)
    with pytest.raises(InputError, match="no second derivative"):
        torch.autograd.grad(first.sum(), leaf)
    assert_in_step(world, ep)


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_rows": 200, "align": 4},
        {"max_rows": 200, "layout": "plain"},
        {"low_latency": True},
        {"low_latency": True, "layout": "batched", "scale_layout": "column_major"},
    ],
    ids=["grouped", "plain", "grouped-decode", "batched-decode"],
)
def test_unused_rows_are_zero_in_training(world, options, quantize):
    ep = world.shared()
    x, ids, weights = batch(world, ep)
    with poisoned_memory():
        first = ep.dispatch(x, ids, weights, quantize=quantize, **options)
        repeat = {"topk_weights": leaves(weights)[0], "handle": first.handle, "quantize": quantize}
        again = ep.start_dispatch(x, **repeat).wait()
    for got in (first, again):
        unused = (got.weights == 0).view(*got.x.shape[:-1], -1).all(-1)
        assert unused.any() and not got.x.float()[unused].any()
        assert got.x.float()[~unused].any(-1).all()
        assert quantize is None or not got.scales[unused].any()


@pytest.mark.only(when=lambda bed: bed.nodes == 1)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_only_the_experts_train(world):
    ep = world.shared()
    x, ids, weights = batch(world, ep)

    def experts_gradient(mode):
        gain = torch.ones((), dtype=ep.dtype, device=ep.device, requires_grad=True)
        with poisoned_memory(), mode:
            got = ep.dispatch(x, ids, weights, low_latency=True, layout="batched")
        ep.combine(got.x * gain, got.handle, weights=got.weights).sum().backward()
        return gain.grad

    assert experts_gradient(torch.enable_grad()).isfinite()
    as_captured = mock.patch.object(ep._calls.sequencer, "capturing", return_value=True)
    for inference in (torch.no_grad(), as_captured):
        with pytest.warns(RuntimeWarning, match="dispatched for inference"):
            experts_gradient(inference)


@pytest.mark.only(when=lambda bed: bed.nodes == 1)
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_selective_checkpointing(world, quantize):
    """It insists that a recomputation runs no operator which the forward pass did not."""
    ep = world.shared()
    x, ids, weights = batch(world, ep)
    identity = torch.eye(ep.hidden, dtype=ep.dtype, device=ep.device)

    def block(x, weights, rows):
        got = ep.dispatch(x, ids, weights, max_rows=rows, quantize=quantize)
        y = (got.x if quantize is None else got.grad_proxy + 1) @ identity
        return ep.combine(y, got.handle, weights=got.weights)

    def layers(run, x, weights):
        return sum(run(block, x, weights, rows) for rows in (200, 200, 100))

    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    selective = partial(checkpoint, use_reentrant=False, context_fn=saving)
    want = gradients(partial(layers, operator.call), x, weights)
    got = gradients(partial(layers, selective), x, weights)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
