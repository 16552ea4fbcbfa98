"""MXFP8, NVFP4 and the swizzle, from their definitions. test_formats.py holds it to torchao."""

import math

import torch
from torch.nn.functional import pad

BLOCKS = {"mxfp8": 32, "nvfp4": 16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def in_blocks(x, size):
    blocks = math.ceil(x.shape[1] / size)
    return pad(x.float(), (0, blocks * size - x.shape[1])).view(len(x), blocks, size)


def as_e4m3(values):
    codes = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(values.isnan(), 0x7F).view(torch.float8_e4m3fn)


def mxfp8(x):
    blocks = in_blocks(x, 32).double()
    exponents = (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil().clamp(-127, 127)
    values = blocks / 2 ** exponents.masked_fill(exponents == -127, 0)
    scales = (exponents + 127).nan_to_num(255).byte().squeeze(2)
    return as_e4m3(values.float().flatten(1)[:, : x.shape[1]]), scales.view(torch.float8_e8m0fnu)


def through_mxfp8(x):
    rows, scales = mxfp8(x)
    return rows.float() * scales.float().repeat_interleave(32, 1)[:, : x.shape[1]]


def nvfp4(x, global_scale):
    blocks, g = in_blocks(x, 16), torch.as_tensor(global_scale, dtype=torch.float32).cpu().view(1)
    scales = as_e4m3((blocks.abs().amax(2) / 6 / g).clamp(min=2**-6))
    sizes = (blocks * (1 / g / scales.float())[..., None]).abs()
    codes = 8 * blocks.signbit()
    for below, middle in enumerate((E2M1[:-1] + E2M1[1:]) / 2):  # A tie goes to the even code.
        codes += sizes >= middle if below % 2 else sizes > middle
    pairs = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte().flatten(1)
    return pairs[:, : math.ceil(x.shape[1] / 2)].view(torch.float4_e2m1fn_x2), scales


def block_cast(x, quantize, global_scale=None):
    return mxfp8(x) if quantize == "mxfp8" else nvfp4(x, global_scale)


def unswizzled(scales):
    """The padded table of each slab, as rows and columns."""
    rows, columns = scales.shape[-2:]
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    places = (
        512 * (r // 128 * (columns // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    )
    return scales.view(torch.uint8).cpu().flatten(-2)[..., places].view(scales.dtype)


def hard_rows(hidden, dtype):
    """Ties, edges of scales, and blocks with zeros, denormals, infinities and NaN."""
    draw, kind = torch.Generator().manual_seed(0), torch.finfo(dtype)
    normal = torch.randn(8, hidden, generator=draw)
    x = normal.clone()
    x[0] = torch.randint(-24, 25, (hidden,), generator=draw) / 4
    x[0, ::16] = 6  # With a global scale that is a power of two, the quarters are ties.
    x[1] *= 2.0 ** torch.randint(-140, 125, (hidden,), generator=draw)[torch.arange(hidden) // 32]
    x[2] *= 2.0 ** torch.randint(-20, 14, (hidden,), generator=draw)[torch.arange(hidden) // 16]
    x[3, ::32], x[3, 32::64] = 448, -448 * (1 + 2**-7)
    x[4, :32], x[4, 32:64] = 0, -0.0
    x[5] *= kind.smallest_normal / 4
    x.clamp_(kind.min, kind.max)
    x[6, 1::96], x[6, 34::96] = math.inf, -math.inf
    x[7, 19::64] = math.nan
    return x.to(dtype)
