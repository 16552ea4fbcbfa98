"""The roll call that opens every call: do all ranks agree on it, and accept their input?"""

import time
from enum import IntEnum

import torch

from hybrid_ep._errors import PeerError
from hybrid_ep.backend._torch._link import Link


class Verdict(IntEnum):
    READY = 0
    REFUSED = 1
    BAD_ID = 2
    OVERFLOWED = 3


DEEDS = {
    Verdict.REFUSED: "rejected their input",
    Verdict.BAD_ID: "gave an expert id out of range",
    Verdict.OVERFLOWED: "had no room for the rows of this handle",
}


class Roll:
    """`calls` counts the calls begun, and `wait_seconds` the time spent waiting for each rank."""

    def __init__(self, link: Link, ranks: int) -> None:
        self._link = link
        self._ones = [1] * ranks
        self.calls = 0
        self.wait_seconds = [0.0] * ranks

    def take(
        self, signature: int, verdict: Verdict, counts: list[tuple[int, int]] | None = None
    ) -> tuple[PeerError | None, list[list[int]]]:
        """Gives why the call is skipped, if it is, and the pair of `counts` that each rank sent."""
        self.calls += 1
        began = time.time_ns()
        counts = counts or [(0, 0)] * len(self._ones)
        said = torch.tensor([(signature, verdict, began, *pair) for pair in counts], device="cpu")
        answers = torch.empty_like(said)
        self._link.exchange(said, self._ones, answers, self._ones, "count")
        heard = answers.tolist()
        waited = time.time_ns() - began
        for rank, answer in enumerate(heard):
            # Hosts' clocks differ, so a rank's lateness counts only as far as this one did wait.
            self.wait_seconds[rank] += max(0, min(answer[2] - began, waited)) / 1e9
        return self._objection(signature, heard), [answer[3:] for answer in heard]

    def _objection(self, signature: int, heard: list[list[int]]) -> PeerError | None:
        ranks = [rank for rank, answer in enumerate(heard) if answer[1] != Verdict.READY]
        if ranks:
            deed = " or ".join(sorted({DEEDS[Verdict(heard[rank][1])] for rank in ranks}))
            advice = "see the error there"
        else:
            ranks = [rank for rank, answer in enumerate(heard) if answer[0] != signature]
            deed = "made another call"
            advice = "all ranks must make the same calls, with the same options and handles"
        if not ranks:
            return None
        return PeerError(f"call {self.calls} was skipped: ranks {ranks} {deed}; {advice}", ranks)
