"""Experts written with `torch._grouped_mm`, which run while other tokens' rows travel.

    torchrun --standalone --nproc-per-node 8 examples/grouped_mm_waves.py

The batch goes in three waves. The GEMMs of one run beside the next one's dispatch and the last
one's combine. The result is compared with a dense layer.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid_ep import Executor

HIDDEN, INNER, EXPERTS_PER_RANK, TOP_K, TOKENS = 256, 128, 4, 4, 192


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def layer(
    ep: Executor, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    pending = ep.start_waves(x, ids, weights, waves=3)
    for got in pending:  # The stream waits for this wave's rows, and not for later ones.
        y, ends = got.x, got.offsets[1:]
        if len(y):
            y = torch._grouped_mm(swiglu(torch._grouped_mm(y, up, ends)), down, ends)
        pending.combine(y, weights=got.weights)
    return pending.wait()


def dense(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    shares = weights.new_zeros(len(x), len(up)).scatter(1, ids, weights)
    return torch.einsum("te,eth->th", shares, swiglu(x.float() @ up.float()) @ down.float())


def main() -> None:
    device, sms = torch.device("cpu"), None
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
        if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
            sms = 4  # Ranks that share a GPU, under MPS, must all fit on it at once.
    dist.init_process_group("gloo")
    rank, experts = dist.get_rank(), EXPERTS_PER_RANK * dist.get_world_size()

    torch.manual_seed(0)
    up = (torch.randn(experts, HIDDEN, 2 * INNER) * HIDDEN**-0.5).to(device, torch.bfloat16)
    down = (torch.randn(experts, INNER, HIDDEN) * INNER**-0.5).to(device, torch.bfloat16)
    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, HIDDEN).to(device, torch.bfloat16)
    weights, ids = torch.randn(TOKENS, experts).to(device).softmax(1).topk(TOP_K)

    sizes = {"hidden": HIDDEN, "num_experts": experts, "top_k": TOP_K, "max_tokens": TOKENS}
    with Executor(**sizes, device=device, sms=sms) as ep, torch.no_grad():
        if device.type == "cuda":
            # A grouped GEMM would otherwise take every SM, and the transfers would wait for it.
            torch._C._set_sm_carveout_experimental(ep.sms * (dist.get_world_size() if sms else 1))
        out = layer(ep, x, ids, weights, up[ep.local_experts], down[ep.local_experts])
        ep.check()

    wanted = dense(x, ids, weights, up, down)
    worst = ((out - wanted).abs().max() / wanted.abs().max()).nan_to_num(nan=torch.inf).cpu()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    dist.destroy_process_group()
    if worst > 0.03:
        raise SystemExit(f"wrong result: the relative error is {worst:.3f}")
    if rank == 0:
        print(f"OK: three waves, with a relative error of at most {worst:.3f}")


if __name__ == "__main__":
    main()
