"""A stream for calls that run beside the caller's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Mark = torch.cuda.Event | None


class SideStream:
    """Blocking calls on this stream hold no `in_flight` place, and wait for one `mark` each.

    A started call would wait for all that the caller has queued. Without a `stream`, as on a CPU,
    everything runs in the order of the program.
    """

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._stream = stream
        if stream is not None:
            # A wait is for the event's latest record, so one serves all joins.
            self._index, self._joined = stream.device.index, torch.cuda.Event()

    def mark(self, *inputs: Tensor | None) -> Mark:
        """The end of the caller's work so far. It has made `inputs`, which calls here will use."""
        if (side := self._stream) is None:
            return None
        _keep_for(side, inputs)
        return torch.cuda.current_stream(self._index).record_event()

    @contextmanager
    def after(self, mark: Mark) -> Iterator[None]:
        """The block's calls run on this stream, once the caller's has reached `mark`."""
        if self._stream is None:
            yield
            return
        if mark is not None:
            self._stream.wait_event(mark)
        caller = torch.cuda.current_stream(self._index)
        with torch.cuda.device(self._index):  # `torch.cuda.stream` would look it up thrice.
            torch.cuda.set_stream(self._stream)
            try:
                yield
            finally:
                torch.cuda.set_stream(caller)

    def join(self, *outputs: Tensor | None) -> None:
        """Orders the caller's stream after the calls so far, so that it may use their `outputs`."""
        if (side := self._stream) is not None:
            caller = torch.cuda.current_stream(self._index)
            caller.wait_event(side.record_event(self._joined))
            _keep_for(caller, outputs)


IN_ORDER = SideStream()


def _keep_for(stream: torch.cuda.Stream, tensors: tuple[Tensor | None, ...]) -> None:
    """Or the allocator might hand out their memory again before `stream` is done with it."""
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(stream)
