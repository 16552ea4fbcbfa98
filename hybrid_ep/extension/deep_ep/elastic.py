"""DeepEP's `ElasticBuffer`, and its later name `EPBuffer`."""

# Otherwise every call would evaluate the annotations of its inner functions.
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid_ep.errors import CapacityError, InputError
from hybrid_ep.executor import Dispatched
from hybrid_ep.executor.setup import checked_timeout
from hybrid_ep.extension.deep_ep.elastic_handle import EPHandle, worst_rows
from hybrid_ep.extension.deep_ep.entry import (
    Need,
    PoolEntry,
    Rows,
    joined,
    kind_of,
    matrix,
    one_bias,
    split,
)
from hybrid_ep.extension.deep_ep.events import CommStream, EventHandle, EventOverlap, Previous
from hybrid_ep.extension.deep_ep.internals import combine_with_values
from hybrid_ep.extension.deep_ep.pool import ExecutorPool, Send
from hybrid_ep.extension.deep_ep.redundancy import Redundancy, reserve
from hybrid_ep.extension.deep_ep.widths import narrow, received_width, widened

_USUAL_SMS = 16
Received = tuple[Rows, Tensor | None, Tensor | None, EPHandle]


class _Default(int):
    """DeepEP's default for a timeout, which callers may read. Only their own has an effect."""


_CPU_TIMEOUT, _GPU_TIMEOUT = _Default(300), _Default(100)


class ElasticBuffer:
    """Row order is always repeatable, padding always zero, and each stage sums before its link."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = _CPU_TIMEOUT,
        num_gpu_timeout_secs: int = _GPU_TIMEOUT,
        explicitly_destroy: bool = False,
    ) -> None:
        timeouts = (num_cpu_timeout_secs, num_gpu_timeout_secs)
        given = [checked_timeout(secs, None) for secs in timeouts if type(secs) is not _Default]
        self.runtime = pool = ExecutorPool(group, timeout=min(given, default=None))
        self._comm = CommStream()
        self.group = group
        self.rank_idx, self.num_ranks = pool.peers.rank, pool.peers.size
        self.num_scaleout_ranks, self.num_scaleup_ranks = len(pool.cluster.nodes), len(pool.node)
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.scaleout_rank_idx = pool.cluster.node_of[self.rank_idx]
        self.scaleup_rank_idx = self.rank_idx - pool.node.start
        self.num_bytes = num_bytes or self.get_buffer_size_hint(
            group, num_max_tokens_per_rank, hidden, num_topk
        )
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or _USUAL_SMS
        self.explicitly_destroy = explicitly_destroy

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The bytes of one rank's tokens. Nothing is allocated from it."""
        return num_max_tokens_per_rank * (2 * hidden + 4 * num_topk)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *_: object, **__: object
    ) -> int:
        sms = self.runtime.topology and self.runtime.topology.kernels.sms
        return sms if isinstance(sms, int) else _USUAL_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Callers only hand this back as `num_qps`, which the backend chooses for itself."""
        return min(num_sms, self.num_allocated_qps)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    get_logical_domain_size = get_physical_domain_size

    def get_comm_stream(self) -> Any:
        return self._comm.stream

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Always waits on the host, for every rank's device."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.runtime.host_all_reduce.start([0])()

    def destroy(self) -> None:
        self.runtime.close()

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """The rows, their local ids unless expanded, their weights, a handle and an event."""
        most = num_max_tokens_per_rank or self.num_max_tokens_per_rank
        totals, waits = cumulative_local_expert_recv_stats, do_cpu_sync in (None, True)
        scale_layout = "column_major" if use_tma_aligned_col_major_sf else "row_major"

        def send(entry: PoolEntry, **routing: Any) -> Dispatched:
            rows, scales = split(x)
            got = entry.ep.dispatch(
                rows, topk_weights=topk_weights, scales=scales, scale_layout=scale_layout, **routing
            )
            if totals is not None:
                totals.add_(got.counts)
            return got

        def send_new(entry: PoolEntry) -> Received:
            assert topk_idx is not None
            if most and len(topk_idx) > most:
                raise CapacityError(
                    f"x has {len(topk_idx)} tokens, and num_max_tokens_per_rank is {most}"
                )
            align = expert_alignment or 1
            got = send(entry, topk_ids=topk_idx, **_form(entry, do_expand, align, most, waits))
            ids = topk_idx.clone() if do_handle_copy else topk_idx
            width = entry.top_k
            if not do_expand and ids.shape[1] != width:
                width = received_width(got, ids.shape[1])
            layout = (got.counts, got.host_counts, got.offsets, len(got.x), width)
            return _received(got, EPHandle(entry, got.handle, do_expand, align, most, ids, *layout))

        def prepare() -> tuple[Need, Send[Received]]:
            tokens, top_k = matrix("topk_idx", topk_idx).shape
            kind = kind_of(split(x)[0], num_experts, self.num_ranks)
            if not (most or waits):
                raise InputError("do_cpu_sync=False needs num_max_tokens_per_rank")
            capacity = max(most, self.num_max_tokens_per_rank) or tokens
            return Need(kind, capacity, tokens, top_k, num_sms), send_new

        def send_again(entry: PoolEntry) -> Received:
            assert handle is not None
            _check_repeat(handle, topk_idx, expert_alignment)
            if do_expand == handle.do_expand:
                return _received(send(entry, handle=handle.handle), handle)
            sizes = (handle.expert_alignment, handle.num_max_tokens_per_rank)
            form = _form(entry, do_expand, *sizes, handle._host_counts is not None)
            return _received(send(entry, topk_ids=handle.topk_idx, **form), handle)

        def call() -> Received:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            if handle is not None:
                return self.runtime.check_handle(handle, EPHandle).entry.run(send_again)
            if waits:
                return self.runtime.undeclared(prepare, waits=True)
            return self.runtime.declared(prepare)

        inputs = (x, topk_idx, topk_weights, totals)
        result, event = self._comm.run(call, inputs, previous_event, async_with_compute_stream)
        if handle is None:
            result[3].arrives_at(event.event)
        return *result, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """The unweighted sums, `topk_weights` back at their sources, and an event."""
        checked = self.runtime.check_handle(handle, EPHandle)

        def send(entry: PoolEntry) -> tuple[Tensor, Tensor | None]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            values = topk_weights
            if checked._width != entry.top_k:
                values = widened(values, checked._width, entry.top_k)
            return combine_with_values(entry.ep, x, checked.handle, values, one_bias(bias))

        result, event = self._comm.run(
            lambda: checked.entry.run(send),
            (x, topk_weights, bias),
            previous_event,
            async_with_compute_stream,
        )
        return *result, event


class EPBuffer(ElasticBuffer):
    """Arguments after the few that both names share are taken by keyword only."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        *,
        lb_allocation_plan_or_num_bytes: object = 0,
        **settings: Any,
    ) -> None:
        storage = reserve(lb_allocation_plan_or_num_bytes)
        super().__init__(group, num_bytes, **settings)
        self.num_lb_bytes = 0 if storage is None else len(storage)
        self.runtime.lb_storage = storage
        self._redundancy = Redundancy(self.runtime)

    def destroy(self) -> None:
        self._redundancy.close()
        super().destroy()

    def dispatch(  # type: ignore[override]
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        defer_epilogue: bool = False,
        **options: Any,
    ) -> Any:
        """With `defer_epilogue`, only the event. Waiting for it gives the other four values."""
        if defer_epilogue and not options.get("async_with_compute_stream"):
            raise InputError("defer_epilogue=True needs async_with_compute_stream=True")
        result = super().dispatch(x, topk_idx, topk_weights, **options)
        return _Deferred(result[4].event, result[:4]) if defer_epilogue else result

    def lb_get_theoretical_num_sms(self) -> int:
        return self.get_theoretical_num_sms(0, 0)

    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Sequence[Tensor] | Tensor,
        expert_weights: Sequence[Tensor] | Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Previous = None,
    ) -> EventOverlap:
        """Copies the bytes of the node's experts into the slots that the mapping names."""
        tensors = (redundant_expert_weights, expert_weights, redundancy_mapping)
        return self._move(self._redundancy.prefetch, tensors, num_sms, previous_event)

    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Previous = None,
    ) -> EventOverlap:
        """Adds the slots' float32 gradients to their owners', in a fixed order."""
        tensors = (redundant_expert_grads, expert_grads, redundancy_mapping)
        return self._move(self._redundancy.reduce, tensors, num_sms, previous_event)

    def _move(
        self, move: Callable[..., None], tensors: tuple[Any, ...], sms: int, previous: Previous
    ) -> EventOverlap:
        held = tuple(tuple(given) if isinstance(given, list) else given for given in tensors)
        return self._comm.run(lambda: move(*held, sms), held, previous, True)[1]


class _Deferred(EventOverlap):
    def __init__(self, event: EventHandle | None, received: Received) -> None:
        super().__init__(event)
        self._received = received

    def current_stream_wait(self, release_handle: bool = False) -> Received:
        super().current_stream_wait(release_handle)
        return self._received


def _form(entry: PoolEntry, expand: bool, align: int, tokens: int, waits: bool) -> dict[str, Any]:
    rows = None if waits else worst_rows(entry.ep, tokens, expand, align)
    if expand:
        return {"layout": "grouped", "align": align, "max_rows": rows}
    return {"layout": "plain", "max_rows": rows}


def _received(got: Dispatched, handle: EPHandle) -> Received:
    if handle._width != handle.entry.top_k:
        narrow(got, handle._width)
    return joined(got.x, got.scales), got.topk_ids, got.weights, handle


def _check_repeat(handle: EPHandle, ids: Tensor | None, align: int | None) -> None:
    if ids is not None:
        raise InputError("handle repeats a routing: leave out topk_idx")
    if align not in (None, handle.expert_alignment):
        raise InputError(
            f"expert_alignment={align} contradicts the handle's {handle.expert_alignment}"
        )
