"""Checks results against what the inputs imply, with none of the library's own routing.

A stand-in expert multiplies its rows by a factor of its own, so a row from the wrong one shows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hybrid_ep.backend.reference.block_formats import to_mxfp8, to_nvfp4
from hybrid_ep.bench.inputs import Inputs
from hybrid_ep.bench.rank_sync import WrongResult
from hybrid_ep.plan import SCALE_GROUP

_CHUNK_ROWS = 2048
# Rounding to bfloat16 errs by up to 2^-8, and a sum is rounded by a rank, a node and the source.
SUM_TOLERANCE = 3.1 * 2**-8
# FP8 errs by up to 2^-4, and among its smallest values by a fixed share of the scale.
FP8_TOLERANCE = 1.01 * 2**-4
_FP8_SLACK = 1e-4


@dataclass(frozen=True)
class Trial:
    """`call` is what is timed. `check` takes its result, and raises `WrongResult`.

    `details` gives what else the case reports, and is collective.
    """

    call: Callable[[], Any]
    check: Callable[[Any], None]
    details: Callable[[], dict[str, int]] = dict


def factor(holders: torch.Tensor) -> torch.Tensor:
    """What these experts, or in the plain layout these ranks, multiply their rows by."""
    return (1 + holders % 13 / 16).to(torch.bfloat16)


def expert_outputs(inputs: Inputs, layout: str) -> torch.Tensor:
    """What this rank's stand-in experts make of the rows that it should get."""
    numbers, holders = inputs.arrivals(layout)
    y = torch.empty(len(numbers), inputs.work.hidden, dtype=torch.bfloat16, device=inputs.device)
    for part in _chunks(len(y)):
        torch.mul(inputs.rows(numbers[part]), factor(holders[part])[:, None], out=y[part])
    return y


def check_rows(
    inputs: Inputs, layout: str, x: torch.Tensor, scales: torch.Tensor | None = None
) -> None:
    """Every bit of every row, in the layout's order. Rows with `scales` were sent as FP8."""
    numbers, _ = inputs.arrivals(layout)
    _check_shape(x, len(numbers), inputs)
    for part in _chunks(len(x)):
        if scales is None:
            good = (x[part] == inputs.rows(numbers[part])).all(1)
        else:
            rows, their_scales = inputs.fp8_rows(numbers[part])
            good = (x[part].view(torch.uint8) == rows.view(torch.uint8)).all(1)
            good &= (scales[part] == their_scales).all(1)
        _require(good, part, "dispatched row")


def check_rows_in_any_order(
    inputs: Inputs, layout: str, x: torch.Tensor, scales: torch.Tensor | None = None
) -> None:
    """As `check_rows`, by checksums, for a library that leaves the order in an expert open."""
    numbers, holders = inputs.arrivals(layout)
    _check_shape(x, len(numbers), inputs)
    found, wanted = holders << 40, holders << 40
    for part in _chunks(len(x)):
        if scales is None:
            found[part] += _checksum(x[part])
            wanted[part] += _checksum(inputs.rows(numbers[part]))
        else:
            found[part] += _checksum(x[part]) + _checksum(scales[part])
            wanted[part] += sum(map(_checksum, inputs.fp8_rows(numbers[part])))
    _require(found.sort().values == wanted.sort().values, slice(0, len(x)), "sorted row")


def check_cast_rows(inputs: Inputs, x: torch.Tensor, scales: torch.Tensor) -> None:
    """The leading rows of a grouped dispatch that cast them to FP8."""
    numbers, _ = inputs.arrivals("grouped")
    _check_shape(x[: len(numbers)], len(numbers), inputs)
    for part in _chunks(len(numbers)):
        wanted = inputs.rows(numbers[part]).float()
        error = (dequantize(x[part], scales[part]) - wanted).abs()
        _require((error <= FP8_TOLERANCE * wanted.abs() + _FP8_SLACK).all(1), part, "FP8 row")


def check_block_cast_rows(
    inputs: Inputs, x: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None
) -> None:
    """Every bit of a grouped dispatch that cast to MXFP8, or with `global_scale` to NVFP4."""
    numbers, _ = inputs.arrivals("grouped")
    if len(x) != len(numbers):
        raise WrongResult(f"the output has {len(x)} rows, not {len(numbers)}")
    for part in _chunks(len(x)):
        rows = inputs.rows(numbers[part])
        wanted = to_mxfp8(rows) if global_scale is None else to_nvfp4(rows, global_scale)
        for found, due in zip((x, scales), wanted, strict=True):
            _require((found.view(torch.uint8)[part] == due).all(1), part, "cast row")


def check_counts(inputs: Inputs, counts: torch.Tensor) -> None:
    _, experts = inputs.arrivals("grouped")
    everyone = torch.bincount(experts, minlength=inputs.work.num_experts).tolist()
    wanted = [everyone[expert] for expert in inputs.local_experts]
    if counts.tolist() != wanted:
        raise WrongResult(f"the experts' counts are {counts.tolist()}, not {wanted}")


def check_sums(
    inputs: Inputs,
    layout: str,
    out: torch.Tensor,
    weighted: bool = False,
    tolerance: float = SUM_TOLERANCE,
) -> None:
    """The combined `expert_outputs` of all ranks."""
    _check_shape(out, inputs.work.tokens, inputs)
    holders = inputs.ids
    if layout == "plain":
        holders = inputs.owners[inputs.ids].sort().values
        holders[:, 1:].masked_fill_(holders.diff() == 0, -1)
    factors = factor(holders) * (holders >= 0)
    weights = inputs.weights if weighted else torch.ones_like(inputs.weights)
    slack = _FP8_SLACK * 4 * inputs.work.top_k if tolerance > SUM_TOLERANCE else 0
    for part in _chunks(len(out)):
        wanted = torch.zeros_like(out[part], dtype=torch.float32)
        for slot in range(inputs.work.top_k):
            y = inputs.x[part] * factors[part, slot, None]
            wanted.addcmul_(y, weights[part, slot, None])
        error = (out[part] - wanted).abs()
        _require((error <= tolerance * wanted.abs() + slack).all(1), part, "combined row")


def check_layer(
    inputs: Inputs, out: torch.Tensor, base: torch.Tensor, weighted: bool = True
) -> None:
    """A layer in which each expert's output is its factor times `base`, the tokens' own."""
    _check_shape(out, inputs.work.tokens, inputs)
    gains = factor(inputs.ids).float() * (inputs.ids >= 0) * (inputs.weights if weighted else 1)
    wanted = base * gains.sum(1, keepdim=True)
    good = (out - wanted).norm(dim=1) <= 0.02 * wanted.norm(dim=1)
    _require(good, slice(0, len(out)), "output row")


def dequantize(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return x.float() * scales.repeat_interleave(SCALE_GROUP, dim=-1)[..., : x.shape[-1]]


def _checksum(rows: torch.Tensor) -> torch.Tensor:
    return rows.contiguous().view(torch.uint8).sum(1)


def _chunks(rows: int) -> Iterator[slice]:
    return (slice(at, min(at + _CHUNK_ROWS, rows)) for at in range(0, rows, _CHUNK_ROWS))


def _check_shape(x: torch.Tensor, rows: int, inputs: Inputs) -> None:
    if x.shape != (rows, inputs.work.hidden):
        raise WrongResult(f"the output is {list(x.shape)}, not {[rows, inputs.work.hidden]}")


def _require(good: torch.Tensor, part: slice, what: str) -> None:
    if not good.all():
        bad = (~good).nonzero().flatten() + part.start
        raise WrongResult(
            f"{what} {int(bad[0])} is wrong, as are {len(bad) - 1} more before row {part.stop}"
        )
