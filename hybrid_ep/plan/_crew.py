"""Which warp of which SM does what, in a streamed call."""

from enum import IntEnum
from typing import NamedTuple


class Geometry(NamedTuple):
    """A block has `workers` warps, each with four tiles of shared memory, and one warp more."""

    workers: int
    tile_bytes: int

    @property
    def warps(self) -> int:
        return self.workers + 1


MOVING = Geometry(15, 3584)
"""A slot takes a row of 7,168 BF16 values whole. For dispatch, and for low-latency calls."""

SUMMING = Geometry(23, 2048)
"""For a streamed combine. A warp sums a tile in registers, so smaller tiles allow more warps."""


class Role(IntEnum):
    """Mirrors `Role` in csrc/core/crew.cuh."""

    IDLE = 0
    HERALD = 1
    SEND = 2
    INVITE = 3
    STAGE = 4
    RELAY = 5
    DELIVER = 6
    RANK_SUM = 7
    NODE_SUM = 8
    HOME_SUM = 9

    @property
    def moves_rows(self) -> bool:
        return self >= Role.STAGE and self != Role.RELAY


class Team(NamedTuple):
    role: Role
    channel: int
    warps: int


Crew = tuple[tuple[Team, ...], ...]
"""The teams of each block."""


def dispatch_crew(sms: int, rails: bool) -> Crew:
    """Every block runs all of its channel's roles, since delivery alone would fill it."""
    warps = {Role.HERALD: 1, Role.STAGE: 3, Role.DELIVER: 12}
    if rails:
        warps |= {Role.STAGE: 2, Role.DELIVER: 8, Role.SEND: 3, Role.INVITE: 1, Role.RELAY: 1}
    return tuple(_teams(warps, channel) for channel in range(sms))


def combine_crew(sms: int, rails: bool, plain: bool) -> Crew:
    """In the plain layout a rank has nothing to add, so its sum needs fewer warps.

    Across nodes, blocks work in pairs on two channels: one sums this rank's experts and its
    tokens' nodes, and the other is the forwarder. An odd block out does both.
    """
    if not rails:
        summers = 11 if plain else 14
        warps = {Role.HERALD: 1, Role.RANK_SUM: summers, Role.NODE_SUM: SUMMING.workers - summers}
        return tuple(_teams(warps, channel) for channel in range(sms))

    own = {Role.RANK_SUM: 8, Role.HOME_SUM: 3}
    forwarder = {Role.NODE_SUM: 8, Role.SEND: 2, Role.INVITE: 1}
    herald = {Role.HERALD: 1}
    blocks = []
    for even in range(0, sms - 1, 2):
        for warps in (own, forwarder):
            blocks.append(_teams(herald | warps, even) + _teams(warps, even + 1))
    if sms % 2:
        blocks.append(_teams(herald | own | forwarder, sms - 1))
    return tuple(blocks)


def _teams(warps: dict[Role, int], channel: int) -> tuple[Team, ...]:
    return tuple(Team(role, channel, count) for role, count in warps.items())
