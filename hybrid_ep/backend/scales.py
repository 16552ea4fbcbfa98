"""The tensors of quantized rows: their dtypes, and the swizzle of block scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid_ep.plan import Format, round_up
from hybrid_ep.plan.abi import SWIZZLE_ROWS
from hybrid_ep.runtime.torch_compat import Size

ROW_DTYPES: dict[Format, torch.dtype] = {
    "fp8": torch.float8_e4m3fn,
    "mxfp8": torch.float8_e4m3fn,
    "nvfp4": torch.float4_e2m1fn_x2,
}
SCALE_DTYPES: dict[Format, torch.dtype] = {
    "fp8": torch.float32,
    "mxfp8": torch.float8_e8m0fnu,
    "nvfp4": torch.float8_e4m3fn,
}
_FLOAT32 = torch.finfo(torch.float32)


def is_global_scale(value: float) -> bool:
    """Whether it is positive, and as a float32 normal and finite."""
    return _FLOAT32.smallest_normal <= value <= _FLOAT32.max


def swizzled_size(size: Size) -> Size:
    """That of a table of `size`, padded to whole tiles. Its rows may be symbolic."""
    *slabs, rows, columns = size
    return *slabs, (rows + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS * SWIZZLE_ROWS, round_up(columns, 4)


def swizzle(table: Tensor) -> Tensor:
    """`[..., rows, columns]`, padded with zeros to whole tiles, and in their order."""
    table = pad(table, (0, -table.shape[-1] % 4, 0, -table.shape[-2] % SWIZZLE_ROWS))
    tiles = table.view(table.shape[:-1].numel() // SWIZZLE_ROWS, 4, 32, table.shape[-1] // 4, 4)
    return tiles.transpose(1, 3).reshape(table.shape)
