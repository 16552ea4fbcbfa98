"""The fast path's GEMMs: compiled for Hopper, in Triton's interpreter, and on a GPU."""

import re
from contextlib import contextmanager

import pytest
import torch

from hybrid_ep.nn import Gate, gemms, local
from hybrid_ep.plan.waves import MOST_WAVES
from tests.nn.dense import GPT_OSS, Problem

HOPPER_SHARED_BYTES = 227 * 1024
SHAPES = {
    "several_tiles": {"hidden": 272, "inner": 264},
    "gpt_oss": {"hidden": 144, "inner": 136, "gate": GPT_OSS, "bias": True, "transposed": True},
    "odd": {"hidden": 37, "inner": 13, "gate": Gate(limit=1), "bias": True},
}


@contextmanager
def interpreted():
    """The fast path on a CPU. TRITON_INTERPRET would have to be set before Triton is imported."""
    from triton.runtime import interpreter, jit

    def run(self, *arguments, **options):
        return interpreter.InterpretedFunction(self.fn).run(*arguments, **options)

    def call(self, *arguments, **options):
        scope = interpreter._patch_lang(self.fn)
        try:
            return interpreter.InterpretedFunction(self.fn).rewrite()(*arguments, **options)
        finally:
            scope.restore()

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        # Triton 3.6 calls int() on an array, which numpy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit.JITFunction, "run", run)
        patch.setattr(jit.JITFunction, "__call__", call)
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        patch.setattr(gemms, "is_fast", lambda *_: True)
        yield


@contextmanager
def compiled_for_hopper():
    """Launches only compile their kernels, which the dictionary gets by name."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime import jit

    target, built = GPUTarget("cuda", 90, 32), {}

    def build(kernel, *arguments, grid, warmup, **options):
        backend = make_backend(target)
        bind = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, *source = kernel._pack_args(backend, options, *bind(*arguments, **options))
        built[kernel.__name__] = triton.compile(ASTSource(kernel, *source), target, vars(parsed))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit.JITFunction, "run", build)
        yield built


def problem_of(world, shape, dtype, tokens, **more):
    options = SHAPES[shape] | more
    ep = world.executor(hidden=options.pop("hidden"), dtype=dtype, max_tokens=max(tokens))
    return Problem(ep, tokens=tokens, **options)


@pytest.mark.beds("torch:1x2:cpu")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_arithmetic_in_the_interpreter(world, shape):
    """In float16, as the interpreter has no bfloat16. Experts get one or two blocks of rows."""
    problem = problem_of(world, shape, torch.float16, [150, 60])
    with interpreted():
        problem.run(sms=3)


@pytest.mark.beds("torch:1x2:cpu")
def test_the_matrices_gradients_add_up_all_waves_in_the_interpreter(world):
    """The first wave is empty on both ranks, and others are for some experts."""
    problem = problem_of(world, "odd", torch.float16, [3, 2], routing="skewed")
    with interpreted():
        problem.run(sms=3, waves=MOST_WAVES)
        problem_of(world, "odd", torch.float16, [30, 9]).run(sms=3, waves=MOST_WAVES)


@pytest.mark.beds("torch:1x2:cpu")
def test_empty_experts_and_unused_rows_in_the_interpreter(world):
    """One expert gets more blocks than make a band, and the other rank gets no row."""
    problem = problem_of(world, "odd", torch.float16, [400, 0], routing="one_expert")
    with interpreted():
        exact, fixed = problem.run(sms=4), problem.step(sms=1, max_rows=1300)
    assert all(a is b or a.equal(b) for a, b in zip(exact, fixed, strict=True))


@pytest.mark.beds("torch:1x2:cpu")
def test_matrices_that_a_collective_has_yet_to_deliver(world):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    problem = problem_of(world, "odd", torch.float16, [20], hidden=16, inner=8)
    x, ids, weights, *matrices = problem.inputs()
    lazy = [AsyncCollectiveTensor(matrix.detach()) for matrix in matrices]
    with interpreted():
        problem.check([problem.layer(x, ids, weights, *lazy).detach()])


@pytest.mark.only(when=lambda bed: bed.cuda)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_bits_do_not_depend_on_the_sms(world, shape):
    if not gemms.is_fast(world.device, torch.bfloat16):
        pytest.skip("needs a Hopper GPU")
    problem = problem_of(world, shape, torch.bfloat16, [1500, 333])
    first = problem.run()
    for sms in (1, 7):
        assert all(a is b or a.equal(b) for a, b in zip(first, problem.step(sms=sms), strict=True))


@pytest.mark.parametrize("model", ["qwen3-30b", "gpt-oss"])
def test_the_gemms_compile_for_hopper(model):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    if model == "gpt-oss":
        gate, biases = GPT_OSS, (empty(2, 5760), empty(2, 2880))
        matrices = local.Matrices(empty(2, 2880, 5760).mT, empty(2, 2880, 2880).mT, *biases)
    else:
        gate, matrices = (
            Gate(),
            local.Matrices(empty(2, 1536, 2048), empty(2, 2048, 768), None, None),
        )
    x, weights = empty(256, matrices.down.shape[1]), torch.empty(256)
    fast = gemms.FAST.gemms(torch.tensor([0, 128, 256], dtype=torch.int32), len(x), gate, 132)
    with compiled_for_hopper() as built:
        y, both = local.forward(fast, x, weights, matrices, keep=True)
        grads = local.Backward(matrices, (False, True, False, False), 1.0)
        for _ in range(1 if model == "gpt-oss" else MOST_WAVES):
            grads.add(fast, x, both, weights, y, wants_x=False, wants_weights=False)
        grads.down(132)
    assert set(built) == {"gate_up", "project", "gate_up_grad", "matrices_grad"}
    for name, kernel in built.items():
        assert kernel.metadata.shared <= HOPPER_SHARED_BYTES, name
        ptx = kernel.asm["ptx"]
        assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx, name
        assert not re.search(r"\b(atom|red)\.", ptx), name
