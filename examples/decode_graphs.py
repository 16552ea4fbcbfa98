"""A decode loop in a CUDA graph, with two micro-batches that overlap each other's transfers.

    torchrun --standalone --nproc-per-node 8 examples/decode_graphs.py

While one micro-batch's experts compute, the other's rows travel. Each step brings new tokens and a
new routing, and is compared with a dense layer. Without a CUDA backend the same step runs eagerly.
"""

import os

import torch
import torch.distributed as dist

from hybrid_ep import Dispatched, Executor

HIDDEN, EXPERTS_PER_RANK, TOP_K, TOKENS, STEPS = 512, 4, 4, 16, 5
MICRO_BATCHES = 2
SCALE_GROUP = 128


def experts(got: Dispatched, matrices: torch.Tensor) -> torch.Tensor:
    """One product for each local expert. A server would give the FP8 rows to a masked GEMM."""
    rows = got.x.float() * got.scales.repeat_interleave(SCALE_GROUP, dim=-1)
    # Rows past an expert's count hold anything at all, and combine never reads their products.
    return torch.bmm(rows.bfloat16(), matrices)


@torch.no_grad()
def step(ep: Executor, batches: list, matrices: torch.Tensor) -> list[torch.Tensor]:
    """Nothing here waits on the host, so a graph can capture all of it."""
    dispatches = [
        ep.start_dispatch(x, ids, weights, low_latency=True, layout="batched", quantize="fp8")
        for x, ids, weights in batches
    ]
    combines = []
    for pending in dispatches:
        got = pending.wait()
        combines.append(ep.start_combine(experts(got, matrices), got.handle, weights=got.weights))
    return [pending.wait() for pending in combines]


def new_batch(num_experts: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    weights, ids = torch.randn(TOKENS, num_experts, device=device).softmax(1).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN, device=device).bfloat16(), ids, weights


def error(out: torch.Tensor, batch: tuple[torch.Tensor, ...], matrices: torch.Tensor) -> float:
    """That of the worst token, against a dense layer with all the experts."""
    x, ids, weights = batch
    dense = torch.einsum("th,tkhd,tk->td", x.float(), matrices[ids].float(), weights)
    return float(((out - dense).norm(dim=1) / dense.norm(dim=1)).max())


def main() -> None:
    device, sms = torch.device("cpu"), None
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
        if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
            sms = 4  # Ranks that share a GPU, under MPS, must all fit on it at once.
    dist.init_process_group("gloo")
    rank, num_experts = dist.get_rank(), EXPERTS_PER_RANK * dist.get_world_size()

    torch.manual_seed(0)
    matrices = (torch.randn(num_experts, HIDDEN, HIDDEN) * HIDDEN**-0.5).to(device, torch.bfloat16)
    torch.manual_seed(1 + rank)
    with Executor(
        hidden=HIDDEN,
        num_experts=num_experts,
        top_k=TOP_K,
        max_tokens=TOKENS,
        decode_tokens=TOKENS,
        in_flight=MICRO_BATCHES,
        device=device,
        sms=sms,
    ) as ep:
        local = matrices[ep.local_experts]
        # A graph reads and writes the same tensors in every replay.
        batches = [new_batch(num_experts, device) for _ in range(MICRO_BATCHES)]
        outs = step(ep, batches, local)  # Compiles the kernels, which a capture cannot.
        graph = None
        if ep.backend != "torch":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outs = step(ep, batches, local)

        errors = []
        for _ in range(STEPS):
            for batch in batches:
                for tensor, fresh in zip(batch, new_batch(num_experts, device), strict=True):
                    tensor.copy_(fresh)
            if graph is None:
                outs = step(ep, batches, local)
            else:
                graph.replay()
            errors += [error(*pair, matrices) for pair in zip(outs, batches, strict=True)]
        ep.check()

    worst = torch.tensor(errors).nan_to_num(nan=torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    dist.destroy_process_group()
    if worst > 0.06:  # FP8 rounds each value by up to 1/16.
        raise SystemExit(f"wrong result: a token's relative error is {worst:.3f}")
    if rank == 0:
        how = "run eagerly" if graph is None else "replayed from a CUDA graph"
        print(f"OK: {STEPS} steps {how}, with a relative error of at most {worst:.3f}")


if __name__ == "__main__":
    main()
