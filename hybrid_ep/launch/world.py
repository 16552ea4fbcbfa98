"""What a rank knows about itself and the others, once they have met."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

# Imported once there is a default group, it would keep that for ever, as a default argument. Gloo's
# threads would then outlive `join`, and can abort the interpreter as it exits.
import torch.distributed.nn

from hybrid_ep.errors import ConfigError
from hybrid_ep.launch.job import JobRank, meeting_point
from hybrid_ep.topology import Topology

T = TypeVar("T")

_MEETING_TIMEOUT = timedelta(seconds=600)
_SHARED_SMS = 16


@dataclass(frozen=True)
class World:
    """The ranks of the default group, which is on gloo whatever the device.

    `devices` counts the distinct GPUs, or hosts where there are none, and `crowd` is the most ranks
    on one of them. `memory` is the bytes of the smallest. Only a shared GPU has an `sm_limit`.
    """

    rank: int
    size: int
    device: torch.device
    hardware: str
    devices: int
    crowd: int
    memory: int
    sm_limit: int | None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def shared_gpu(self) -> bool:
        return self.on_gpu and self.crowd > 1

    def sms(self, topology: Topology | None = None, wanted: int | None = None) -> int | None:
        """The executor's `sms`. Waiting kernels must all be resident, so a shared GPU caps it."""
        if self.sm_limit is None:
            return wanted
        if wanted is None and topology is not None and isinstance(topology.kernels.sms, int):
            wanted = topology.kernels.sms
        return min(wanted or _SHARED_SMS, self.sm_limit)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, by rank."""
        return _gather(value)

    def synchronize(self) -> None:
        """Waits for this rank's device."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def __str__(self) -> str:
        ranks = f"{self.size} rank{'s' * (self.size > 1)}"
        if self.shared_gpu:
            return (
                f"{ranks} sharing {self.devices} x {self.hardware} "
                "(the links are the GPU's own memory: this measures neither NVLink nor RDMA)"
            )
        return f"{ranks} on {self.hardware}"


@contextlib.contextmanager
def join(own: JobRank, store: dist.Store | None = None) -> Iterator[World]:
    """Meets the other ranks through `store`, or else at the job's meeting point."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", own.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if store is None:
        os.environ.update(meeting_point())
    with _native_output_on_stderr():
        try:
            dist.init_process_group(
                "gloo", store=store, rank=own.rank, world_size=own.size, timeout=_MEETING_TIMEOUT
            )
        except RuntimeError as error:
            raise ConfigError(
                f"the job's {own.size} ranks could not meet ({error}): check that all have started "
                "and can reach MASTER_ADDR, that MASTER_PORT is free there, and that "
                "GLOO_SOCKET_IFNAME names an interface that joins the hosts"
            ) from None
        yield describe(device)
        dist.barrier()
        dist.destroy_process_group()


def loopback_store(rank: int, size: int, listener: socket.socket) -> dist.Store:
    """A store that rank 0 serves from `listener`, and so on no other interface."""
    host, port = listener.getsockname()
    descriptor = listener.detach() if rank == 0 else None
    listener.close()
    return dist.TCPStore(host, port, size, rank == 0, _MEETING_TIMEOUT, master_listen_fd=descriptor)


def _gather(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def describe(device: torch.device) -> World:
    """Collective, over the default group."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        mine = (str(gpu.uuid), gpu.name, gpu.total_memory, gpu.multi_processor_count)
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        mine = (socket.gethostname(), "CPU", memory, 0)
    places, names, memories, sms = zip(*_gather(mine), strict=True)
    crowd = max(map(places.count, places))
    sm_limit = min(sms) // crowd if device.type == "cuda" and crowd > 1 else None
    return World(rank, size, device, names[0], len(set(places)), crowd, min(memories), sm_limit)


@contextlib.contextmanager
def _native_output_on_stderr() -> Iterator[None]:
    """Keeps the banners of gloo, NCCL and NVSHMEM out of a report on standard output."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", buffering=1) as report, contextlib.redirect_stdout(report):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(report.fileno(), 1)
