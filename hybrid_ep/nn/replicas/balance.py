"""One call's plan, and what the host knows of it."""

import torch
from torch import Tensor

from hybrid_ep.nn.replicas.courier import Loans
from hybrid_ep.nn.replicas.routing import Router, Tables


class Balance:
    """Dispatch `ids` under `placement`. `experts` is `[R, n]`: what each slot holds, or -1.

    The host never waits for the plan. But a copy is sent to it, and has arrived by the time that a
    dispatch of exact size has its counts. Transfers then have their true sizes, and else the
    largest that a plan can need. Ranks may differ in that, and it changes no bit.
    """

    def __init__(self, router: Router, ids: Tensor, tables: Tables, rank: int) -> None:
        self.ids, self.placement = ids, router.placement
        self._owners, self._tables, self._rank = router.owners, tables, rank
        self._spares = len(tables.replicas[0]) // router.ranks
        self._on_host: Tensor | None = tables.replicas
        self._copied: torch.cuda.Event | None = None
        if ids.is_cuda:
            self._on_host = None
            if not torch.cuda.is_current_stream_capturing():
                self._on_host = tables.replicas.to("cpu", non_blocking=True)
                self._copied = torch.cuda.current_stream(ids.device).record_event()

    @property
    def experts(self) -> Tensor:
        return self._tables.replicas[0].view(-1, self._spares)

    def loans(self) -> Loans:
        _, places, targets = self._tables
        if (experts := self._known()) is None:
            return Loans(places, targets, self._spares)
        lent = len({e for e in experts if e >= 0 and self._owners[e] == self._rank})
        empty = experts[self._rank * self._spares :][: self._spares].count(-1)
        return Loans(places[:lent], targets[:lent], self._spares - empty)

    def _known(self) -> list[int] | None:
        if self._on_host is None or (
            self._copied is not None
            and (torch.cuda.is_current_stream_capturing() or not self._copied.query())
        ):
            return None
        return self._on_host.tolist()[0]
