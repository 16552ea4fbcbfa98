"""The backend interface, on the CUDA kernels."""

from typing import Any, ClassVar, overload

import torch

from hybrid_ep.backend.cuda.gpu import Gpu
from hybrid_ep.backend.cuda.prepared import CudaCombine, CudaDispatch
from hybrid_ep.backend.cuda.runtime import Runtime
from hybrid_ep.backend.cuda.transport.base import Transport
from hybrid_ep.backend.fault.masking import Maskable
from hybrid_ep.backend.interface import (
    BufferKind,
    CombineCall,
    Combined,
    Context,
    Delivery,
    DispatchCall,
    RunCombine,
    RunDispatch,
    Transfer,
)
from hybrid_ep.errors import Error
from hybrid_ep.plan import Cluster, abi


class CudaBackend(Maskable):
    """A subclass gives its `name` and its `transport_type`."""

    transport_type: ClassVar[type[Transport]] = Transport
    gpu_type: ClassVar[type[Gpu]] = Gpu

    def __init__(self, context: Context) -> None:
        self._context = context
        self._gpu = self.gpu_type(context.device)
        self._runtime = Runtime(context, self._gpu, self.transport_type)
        self._closed = False

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        if (size := max(context.plan.cluster.node_sizes)) > abi.MAX_NODE_SIZE:
            return f"a node has {size} ranks, and it takes {abi.MAX_NODE_SIZE}: split the node"
        return cls.gpu_type.unusable_in_group(context)

    @overload
    def prepare(self, call: DispatchCall) -> RunDispatch: ...

    @overload
    def prepare(self, call: CombineCall) -> RunCombine: ...

    def prepare(self, call: DispatchCall | CombineCall) -> RunDispatch | RunCombine:
        backend = type(self)
        if (backend.dispatch, backend.combine) != (CudaBackend.dispatch, CudaBackend.combine):
            return super().prepare(call)  # A subclass that has its own must see every call.
        if isinstance(call, DispatchCall):
            return CudaDispatch(self._context, self._runtime, self._gpu, call).run
        return CudaCombine(self._context, self._runtime, self._gpu, call).run

    def dispatch(self, call: DispatchCall) -> Transfer[Delivery]:
        run = CudaDispatch(self._context, self._runtime, self._gpu, call).run
        tensors = (call.x, call.ids, call.routing, call.weights, call.scales, call.global_scale)
        turn = call.turn
        got = run(turn.signature, turn.lane, turn.started, call.spec, *tensors, False, False)
        return Transfer(Delivery(*got[:4]), got[4])

    def combine(self, call: CombineCall) -> Transfer[Combined]:
        run = CudaCombine(self._context, self._runtime, self._gpu, call).run
        tensors = (call.y, call.weights, call.values, call.bias, call.out, call.slot_weights)
        turn = call.turn
        out, values, finish = run(turn.signature, turn.lane, turn.started, call.routing, *tensors)
        return Transfer(Combined(out, values), finish)

    def refuse(self, lane: int | None) -> None:
        self._runtime.send_refusal(lane, next(self._runtime.report.call_ids))

    def buffer(self, kind: BufferKind, index: int) -> torch.Tensor:
        return self._runtime.buffers.fetch(kind, index)

    def fault(self) -> Error | None:
        return None if self._runtime.report.is_quiet() else self._runtime.fault()

    def synchronize(self) -> None:
        self._runtime.synchronize()

    def stats(self) -> dict[str, Any]:
        self.synchronize()
        return self._runtime.comms.stats()

    def memory_bytes(self) -> int:
        return self._runtime.region.nbytes + self._runtime.buffers.nbytes

    @property
    def broken(self) -> bool:
        return self._runtime.report.aborted

    def halt(self) -> int:
        return self._runtime.halt()

    def resume(self, cluster: Cluster, generation: int, epoch: int) -> None:
        self._runtime.resume(cluster, generation, epoch)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._runtime.close(together=True)

    def release(self) -> None:
        if not self._closed:
            self._closed = True
            self._runtime.close(together=False)
