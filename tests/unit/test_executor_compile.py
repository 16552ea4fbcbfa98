"""Layers under torch.compile, against the same layers run eagerly."""

import importlib

import pytest
import torch
from torch.autograd import forward_ad

from hybrid_ep import InputError
from tests.unit.executor_cases import batch, gradients, poisoned_memory

# Tracing is slow, and the same for every cluster.
pytestmark = pytest.mark.only(when=lambda bed: bed.nodes == 1)


def assert_compiles(layer, *inputs, fullgraph=True):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)
    expected = gradients(layer, *inputs)
    torch.testing.assert_close(gradients(compiled, *inputs), expected, rtol=0, atol=0)


def test_a_whole_layer(world):
    ep = world.shared()
    x, ids, weights = batch(world, ep)

    def layer(x, weights):
        got = ep.dispatch(x, ids, weights, max_rows=200, align=4)
        again = ep.dispatch(x * 2, handle=got.handle)
        out = ep.combine(got.x.relu(), got.handle, weights=got.weights, bias=x)
        out = out + ep.combine(again.x, again.handle, topk_weights=weights)
        out = out + ep.combine_weights(got.weights, got.handle).sum(1, keepdim=True)
        return out + got.counts.sum() + got.offsets[-1] + got.handle.rows_needed

    assert_compiles(layer, x, weights)


def test_fp8_decode(world):
    ep = world.shared()
    x, ids, _ = batch(world, ep)

    def layer(x):
        got = ep.dispatch(x, ids, layout="batched", low_latency=True, quantize="fp8")
        rows = (got.x.float() * got.scales[..., :1]).to(x.dtype)
        return ep.combine(rows + got.grad_proxy, got.handle)

    assert_compiles(layer, x)


def test_nvfp4_rows(world):
    ep = world.shared()
    x, ids, _ = batch(world, ep)

    def layer(x):
        options = {"quantize": "nvfp4", "global_scale": 0.25, "scale_layout": "swizzled"}
        got = ep.dispatch(x, ids, max_rows=200, **options)
        rows = got.x.view(torch.uint8).repeat(1, 2) + got.scales.view(torch.uint8)[:200, :1]
        return ep.combine(rows.to(x.dtype) + got.grad_proxy, got.handle, quantize="fp8")

    assert_compiles(layer, x)


def test_exact_sizes_and_started_calls_break_the_graph(world):
    ep = world.shared()
    x, ids, weights = batch(world, ep)

    def layer(x, weights):
        exact = ep.dispatch(x, ids)
        fixed = ep.dispatch(x, ids, weights, max_rows=200)
        pending = ep.start_combine(fixed.x, fixed.handle, weights=fixed.weights)
        return ep.combine(exact.x, exact.handle) + pending.wait()

    assert_compiles(layer, x, weights, fullgraph=False)


def test_traced_shapes_are_the_real_ones(world):
    ep = world.shared()
    x, ids, weights = batch(world, ep)
    words = torch.ones(len(x), 1, dtype=torch.int32, device=ep.device)
    for rows, scales, layout, max_rows, fp8 in [
        (x, None, "plain", None, (None, "row_major", False)),
        (x, None, "grouped", 101, ("fp8", "column_major", False)),
        (x, None, "batched", None, ("fp8", "column_major", True)),
        (x, None, "grouped", 101, ("mxfp8", "row_major", False)),
        (x, None, "batched", None, ("nvfp4", "swizzled", False)),
        (x.to(torch.float8_e4m3fn), words, "grouped", None, (None, "row_major", True)),
    ]:
        tensors = (rows, weights, None, ids, None, scales, None)
        arguments = (ep._name, *tensors, layout, None, max_rows, None, True, None, *fp8)
        arguments += (False, x.new_ones((), dtype=torch.float32) if "nvfp4" in fp8 else None, False)
        torch.library.opcheck(torch.ops.hybrid_ep.dispatch, arguments, test_utils="test_faketensor")


def test_unused_rows_are_zero_in_compiled_training(world):
    ep = world.shared()
    x, ids, _ = batch(world, ep)
    torch.compiler.reset()
    send = torch.compile(lambda x: ep.dispatch(x, ids, max_rows=200).x, backend="aot_eager")
    with poisoned_memory():
        assert not send(x)[-1].any()


def test_inductor_may_capture_only_the_layers_gemms():
    """They make no routing, and read nothing on the host. The calls must stay out of its graphs."""
    importlib.import_module("hybrid_ep.nn.traced")
    names = {name for name in torch.ops.hybrid_ep if name != "name"}
    unsafe = {
        name
        for name in names
        if torch.Tag.cudagraph_unsafe in getattr(torch.ops.hybrid_ep, name).default.tags
    }
    assert len(unsafe) >= 6
    assert names - unsafe == {"experts", "experts_backward"}


def test_only_a_tangent_of_its_own_stops_a_compiled_call(world):
    ep = world.shared()
    x, ids, _ = batch(world, ep)
    torch.compiler.reset()
    send = torch.compile(lambda x: ep.dispatch(x, ids, max_rows=200).counts, backend="aot_eager")
    with forward_ad.dual_level():
        assert torch.equal(send(x), ep.dispatch(x, ids).counts)
        with pytest.raises(InputError, match="forward-mode"):
            send(forward_ad.make_dual(x, x.clone()))
