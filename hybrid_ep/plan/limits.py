"""The sizes that an executor accepts. docs/api.md states them."""

from collections.abc import Iterable
from numbers import Integral

from hybrid_ep.errors import ConfigError, Error, InputError
from hybrid_ep.plan import Placement, Shape, round_up
from hybrid_ep.plan.abi import MAX_TOP_K

MAX_INDEX = 2**31 - 1
"""Rows are numbered in int32."""

LIMITS = {
    "ranks": (1, 4096),
    "hidden": (1, 131072),
    "num_experts": (1, 8192),
    "top_k": (1, MAX_TOP_K),
    "max_tokens": (1, 2**20),
    "decode_tokens": (0, 4096),
    "in_flight": (1, 8),
    "buffer_rows": (1, MAX_INDEX),
    "sms": (1, 1024),
    "intermediate": (1, 2**20),
    "align": (1, 65536),
    "max_rows": (0, MAX_INDEX),
    "num_tokens": (0, MAX_INDEX),
}


def within_limit(name: str, value: object, error: type[Error] = ConfigError) -> int:
    """`value` as an int, if it is one that `name` may have."""
    low, high = LIMITS[name]
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise error(f"{name}={value!r} must be an integer from {low} to {high}")


def check_fit(shape: Shape, ranks: int) -> None:
    """The limits that bind a shape and the size of its group together."""
    within_limit("ranks", ranks)
    if shape.num_experts < ranks:
        raise ConfigError(
            f"num_experts={shape.num_experts} is less than the group's {ranks} ranks: "
            "use a smaller group"
        )
    rows = ranks * shape.max_tokens * shape.top_k
    if rows > MAX_INDEX:
        raise ConfigError(
            f"{ranks} ranks * max_tokens={shape.max_tokens} * top_k={shape.top_k} is {rows} rows, "
            "and must be below 2**31: lower max_tokens"
        )


def owners_of(placement: object, error: type[Error]) -> tuple[object, ...]:
    """The entries of a sequence, array or tensor."""
    listed = placement.tolist() if hasattr(placement, "tolist") else placement
    if not isinstance(listed, list | tuple | range):
        raise error(
            f"placement must list the rank of each expert, but is a {type(listed).__name__}"
        )
    return tuple(listed)


def make_placement(
    owners: tuple[object, ...], num_experts: int, ranks: int, error: type[Error]
) -> Placement:
    if len(owners) != num_experts:
        raise error(
            f"placement has {len(owners)} entries: give a rank for each of {num_experts} experts"
        )
    checked = []
    for expert, owner in enumerate(owners):
        if not isinstance(owner, Integral) or not 0 <= int(owner) < ranks:
            raise error(f"placement[{expert}]={owner!r} must be a rank from 0 to {ranks - 1}")
        checked.append(int(owner))
    return Placement(tuple(checked), ranks)


def mask_of(given: object, ranks: int) -> frozenset[int]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(listed, Iterable):
        raise InputError(f"ranks={given!r} must list the ranks to mask")
    masked = set()
    for rank in listed:
        if not isinstance(rank, Integral) or isinstance(rank, bool) or not 0 <= int(rank) < ranks:
            raise InputError(f"cannot mask {rank!r}: give numbers of ranks, from 0 to {ranks - 1}")
        masked.add(int(rank))
    return frozenset(masked)


def worst_grouped_rows(tokens: int, top_k: int, experts: int, align: int) -> int:
    """The most rows that `tokens` with distinct ids make on a rank that holds `experts`."""
    rows = tokens * min(top_k, experts) + experts * (align - 1)
    return round_up(rows, align)
