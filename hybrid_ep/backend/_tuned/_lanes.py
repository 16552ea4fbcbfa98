"""Launches a lane's kernels, one after another whatever stream each is called on."""

from collections.abc import Callable, Sequence

import torch

from hybrid_ep._shortcuts import Empty
from hybrid_ep.backend._interface import Routing
from hybrid_ep.backend._tuned import _abi
from hybrid_ep.backend._tuned._buffers import Buffer
from hybrid_ep.backend._tuned._gpu import Gpu
from hybrid_ep.backend._tuned._routes import Route, RouteSizes
from hybrid_ep.jit import Launcher


class LaneQueue:
    def __init__(
        self,
        gpu: Gpu,
        kernels: Sequence[Launcher],
        world: _abi.World,
        channels: int,
        streamed: bool,
        forks: bool,
    ) -> None:
        self.dispatch, self.combine = kernels
        self.sizes = RouteSizes(world, channels)
        self.streamed = streamed
        self.stream = self.caller = gpu.current()
        self._gpu, self._channels, self._forks = gpu, channels, forks

    def enter(self, started: bool = False) -> None:
        """Picks the next call's stream. A started call that streams would hold up the caller's."""
        self.caller = stream = self._gpu.current()
        if started and self._forks:
            stream = self._gpu.fork()
            if self.stream == self.caller:
                self.stream = stream  # The fork has ordered it.
        if stream != self.stream:
            self._gpu.order(stream, after=self.stream)
            self.stream = stream

    def follow(self, routing: Routing, words: _abi.Call) -> None:
        """Points `words` to an earlier routing."""
        route = routing.state
        self.set_tokens(words, routing.tokens)
        words.route, words.entries = route.address, route.entries
        if self.caller != route.stream:
            self._gpu.share(route.memory, self.caller)

    def set_tokens(self, words: _abi.Call, tokens: int) -> None:
        words.tokens, words.run_tokens = tokens, -(-tokens // self._channels)

    def new_route(self, words: _abi.Call, empty: Empty, entries: int | None = None) -> Route:
        """Allocates room for `entries`, or for the worst case, and points `words` to it."""
        experts = words.local_experts
        entries = self.sizes.most_entries if entries is None else entries
        first_entry, summary = self.sizes.offsets(experts, entries)
        memory = empty((summary + 2 * experts + 2,), (1,), torch.int32)
        words.route = address = memory.data_ptr()
        words.entries, words.summary = address + 4 * first_entry, address + 4 * summary
        return Route(memory, address, words.entries, summary, self.caller)

    def launch(self, kernel: Launcher, words: _abi.Call, reads: Buffer | None = None) -> None:
        kernel(self.stream, _abi.words_of(words))
        if reads:
            reads.stream, reads.checkpoint = self.stream, None

    def start(
        self,
        kernel: Launcher,
        words: _abi.Call,
        reads: Buffer | None,
        tensors: Sequence[torch.Tensor | None],
    ) -> Callable[[], None]:
        """Launches a started call, and returns what finishes it, which keeps `tensors` alive.

        A low-latency call only sends now, so it holds no SM while it waits for its peers.
        """
        gpu, allocator = self._gpu, self.caller
        if not self.streamed:
            words.phases &= ~_abi.MOVE
        self.launch(kernel, words, reads)
        join = gpu.checkpoint(self.stream) if self.streamed else None
        if reads:
            reads.checkpoint = join

        def finish() -> None:
            if join is None:
                self.enter()
                words.phases = words.phases & ~_abi.GREET | _abi.MOVE
                self.launch(kernel, words, reads)
            else:
                join()
                # The checkpoint may belong to a capture, which it must not outlive.
                if reads and reads.checkpoint is join:
                    reads.stream, reads.checkpoint = gpu.current(), None
            if (stream := gpu.current()) != allocator:
                for tensor in tensors:
                    if tensor is not None:
                        gpu.share(tensor, stream)

        return finish
