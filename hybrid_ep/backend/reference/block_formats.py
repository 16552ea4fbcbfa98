"""The casts to MXFP8 and NVFP4. docs/formats.md defines them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid_ep.backend.reference.fp8 import FP8_MAX, MANTISSA_BITS
from hybrid_ep.backend.reference.sums import block_rows
from hybrid_ep.plan.abi import MXFP8_BLOCK, NVFP4_BLOCK

_E4M3_NAN, _E8M0_NAN = 0x7F, 0xFF
_E2M1_MAX, _LEAST_NVFP4_SCALE = 6.0, 2.0**-6
_Cast = tuple[Tensor, Tensor]
"""Codes and scales, both as bytes."""


def to_mxfp8(x: Tensor) -> _Cast:
    return _by_blocks(x, MXFP8_BLOCK, _mxfp8_blocks)


def from_mxfp8(codes: Tensor, scales: Tensor) -> Tensor:
    """As float32, which is exact."""
    factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(MXFP8_BLOCK, 1)
    return codes.view(torch.float8_e4m3fn).float().mul_(factors[:, : codes.shape[1]])


def to_nvfp4(x: Tensor, global_scale: Tensor) -> _Cast:
    cast = partial(_nvfp4_blocks, global_scale.detach().view(1))
    codes, scales = _by_blocks(pad(x, (0, x.shape[1] % 2)), NVFP4_BLOCK, cast)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def _by_blocks(x: Tensor, block: int, cast: Callable[[Tensor], _Cast]) -> _Cast:
    """A code for each value. A short last block is filled up with zeros."""
    hidden = x.shape[1]
    parts = [
        cast(pad(rows.float(), (0, -hidden % block)).unflatten(1, (-(-hidden // block), block)))
        for rows in x.split(block_rows(x))
    ]
    codes, scales = map(torch.cat, zip(*parts, strict=True))
    return codes.flatten(1)[:, :hidden], scales


def _mxfp8_blocks(values: Tensor) -> _Cast:
    largest = values.abs().amax(2)
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent.
    scales = ((largest.view(torch.int32) + 0x1FFFFF >> MANTISSA_BITS) - 8).clamp_(min=0)
    factors = (254 - scales << MANTISSA_BITS).view(torch.float32).masked_fill_(scales == 0, 1)
    infinite, invalid = largest.isinf(), largest.isnan()
    factors.masked_fill_(infinite, 2.0**-127)
    scales.masked_fill_(infinite, _E8M0_NAN - 1).masked_fill_(invalid, _E8M0_NAN)
    codes = (values * factors[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8).masked_fill_(invalid[..., None], _E4M3_NAN), scales.byte()


def _nvfp4_blocks(global_scale: Tensor, values: Tensor) -> _Cast:
    largest = values.abs().amax(2)
    # A tensor, because CUDA divides by a plain number through its reciprocal, which rounds twice.
    wanted = largest / largest.new_full((1,), _E2M1_MAX) / global_scale
    scales = wanted.clamp_(_LEAST_NVFP4_SCALE, FP8_MAX).to(torch.float8_e4m3fn)
    factors = global_scale.reciprocal() / scales.float()
    sizes = (values * factors[..., None]).abs_().nan_to_num_(0).clamp_(max=_E2M1_MAX)
    # The magnitudes step by 0.5 up to 2, by 1 up to 4, and by 2 from there.
    codes = torch.minimum((2 * sizes).round_(), sizes.round() + 2)
    codes = torch.minimum(codes, (sizes / 2).round_() + 4).byte() | values.signbit().byte() << 3
    return codes, scales.view(torch.uint8).masked_fill_(largest.isnan(), _E4M3_NAN)
