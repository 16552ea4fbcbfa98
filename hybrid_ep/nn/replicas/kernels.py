"""Counting, planning and rerouting on a GPU, a launch for each, and the copies of lent experts."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["ids"])
def count(ids, length, totals, by_block, EXPERTS: tl.constexpr, E: tl.constexpr, N: tl.constexpr):
    """Each program counts a block of N ids. `totals` must be zeros."""
    at, experts = tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, E)
    chosen = tl.load(ids + at, at < length, -1)
    real = (chosen >= 0) & (chosen < EXPERTS)
    found = tl.histogram(tl.where(real, chosen, 0).to(tl.int32), E)
    found -= tl.where(experts == 0, N - tl.sum(real.to(tl.int32)), 0)
    tl.store(by_block + tl.program_id(0) * EXPERTS + experts, found, experts < EXPERTS)
    tl.atomic_add(totals + experts, found, experts < EXPERTS, sem="relaxed")


@triton.jit(do_not_specialize=["rank"], do_not_specialize_on_alignment=["arrived"])
def plan(
    counts,
    arrived,
    owners,
    edges,
    replicas,
    places,
    targets,
    computed,
    rank,
    PITCH: tl.constexpr,
    PIECES: tl.constexpr,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPARES: tl.constexpr,
    LENT: tl.constexpr,
    COPIES: tl.constexpr,
    SLACK: tl.constexpr,
    E: tl.constexpr,
    R: tl.constexpr,
    S: tl.constexpr,
    L: tl.constexpr,
    C: tl.constexpr,
):
    """`plan_replicas` step for step, with a program for each domain. Ties go to the lowest number.

    `Tables` describes the results. `computed` gains the rows of this rank's slots, by expert.
    """
    first = tl.load(edges + tl.program_id(0))
    size = tl.load(edges + tl.program_id(0) + 1) - first
    experts, ranks, slots = tl.arange(0, E), tl.arange(0, R), tl.arange(0, S)
    owner = tl.load(owners + experts, experts < EXPERTS, -1) - first
    senders = tl.load(arrived) // PIECES
    left, before, present = _sum_counts(counts, senders, rank, first + ranks, PITCH, EXPERTS, E)
    present &= ranks < size
    load = tl.zeros((R,), tl.int32)
    for member in range(size):
        load += tl.where(present & (ranks == member), tl.sum(tl.where(owner == member, left, 0)), 0)
    members = tl.maximum(tl.sum(present.to(tl.int32)), 1)
    mean = (tl.sum(load) + members - 1) // members

    copies, used, giving = tl.zeros((E,), tl.int32), tl.zeros((R,), tl.int32), present
    taken, starts, sizes = tl.full((S,), -1, tl.int32), tl.zeros((S,), tl.int32), slots * 0
    busy = size > 1
    while busy:
        most, donor = tl.max(tl.where(giving, load, -1), 0, return_indices=True)
        room = tl.where(present & (used < SPARES), mean - load, 0)
        wanted, taker = tl.max(room, 0, return_indices=True)
        busy = (most > 0) & (most - mean > mean // SLACK) & (wanted > 0)
        may_lend = tl.sum(((owner == donor) & (copies > 0)).to(tl.int32)) < LENT
        free = (owner == donor) & (may_lend | (copies > 0)) & (copies < COPIES)
        largest, expert = tl.max(tl.where(free, left, 0), 0, return_indices=True)
        rows = tl.where(busy, tl.minimum(largest, wanted), 0)
        giving &= (ranks != donor) | (rows > 0)

        slot = (slots == taker * SPARES + tl.sum(tl.where(ranks == taker, used, 0))) & (rows > 0)
        start = largest - rows - tl.sum(tl.where(experts == expert, before, 0))
        taken = tl.where(slot, expert, taken)
        starts, sizes = tl.where(slot, start, starts), tl.where(slot, rows, sizes)
        left -= tl.where(experts == expert, rows, 0)
        copies += ((experts == expert) & (rows > 0)).to(tl.int32)
        load += tl.where(ranks == taker, rows, 0) - tl.where(ranks == donor, rows, 0)
        used += ((ranks == taker) & (rows > 0)).to(tl.int32)

    at, inside = first * SPARES + slots, slots < size * SPARES
    tl.store(replicas + at, taken, inside)
    tl.store(replicas + RANKS * SPARES + at, starts, inside)
    tl.store(replicas + 2 * RANKS * SPARES + at, sizes, inside)
    if (first <= rank) & (rank < first + size):
        tl.atomic_add(computed + taken, sizes, (at // SPARES == rank) & (taken >= 0), sem="relaxed")
        own = owner == rank - first
        _list_loans(own, own & (copies > 0), taken, at, places, targets, LENT, COPIES, L, C)


@triton.jit
def _sum_counts(
    counts, senders, rank, ranks, PITCH: tl.constexpr, EXPERTS: tl.constexpr, E: tl.constexpr
):
    """Each expert's rows from all senders and from those before `rank`, and which `ranks` sent."""
    totals, before = tl.zeros((E,), tl.int32), tl.zeros((E,), tl.int32)
    experts, seen = tl.arange(0, E)[None, :], ranks * 0
    for first in range(0, senders, 8):
        at = (first + tl.arange(0, 8))[:, None]
        rows = tl.load(counts + at * PITCH + experts, (at < senders) & (experts < EXPERTS), 0)
        sender = tl.load(counts + at * PITCH + EXPERTS, at < senders, -1)
        totals += tl.sum(rows, 0)
        before += tl.sum(tl.where(sender < rank, rows, 0), 0)
        seen += tl.sum((sender == ranks[None, :]).to(tl.int32), 0)
    return totals, before, seen > 0


@triton.jit
def _list_loans(
    own,
    lent,
    taken,
    slots,
    places,
    targets,
    LENT: tl.constexpr,
    COPIES: tl.constexpr,
    L: tl.constexpr,
    C: tl.constexpr,
):
    """Writes each `lent` expert's place among this rank's `own`, and the slots that take it."""
    experts, loans, copies = tl.arange(0, own.shape[0]), tl.arange(0, L), tl.arange(0, C)
    number, total = tl.cumsum(lent.to(tl.int32)) - 1, tl.sum(lent.to(tl.int32))
    unused = (loans >= total) & (loans < LENT)
    tl.store(places + loans, -1, unused)
    cells = loans[:, None] * COPIES + copies[None, :]
    tl.store(targets + cells, -1, unused[:, None] & (copies < COPIES)[None, :])
    tl.store(places + number, tl.cumsum(own.to(tl.int32)) - 1, lent)
    for loan in range(total):
        goes = taken == tl.sum(tl.where(lent & (number == loan), experts, 0))
        row = targets + loan * COPIES
        tl.store(row + tl.cumsum(goes.to(tl.int32)) - 1, slots, goes)
        tl.store(row + copies, -1, (copies >= tl.sum(goes.to(tl.int32))) & (copies < COPIES))


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["ids"])
def reroute(
    ids,
    length,
    by_block,
    replicas,
    out,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    S: tl.constexpr,
    N: tl.constexpr,
):
    """Gives a slot's id to the rows that it takes. The blocks are those of `count`."""
    block, slots = tl.program_id(0), tl.arange(0, S)
    at = block * N + tl.arange(0, N)
    given = tl.load(ids + at, at < length, -1)
    experts = tl.load(replicas + slots, slots < SLOTS, -1)
    # Each slot's rows, as a range of this block's rows of its expert.
    starts = tl.load(replicas + SLOTS + slots, slots < SLOTS, 0)
    for first in range(0, block, 8):
        blocks = (first + tl.arange(0, 8))[:, None]
        earlier = (blocks < block) & (experts >= 0)[None, :]
        starts -= tl.sum(tl.load(by_block + blocks * EXPERTS + experts[None, :], earlier, 0), 0)
    ends = starts + tl.load(replicas + 2 * SLOTS + slots, slots < SLOTS, 0)
    here = tl.load(by_block + block * EXPERTS + experts, experts >= 0, 0)
    taking = (tl.maximum(starts, 0) < tl.minimum(ends, here)).to(tl.int32)

    # An id that is too large must stay so, for the executor to refuse it.
    routed = tl.where(given < EXPERTS, given, tl.maximum(given, EXPERTS + SLOTS)).to(given.dtype)
    for _ in range(tl.sum(taking)):
        slot = tl.argmax(taking, 0)
        this = slots == slot
        alike = given == tl.sum(tl.where(this, experts, 0))
        place = tl.cumsum(alike.to(tl.int32)) - 1
        alike &= place >= tl.sum(tl.where(this, starts, 0))
        alike &= place < tl.sum(tl.where(this, ends, 0))
        routed = tl.where(alike, (EXPERTS + slot).to(given.dtype), routed)
        taking = tl.where(this, 0, taking)
    tl.store(out + at, routed, at < length)


@triton.jit
def move(
    experts,
    packed,
    places,
    EXPERT_PITCH: tl.constexpr,
    PACKED_PITCH: tl.constexpr,
    VALUES: tl.constexpr,
    ADD: tl.constexpr,
    N: tl.constexpr,
):
    """`packed[i] = experts[places[i]]`, or with ADD `experts[places[i]] += packed[i]`.

    A place of -1 costs nothing.
    """
    loan = tl.program_id(1).to(tl.int64)
    place = tl.load(places + loan).to(tl.int64)
    if place >= 0:
        experts += place * EXPERT_PITCH
        packed += loan * PACKED_PITCH
        for first in range(tl.program_id(0) * N, VALUES, tl.num_programs(0) * N):
            at = first + tl.arange(0, N)
            values = tl.load(experts + at, at < VALUES)
            if ADD:
                total = values.to(tl.float32) + tl.load(packed + at, at < VALUES).to(tl.float32)
                tl.store(experts + at, total.to(values.dtype), at < VALUES)
            else:
                tl.store(packed + at, values, at < VALUES)
