"""What works on an executor's behalf, as its spare slots do, and what that may ask of it."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from hybrid_ep.runtime.bootstrap import Bootstrap

if TYPE_CHECKING:
    from hybrid_ep.executor.executor import Executor


class Companion:
    """What an executor asks of whatever works on its behalf. This one stands for nothing."""

    slot_ids = 0
    """A placement may give the ranks of this many ids more than there are experts."""

    def memory_bytes(self) -> int:
        return 0

    def add_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        return stats

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass


def companion_of(ep: "Executor") -> Companion:
    return ep._companion


def set_companion(ep: "Executor", companion: Companion) -> None:
    ep._companion = companion
    ep._calls.validator.slot_ids = companion.slot_ids


def sibling(ep: "Executor", **sizes: Any) -> "Executor":
    """A new executor on the same ranks, cluster and device, under the same mask. Collective."""
    peers = ep._context.peers
    group = Bootstrap(peers.store, peers.rank, peers.global_ranks, ep.timeout)
    like: dict[str, Any] = {"device": ep.device, "sms": ep.sms, "timeout": ep.timeout}
    new = type(ep)(group, ep._given_topology, masking=ep.masking, **like, **sizes)
    if ep._masking and new._masking:
        new._masking.follow(ep._masking)
    return new


def record(ep: "Executor", ids: Tensor) -> None:
    """For a routing that will be dispatched with slots' ids, which the recorder leaves out."""
    calls = ep._calls
    if recorder := calls.active_recorder():
        recorder.add_planned(calls.sequencer.count, ids)


def gather(ep: "Executor", value: str, what: str) -> list[str]:
    """Every rank's `value`, through the store. `what` names the step if a rank does not come."""
    return ep._context.peers.gather(value, what)
