"""All-to-all exchanges on a private group, each with a deadline."""

import contextlib
import threading
import time
import traceback
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hybrid_ep.backend._interface import Context

SLICE = timedelta(milliseconds=100)
"""How long one wait blocks inside torch, where Python cannot see Ctrl-C."""


class LinkDown(Exception):
    """An exchange passed its deadline, or lost a connection."""

    def __init__(self, stage: str) -> None:
        super().__init__(stage)
        self.stage = stage


class Link:
    """Gloo, and for GPU tensors NCCL too, unless ranks share a GPU, which NCCL refuses.

    The groups are built straight on the store, so ranks outside the executor take no part.
    """

    def __init__(self, context: Context) -> None:
        peers, device = context.peers, context.device
        self._timeout = context.timeout
        self._pending: list[Any] = []
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        gpus = peers.gather(gpu, "the set-up of the torch backend")
        # Our own deadline comes first: NCCL's would end the process.
        patience = timedelta(seconds=2 * context.timeout + 10)
        store = dist.PrefixStore("gloo", peers.store)
        self._gloo: Any = dist.ProcessGroupGloo(store, peers.rank, peers.size, patience)
        self._nccl: Any = None
        if None not in gpus and len(set(gpus)) == peers.size and dist.is_nccl_available():
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = patience
            options.global_ranks_in_group = list(peers.global_ranks)
            store = dist.PrefixStore("nccl", peers.store)
            self._nccl = dist.ProcessGroupNCCL(store, peers.rank, peers.size, options)

    def exchange(
        self, tables: Sequence[torch.Tensor], sends: list[int], receives: list[int], stage: str
    ) -> list[torch.Tensor]:
        """Sends each rank its number of rows from each contiguous table, and gives what arrived."""
        on_gpu = self._nccl is not None and tables[0].is_cuda
        outgoing = [table if on_gpu else table.cpu() for table in tables]
        try:
            arrivals = [self._post(table, sends, receives) for table in outgoing]
            self._wait(on_gpu)
        except (dist.DistError, TimeoutError) as error:
            # Those frames would keep the connections open for as long as the error is kept.
            traceback.clear_frames(error.__traceback__)
            raise LinkDown(stage) from error
        return [rows.to(tables[0].device) for rows in arrivals]

    def close(self) -> None:
        gloo, nccl, pending = self._gloo, self._nccl, self._pending
        self._gloo, self._nccl, self._pending = None, None, []
        if nccl is not None:
            nccl.abort()
        if not all(work.is_completed() for work in pending):
            threading.Thread(target=_hold, args=(gloo, pending), daemon=True).start()

    def _post(self, table: torch.Tensor, sends: list[int], receives: list[int]) -> torch.Tensor:
        arrival = table.new_empty((sum(receives), table.shape[1]))
        width = table.shape[1] * table.element_size()
        work = (self._nccl if table.is_cuda else self._gloo).alltoall_base(
            _bytes(arrival),
            _bytes(table),
            [rows * width for rows in receives],
            [rows * width for rows in sends],
            dist.AllToAllOptions(),
        )
        self._pending.append(work)
        return arrival

    def _wait(self, on_gpu: bool) -> None:
        deadline = time.monotonic() + self._timeout
        for work in self._pending:
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise TimeoutError
                if on_gpu:
                    time.sleep(0)
                else:
                    with contextlib.suppress(RuntimeError):
                        work.wait(SLICE)
            try:
                work.wait()
            except RuntimeError as error:
                raise dist.DistNetworkError(str(error)) from error
        self._pending.clear()


def _bytes(table: torch.Tensor) -> torch.Tensor:
    return table.as_strided((table.numel(),), (1,)).view(torch.uint8)


def _hold(group: Any, pending: list[Any]) -> None:
    """Keeps `group` alive until its work ends, for which its destructor would otherwise block."""
    while not all(work.is_completed() for work in pending):
        time.sleep(0.2)
