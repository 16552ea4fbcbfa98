"""How a batch is cut into waves."""

from itertools import accumulate, pairwise

MOST_WAVES = 4


def wave_shares(waves: int) -> list[float]:
    """The first dispatch and the last combine have no GEMM beside them, so those waves are half."""
    weights = [1 if wave in (0, waves - 1) else 2 for wave in range(waves)]
    return [weight / sum(weights) for weight in weights]


def wave_sizes(tokens: int, waves: int, span: int | None = None) -> list[int]:
    """The waves of `span` tokens, filled in turn. A small batch thus reads the matrices once."""
    span = max(span or 0, tokens)
    ends = [min(tokens, round(span * share)) for share in accumulate(wave_shares(waves))]
    return [end - start for start, end in pairwise([0, *ends])]
