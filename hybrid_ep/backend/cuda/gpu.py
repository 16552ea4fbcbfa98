"""All that the CUDA backends ask of CUDA, apart from shared memory."""

import time
from collections.abc import Callable, Sequence

import torch

from hybrid_ep.allocator import HostWords
from hybrid_ep.backend.cuda.peer_access import unreachable
from hybrid_ep.backend.interface import Context
from hybrid_ep.errors import ConfigError
from hybrid_ep.jit import KernelSpec, Module, build, find_compiler
from hybrid_ep.runtime.driver import api, call, on_device
from hybrid_ep.runtime.torch_compat import (
    Empty,
    Size,
    current_gpu,
    empty_on_current,
    raw_stream,
)

Checkpoint = Callable[[int, bool], None]
"""Makes the caller's stream, which it is given, wait. The flag says that none will wait again."""


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self._empty = empty_on_current(device)
        self.arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.sms = torch.cuda.get_device_properties(device).multi_processor_count
        # High priority, so that a started transfer does not queue behind the caller's GEMMs.
        self._side = torch.cuda.Stream(device, priority=-1)
        self._reader = torch.cuda.Stream(device)
        self._order_event = torch.cuda.Event()
        self._side_handle = self._side.cuda_stream
        self._spare_events: list[torch.cuda.Event] = []
        self._streams: dict[int, torch.cuda.Stream] = {self._side_handle: self._side}

    @classmethod
    def unusable_in_group(cls, context: Context) -> str | None:
        """Why some rank cannot run the kernels, or None. Collective."""
        reasons = context.peers.gather(cls._unusable(context), "the check of the GPUs")
        for rank, reason in enumerate(reasons):
            if reason:
                return f"on rank {rank}, {reason}"
        return unreachable(context.peers, context.plan.cluster, context.device)

    @staticmethod
    def _unusable(context: Context) -> str | None:
        device, tuning = context.device, context.plan.tuning
        if device.type != "cuda":
            return f"it needs a GPU, and the device is {device}: use backend: torch"
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major not in (9, 10):
            return (
                f"it needs a Hopper or data-centre Blackwell GPU, and {gpu.name} is "
                f"sm_{gpu.major}{gpu.minor}: use backend: torch"
            )
        if (sms := max(tuning.sms, tuning.decode_sms)) > gpu.multi_processor_count:
            return f"sms is {sms}, and {gpu.name} has {gpu.multi_processor_count}: lower it"
        try:
            find_compiler([f"sm_{gpu.major}{gpu.minor}"])
        except ConfigError as error:
            return str(error)
        return None

    def load(self, specs: Sequence[KernelSpec]) -> list[Module]:
        return [Module(cubin, self.device.index) for cubin in build(specs)]

    def host_words(self, count: int) -> HostWords:
        with torch.cuda.device(self.device):
            return HostWords(count)

    def allocator(self) -> Empty:
        """Allocates on this GPU, until the caller next chooses a device."""
        return self._empty if current_gpu() == self._index else self._empty_from_afar

    def _empty_from_afar(self, size: Size, strides: Size, dtype: torch.dtype) -> torch.Tensor:
        """Not `torch.empty`, whose fill in the deterministic mode would race a started call."""
        with torch.cuda.device(self._index):
            return self._empty(size, strides, dtype)

    def read_now(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host copy that does not wait for the caller's streams, which may be stuck."""
        with torch.cuda.stream(self._reader):
            return tensor.cpu()

    def capturing(self) -> bool:
        """Whether the caller's stream is being captured."""
        if current_gpu() == self._index:
            return torch.cuda.is_current_stream_capturing()
        return self._captures(self.current())

    def current(self) -> int:
        """The caller's stream."""
        stream = raw_stream(self._index)
        if stream not in self._streams:
            self._streams[stream] = torch.cuda.current_stream(self.device)
        return stream

    def fork(self, caller: int) -> int:
        """The stream of started calls, ordered after the caller's."""
        self._chain(self._side, self._streams[caller])
        return self._side_handle

    def order(self, stream: int, after: int) -> None:
        """Makes `stream` wait for what is now on `after`, unless only one is being captured."""
        if self._captures(stream) == self._captures(after):
            self._chain(self._streams[stream], self._streams[after])

    def checkpoint(self, stream: int, caller: int) -> Checkpoint:
        """Marks what is now on `stream`, which is the `caller`'s or was just forked from it."""
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event()
        event.record(self._streams[stream])
        captured = caller != 0 and self.capturing()  # The default stream cannot be captured.

        def wait(waiter: int, last: bool) -> None:
            if not captured and waiter != 0 and self.capturing():
                # A graph cannot depend on work outside it, so that work must end now.
                _await_during_capture(event)
            elif not captured or self._captures(stream):
                # This may bring a stream into the capture. One that is over has joined them all.
                event.wait(self._streams[waiter])
            if last and not captured:
                self._spare_events.append(event)

        return wait

    def share(self, tensor: torch.Tensor, stream: int) -> None:
        """Keeps a tensor's memory from reuse until `stream`, which did not allocate it, is done."""
        tensor.record_stream(self._streams[stream])

    def synchronize(self, streams: set[int]) -> None:
        _await([self._streams[stream].record_event() for stream in streams | {self.current()}])

    def _chain(self, stream: torch.cuda.Stream, after: torch.cuda.Stream) -> None:
        """A wait is for the event's latest record, so one event serves them all."""
        self._order_event.record(after)
        self._order_event.wait(stream)

    def _captures(self, stream: int) -> bool:
        if not stream:  # The default stream cannot be captured.
            return False
        with on_device(self._index):
            return bool(int(call("cuStreamIsCapturing", stream)))


def _await(events: Sequence[torch.cuda.Event]) -> None:
    """Polls, since a blocking wait would be deaf to Ctrl-C."""
    pause = 1e-5
    while not all(event.query() for event in events):
        time.sleep(pause)
        pause = min(2 * pause, 1e-3)


def _await_during_capture(event: torch.cuda.Event) -> None:
    """Only a thread in the relaxed mode may ask about an event without spoiling the capture."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        _await([event])
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)
