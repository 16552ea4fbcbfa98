"""Turns the executor's calls into kernel launches."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from hybrid_ep._errors import Error
from hybrid_ep.backend._interface import (
    Backend,
    BufferKind,
    CombineCall,
    Combined,
    Context,
    Delivery,
    DispatchCall,
    Routing,
    Transfer,
    Turn,
)
from hybrid_ep.backend._tuned import _abi
from hybrid_ep.backend._tuned._abi import Call
from hybrid_ep.backend._tuned._dispatch import Dispatcher
from hybrid_ep.backend._tuned._gpu import Gpu
from hybrid_ep.backend._tuned._kernels import is_ragged
from hybrid_ep.backend._tuned._lanes import LaneQueue
from hybrid_ep.backend._tuned._runtime import Runtime
from hybrid_ep.backend._tuned._transport import Transport
from hybrid_ep.plan import round_up

_WHOLE_CALL = _abi.GREET | _abi.MOVE


class TunedBackend(Backend):
    """A subclass gives its `name` and its `transport_type`."""

    transport_type: ClassVar[type[Transport]] = Transport
    gpu_type: ClassVar[type[Gpu]] = Gpu

    def __init__(self, context: Context) -> None:
        self._shape = context.plan.shape
        self._gpu = self.gpu_type(context.device)
        self._runtime = Runtime(context, self._gpu, self.transport_type)
        self._dispatcher = Dispatcher(context, self._runtime)
        self._any_address = is_ragged(context.plan)
        self._closed = False

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        if (size := max(context.plan.cluster.node_sizes)) > _abi.MAX_NODE_SIZE:
            return f"a node has {size} ranks, and it takes {_abi.MAX_NODE_SIZE}: split the node"
        return cls.gpu_type.unusable_in_group(context)

    def dispatch(self, call: DispatchCall) -> Transfer[Delivery]:
        runtime, turn = self._runtime, call.turn
        words = Call(_WHOLE_CALL, turn.signature, crew=runtime.dispatch_crew)
        try:
            call.x = self._aligned(call.x)
            queue = self._enter(turn, call.routing)
            buffer = runtime.buffers.holding(call.x, "dispatch")
            if buffer and queue.streamed:
                words.lends = buffer.number
            got = self._dispatcher.prepare(call, queue, words)
        except torch.OutOfMemoryError:
            self._stay_in_step(turn, words)
            raise
        if not turn.started:
            queue.launch(queue.dispatch, words, buffer)
            return Transfer(got)
        inputs = (call.x, call.ids, call.scales, call.weights, got.routing.state.memory)
        used = (*inputs, got.x, got.scales, got.weights, got.routing.topk_ids)
        return Transfer(got, queue.start(queue.dispatch, words, buffer, used))

    def combine(self, call: CombineCall) -> Transfer[Combined]:
        if call.out is not None and self._is_misaligned(call.out):
            return self._combine_by_copy(call, call.out)
        runtime, turn = self._runtime, call.turn
        words = Call(_WHOLE_CALL, turn.signature)
        try:
            call.y, call.bias = self._aligned(call.y), self._aligned(call.bias)
            sums = self._prepare_combine(call, words)
        except torch.OutOfMemoryError:
            self._stay_in_step(turn, words)
            raise
        queue = self._enter(turn, call.routing)
        queue.set_tokens(words, call.routing.tokens)
        buffer = runtime.buffers.holding(call.y, "combine")
        words.crew = runtime.combine_crews[call.routing.spec.layout == "plain"]
        # A call that lends waits for its readers, which a started low-latency one must not.
        if buffer and (queue.streamed or not turn.started):
            words.lends = buffer.number
        if not turn.started:
            queue.launch(queue.combine, words, buffer)
            return Transfer(sums)
        inputs = (call.y, call.weights, call.slot_weights, call.values, call.bias)
        used = (*inputs, call.routing.state.memory, sums.out, sums.values)
        return Transfer(sums, queue.start(queue.combine, words, buffer, used))

    def refuse(self, lane: int | None) -> None:
        if not self._runtime.report.aborted:
            queue = self._enter(Turn(_abi.REFUSED, lane, started=False), None)
            queue.launch(queue.dispatch, Call(_WHOLE_CALL, _abi.REFUSED))

    def buffer(self, kind: BufferKind, index: int) -> torch.Tensor:
        return self._runtime.buffers.fetch(kind, index)

    def fault(self) -> Error | None:
        return self._runtime.fault()

    def synchronize(self) -> None:
        self._runtime.synchronize()

    def stats(self) -> dict[str, Any]:
        self.synchronize()
        return self._runtime.worlds.stats()

    def memory_bytes(self) -> int:
        return self._runtime.region.nbytes + self._runtime.buffers.nbytes

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._runtime.close()

    def _enter(self, turn: Turn, routing: Routing | None) -> LaneQueue:
        runtime = self._runtime
        if runtime.report.aborted:
            raise runtime.failure()
        queue = runtime.streamed if turn.lane is None else runtime.decode[turn.lane]
        queue.enter(turn.started)
        if routing is not None and queue.caller != routing.state.stream:
            self._gpu.share(routing.state.memory, queue.caller)
        return queue

    def _stay_in_step(self, turn: Turn, words: Call) -> None:
        """Takes the turn of a call that found no memory, so that no peer is left waiting."""
        if not words.ticket:
            self.refuse(turn.lane)
        elif words.route:
            # The count has promised this rank's rows. It sends them, and takes none.
            words.rows = words.out = words.scales_out = words.topk_ids = 0
            self._runtime.streamed.launch(self._runtime.streamed.dispatch, words)
            self.synchronize()  # The caller will free the inputs.

    def _is_misaligned(self, rows: torch.Tensor) -> bool:
        return (
            not self._any_address and (rows.data_ptr() | rows.stride(0) * rows.itemsize) % 16 != 0
        )

    def _aligned(self, rows: torch.Tensor | None) -> torch.Tensor | None:
        if rows is None or not self._is_misaligned(rows):
            return rows
        return rows.detach().clone(memory_format=torch.contiguous_format)

    def _combine_by_copy(self, call: CombineCall, out: torch.Tensor) -> Transfer[Combined]:
        transfer = self.combine(replace(call, out=None))

        def finish() -> None:
            if transfer.finish is not None:
                transfer.finish()
            assert transfer.result.out is not None
            out.detach().copy_(transfer.result.out)

        if not call.turn.started:
            finish()
        return Transfer(
            Combined(out, transfer.result.values), finish if call.turn.started else None
        )

    def _prepare_combine(self, call: CombineCall, words: Call) -> Combined:
        """Completes `words`, and allocates the results."""
        shape, routing, y = self._shape, call.routing, call.y
        words.route, words.entries = routing.state.address, routing.state.entries
        words.layout = _abi.LAYOUTS[routing.spec.layout]
        out = values = None
        if y is not None:
            out = y.new_empty(routing.tokens, shape.hidden) if call.out is None else call.out
            words.x, words.x_stride = y.data_ptr(), y.stride(0) * y.itemsize
            words.out, words.pitch = out.data_ptr(), round_up(shape.row_bytes, 16)
        if call.values is not None:
            values = call.values.new_empty(routing.tokens, shape.top_k)
            words.values, words.weights_out = call.values.data_ptr(), values.data_ptr()
            words.note_pitch = round_up(4 * shape.top_k, 16)
        if call.weights is not None:
            words.weights = call.weights.data_ptr()
        elif call.slot_weights is not None:
            words.weights = call.slot_weights.data_ptr()
            words.phases |= _abi.WEIGH
        if call.bias is not None:
            words.bias = call.bias.data_ptr()
        return Combined(out, values)
