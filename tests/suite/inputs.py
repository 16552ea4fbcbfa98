"""Every rank's inputs, from a seed, so that each rank can work out what all must get."""

from dataclasses import dataclass

import torch

ROUTINGS = ("uniform", "sparse", "duplicates", "one_expert", "one_rank", "nowhere")


@dataclass
class Inputs:
    """One rank's. An expert answers a token with its row times the `gains` of that slot."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gains: torch.Tensor
    bias: torch.Tensor


def make_inputs(seed, tokens, hidden, top_k, owners, dtype, routing):
    """The inputs of all ranks, on the CPU. `tokens` has a count for each."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return [
        Inputs(
            x=(normal(count, hidden) * normal(count, 1).exp()).to(dtype),
            ids=_route(routing, count, top_k, owners, generator),
            weights=normal(count, top_k),
            gains=normal(count, top_k),
            bias=normal(count, hidden).to(dtype),
        )
        for count in tokens
    ]


def _route(routing, tokens, top_k, owners, generator):
    scores = torch.rand(tokens, len(owners), generator=generator)
    ids = torch.full((tokens, top_k), -1)
    ids[:, : len(owners)] = scores.argsort(1)[:, :top_k]
    if routing == "sparse":
        ids[torch.rand(tokens, top_k, generator=generator) < 0.4] = -1
        ids[1::4] = -1
    elif routing == "duplicates":
        ids = torch.randint(-1, len(owners), (tokens, top_k), generator=generator)
        ids[::3] = ids[::3, :1].clone()
    elif routing == "one_expert":
        ids[:] = -1
        ids[:, -1] = 0
    elif routing == "one_expert_twice":
        ids[:] = -1
        ids[:, :2] = 0
    elif routing == "one_rank":
        held = [expert for expert, owner in enumerate(owners) if owner == owners[-1]][:top_k]
        ids[:] = torch.tensor(held + [-1] * (top_k - len(held)))
    elif routing == "nowhere":
        ids[:] = -1
    else:
        assert routing == "uniform"
    return ids
