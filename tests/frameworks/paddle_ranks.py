"""One of two ranks under Paddle's launcher. It runs every case, and writes down how each ended."""

import json
import sys
import traceback
import weakref
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed.fleet.utils import recompute

from hybrid_ep import CapacityError, ConfigError, InputError, PeerError
from hybrid_ep.extension.paddle import Executor

HIDDEN, EXPERTS, TOP_K = 8, 5, 2
SIZES = {"hidden": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K, "max_tokens": 16, "timeout": 20}
RANK = paddle.distributed.get_rank()


@cache
def shared(dtype="float32"):
    return Executor(dtype=dtype, decode_tokens=16, in_flight=2, **SIZES)


def batch(rank=RANK, tokens=None, experts=EXPERTS):
    """Rows, distinct ids with some -1, weights, and a gradient for the output."""
    random, tokens = np.random.default_rng(rank), 6 + rank if tokens is None else tokens
    ids = random.random((tokens, experts + 1)).argsort(1)[:, :TOP_K] - 1
    x, grad = random.standard_normal((2, tokens, HIDDEN), dtype="float32")
    weights = random.random((tokens, TOP_K), dtype="float32")
    x, weights = (paddle.to_tensor(array, stop_gradient=False) for array in (x, weights))
    return x, paddle.to_tensor(ids), weights, paddle.to_tensor(grad)


def matrices():
    values = np.random.default_rng(9).standard_normal((EXPERTS, HIDDEN, HIDDEN), dtype="float32")
    return paddle.to_tensor(values, stop_gradient=False)


def dense(x, ids, weights, experts):
    shares = [(weights * (ids == e).astype("float32")).sum(1, keepdim=True) for e in range(EXPERTS)]
    return sum(share * paddle.tanh(x @ experts[e]) for e, share in enumerate(shares))


def run_experts(ep, got, experts):
    edges = got.offsets.tolist()
    parts = [
        paddle.tanh(got.x[start:end] @ experts[expert])
        for expert, start, end in zip(ep.local_experts, edges, edges[1:], strict=False)
        if end > start
    ]
    unused = got.x.shape[0] - edges[-1]
    if unused:
        parts.append(paddle.full([unused, HIDDEN], float("nan")))
    return paddle.concat(parts) if parts else paddle.zeros([0, HIDDEN])


def close(result, expected, tolerance=1e-4):
    result, expected = (tensor.astype("float32").numpy() for tensor in (result, expected))
    np.testing.assert_allclose(result, expected, atol=tolerance, rtol=tolerance, equal_nan=False)


def compare(layer, ep=None, ranks=(0, 1), **shape):
    """The output and all gradients of `layer(ep, x, ids, weights, experts)` with a dense one's."""
    ep, experts, reference = ep or shared(), matrices(), matrices()
    x, ids, weights, grad = batch(**shape)
    out = layer(ep, x, ids, weights, experts)
    out.backward(grad)
    for rank in ranks:
        twin_x, twin_ids, twin_weights, twin_grad = batch(rank, **shape)
        expected = dense(twin_x, twin_ids, twin_weights, reference)
        expected.backward(twin_grad)
        if rank == RANK:
            close(out, expected)
            close(x.grad, twin_x.grad)
            close(weights.grad, twin_weights.grad)
    found = paddle.zeros_like(experts) if experts.grad is None else experts.grad
    for expert in ep.local_experts:
        close(found[expert], reference.grad[expert])


def usual(ep, x, ids, weights, experts, **options):
    got = ep.dispatch(x, ids, weights, **options)
    return ep.combine(run_experts(ep, got, experts), got.handle, weights=got.weights)


def case_a_host_that_does_not_come_is_named():
    if RANK:
        with pytest.raises(PeerError, match=r"ranks \[0\] did not reach"):
            Executor(**{**SIZES, "timeout": 0.2})
    paddle.distributed.barrier()


def case_a_layer_matches_a_dense_one():
    compare(usual)
    compare(lambda *inputs: usual(*inputs, align=4, max_rows=40))
    compare(lambda *inputs: usual(*inputs, low_latency=True))
    assert not torch.distributed.is_initialized()


def case_a_rank_with_no_rows_takes_its_backward_turns():
    compare(usual, experts=3)


def case_a_rank_may_bring_no_tokens():
    x, ids, weights, grad = batch(tokens=4 * RANK)
    out = usual(shared(), x, ids, weights, matrices())
    out.backward(grad)
    assert out.shape == x.grad.shape == [4 * RANK, HIDDEN]
    if RANK:
        close(out, dense(x, ids, weights, matrices()))


def case_started_calls_with_the_senders_weights_and_a_bias():
    def layer(ep, x, ids, weights, experts):
        got = ep.start_dispatch(x, ids).wait()
        y = run_experts(ep, got, experts)
        return ep.start_combine(y, got.handle, topk_weights=weights, bias=x).wait() - x

    compare(layer)


def case_a_routing_map_and_combine_weights():
    x, ids, _, _ = batch()
    chosen = (ids.unsqueeze(-1) == paddle.arange(EXPERTS)).any(1)
    probs = paddle.rand(chosen.shape).astype("bfloat16")
    probs.stop_gradient = False
    got = shared().dispatch(x.detach(), routing_map=chosen, topk_weights=probs)
    back = shared().combine_weights(3 * got.weights, got.handle)
    back.sum().backward()
    assert got.x.stop_gradient and probs.grad.dtype == paddle.bfloat16
    close(back, 3 * probs.astype("float32") * chosen.astype("float32"))
    close(probs.grad, 3 * chosen.astype("float32"))


def case_recomputation_and_a_handle_that_outlives_its_graph():
    def layer(ep, x, ids, weights, experts):
        def body(x, weights, experts):
            return usual(ep, x, ids, weights, experts)

        return recompute(body, x, weights, experts, preserve_rng_state=False)

    compare(layer)
    x, ids, _, _ = batch()
    got = shared().dispatch(x, ids)
    shared().combine(got.x, got.handle).sum().backward()
    y = paddle.ones_like(got.x)
    y.stop_gradient = False
    shared().combine(y, got.handle).sum().backward()
    close(y.grad, y)
    again = shared().dispatch(2 * x, handle=got.handle)
    close(again.x, 2 * got.x)
    assert again.counts.tolist() == got.host_counts and int(got.handle.rows_needed) == len(y)


def case_fp8_rows_take_their_gradient_through_the_proxy():
    ep, (x, ids, _, _) = shared("bfloat16"), batch()
    got = ep.dispatch(x.astype("bfloat16"), ids, quantize="fp8", scale_dtype=paddle.float32)
    assert got.x.dtype == paddle.float8_e4m3fn and ep.dtype == paddle.bfloat16
    rows = got.x.astype("float32") * got.scales + got.grad_proxy.astype("float32")
    out = ep.combine(rows.astype("bfloat16"), got.handle)
    out.astype("float32").sum().backward()
    uses = (ids >= 0).astype("float32").sum(1, keepdim=True)
    close(out, x * uses, 0.08)
    close(x.grad, uses.expand(x.shape))
    none = ep.dispatch(x.astype("bfloat16"), paddle.full_like(ids, -1), quantize="fp8")
    assert none.x.shape == [0, HIDDEN] and none.x.dtype == paddle.float8_e4m3fn


def case_no_tensor_is_copied_or_kept():
    ep, (x, ids, _, _) = shared(), batch()
    inner, seen = ep._inner._calls.dispatch, {}

    def spy(started, args, trains):
        got = inner(started, args, trains)
        seen.update(sent=args.x.data_ptr(), received=got.x.data_ptr())
        seen.update(memory=weakref.ref(got.x.untyped_storage()))
        return got

    with mock.patch.object(ep._inner._calls, "dispatch", spy):
        got = ep.dispatch(x, ids)
    assert (seen["sent"], seen["received"]) == (x.data_ptr(), got.x.data_ptr())
    out = ep.combine(got.x + 1, got.handle)
    assert seen["memory"]() is not None
    got.x = None
    assert seen["memory"]() is None
    out.sum().backward()


def case_groups():
    both = paddle.distributed.new_group([0, 1])
    alone = [paddle.distributed.new_group([rank], backend="gloo") for rank in (0, 1)]
    with Executor(both, dtype=paddle.float32, placement=[1, 0, 1, 0, 1], **SIZES) as ep:
        assert ep.local_experts == [[1, 3], [0, 2, 4]][RANK]
        compare(usual, ep)
    with Executor(alone[RANK], dtype=paddle.float32, **SIZES) as ep:
        compare(usual, ep, ranks=[RANK])
    with pytest.raises(ConfigError, match="members only"):
        Executor(alone[1 - RANK], **SIZES)


def case_a_second_derivative_is_an_error():
    ep, (x, ids, _, _) = shared(), batch()
    got = ep.dispatch(x, ids)
    loss = (x**2).sum() + ep.combine(got.x**2, got.handle).sum()
    (first,) = paddle.grad(loss, x, create_graph=True)
    close(first, 2 * x * (1 + (ids >= 0).astype("float32").sum(1, keepdim=True)))
    with pytest.raises(Exception, match="no second derivative"):  # Paddle may wrap it.
        paddle.grad(first.sum(), x)
    compare(usual)


def case_unused_rows_are_zero_in_training():
    ep, (x, ids, _, _) = shared(), batch()
    torch.use_deterministic_algorithms(True)  # New tensors hold NaN.
    try:
        got = ep.dispatch(x, ids, max_rows=40)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not got.x.numpy()[int(got.offsets[-1]) :].any()


def case_bad_input_reaches_both_ranks():
    ep, (x, ids, _, _) = shared(), batch()
    with pytest.raises(InputError if RANK else PeerError):
        ep.dispatch(x.numpy() if RANK else x, ids)
    with pytest.raises(InputError if RANK else PeerError):
        ep.dispatch(x, ids, quantize="mxfp8" if RANK else None)
    with pytest.raises(CapacityError, match="max_tokens=16"):
        ep.dispatch(*batch(tokens=17)[:2])
    with pytest.raises(ConfigError, match="dtype='int8'"):
        Executor(dtype="int8" if RANK else "float32", **SIZES)
    compare(usual)


def main():
    paddle.distributed.init_parallel_env()
    outcomes = {}
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            try:
                case()
                outcomes[name] = "passed"
            except BaseException:
                outcomes[name] = traceback.format_exc()
            Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(outcomes))
            if outcomes[name] != "passed":
                sys.exit(outcomes[name])  # The ranks are out of step from here.
    paddle.distributed.barrier()


if __name__ == "__main__":
    main()
