"""Launches a workspace's kernels, one after another whatever stream each is called on."""

from collections.abc import Callable, Sequence

import torch

from hybrid_ep.backend.cuda.buffers import ZeroCopyBuffer
from hybrid_ep.backend.cuda.gpu import Gpu
from hybrid_ep.backend.cuda.routes import RouteSizes
from hybrid_ep.jit import Launcher
from hybrid_ep.plan import abi

AT = abi.KernelArgs(*range(len(abi.ARGS_FIELDS)))
"""Each field's index in a list of arguments, which is far quicker to copy and patch."""


class LaunchQueue:
    """`stream` is that of its latest launch, and after `enter` that of its next."""

    def __init__(
        self,
        gpu: Gpu,
        kernels: Sequence[Launcher],
        comm: abi.DevComm,
        channels: int,
        normal: bool,
        forks: bool,
    ) -> None:
        self.dispatch, self.combine = kernels
        self.comm, self.sizes = comm, RouteSizes(comm, channels)
        self.channels, self.normal = channels, normal
        self.stream = gpu.current()
        self._gpu, self._forks = gpu, forks

    def enter(self, caller: int, started: bool = False) -> None:
        """Picks the next call's stream. A started normal call would hold up the `caller`'s."""
        stream = caller
        if started and self._forks:
            stream = self._gpu.fork(caller)
            if self.stream == caller:
                self.stream = stream  # The fork has ordered it.
        if stream != self.stream:
            self._gpu.order(stream, after=self.stream)
            self.stream = stream

    def start(
        self,
        kernel: Launcher,
        args: list[int],
        reads: ZeroCopyBuffer | None,
        tensors: Sequence[torch.Tensor | None],
        caller: int,
    ) -> Callable[[], None]:
        """Launches a started call, and returns what finishes it, which keeps `tensors` alive.

        A low-latency call only sends now, so it holds no SM while it waits for its peers.
        """
        gpu = self._gpu
        if not self.normal:
            args[AT.phases] &= ~abi.MOVE
        kernel(self.stream, tuple(args))
        join = gpu.checkpoint(self.stream, caller) if self.normal else None
        if reads:
            reads.read_on(self.stream, join)

        def finish() -> None:
            stream = gpu.current()
            if join is None:
                if stream != self.stream:
                    self.enter(stream)
                args[AT.phases] = args[AT.phases] & ~abi.NOTIFY | abi.MOVE
                kernel(stream, tuple(args))
            else:
                join(stream, True)
            # A checkpoint may belong to a capture, which it must not outlive.
            if reads and (join is None or reads.checkpoint is join):
                reads.read_on(stream)
            if stream != caller:
                for tensor in tensors:
                    if tensor is not None:
                        gpu.share(tensor, stream)

        return finish
