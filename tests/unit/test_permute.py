"""permute and unpermute against a loop: as torch operations, as emulated kernels and on a GPU."""

import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from hybrid_ep import CapacityError, ConfigError, InputError
from hybrid_ep.extension import permute, unpermute
from hybrid_ep.extension.permutation import calls, kernels
from hybrid_ep.jit import build, find_compiler
from tests.support import emulator
from tests.support.emulator.memory import EmulatedHostWords
from tests.support.tensor_kinds import READABLE, UNREADABLE
from tests.unit.executor_cases import poisoned_memory

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class EmulatedGpu:
    arch, blocks = "sm_90", 2
    faults = EmulatedHostWords(2)
    load = staticmethod(emulator.load)

    def stream(self):
        return 0

    def capturing(self):
        return False

    def synchronize(self):
        pass


@functools.cache
def emulated_steps(_):
    return kernels.KernelSteps(EmulatedGpu())


def specs_for(arch, items):
    files = [("sort", ""), ("spread", ""), *(("sums", item) for item in items)]
    return [kernels.kernel_spec(file, arch, item) for file, item in files]


@functools.cache
def compile_for_this_gpu():
    """All at once, which is quicker than one for each test."""
    build(specs_for(kernels.KernelDevice(torch.device("cuda", 0)).arch, kernels.ITEMS.values()))


@pytest.fixture(
    params=["torch", "emulated", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
def device(request):
    if request.param == "cuda":
        compile_for_this_gpu()
    with mock.patch.object(
        calls, "steps_on", emulated_steps if request.param == "emulated" else calls.steps_on
    ):
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


def routing(tokens, top_k, experts):
    """With -1 and repeats."""
    torch.manual_seed(tokens)
    return torch.randint(-1, experts, (tokens, top_k)), torch.rand(tokens, top_k)


def expected_rows(ids, experts, align):
    """The (token, slot) of each row, or None for padding, and where each expert starts."""
    rows, offsets = [], [0]
    for expert in range(experts):
        rows += [tuple(place) for place in (ids == expert).nonzero().tolist()]
        rows += [None] * (-len(rows) % align)
        offsets.append(len(rows))
    return rows, offsets


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "align", "dtype"),
    [
        (37, 3, 5, 1032, 1, torch.bfloat16),
        (37, 3, 5, 261, 4, torch.float16),
        (9, 2, 3, 1, 16, torch.uint8),
        (9, 2, 3, 130, 3, torch.float8_e4m3fn),
        (2500, 4, 70, 3, 8, torch.int32),
        (0, 2, 3, 8, 4, torch.float32),
    ],
)
def test_rows_are_grouped_in_order(device, tokens, top_k, experts, hidden, align, dtype):
    ids, weights = routing(tokens, top_k, experts)
    x, scales = (torch.rand(tokens, hidden) * 99).to(dtype), torch.rand(3, tokens).T
    given = [tensor.to(device) for tensor in (x, ids.short(), weights)]
    got = permute(*given, num_experts=experts, align=align, scales=scales.to(device))

    rows, offsets = expected_rows(ids, experts, align)
    counts = [int((ids == expert).sum()) for expert in range(experts)]
    assert got.offsets.tolist() == offsets and int(got.handle.rows_needed) == len(rows)
    assert got.counts.tolist() == got.host_counts == counts
    assert got.weights.tolist() == [float(weights[row]) if row else 0 for row in rows]
    picks = [row[0] if row else tokens for row in rows]
    for result, source in ((got.x, x), (got.scales, scales)):
        padded = torch.cat([source.float(), torch.zeros(1, source.shape[1])])
        assert result.dtype == source.dtype and torch.equal(result.cpu().float(), padded[picks])


@pytest.mark.parametrize(
    ("dtype", "hidden", "skip", "own_weights"),
    [
        (torch.bfloat16, 1040, 0, False),
        (torch.bfloat16, 136, 1, True),
        (torch.float16, 131, 0, False),
        (torch.float32, 516, 4, True),
        (torch.float32, 7, 0, False),
        (torch.float64, 5, 0, False),
    ],
)
def test_a_layer_and_its_gradients_match_a_dense_one(device, dtype, hidden, skip, own_weights):
    ids, weights = routing(21, 3, 4)
    x, grad = torch.randn(2, 21, skip + hidden).to(dtype)
    dense = [tensor.double().requires_grad_() for tensor in (x[:, skip:].clone(), weights)]
    expected = dense[0] * (dense[1] * (ids + 1)).sum(1, keepdim=True)
    expected.backward(grad[:, skip:].double())

    x, weights = (leaf.requires_grad_() for leaf in (x.to(device)[:, skip:], weights.to(device)))
    got = permute(x, ids.to(device), weights, num_experts=4, align=4, max_rows=80)
    factors = torch.bucketize(torch.arange(80, device=device).int(), got.offsets, right=True)
    unreal = (got.weights == 0)[:, None]
    y = got.x * factors[:, None] + torch.where(unreal, torch.nan, 0).to(dtype)
    y.retain_grad()
    option = {"topk_weights": weights} if own_weights else {"weights": got.weights}
    out = unpermute(y, got.handle, **option)
    out.backward(grad.to(device)[:, skip:])

    assert got.host_counts is None and not (y.grad * unreal).any()
    pairs = ((out, expected), (x.grad, dense[0].grad), (weights.grad, dense[1].grad))
    for result, wanted in pairs:
        tolerance = 4 * torch.finfo(dtype).eps * float(wanted.detach().abs().max())
        assert_close(result.cpu().double(), wanted, rtol=1e-6, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_sums_are_taken_wide_and_rounded_once(device, dtype):
    got = permute(*torch.zeros(2, 1, 5, dtype=torch.int32, device=device), num_experts=1)
    y = torch.tensor([[256], [1], [1], [1], [1]], dtype=dtype, device=device)
    assert unpermute(y, got.handle).tolist() == [[260]]


def test_a_batch_with_no_rows_has_zero_gradients(device):
    x, weights = (torch.ones(3, 2, device=device, requires_grad=True) for _ in range(2))
    got = permute(x, torch.full((3, 2), -1, device=device), weights, num_experts=2)
    out = unpermute(got.x, got.handle, weights=got.weights)
    out.sum().backward()
    assert out.tolist() == x.grad.tolist() == weights.grad.tolist() == [[0, 0]] * 3


def test_the_last_rows_drop(device):
    x = torch.tensor([[1.0], [2.0], [3.0]], device=device)
    ids = torch.tensor([[0, 1], [1, 2], [1, -1]], device=device)
    got = permute(x, ids, num_experts=3, align=2, max_rows=4, overflow="drop")
    got.handle.check()
    assert got.x.flatten().tolist() == [1, 0, 1, 2] and int(got.handle.rows_needed) == 8
    assert got.counts.tolist() == [1, 2, 0] and got.offsets.tolist() == [0, 2, 4, 4]
    assert unpermute(got.x, got.handle).flatten().tolist() == [2, 2, 0]


@pytest.mark.parametrize(
    ("last", "max_rows", "error", "message"),
    [
        (2, None, InputError, "the id 2:"),
        (-2, 8, InputError, "the id -2:"),
        (2**32, 8, InputError, f"the id {2**32}:"),
        (1, 1, CapacityError, "needed 2 rows"),
    ],
)
def test_a_fault_is_raised_once(device, last, max_rows, error, message):
    x, ids = torch.ones(1, 4, device=device), torch.tensor([[0, last]], device=device)
    with pytest.raises(error, match=message):
        got = permute(x, ids, num_experts=2, max_rows=max_rows)
        assert max_rows is not None
        got.handle.check()
    assert permute(x, ids * 0, num_experts=2).host_counts == [2, 0]


def test_the_next_call_raises_a_kernels_fault():
    with mock.patch.object(calls, "steps_on", emulated_steps):
        got = permute(torch.ones(1, 4), torch.tensor([[0, 0]]), num_experts=1, max_rows=1)
        with pytest.raises(CapacityError):
            unpermute(got.x, got.handle)


@pytest.mark.parametrize("kind", READABLE)
def test_arguments_and_gradients_of_a_readable_kind(device, kind):
    ids, weights = (tensor.to(device) for tensor in routing(5, 2, 3))
    x = torch.randn(5, 8, device=device, requires_grad=True)

    def forward(odd):
        with torch.no_grad():
            got = permute(odd(x.detach()), odd(ids), odd(weights), num_experts=3, scales=odd(ids))
            return got.scales, unpermute(odd(got.x), got.handle, weights=odd(got.weights))

    def backward(odd):
        got = permute(x, ids, weights, num_experts=3)
        out = unpermute(got.x, got.handle, weights=got.weights)
        for tensor in (got.x, out):
            tensor.register_hook(odd)
        return torch.autograd.grad(out, x, x.detach())

    for run in (forward, backward):
        assert all(map(torch.equal, run(READABLE[kind]), run(torch.clone)))


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_kind_is_refused(device, kind):
    make, message = UNREADABLE[kind]
    ids, x = routing(5, 2, 3)[0].to(device), torch.ones(5, 8, device=device)
    got = permute(x, ids, num_experts=3)
    with forward_ad.dual_level():
        with pytest.raises(InputError, match=message):
            permute(make(x), ids, num_experts=3)
        with pytest.raises(InputError, match=message):
            unpermute(make(got.x), got.handle)
    with pytest.raises(InputError, match=r"torch\.func"):
        torch.vmap(lambda x: permute(x, ids, num_experts=3).x)(x[None])


def test_unused_rows_are_zero_in_training_and_a_second_derivative_is_an_error(device):
    ids = routing(5, 2, 3)[0].to(device)
    x = torch.ones(5, 8, device=device, requires_grad=True)
    with poisoned_memory():
        got = permute(x, ids, num_experts=3, max_rows=20, scales=x.detach())
        frozen = permute(x.detach(), ids, num_experts=3, max_rows=20)
    assert not got.x[10:].any() and not got.scales[10:].any() and not frozen.x[10:].any()
    y = got.x.detach().requires_grad_()
    for leaf, result in ((x, got.x), (y, unpermute(y, got.handle))):
        loss = (result**2).sum() + (leaf**2).sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        with pytest.raises(InputError, match="no second derivative"):
            torch.autograd.grad(first.sum(), leaf)


def test_bad_arguments_are_named():
    x, ids = torch.ones(2, 4), torch.zeros(2, 1, dtype=torch.int64)
    fp8 = x.to(torch.float8_e4m3fn).requires_grad_()
    for message, arguments in {
        "x must be a tensor": {"x": [1]},
        r"x has shape \[4\]": {"x": x[0]},
        "x is FP8": {"x": fp8},
        r"topk_ids has shape \[1, 1\], but must be \[2, any\]": {"topk_ids": ids[:1]},
        "topk_ids has dtype": {"topk_ids": x},
        "topk_ids is on meta": {"topk_ids": ids.to("meta")},
        "topk_weights has shape": {"topk_weights": x},
        "align=0": {"align": 0},
        "overflow='clip'": {"overflow": "clip"},
    }.items():
        with pytest.raises(InputError, match=message):
            permute(**{"x": x, "topk_ids": ids, "num_experts": 1, **arguments})
    handle = permute(x, ids, num_experts=1).handle
    for message, arguments in {
        "handle must be": {"handle": None},
        "y has shape": {"y": x[:1]},
        "not both": {"weights": x[:, 0], "topk_weights": x[:, :1]},
        "convert it to a float": {"y": ids, "weights": x[:, 0]},
    }.items():
        with pytest.raises(InputError, match=message):
            unpermute(**{"y": x, "handle": handle, **arguments})


def test_permuted_plain_rows_equal_a_grouped_dispatch(world):
    ep = world.shared()
    ids, weights = (t.to(world.device) for t in routing(20 + world.rank, 3, ep.num_experts))
    x = torch.randn(len(ids), ep.hidden).to(world.device, ep.dtype)
    grouped = ep.dispatch(x, ids, weights, align=4)
    plain = ep.dispatch(x, ids, weights, layout="plain")
    experts = len(ep.local_experts)
    got = permute(plain.x, plain.topk_ids, plain.weights, num_experts=experts, align=4)
    for field in ("x", "weights", "counts", "offsets"):
        assert torch.equal(getattr(got, field), getattr(grouped, field)), field
    out = ep.combine(unpermute(got.x, got.handle, weights=got.weights), plain.handle)
    assert_close(out, ep.combine(grouped.x, grouped.handle, weights=grouped.weights))


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_the_kernels_compile_for_hopper_and_blackwell(monkeypatch, compiler):
    monkeypatch.setenv("HYBRID_EP_COMPILER", compiler)
    try:
        find_compiler()
    except ConfigError:
        pytest.skip(f"needs {compiler}")
    specs = specs_for("sm_90", ["bfloat16"]) + specs_for("sm_100", ["float32"])
    for spec, cubin in zip(specs, build(specs), strict=True):
        names = [name for name, file in kernels._FILE_OF.items() if file == spec.path.stem]
        assert names and all(name.encode() in cubin for name in names)


@pytest.mark.gpu
@needs_gpu
def test_a_cuda_graph_replays_new_routings_with_the_bits_of_the_cpu():
    def layer(x, ids, weights):
        got = permute(x, ids, weights, num_experts=32, align=128, max_rows=40000)
        return unpermute(got.x, got.handle, weights=got.weights)

    inputs = [torch.randn(4096, 256).bfloat16(), *routing(4096, 8, 32)]
    on_gpu = [tensor.cuda() for tensor in inputs]
    layer(*on_gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*on_gpu)
    on_gpu[1].copy_(inputs[1].random_(-1, 32))
    graph.replay()
    assert torch.equal(out.cpu(), layer(*inputs))
