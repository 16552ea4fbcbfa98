"""The choices that change a plan's speed and memory, and never its results."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["gpu", "sys"]


@dataclass(frozen=True)
class Tuning:
    """A topology's `kernels` section, with every `auto` decided.

    `stage_ahead` is how many tokens of a channel may be staged and not yet received.
    A warp takes `sum_batch` of a node's sums at once, or `rank_batch` of a rank's. If ranks push
    their sums to the reader, its ring has `push_places` for each of `push_window` tokens of each
    source. If the window is 0, the reader pulls them.
    """

    sms: int
    decode_sms: int
    chunk_tokens: int
    rail_depth: int
    nvlink_depth: int
    stage_ahead: int
    read_ahead_kib: int
    sum_batch: int
    rank_batch: int
    push_window: int
    push_places: int
    bypass_scope: Scope
    nvlink_scope: Scope
    rail_scope: Scope
