"""Reads what kernels report to the host, and words the errors."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from hybrid_ep.allocator import HostWords
from hybrid_ep.backend.fault.skips import bad_global_scale, skipped, stale_handle
from hybrid_ep.errors import CapacityError, Error, InputError
from hybrid_ep.jit import wait_word
from hybrid_ep.plan import abi
from hybrid_ep.plan.abi import Fault, FaultRecord, SkipReason
from hybrid_ep.plan.c_layout import offsetof, sizeof
from hybrid_ep.plan.replicas import most_ids

STEPS = tuple(step.name.lower().replace("_", " ") for step in abi.Step)
_ABORT, _FAULT, _CALL_ID, _SKIPPED, _ROWS, _ENTRIES = (
    offsetof(abi.Report, name) // 8
    for name in ("abort_flag", "fault", "call_id", "skipped", "rows", "entries")
)
_FATAL = _ABORT + offsetof(abi.AbortFlag, "fatal") // 8
_WORDS = sizeof(abi.Report) // 8
_CALL_IDS_PER_MASK = 2**40


class Counts(NamedTuple):
    rows: int
    entries: int
    by_expert: list[int]


class HostReport:
    """Pinned memory that kernels write, and that the host reads without waiting for them.

    Each call takes one of the `call_ids`, which gives its number since the latest change of mask.
    """

    def __init__(
        self, allocate: Callable[[int], HostWords], rank: int, ranks: int, experts: int
    ) -> None:
        self._memory = allocate(_WORDS + ranks + most_ids(experts, ranks))
        self._words = self._memory.array.data.cast("B").cast("Q")
        self._rank, self._ranks, self._experts = rank, ranks, experts
        self.call_ids = count(1)
        self._masked: frozenset[int] = frozenset()
        self.address = self._memory.address
        self.signatures_address = self.address + 8 * _WORDS
        self.counts_address = self.signatures_address + 8 * ranks

    @property
    def aborted(self) -> bool:
        return bool(self._words[_ABORT])

    def is_quiet(self) -> bool:
        """Neither aborted nor holding a fault. Every call asks."""
        return not (self._words[_ABORT] or self._words[_FAULT])

    def abort(self) -> None:
        """Ends every wait of every kernel, until a `reset`."""
        self._words[_ABORT] = 1

    def reset(self, masked: frozenset[int], generation: int) -> None:
        """Forgets every fault. No kernel may be running."""
        self.call_ids = count(generation * _CALL_IDS_PER_MASK + 1)
        self._masked = masked
        self._words[_ABORT] = self._words[_FATAL] = self._words[_FAULT] = 0

    def fatal(self) -> FaultRecord:
        return self._record(_FATAL)

    def await_counts(self, call_id: int, timeout: float) -> bool:
        """False if the executor broke, or the time ran out."""
        return wait_word(self.address + 8 * _CALL_ID, call_id, self.address + 8 * _ABORT, timeout)

    def counts(self, local_experts: int) -> Counts | None:
        """What `await_counts` waited for, or None if the call was skipped."""
        words, first = self._words, _WORDS + self._ranks
        if words[_SKIPPED]:
            return None
        return Counts(words[_ROWS], words[_ENTRIES], words[first : first + local_experts].tolist())

    def take_fault(self) -> Error | None:
        """The error, if any, that leaves the executor usable."""
        if not self._words[_FAULT]:
            return None
        record = self._record(_FAULT)
        signatures = list(map(_signed, self._words[_WORDS : _WORDS + self._ranks]))
        self._words[_FAULT] = Fault.NONE
        if record.fault == Fault.OVERFLOW:
            return CapacityError(
                f"a dispatch needs {record.detail} rows on rank {self._rank}, and has room for "
                f"{record.extra}: raise max_rows, or pass overflow='drop'"
            )
        if signatures[self._rank] == SkipReason.STALE:
            return stale_handle()
        if signatures[self._rank] == SkipReason.BAD_SCALE:
            return bad_global_scale()
        if signatures[self._rank] == SkipReason.OVERFLOWED:
            return CapacityError(
                f"a call was skipped: its handle's dispatch had no room on rank {self._rank} for "
                "handle.rows_needed rows: raise max_rows, or pass overflow='drop'"
            )
        if signatures[self._rank] == SkipReason.BAD_ID:
            bad_id = _signed(record.extra)
            return InputError(
                f"token {record.detail} on rank {self._rank} names expert {bad_id}: ids must be "
                f"from 0 to {self._experts - 1}, or -1 for none, and at most top_k for a token"
            )
        seen = {rank: word for rank, word in enumerate(signatures) if rank not in self._masked}
        if len(set(seen.values())) == 1:  # All made one call, but it was a later one than this.
            return InputError(
                "a started call was lost: a CUDA graph was replayed in its place before its "
                "wait(). Wait for every started call before a replay"
            )
        return skipped(record.extra % _CALL_IDS_PER_MASK, seen)

    def close(self) -> None:
        self._words.release()
        self._memory.close()

    def _record(self, first: int) -> FaultRecord:
        return FaultRecord(*self._words[first : first + sizeof(FaultRecord) // 8])


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)
