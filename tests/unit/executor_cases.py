"""Inputs and checks that the executor's tests share."""

from contextlib import contextmanager
from unittest import mock

import torch

from hybrid_ep.backend.cuda.prepared import CudaDispatch
from hybrid_ep.runtime.capture import capturing
from hybrid_ep.runtime.torch_compat import empty_on


def batch(world, ep, tokens=None):
    """Small whole numbers, so that every sum is exact. Ids are distinct, and some are -1."""
    tokens = 3 + world.rank % 3 if tokens is None else tokens
    generator = torch.Generator().manual_seed(world.rank)
    x = torch.randint(-3, 4, (tokens, ep.hidden), generator=generator).to(ep.dtype)
    ids = torch.rand(tokens, ep.num_experts + 1, generator=generator).topk(ep.top_k).indices - 1
    weights = torch.randint(1, 4, ids.shape, generator=generator).float()
    return x.to(ep.device), ids.to(ep.device), weights.to(ep.device)


def echoed(x, ids, weights):
    """The layer's output where every expert is the identity."""
    return (x * (weights * (ids >= 0)).sum(1, keepdim=True)).to(x.dtype)


def assert_in_step(world, ep):
    x, ids, weights = batch(world, ep)
    for low_latency in (False, True):
        got = ep.start_dispatch(x, ids, weights, low_latency=low_latency).wait()
        assert torch.equal(
            ep.combine(got.x, got.handle, weights=got.weights), echoed(x, ids, weights)
        )
    ep.check()


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def gradients(layer, *inputs):
    """A layer's output, then the gradient of each input under an uneven loss."""
    inputs = leaves(*inputs)
    out = layer(*inputs)
    slope = torch.arange(out.numel(), device=out.device).view_as(out) % 3 - 1
    (out * slope).sum().backward()
    return [out.detach(), *(tensor.grad for tensor in inputs)]


@contextmanager
def poisoned_memory():
    """New tensors hold NaN, or the largest integer, as freed memory may."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with mock.patch.object(CudaDispatch, "_allocate", _allocating_by_torch()):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def _allocating_by_torch():
    """The CUDA backends' own allocator is one that torch does not fill."""
    allocate = CudaDispatch._allocate

    def replacement(self, routing, *arguments):
        device = routing.counts.device
        outputs = allocate(self, routing, *arguments[:-1], empty_on(device))
        if device.type == "cuda" and not capturing():
            torch.cuda.current_stream().synchronize()  # A started call's stream would not wait.
        return outputs

    return replacement
