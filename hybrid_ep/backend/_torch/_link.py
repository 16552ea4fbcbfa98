"""All-to-all exchanges on a private group, each with a deadline."""

import contextlib
import threading
import time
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
        self._work: Any = None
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
        self,
        outgoing: torch.Tensor,
        sends: list[int],
        incoming: torch.Tensor,
        receives: list[int],
        stage: str,
    ) -> None:
        """Both tables are contiguous, and `sends` and `receives` count their rows by rank."""
        on_gpu = outgoing.is_cuda and self._nccl is not None
        staged = outgoing.is_cuda and not on_gpu
        landing = torch.empty_like(incoming, device="cpu") if staged else incoming
        width = outgoing.shape[1] * outgoing.element_size()
        try:
            self._work = (self._nccl if on_gpu else self._gloo).alltoall_base(
                _bytes(landing),
                _bytes(outgoing.cpu() if staged else outgoing),
                [rows * width for rows in receives],
                [rows * width for rows in sends],
                dist.AllToAllOptions(),
            )
        except dist.DistError as error:
            raise LinkDown(stage) from error
        try:
            self._wait(on_gpu)
        except (RuntimeError, TimeoutError) as error:
            raise LinkDown(stage) from error
        if staged:
            incoming.copy_(landing)

    def close(self) -> None:
        gloo, nccl, work = self._gloo, self._nccl, self._work
        self._gloo = self._nccl = self._work = None
        if work is not None and not work.is_completed():
            threading.Thread(target=_hold, args=(gloo, work), daemon=True).start()
        if nccl is not None:
            nccl.abort()

    def _wait(self, on_gpu: bool) -> None:
        """No local names the work: an error's traceback would then keep its connections open."""
        deadline = time.monotonic() + self._timeout
        while not self._work.is_completed():
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {self._timeout:g} s")
            if on_gpu:
                time.sleep(0)
            else:
                with contextlib.suppress(RuntimeError):  # The wait below raises a real one again.
                    self._work.wait(SLICE)
        self._work.wait()
        self._work = None


def _bytes(table: torch.Tensor) -> torch.Tensor:
    return table.as_strided((table.numel(),), (1,)).view(torch.uint8)


def _hold(group: Any, work: Any) -> None:
    """Keeps `group` alive until its work ends, for which its destructor would otherwise block."""
    while not work.is_completed():
        time.sleep(0.2)
