"""Keeps a rank whose pass fails in step with its peers."""

from typing import TYPE_CHECKING, Self

from hybrid_ep.errors import Error, PeerError

if TYPE_CHECKING:
    from hybrid_ep.executor.executor import Executor


class Turns:
    """The calls that a pass still owes its peers, by executor. If it fails, it refuses them.

    Peers that do not wait on the host go on to their next call, whatever became of this one. So
    every rank takes all the turns of a pass.
    """

    def __init__(self, executors: list["Executor"], low_latency: bool) -> None:
        self._left, self._low_latency = executors[::-1], low_latency
        self._latest = executors[0]

    def take(self) -> "Executor":
        """For one call, which takes its turn even if it raises."""
        self._latest = self._left.pop()
        return self._latest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not self._is_new_mask(error):
            self.refuse()

    def refuse(self) -> None:
        while self._left:
            ep = self.take()
            try:  # A dispatch of nothing is rejected, which the peers are told.
                ep.dispatch(None, low_latency=self._low_latency and ep.decode_tokens > 0)  # type: ignore[arg-type]
            except Error as error:
                if self._is_new_mask(error):
                    raise

    def _is_new_mask(self, error: Exception) -> bool:
        """Each survivor hears of one once, at any call, and then starts its step afresh."""
        if not (isinstance(error, PeerError) and self._latest.masking):
            return False
        return set(error.ranks) <= set(self._latest.masked_ranks)
