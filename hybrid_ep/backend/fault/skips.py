"""Who is to blame when all ranks skip a call."""

from collections import Counter

from hybrid_ep.errors import InputError, PeerError
from hybrid_ep.plan.abi import SkipReason

_CAUSES: dict[int, str] = {
    SkipReason.REFUSED: "rejected their input",
    SkipReason.BAD_ID: "named an expert that does not exist",
    SkipReason.OVERFLOWED: "had no room for the rows of this handle",
    SkipReason.STALE: "used a handle that is older than the mask",
    SkipReason.BAD_SCALE: "gave a global_scale that is not positive",
}


def skipped(call: int, signatures: dict[int, int]) -> PeerError:
    """Blames the ranks with a `SkipReason`, or else all that did not make the most common call.

    Of calls that are equally common the lowest rank's counts, so every rank names the same ones.
    """
    where = f"call {call} was skipped in stage 'notify'"
    if ranks := [rank for rank, signature in signatures.items() if signature in _CAUSES]:
        causes = " or ".join(sorted({_CAUSES[signatures[rank]] for rank in ranks}))
        return PeerError(f"{where}: ranks {ranks} {causes}. See their errors", ranks)
    ((common, _),) = Counter(signatures.values()).most_common(1)
    ranks = [rank for rank, signature in signatures.items() if signature != common]
    return PeerError(
        f"{where}: ranks {ranks} made another call than the rest. All ranks must make "
        "the same calls in the same order, with the same options, handles and global_scale",
        ranks,
    )


def bad_global_scale() -> InputError:
    return InputError(
        "a dispatch was skipped: its global_scale is zero, negative, denormal or not finite. "
        "Give amax / (6 * 448), with the amax of all ranks' rows clamped above zero"
    )


def stale_handle() -> InputError:
    return InputError("a call was skipped: its handle is older than the mask, so dispatch again")
