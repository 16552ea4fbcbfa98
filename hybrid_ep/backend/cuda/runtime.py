"""What a CUDA backend holds from construction to close, and whether it still works."""

from contextlib import ExitStack
from dataclasses import astuple

import torch

from hybrid_ep.backend.cuda import families as families_module
from hybrid_ep.backend.cuda.buffers import ZeroCopyBuffers
from hybrid_ep.backend.cuda.dev_comm import DevComms
from hybrid_ep.backend.cuda.faults import STEPS, Counts, HostReport
from hybrid_ep.backend.cuda.gpu import Gpu
from hybrid_ep.backend.cuda.placements import Placements
from hybrid_ep.backend.cuda.queues import LaunchQueue
from hybrid_ep.backend.cuda.transport.base import Transport
from hybrid_ep.backend.fault.blame import ProgressMonitor
from hybrid_ep.backend.interface import Context
from hybrid_ep.errors import ConfigError, Error, PeerError
from hybrid_ep.jit import Launcher, Module
from hybrid_ep.plan import Cluster, WarpMap, abi, warps
from hybrid_ep.plan.plan import fits_side_stream

_HOST_GRACE = 5.0
"""Seconds that the host waits past the timeout, so that the kernel's better report comes first."""

_EPOCH_GAP = 16
"""Well past the one call by which a masked rank can be ahead of the others."""

Launchers = dict[int | None, Launcher]
"""A kernel's, by a turn's lane."""


class Runtime:
    def __init__(self, context: Context, gpu: Gpu, transport_type: type[Transport]) -> None:
        self._context, self._gpu = context, gpu
        self._broken: PeerError | None = None
        self._healthy = False
        self.placements = Placements(gpu)
        self._block_scaled: dict[str, Launchers] = {}
        with ExitStack() as self._resources:
            self._open(transport_type)
            self._resources = self._resources.pop_all()

    def _open(self, transport_type: type[Transport]) -> None:
        context, gpu, on_close = self._context, self._gpu, self._resources.callback
        plan, peers = context.plan, context.peers
        transport = transport_type(context)
        on_close(lambda: transport.close(self._healthy))
        # Kernels that are built for rails expect a warp map and rings that one node does not have.
        self._linked = linked = transport if plan.has_rails else Transport(context)
        modules = self._load(linked)
        self.region = transport.allocate(plan.memory.nbytes)
        on_close(lambda: self.region.close(self._healthy))
        for module in modules.values():
            linked.attach(module)
            on_close(linked.detach, module)

        self.report = HostReport(gpu.host_words, peers.rank, peers.size, plan.shape.num_experts)
        on_close(self.report.close)
        self.comms = DevComms(context, self.region, self.report, transport.state)
        self._first_epoch = self._origin = int(self.comms.epochs[0, 0])
        self.buffers = ZeroCopyBuffers(context, gpu, transport, self.comms)
        on_close(lambda: self.buffers.close(self._healthy))
        self.dispatch_warp_map = self._warp_map(plan.dispatch_warps, "dispatch")
        self.combine_warp_map = self._warp_map(plan.combine_warps, "combine")
        self.normal = self._queue(modules, self.comms.normal, normal=True)
        self.decode = [self._queue(modules, comm, normal=False) for comm in self.comms.decode]
        self.queues: dict[int | None, LaunchQueue] = {None: self.normal}  # By a turn's lane.
        self.queues.update(enumerate(self.decode))
        self._monitor = ProgressMonitor(peers, self._calls_begun, plan.cluster)
        on_close(lambda: self._monitor.close())
        peers.gather(None, "the end of construction")
        self._healthy = True

    def _load(self, transport: Transport) -> dict[str, Module]:
        plan, gpu = self._context.plan, self._gpu
        families = families_module.families(plan)
        modules: list[Module] = []
        failure = None
        try:
            specs = [families_module.kernel_spec(plan, family, gpu.arch) for family in families]
            modules = gpu.load([transport.specialise(spec) for spec in specs])
        except Error as error:
            failure = str(error)
        for module in modules:
            self._resources.callback(module.close)
        for rank, theirs in enumerate(self._context.peers.gather(failure, "compiling the kernels")):
            if theirs is not None:
                raise ConfigError(f"rank {rank} cannot build the kernels: {theirs}")
        return dict(zip(families, modules, strict=True))

    def _warp_map(self, warp_map: WarpMap, family: str) -> int:
        words = warps.encode(warp_map, families_module.geometry(family))
        return self.comms.table(words, torch.int32).data_ptr()

    def _launcher(self, module: Module, family: str, blocks: int, comm: abi.DevComm) -> Launcher:
        threads = 32 * families_module.geometry(family).warps
        return module.launcher(family, blocks, threads, abi.SHARED_BYTES, astuple(comm))

    def _queue(self, modules: dict[str, Module], comm: abi.DevComm, normal: bool) -> LaunchQueue:
        plan = self._context.plan
        prefix, blocks = ("", plan.sms) if normal else ("low_latency_", plan.tuning.decode_sms)
        kernels = [
            self._launcher(modules[family], family, blocks, comm)
            for family in (f"{prefix}dispatch", f"{prefix}combine")
        ]
        forks = normal and fits_side_stream(plan, self._gpu.sms)
        return LaunchQueue(self._gpu, kernels, comm, blocks, normal, forks)

    def launchers(self, call: str, block_scaled: bool, lane: int | None) -> Launchers:
        """Those of "dispatch" or "combine", for the protocol of `lane`.

        A block-scaled one is built on first use, locally. If that fails, the rank refuses its turn.
        """
        queues = {
            key: queue for key, queue in self.queues.items() if queue.normal == (lane is None)
        }
        if not block_scaled:
            return {key: getattr(queue, call) for key, queue in queues.items()}
        family = call if lane is None else f"low_latency_{call}"
        if family not in self._block_scaled:
            try:
                module = self._load_block_scaled(family)
            except Error:
                self.send_refusal(lane, next(self.report.call_ids))
                raise
            self._block_scaled[family] = {
                key: self._launcher(module, family, queue.channels, queue.comm)
                for key, queue in queues.items()
            }
        return self._block_scaled[family]

    def _load_block_scaled(self, family: str) -> Module:
        plan = self._context.plan
        if plan.has_rails and self._gpu.capturing():
            raise ConfigError(
                "across nodes, a graph's capture cannot load the kernels of MXFP8, NVFP4 or FP8 "
                "sums: run the same calls once before capturing"
            )
        spec = families_module.kernel_spec(plan, family, self._gpu.arch, block_scaled=True)
        (module,) = self._gpu.load([self._linked.specialise(spec)])
        self._resources.callback(module.close)
        self._linked.attach(module)
        self._resources.callback(self._linked.detach, module)
        return module

    def send_refusal(self, lane: int | None, call_id: int) -> None:
        if not self.report.aborted:
            queue = self.queues[lane]
            queue.enter(self._gpu.current())
            args = abi.KernelArgs(abi.WHOLE_CALL, abi.REFUSED, call_id)
            queue.dispatch(queue.stream, abi.words_of(args))

    def counts(self, call_id: int, local_experts: int) -> Counts:
        """Waits on the host for a dispatch's counts, or raises its fault."""
        try:
            arrived = self.report.await_counts(call_id, self._context.timeout + _HOST_GRACE)
        except KeyboardInterrupt:
            self._give_up("this rank was interrupted while it waited for its peers")
            raise
        if not arrived and not self.report.aborted:
            self._give_up("the work queued on this rank's stream outlasted the timeout")
        counts = self.report.counts(local_experts) if arrived else None
        if counts is None:
            raise self.fault() or PeerError("a call was skipped: see the other ranks' errors")
        return counts

    def fault(self) -> Error | None:
        return self.failure() if self.report.aborted else self.report.take_fault()

    def failure(self) -> PeerError:
        """Why the executor is broken."""
        if self._broken is None:
            record = self.report.fatal()
            step = STEPS[record.step]
            if record.fault == abi.Fault.TRANSPORT:
                self._broken = PeerError(
                    f"the NIC failed to reach rank {record.peer} in stage '{step}' (syndrome "
                    f"{record.detail:#x}): check that rank and its link, then restart",
                    [record.peer],
                )
            else:
                awaited = record.peer if record.peer < self._context.peers.size else None
                self._broken = self._monitor.blame(self._calls_begun(), step, awaited)
        return self._broken

    def synchronize(self) -> None:
        try:
            self._gpu.synchronize({queue.stream for queue in (self.normal, *self.decode)})
        except KeyboardInterrupt:
            self._give_up("this rank was interrupted while it waited for its peers")
            raise

    def halt(self) -> int:
        self.synchronize()
        return max((epoch - self._origin) % 2**64 for epoch in self.comms.epochs[:, 0].tolist())

    def resume(self, cluster: Cluster, generation: int, epoch: int) -> None:
        """No flag is cleared: the epochs jump past all that any rank has written."""
        self._monitor.close()
        self.buffers.masked = cluster.masked
        self._first_epoch = self._origin + epoch + _EPOCH_GAP
        self.comms.remask(cluster, generation, self._first_epoch)
        self.placements.mask(cluster.masked)
        self.synchronize()
        self.report.reset(cluster.masked, generation)
        self._broken = None
        self._monitor = ProgressMonitor(self._context.peers, self._calls_begun, cluster, generation)

    def close(self, together: bool) -> None:
        """Unless the ranks close `together`, it meets none of them."""
        with self._resources:
            try:
                self.synchronize()
            finally:
                self._healthy = together and not (self.report.aborted or self.buffers.masked)
                self.synchronize()  # An interrupt has aborted the kernels, but they must end.

    def _give_up(self, reason: str) -> None:
        self._broken = PeerError(f"{reason}: close this executor", [self._context.peers.rank])
        self.report.abort()

    def _calls_begun(self) -> int:
        """Read from the device, which alone knows of graph replays and of a stalled stream."""
        epochs = self._gpu.read_now(self.comms.epochs)[:, 0].tolist()
        return sum((epoch - self._first_epoch) % 2**64 for epoch in epochs)
