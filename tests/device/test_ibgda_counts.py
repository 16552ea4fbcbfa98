"""What posting costs in a large cluster: requests, doorbells and fences, on a faked state."""

import pytest
import torch

from hybrid_ep.jit import KernelSpec
from tests.support import emulator
from tests.support.soft_nic.fabric import HERE
from tests.support.soft_nic.lone_rank import LoneRank, Posted, lone_executor

NO_SIGNAL, SIGNAL_32, SIGNAL_64 = range(3)
ALL_LANES = 2**32 - 1
FENCES = 4
"""For a doorbell: after the requests, after the lock, after the record, and after the doorbell."""


@pytest.mark.parametrize("ranks", [64, 256])
@pytest.mark.parametrize(
    ("lanes", "signal", "credit", "each_peer"),
    [
        (ALL_LANES, SIGNAL_32, False, Posted(33, 1, FENCES)),
        (0b1010010, SIGNAL_64, False, Posted(5, 1, FENCES)),
        (0b1010010, NO_SIGNAL, False, Posted(3, 1, FENCES)),
        (0, SIGNAL_32, False, Posted(1, 1, FENCES)),
        (0, NO_SIGNAL, False, Posted(0, 0, 0)),
        (0, NO_SIGNAL, True, Posted(1, 1, FENCES)),
    ],
)
def test_a_verb_rings_once_whatever_its_lanes_and_the_ranks(
    ranks, lanes, signal, credit, each_peer
):
    """No NIC runs, so a verb that waited for a completion would fail, and post nothing more."""
    rank = LoneRank(ranks)
    module = emulator.load(KernelSpec(str(HERE / "batches.cu"), "sm_90"))
    module.launcher("use", 1, 32, 0, (rank.heap, rank.state, ranks))(0, (lanes, signal, credit))
    module.close()
    assert rank.posted() == tuple((ranks - 1) * count for count in each_peer)


@pytest.mark.parametrize("ranks", [64, 256])
def test_a_low_latency_dispatch_of_128_tokens(ranks):
    tokens, experts, top_k = 128, 256, 8
    random = torch.Generator().manual_seed(0)
    weights, ids = torch.rand(tokens, experts, generator=random).topk(top_k)
    x = torch.ones(tokens, 128, dtype=torch.bfloat16)
    sizes = {"hidden": 128, "num_experts": experts, "top_k": top_k, "max_tokens": tokens}
    with lone_executor(ranks // 8, 8, decode_tokens=tokens, **sizes) as (ep, rank):
        ep.start_dispatch(x, ids, weights, low_latency=True, quantize="fp8")
        posted = rank.posted()
    peers = ranks - 8
    assert peers < posted.requests <= 1600
    assert posted.doorbells == peers
    assert posted.fences == FENCES * posted.doorbells
