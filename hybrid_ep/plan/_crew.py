"""Which warp of which SM does what, in a streamed call."""

from enum import IntEnum
from typing import NamedTuple

WARPS = 16
"""In a block. One more would leave each thread too few registers for a sum."""

WORKERS = 15
"""Warps of a block that have a slot of shared memory to move rows through."""

_STAGERS = 3
_RANK_SUMMERS = 9
_RANK_SUMMERS_IN_PLACE = 7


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
    warps = {Role.HERALD: 1, Role.STAGE: _STAGERS, Role.DELIVER: WORKERS - _STAGERS}
    if rails:
        warps |= {Role.STAGE: 2, Role.DELIVER: 8, Role.SEND: 3, Role.INVITE: 1, Role.RELAY: 1}
    return tuple(_teams(warps, channel) for channel in range(sms))


def combine_crew(sms: int, rails: bool, in_place: bool) -> Crew:
    """`in_place` says that lone rows are read from a zero-copy buffer, which spares the rank sum.

    Across nodes, blocks work in pairs on two channels: one sums this rank's experts, and the other
    is the forwarder. An odd block out does both.
    """
    if not rails:
        summers = _RANK_SUMMERS_IN_PLACE if in_place else _RANK_SUMMERS
        warps = {Role.HERALD: 1, Role.RANK_SUM: summers, Role.NODE_SUM: WORKERS - summers}
        return tuple(_teams(warps, channel) for channel in range(sms))

    experts = {Role.RANK_SUM: 6}
    forwarder = {Role.NODE_SUM: 4, Role.HOME_SUM: 1, Role.SEND: 2}
    inviter = {Role.INVITE: 1}
    herald = {Role.HERALD: 1}
    blocks = []
    for even in range(0, sms - 1, 2):
        for warps in (experts | inviter, forwarder):
            blocks.append(_teams(herald | warps, even) + _teams(warps, even + 1))
    if sms % 2:
        blocks.append(_teams(herald | experts | forwarder | inviter, sms - 1))
    return tuple(blocks)


def _teams(warps: dict[Role, int], channel: int) -> tuple[Team, ...]:
    return tuple(Team(role, channel, count) for role, count in warps.items())
