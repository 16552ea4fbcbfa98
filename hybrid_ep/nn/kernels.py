"""The fast path's grouped GEMMs, in Triton.

Each is persistent: a program takes every `num_programs`th tile. A tile's sum is taken by one
program, from the first term to the last, so the bits depend on neither the SMs nor the timing.
Matrices move by TMA, which reads zeros and writes nothing beyond a descriptor's edges.

Experts start at multiples of `M` rows, so a block of `M` rows has one expert. The last of the
`offsets` says how many blocks are in use, which the host need never learn. There are at most
`2**LEVELS` `experts`.

`slots` describes the matrices of replica experts, which are numbered after this rank's own. It is
None where there are none, and the kernel is then compiled without them.
"""

# mypy: allow-untyped-defs
# Triton reads annotations as types of its own, so only its constants have one.

import triton
import triton.language as tl

BAND = tl.constexpr(8)
"""Blocks of rows whose tiles run together, so that they share the matrix's columns in L2."""
_AHEAD = tl.constexpr(4)


@triton.jit
def _place(tile, blocks, columns):
    """A tile's block of rows, and its block of columns."""
    band = BAND * columns
    first, within = tile // band * BAND, tile % band
    height = tl.minimum(blocks - first, BAND)
    return first + within % height, within // height


@triton.jit
def _blocks_in_use(offsets, experts, rows, M: tl.constexpr):
    return tl.minimum(tl.load(offsets + experts), rows) // M


@triton.jit
def _expert_of(row, offsets, experts, LEVELS: tl.constexpr):
    """The last that starts at or before `row`, by bisection."""
    expert = row * 0
    for level in tl.static_range(LEVELS - 1, -1, -1):
        later = tl.minimum(expert + (1 << level), experts)
        expert = tl.where(tl.load(offsets + later) <= row, later, expert)
    return expert


@triton.jit
def _multiply(x, matrices, slots, row, expert, column, DEPTH: tl.constexpr, LAYOUT: tl.constexpr):
    """A tile of `x @ matrices[expert].T`.

    LAYOUT names the axes of a matrix in memory: "nk", "kn", or "2nk" for two halves, of which the
    tile takes the same columns.
    """
    M: tl.constexpr = x.block_shape[0]
    K: tl.constexpr = x.block_shape[1]
    N: tl.constexpr = matrices.block_type.numel // K
    if slots is not None:  # noqa: SIM102
        if expert >= matrices.shape[0]:
            expert -= matrices.shape[0]
            matrices = slots
    total = tl.zeros((M, N), tl.float32)
    for step in range(tl.cdiv(DEPTH, K)):
        left = x.load([row, step * K])
        if LAYOUT == "2nk":
            right = matrices.load([expert, 0, column // 2, step * K]).reshape(N, K).T
        elif LAYOUT == "nk":
            right = matrices.load([expert, column, step * K]).reshape(N, K).T
        else:
            right = matrices.load([expert, step * K, column]).reshape(K, N)
        total = tl.dot(left, right, total)
    return total


@triton.jit
def _halves(tile):
    """The left and right halves. Each thread keeps its own values."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _store_halves(out, place, column, tile):
    """Stores by halves, which leaves shared memory for one more stage of the main loop."""
    left, right = _halves(tile)
    out.store(place + (column,), left.to(out.dtype).reshape(out.block_shape))  # noqa: RUF005
    column += left.shape[1]
    out.store(place + (column,), right.to(out.dtype).reshape(out.block_shape))  # noqa: RUF005


@triton.jit
def _bias(bias, columns, WIDTH: tl.constexpr, STEP: tl.constexpr):
    return tl.load(bias + columns * STEP, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def _sigmoid(x, ALPHA: tl.constexpr):
    """Of `ALPHA * x`. Triton's own takes twice the instructions, for the sake of subnormals."""
    root = tl.rsqrt(1 + tl.exp2(x * (-1.4426950408889634 * ALPHA)))
    return root * root


@triton.jit
def _clamped(gate, up, LIMIT: tl.constexpr, SHIFT: tl.constexpr):
    """In float32. NaN passes through, as in torch."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if SHIFT != 0:
        up += SHIFT
    return gate, up


@triton.jit(do_not_specialize=["experts", "rows"], do_not_specialize_on_alignment=["offsets"])
def gate_up(
    x,
    matrices,
    slots,
    bias,
    weights,
    hidden,
    gates,
    ups,
    offsets,
    experts,
    rows,
    LEVELS: tl.constexpr,
    H: tl.constexpr,
    INNER: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """The first GEMM. Writes `hidden`, and for backward `gates` and `ups`, unless they are None."""
    M: tl.constexpr = hidden.block_shape[0]
    N: tl.constexpr = hidden.block_shape[1]
    blocks, columns = _blocks_in_use(offsets, experts, rows, M), tl.cdiv(INNER, N)
    for tile in tl.range(tl.program_id(0), blocks * columns, tl.num_programs(0), flatten=True):
        block, across = _place(tile, blocks, columns)
        row, column = block * M, across * N
        expert = _expert_of(row, offsets, experts, LEVELS)
        both = _multiply(x, matrices, slots, row, expert, 2 * column, H, LAYOUT)
        if LAYOUT == "2nk":
            gate, up = _halves(both)
        else:
            gate, up = both.reshape(M, N, 2).split()
        if bias is not None:
            own, at = bias + expert * 2 * INNER, column + tl.arange(0, N)
            STEP: tl.constexpr = 1 if LAYOUT == "2nk" else 2
            gate += _bias(own, at, INNER, STEP)
            up += _bias(own + (INNER if LAYOUT == "2nk" else 1), at, INNER, STEP)
        if gates is not None:
            gates.store([row, column], gate.to(hidden.dtype))
            ups.store([row, column], up.to(hidden.dtype))
        g, u = _clamped(gate, up, LIMIT, SHIFT)
        weight = tl.load(weights + row + tl.arange(0, M))[:, None]
        hidden.store([row, column], (g * _sigmoid(g, ALPHA) * u * weight).to(hidden.dtype))


@triton.jit(do_not_specialize=["experts", "rows"], do_not_specialize_on_alignment=["offsets"])
def project(
    x,
    matrices,
    slots,
    bias,
    weights,
    out,
    offsets,
    experts,
    rows,
    LEVELS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    """The second GEMM, and in backward the one that gives the rows' gradient."""
    M: tl.constexpr = out.block_shape[0]
    N: tl.constexpr = 2 * out.block_shape[1]
    blocks, columns = _blocks_in_use(offsets, experts, rows, M), tl.cdiv(WIDTH, N)
    for tile in tl.range(tl.program_id(0), blocks * columns, tl.num_programs(0), flatten=True):
        block, across = _place(tile, blocks, columns)
        row, column = block * M, across * N
        expert = _expert_of(row, offsets, experts, LEVELS)
        y = _multiply(x, matrices, slots, row, expert, column, DEPTH, LAYOUT)
        if bias is not None:
            weight = tl.load(weights + row + tl.arange(0, M))[:, None]
            y += weight * _bias(bias + expert * WIDTH, column + tl.arange(0, N), WIDTH, 1)
        _store_halves(out, (row,), column, y)


@triton.jit
def _slice(tile, first, WIDTH: tl.constexpr):
    """`WIDTH` of its columns, from a multiple of that which is known only at run time."""
    if tile.shape[1] > WIDTH:
        left, right = _halves(tile)
        HALF: tl.constexpr = left.shape[1]
        later = _slice(right, first - HALF, WIDTH)
        chosen = tl.where(first < HALF, _slice(left, first, WIDTH), later)
    else:
        chosen = tile
    return chosen


@triton.jit
def _differentiate(
    grad,
    weight,
    tensors,
    row,
    column,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """Takes a slice back through the activation. Returns its part of each weight's gradient."""
    gates, ups, hidden, grad_gates, grad_ups = tensors
    gate, up = gates.load([row, column]), ups.load([row, column])
    g, u = _clamped(gate, up, LIMIT, SHIFT)
    sigmoid = _sigmoid(g, ALPHA)
    activation = g * sigmoid * u
    part = tl.sum(grad * activation, 1)
    # Tied to `grad`, or Triton would work out the activation twice, in two layouts.
    weighted = tl.where(grad != grad, grad, activation * weight)
    hidden.store([row, column], weighted.to(hidden.dtype))
    grad *= weight * sigmoid
    grad_gate, grad_up = grad * u * (1 + ALPHA * g * (1 - sigmoid)), grad * g
    if LIMIT is not None:
        grad_gate = tl.where(gate.to(tl.float32) > LIMIT, 0.0, grad_gate)
        grad_up = tl.where(tl.abs(up.to(tl.float32)) > LIMIT, 0.0, grad_up)
    grad_gate, grad_up = grad_gate.to(hidden.dtype), grad_up.to(hidden.dtype)
    if grad_ups is None:
        grad_gates.store([row, 2 * column], tl.interleave(grad_gate, grad_up))
    else:
        grad_gates.store([row, column], grad_gate)
        grad_ups.store([row, column], grad_up)
    return part


@triton.jit(do_not_specialize=["experts", "rows"], do_not_specialize_on_alignment=["offsets"])
def gate_up_grad(
    grad_y,
    matrices,
    slots,
    weights,
    gates,
    ups,
    hidden,
    grad_gates,
    grad_ups,
    parts,
    offsets,
    experts,
    rows,
    LEVELS: tl.constexpr,
    H: tl.constexpr,
    INNER: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """Back through the second GEMM and the activation.

    `grad_gates` takes both gradients, interleaved, if `grad_ups` is None. `parts` is `[rows, blocks
    of columns]`, and a row's sum is the gradient of its routing weight.
    """
    M: tl.constexpr = grad_y.block_shape[0]
    N: tl.constexpr = matrices.block_type.numel // grad_y.block_shape[1]
    SLICE: tl.constexpr = hidden.block_shape[1]
    blocks, columns = _blocks_in_use(offsets, experts, rows, M), tl.cdiv(INNER, N)
    tensors = (gates, ups, hidden, grad_gates, grad_ups)
    for tile in range(tl.program_id(0), blocks * columns, tl.num_programs(0)):
        block, across = _place(tile, blocks, columns)
        row, column = block * M, across * N
        expert = _expert_of(row, offsets, experts, LEVELS)
        grad = _multiply(grad_y, matrices, slots, row, expert, column, H, LAYOUT)
        at = row + tl.arange(0, M)
        weight = tl.load(weights + at)[:, None]
        # A whole tile's values would spill. In a loop, Triton loads for later slices ahead of time.
        part = tl.zeros((M,), tl.float32)
        for first in tl.range(0, N, SLICE, num_stages=_AHEAD):
            some = _slice(grad, first, SLICE)
            part += _differentiate(some, weight, tensors, row, column + first, ALPHA, LIMIT, SHIFT)
        tl.store(parts + at.to(tl.int64) * columns + across, part)


@triton.jit
def _rows_of(offsets, expert, earlier):
    """Numbers an expert's rows in a wave, after the `earlier` ones of other waves.

    Gives what to add to such a number for the row's place, and the first number that is left.
    """
    start, end = 0, 0
    if offsets is not None:
        start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    return start - earlier, earlier + end - start


@triton.jit
def _from_wave(chosen, number, first, grad, x, shift):
    """The descriptors and the shift of a wave, if `number` has reached its `first`."""
    if grad is not None:  # noqa: SIM102
        if number >= first:
            chosen = (grad, x, shift)
    return chosen


@triton.jit(
    do_not_specialize=["experts"],
    do_not_specialize_on_alignment=["offsets0", "offsets1", "offsets2", "offsets3"],
)
def matrices_grad(
    grad0,
    x0,
    offsets0,
    grad1,
    x1,
    offsets1,
    grad2,
    x2,
    offsets2,
    grad3,
    x3,
    offsets3,
    out,
    experts,
    scale,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """`out[e] = scale * grad.T @ x` over the rows of expert e in all waves, or else zeros.

    The last waves may be None. Triton 3.6 cannot launch with a tuple of descriptors. One loop runs
    through all waves, so that its loads stay ahead from one to the next.
    """
    K: tl.constexpr = grad0.block_shape[0]
    M: tl.constexpr = grad0.block_shape[1]
    N: tl.constexpr = x0.block_shape[1]
    blocks, columns = tl.cdiv(HEIGHT, M), tl.cdiv(WIDTH, N)
    tiles = blocks * columns
    for tile in range(tl.program_id(0), experts * tiles, tl.num_programs(0)):
        expert = tile // tiles
        block, across = _place(tile % tiles, blocks, columns)
        shift0, first1 = _rows_of(offsets0, expert, 0)
        shift1, first2 = _rows_of(offsets1, expert, first1)
        shift2, first3 = _rows_of(offsets2, expert, first2)
        shift3, rows = _rows_of(offsets3, expert, first3)
        total = tl.zeros((M, N), tl.float32)
        for number in range(0, rows, K):
            wave = _from_wave((grad0, x0, shift0), number, first1, grad1, x1, shift1)
            wave = _from_wave(wave, number, first2, grad2, x2, shift2)
            grad, x, shift = _from_wave(wave, number, first3, grad3, x3, shift3)
            row = number + shift
            total = tl.dot(grad.load([row, block * M]).T, x.load([row, across * N]), total)
        _store_halves(out, (expert, block * M), across * N, total * scale)
