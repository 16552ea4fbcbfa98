"""Calls as kernel launches: arguments are filled in once, and each run patches what differs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid_ep.backend.cuda.families import is_unaligned
from hybrid_ep.backend.cuda.gpu import Gpu
from hybrid_ep.backend.cuda.queues import AT, LaunchQueue
from hybrid_ep.backend.cuda.routes import Route
from hybrid_ep.backend.cuda.runtime import Runtime
from hybrid_ep.backend.interface import (
    CombineCall,
    CombineResult,
    Context,
    DispatchCall,
    DispatchResult,
    Finish,
    RouteSpec,
    Routing,
)
from hybrid_ep.backend.outputs import OutputSpec
from hybrid_ep.jit import Launcher
from hybrid_ep.plan import MOVING, WireFormat, abi
from hybrid_ep.plan.abi import KernelArgs
from hybrid_ep.runtime.torch_compat import Empty, alias

_UNBOUNDED = 2**31 - 1


class _CudaCall:
    """`_template` is a `KernelArgs` as a list, still without tensors, counts and a turn."""

    def __init__(
        self, context: Context, runtime: Runtime, gpu: Gpu, args: KernelArgs, block_scaled: bool
    ) -> None:
        self._runtime, self._gpu = runtime, gpu
        self._report, self._queues = runtime.report, runtime.queues
        self._alignment = 1 if is_unaligned(context.plan, block_scaled) else 16
        self._template: list[int] = list(abi.words_of(args))

    def _aligned(self, rows: Tensor, args: list[int]) -> Tensor:
        """Points `args` to a copy of rows that the kernels cannot read where they lie."""
        rows = _copy(rows)
        args[AT.x], args[AT.x_stride] = rows.data_ptr(), rows.stride()[-2] * rows.itemsize
        return rows


class CudaDispatch(_CudaCall):
    def __init__(self, context: Context, runtime: Runtime, gpu: Gpu, call: DispatchCall) -> None:
        spec, fp8 = call.spec, call.fp8
        self._output_spec = output_spec = OutputSpec.of_call(context, call)
        wire = output_spec.wire
        args = KernelArgs(
            phases=abi.WHOLE_CALL,
            signature=wire.pitch << 32 ^ wire.metadata_pitch,
            warp_map=runtime.dispatch_warp_map,
            layout=abi.LAYOUTS[spec.layout],
            local_experts=output_spec.experts,
            item_bytes=wire.item_bytes,
            pitch=wire.pitch,
            metadata_pitch=wire.metadata_pitch,
            scale_words=wire.scale_words,
        )
        if call.routing is None:
            args.routes, args.align, args.drop = True, spec.align, spec.drop
            args.experts = len(spec.placement.owners)
        if fp8 is not None:
            args.fp8 = fp8.cast * abi.CAST | fp8.round_scale * abi.ROUND_SCALE
            args.fp8 |= output_spec.packs_scales * abi.PACK_SCALES | fp8.swizzled * abi.SWIZZLE
            args.fp8 |= (fp8.format == "nvfp4") * abi.NVFP4
        block_scaled = fp8 is not None and fp8.format != "fp8"
        super().__init__(context, runtime, gpu, args, block_scaled)
        self._kernels = runtime.launchers("dispatch", block_scaled, call.turn.lane)
        self._buffers, self._is_fp8 = runtime.buffers.by_address["dispatch"], fp8 is not None
        self._item_bytes = 0 if call.x is None else call.x.itemsize
        self._experts = experts = output_spec.experts
        self._summary_words = 2 * experts + 2
        self._slabs = experts if spec.layout == "batched" else 1
        self._outputs = output_spec.outputs(spec.max_rows or 0)  # Those of the latest run.
        self._sizes = sizes = runtime.queues[call.turn.lane].sizes
        self._first_entry, second_entry = sizes.offsets(experts, 1)
        self._entry_words = second_entry - self._first_entry

    def run(
        self,
        signature: int,
        lane: int | None,
        started: bool,
        spec: RouteSpec,
        x: Tensor | None,
        ids: Tensor | None,
        routing: Routing | None,
        weights: Tensor | None,
        scales: Tensor | None,
        global_scale: Tensor | None,
        tables: bool,
        zero_unused: bool,
    ) -> DispatchResult:
        gpu, queue, args, buffer = self._gpu, self._queues[lane], self._template.copy(), None
        kernel = self._kernels[lane]
        args[AT.signature] ^= signature
        args[AT.call_id], args[AT.zero_unused] = next(self._report.call_ids), zero_unused
        try:
            if routing is None and not args[AT.placement]:
                self._point_to_placement(spec, args)
            if x is not None:
                args[AT.x] = address = x.data_ptr()
                args[AT.x_stride] = stride = x.stride()[0] * self._item_bytes
                if (address | stride) % self._alignment:
                    x = self._aligned(x, args)
                elif (buffer := self._buffers.get(address)) and queue.normal:
                    # Peers can read a zero-copy buffer only if it holds the very bytes that travel.
                    as_sent = not self._is_fp8 and args[AT.pitch] == stride
                    args[AT.zero_copy] = buffer.number if as_sent else 0
            if weights is not None:
                args[AT.weights] = weights.data_ptr()
            if scales is not None:
                scales = _as_words(scales) if scales.itemsize == 1 else scales
                args[AT.scales] = scales.data_ptr()
                args[AT.scale_row_stride], args[AT.scale_column_stride] = scales.stride()
            if global_scale is not None:
                args[AT.global_scale] = global_scale.data_ptr()
            if self._report.aborted:
                raise self._runtime.failure()
            caller, empty = gpu.current(), gpu.allocator()
            if started or caller != queue.stream:
                queue.enter(caller, started)
            if ids is None:
                assert routing is not None and isinstance(routing.state, Route)
                tokens, route = routing.tokens, routing.state
                args[AT.route], args[AT.entries] = route.address, route.entries
                if caller != route.stream:
                    gpu.share(route.memory, caller)
                if tables:
                    routing = self._with_new_tables(routing, route, args, empty)
            else:
                tokens, args[AT.ids], args[AT.id_bytes] = ids.shape[0], ids.data_ptr(), ids.itemsize
            args[AT.tokens], args[AT.run_tokens] = tokens, -(-tokens // queue.channels)
            if routing is None and spec.max_rows is None:
                routing, route = self._count(spec, kernel, queue, args, empty, caller)
            elif routing is None:
                most = self._sizes.most_entries
                routing, route = self._new_routing(spec, most, args, empty, caller)
            got = self._allocate(routing, route.slab_rows, tables or ids is not None, args, empty)
        except torch.OutOfMemoryError:
            self._stay_in_step(lane, args)
            raise
        if started:
            used: tuple[Tensor | None, ...]
            used = (x, ids, scales, global_scale, weights, route.memory, routing.topk_ids)
            used += got[1:4]
            if ids is None:
                used = (*used, routing.counts)
            return *got[:4], queue.start(kernel, args, buffer, used, caller)
        kernel(queue.stream, tuple(args))
        if buffer:
            buffer.read_on(queue.stream)
        return got

    def _point_to_placement(self, spec: RouteSpec, args: list[int]) -> None:
        placements = self._runtime.placements
        args[AT.placement] = placements.address(spec.placement)
        if placements.is_kept(spec.placement):
            self._template[AT.placement] = args[AT.placement]

    def _count(
        self,
        spec: RouteSpec,
        kernel: Launcher,
        queue: LaunchQueue,
        args: list[int],
        empty: Empty,
        caller: int,
    ) -> tuple[Routing, Route]:
        """Launches the count and waits for it.

        While the host wakes and allocates, the kernel stages a token for each worker. It also
        writes the route, unless room for the worst case would be too much for a handle to hold.
        """
        early = None
        if self._sizes.worst_case_is_small:
            early = self._new_routing(spec, self._sizes.most_entries, args, empty, caller)
        args[AT.phases], args[AT.prestaged] = abi.NOTIFY | abi.COUNT, MOVING.workers
        args[AT.rows] = args[AT.slab_rows] = _UNBOUNDED
        kernel(queue.stream, tuple(args))

        rows, entries, by_expert = self._runtime.counts(args[AT.call_id], self._experts)
        args[AT.phases], args[AT.routes] = abi.MOVE, early is None
        routing, route = early or self._new_routing(spec, entries, args, empty, caller)
        routing.rows = route.slab_rows = rows
        routing.host_counts = by_expert
        return routing, route

    def _new_routing(
        self, spec: RouteSpec, entries: int, args: list[int], empty: Empty, caller: int
    ) -> tuple[Routing, Route]:
        """Allocates room for `entries`, and points `args` to it. An exact size has no rows yet."""
        experts, rows = self._experts, spec.max_rows or 0
        summary = self._first_entry + entries * self._entry_words
        copy = summary + self._summary_words
        memory = empty((copy + self._summary_words,), (1,), torch.int32)
        args[AT.route] = address = memory.data_ptr()
        args[AT.entries], args[AT.summary] = address + 4 * self._first_entry, address + 4 * summary
        args[AT.summary_out] = address + 4 * copy
        route = Route(memory, address, args[AT.entries], summary, caller, rows)
        counts, offsets = alias(memory, (experts,), (1,), copy + 1), None
        if spec.layout == "grouped":
            offsets = alias(memory, (experts + 1,), (1,), copy + 1 + experts)
        tokens, rows = args[AT.tokens], rows * self._slabs
        return _LazyRouting(spec, tokens, rows, counts, offsets, route), route

    def _with_new_tables(
        self, routing: Routing, route: Route, args: list[int], empty: Empty
    ) -> Routing:
        """The kernel fills them from the route, whatever has become of the earlier ones."""
        spec, experts, offsets = routing.spec, self._experts, None
        memory = empty((self._summary_words,), (1,), torch.int32)
        args[AT.summary] = route.address + 4 * route.summary
        args[AT.summary_out] = memory.data_ptr()
        counts = alias(memory, (experts,), (1,), 1)
        if routing.offsets is not None:
            offsets = alias(memory, (experts + 1,), (1,), 1 + experts)
        again = _LazyRouting(spec, routing.tokens, routing.rows, counts, offsets, route)
        again.host_counts = routing.host_counts
        return again

    def _allocate(
        self, routing: Routing, slab_rows: int, tables: bool, args: list[int], empty: Empty
    ) -> DispatchResult:
        args[AT.rows], args[AT.slab_rows] = routing.rows, slab_rows
        outputs = self._outputs
        if outputs.rows != slab_rows:
            outputs = self._outputs = self._output_spec.outputs(slab_rows)
        x = scales = weights = None
        if outputs.x is not None:
            x = empty(*outputs.x)
            args[AT.out] = x.data_ptr()
        if outputs.scales is not None:
            strides = outputs.scales[1]
            scales = outputs.new_scales(empty)
            args[AT.scales_out] = scales.data_ptr()
            args[AT.out_slab_stride] = strides[0] if len(strides) == 3 else 0
            args[AT.out_row_stride], args[AT.out_column_stride] = strides[-2], strides[-1]
        if outputs.weights is not None:
            weights = empty(*outputs.weights)
            args[AT.weights_out] = weights.data_ptr()
        if outputs.topk_ids is not None and tables:
            routing.topk_ids = topk_ids = empty(*outputs.topk_ids)
            args[AT.topk_ids] = topk_ids.data_ptr()
        return routing, x, scales, weights, None

    def _stay_in_step(self, lane: int | None, args: list[int]) -> None:
        """Takes the turn of a call that found no memory, so that no peer is left waiting."""
        runtime = self._runtime
        if not args[AT.prestaged]:  # No count has been launched.
            runtime.send_refusal(lane, args[AT.call_id])
        elif args[AT.route]:
            # The count has promised this rank's rows. It sends them, and takes none.
            args[AT.rows] = args[AT.out] = args[AT.scales_out] = args[AT.topk_ids] = 0
            self._kernels[None](runtime.normal.stream, tuple(args))
            runtime.synchronize()  # The caller will free the inputs.


class CudaCombine(_CudaCall):
    def __init__(self, context: Context, runtime: Runtime, gpu: Gpu, call: CombineCall) -> None:
        shape, layout = context.plan.shape, call.routing.spec.layout
        if call.fp8:
            wire = WireFormat.of_fp8_sums(shape)
        else:
            wire = WireFormat.of(shape, rows=call.y is not None, weights=call.values is not None)
        args = KernelArgs(
            phases=abi.WHOLE_CALL,
            warp_map=runtime.combine_warp_map,
            layout=abi.LAYOUTS[layout],
            pitch=wire.pitch,
            metadata_pitch=wire.metadata_pitch,
        )
        if call.weights is None and call.slot_weights is not None:
            args.phases |= abi.WEIGH
        if call.sum_slots:
            args.phases |= abi.SUM_SLOTS
        super().__init__(context, runtime, gpu, args, call.fp8)
        self._kernels = runtime.launchers("combine", call.fp8, call.turn.lane)
        # Where the ranks cast their sums, no reader takes a row as it lies.
        self._in_place = not call.fp8 or context.plan.has_forwarders(call.turn.lane is not None)
        self._hidden, self._top_k, self._dtype = shape.hidden, shape.top_k, context.dtype
        self._buffers, self._item_bytes = runtime.buffers.by_address["combine"], shape.item_bytes

    def run(
        self,
        signature: int,
        lane: int | None,
        started: bool,
        routing: Routing,
        y: Tensor | None,
        weights: Tensor | None,
        values: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
        slot_weights: Tensor | None,
    ) -> CombineResult:
        gpu, queue, args = self._gpu, self._queues[lane], self._template.copy()
        tokens, route = routing.tokens, routing.state
        assert isinstance(route, Route)
        args[AT.signature], args[AT.call_id] = signature, next(self._report.call_ids)
        args[AT.tokens], args[AT.run_tokens] = tokens, -(-tokens // queue.channels)
        args[AT.route], args[AT.entries] = route.address, route.entries
        buffer = returned = copy_to = None
        try:
            if y is not None:
                args[AT.x] = address = y.data_ptr()
                args[AT.x_stride] = stride = y.stride()[-2] * self._item_bytes
                if (address | stride) % self._alignment:
                    y = self._aligned(y, args)
                # A zero-copy call waits for its readers, which a started low-latency one must not.
                elif (buffer := self._buffers.get(address)) and (queue.normal or not started):
                    args[AT.zero_copy] = buffer.number * self._in_place
                if out is None or out.data_ptr() % self._alignment:
                    copy_to, hidden = out, self._hidden
                    out = gpu.allocator()((tokens, hidden), (hidden, 1), self._dtype)
                args[AT.out] = out.data_ptr()
            if values is not None:
                returned = values.new_empty(tokens, self._top_k)
                args[AT.values], args[AT.weights_out] = values.data_ptr(), returned.data_ptr()
            if bias is not None:
                bias = _copy(bias) if bias.data_ptr() % self._alignment else bias
                args[AT.bias] = bias.data_ptr()
        except torch.OutOfMemoryError:
            self._runtime.send_refusal(lane, args[AT.call_id])
            raise
        if (weights := slot_weights if weights is None else weights) is not None:
            args[AT.weights] = weights.data_ptr()
        if self._report.aborted:
            raise self._runtime.failure()
        caller, finish = gpu.current(), None
        if started or caller != queue.stream:
            queue.enter(caller, started)
        if caller != route.stream:
            gpu.share(route.memory, caller)
        if started:
            used = (y, weights, values, bias, route.memory, out, returned)
            finish = queue.start(self._kernels[lane], args, buffer, used, caller)
        else:
            self._kernels[lane](queue.stream, tuple(args))
            if buffer:
                buffer.read_on(queue.stream)
        if copy_to is None or out is None:
            return out, returned, finish
        return copy_to, returned, _copy_when_finished(out, copy_to, finish)


class _LazyRouting(Routing):
    """Few callers read `rows_needed`, so it is made on first use."""

    __slots__ = ("_needed",)
    _needed: Tensor | None

    def __init__(
        self,
        spec: RouteSpec,
        tokens: int,
        rows: int,
        counts: Tensor,
        offsets: Tensor | None,
        route: Route,
    ) -> None:
        self.spec, self.tokens, self.rows = spec, tokens, rows
        self.counts, self.offsets, self.state = counts, offsets, route
        self.host_counts = self.topk_ids = self._needed = None

    @property
    def rows_needed(self) -> Tensor:
        if self._needed is None:
            assert isinstance(self.state, Route)
            self._needed = self.state.memory[self.state.summary]
        return self._needed

    @rows_needed.setter
    def rows_needed(self, needed: Tensor | None) -> None:
        self._needed = needed


def _copy(rows: Tensor) -> Tensor:
    rows = rows.detach().view(torch.uint8) if rows.itemsize == 1 else rows.detach()
    return rows.clone(memory_format=torch.contiguous_format)


def _as_words(scales: Tensor) -> Tensor:
    """Scales of a byte each as int32, with zeros after a row's last. A view, where that can be."""
    scales, padding = scales.detach().view(torch.uint8), -scales.shape[1] % 4
    if padding or scales.stride(1) != 1 or (scales.data_ptr() | scales.stride(0)) % 4:
        scales = _copy(pad(scales, (0, padding)))
    return scales.view(torch.int32)


def _copy_when_finished(sums: Tensor, out: Tensor, finish: Finish | None) -> Finish | None:
    """For an `out` that the kernels cannot write where it lies."""
    if finish is None:
        out.detach().copy_(sums)
        return None

    def finish_and_copy() -> None:
        finish()
        out.detach().copy_(sums)

    return finish_and_copy
