"""Launches a lane's kernels, one after another whatever stream each is called on."""

from collections.abc import Callable, Sequence

import torch

from hybrid_ep.backend._tuned import _abi
from hybrid_ep.backend._tuned._gpu import Gpu
from hybrid_ep.backend._tuned._routes import RouteSizes
from hybrid_ep.jit import Launcher


class LaneQueue:
    def __init__(
        self, gpu: Gpu, dispatch: Launcher, combine: Launcher, sizes: RouteSizes, streamed: bool
    ) -> None:
        self.dispatch, self.combine = dispatch, combine
        self.sizes = sizes
        self.streamed = streamed
        self.stream = gpu.current()
        self._gpu = gpu

    def enter(self, started: bool = False) -> int:
        """The stream for the next call. A started one that streams would hold up the caller's."""
        stream = self._gpu.fork() if started and self.streamed else self._gpu.current()
        if stream != self.stream:
            self._gpu.order(stream, after=self.stream)
            self.stream = stream
        return stream

    def start(
        self, kernel: Launcher, call: _abi.Call, tensors: Sequence[torch.Tensor | None]
    ) -> Callable[[], None]:
        """Launches a started call, and returns what finishes it, which keeps `tensors` alive.

        A low-latency call only sends now, so it holds no SM while it waits for its peers.
        """
        gpu, allocator = self._gpu, self._gpu.current()
        kernel(self.stream, call if self.streamed else call._replace(phases=_abi.GREET))
        join = gpu.checkpoint(self.stream) if self.streamed else None

        def finish() -> None:
            if join is None:
                kernel(self.enter(), call._replace(phases=_abi.MOVE))
            else:
                join()
            if (stream := gpu.current()) != allocator:
                for tensor in tensors:
                    if tensor is not None:
                        gpu.share(tensor, stream)

        return finish
