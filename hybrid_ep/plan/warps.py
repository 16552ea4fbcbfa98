"""Which warp of which SM does what, in a normal call."""

from typing import NamedTuple

from hybrid_ep.plan import abi
from hybrid_ep.plan.abi import Role


class Geometry(NamedTuple):
    """A block has `workers` warps, with `slot_bytes` of shared memory each, and one warp more."""

    workers: int
    slot_bytes: int

    @property
    def warps(self) -> int:
        return self.workers + 1

    @property
    def scratch_words(self) -> int:
        """Routing borrows the workers' shared memory."""
        return self.workers * self.slot_bytes // 4


MOVING = Geometry(15, 14848)
"""For dispatch. A share takes a row of 7,168 BF16 values or two of FP8, with their metadata."""

SUMMING = Geometry(31, 7296)
"""For a normal combine, where many warps hide each other's waits."""

LOW_LATENCY_SUMMING = Geometry(16, 13440)
"""A channel's few tokens are cut in halves until every worker has a part, hence a power of two."""


class WarpGroup(NamedTuple):
    role: Role
    channel: int
    warps: int


WarpMap = tuple[tuple[WarpGroup, ...], ...]
"""The groups of each block."""


def dispatch_warp_map(sms: int, rails: bool) -> WarpMap:
    """Every block runs all of its channel's roles, since receiving alone would fill it."""
    warps = {Role.SIGNAL: 1, Role.STAGE: 2, Role.RECEIVE: 13}
    if rails:
        warps |= {
            Role.RECEIVE: 8,
            Role.SEND: 3,
            Role.CREDIT: 1,
            Role.RDMA_RECEIVE: 1,
        }
    return tuple(_groups(warps, channel) for channel in range(sms))


def combine_warp_map(sms: int, rails: bool) -> WarpMap:
    """On one node the kernel moves more warps to the rank sums: see csrc/normal/balance.cuh.

    Across nodes, blocks work in pairs on two channels: one sums this rank's experts and its
    tokens' nodes, and the other is the forwarder. An odd block out does both.
    """
    if not rails:
        summers = SUMMING.workers // 2
        warps = {Role.SIGNAL: 1, Role.RANK_SUM: summers, Role.NODE_SUM: SUMMING.workers - summers}
        return tuple(_groups(warps, channel) for channel in range(sms))

    own = {Role.RANK_SUM: 10, Role.SOURCE_SUM: 5}
    forwarder = {Role.NODE_SUM: 12, Role.SEND: 2, Role.CREDIT: 1}
    signal = {Role.SIGNAL: 1}
    blocks = []
    for even in range(0, sms - 1, 2):
        for warps in (own, forwarder):
            blocks.append(_groups(signal | warps, even) + _groups(warps, even + 1))
    if sms % 2:
        blocks.append(_groups(signal | own | forwarder, sms - 1))
    return tuple(blocks)


def warps_with(role: Role, warp_map: WarpMap) -> int:
    return sum(group.warps for block in warp_map for group in block if group.role == role)


def encode(warp_map: WarpMap, geometry: Geometry) -> list[int]:
    """The `WarpRole` (see csrc/common/progress.cuh) of each warp of each block."""
    words = []
    for groups in warp_map:
        block: list[int] = []
        workers = 0
        for role, channel, warps in groups:
            shared = role | len(block) << abi.ROLE_BITS | channel << abi.CHANNEL_SHIFT
            for _ in range(warps):
                block.append(shared | workers << abi.ROLE_BITS + abi.WARP_BITS)
                workers += role >= Role.STAGE and role != Role.RDMA_RECEIVE
        words += block + [0] * (geometry.warps - len(block))
    return words


def _groups(warps: dict[Role, int], channel: int) -> tuple[WarpGroup, ...]:
    return tuple(WarpGroup(role, channel, count) for role, count in warps.items())
