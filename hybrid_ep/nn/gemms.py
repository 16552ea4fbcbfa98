"""What the layer asks of its grouped GEMMs, and which of the two kinds it gets.

Rows are grouped by expert, and each GEMM multiplies a group by its expert's matrix. The first
GEMM's output is `both`, for gate and up. `hidden` is its activation times the routing weight.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hybrid_ep.nn.gate import Gate
from hybrid_ep.nn.plain import PlainGemms
from hybrid_ep.nn.stack import Stack

BLOCK_ROWS = 128
"""Rows in a tile of the fast path. Dispatch pads each expert to whole tiles, with zeros."""


class Gemms(Protocol):
    """The GEMMs along one routing. Rows past the last expert's hold anything, in and out."""

    def gate_up(
        self, x: Tensor, matrices: Stack, bias: Tensor | None, weights: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Gives `hidden`, and with `keep` also `both`, in a layout that is the GEMMs' own."""

    def project(
        self, x: Tensor, matrices: Stack, bias: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """`x @ matrices[e].T + weights * bias[e]`."""

    def gate_up_grad(
        self, grad_y: Tensor, down: Stack, both: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the gradients of `both` and of `weights`, and `hidden` once more."""

    @classmethod
    def matrices_grad(
        cls,
        terms: Sequence["Term"],
        experts: range,
        scale: float,
        sms: int,
        out: Tensor | None = None,
    ) -> Tensor:
        """`scale * grad.T @ x` for each of `experts`, over its rows in all terms, in any `out`."""


class Term(NamedTuple):
    """One wave's part of the matrices' gradient. Its rows follow the routing of its `gemms`."""

    gemms: Any
    grad: Tensor
    x: Tensor


class Path(NamedTuple):
    """A kind of GEMMs. They need experts to start at multiples of `align` rows.

    `gemms` takes the offsets, the rows, the gate and the SMs. I must be a multiple of `inner`.
    """

    gemms: Callable[[Tensor, int, Gate, int], Gemms]
    align: int
    inner: int


def _triton_gemms(offsets: Tensor, rows: int, gate: Gate, sms: int) -> Gemms:
    from hybrid_ep.nn.fast import TritonGemms  # Triton comes only with torch's GPU builds.

    return TritonGemms(offsets, rows, gate, sms)


FAST = Path(_triton_gemms, BLOCK_ROWS, 8)
PLAIN = Path(PlainGemms, 1, 1)


def path_for(device: torch.device, dtype: torch.dtype) -> Path:
    return FAST if is_fast(device, dtype) else PLAIN


@torch.compiler.assume_constant_result
def is_fast(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and _has_kernels(device)


@torch.compiler.assume_constant_result
def sms_of(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def _has_kernels(device: torch.device) -> bool:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and find_spec("triton") is not None
