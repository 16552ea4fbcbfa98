"""The low-latency mode of DeepEP's `Buffer`."""

# Otherwise every call would evaluate the annotations of its inner functions.
from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid_ep.errors import CapacityError, ConfigError, InputError
from hybrid_ep.extension.deep_ep import internals
from hybrid_ep.extension.deep_ep.config import unsupported
from hybrid_ep.extension.deep_ep.entry import Kind, Need, PoolEntry, Rows, joined, kind_of, matrix
from hybrid_ep.extension.deep_ep.events import CommStream, EventOverlap
from hybrid_ep.extension.deep_ep.handles import LowLatencyHandle
from hybrid_ep.extension.deep_ep.masks import Masks
from hybrid_ep.extension.deep_ep.pool import ExecutorPool, Send
from hybrid_ep.runtime.capture import capturing
from hybrid_ep.runtime.tensors import is_plain

Hook = Callable[[], None] | None

_NO_COSTS = "waits are not timed for each call, so leave it out"
_NO_OVERLAP = "a combine starts when its rows are whole, so turn single-batch overlap off"

_ANY_TOP_K = 16
"""The slots of an executor that is built before any ids have been seen."""


class _Hint(NamedTuple):
    nbytes: int
    tokens: int
    hidden: int
    experts: int


# By number of ranks, the latest shape that a caller asked the size of. No constructor is told it.
_HINTS: dict[int, _Hint] = {}


class LowLatencyMode:
    runtime: ExecutorPool
    group_size: int
    _comm: CommStream

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes of one call's worst case. The next buffer that large expects this shape."""
        tokens = num_max_dispatch_tokens_per_rank
        nbytes = 2 * tokens * hidden * num_ranks
        _HINTS[num_ranks] = _Hint(nbytes, tokens, hidden, num_experts)
        return nbytes

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        topk_weights: Tensor | None = None,
        x_global_scale: Tensor | None = None,
        use_nvfp4: bool = False,
        use_ue8m0_for_sf: bool = False,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """A slab of rows for each local expert, their counts, a handle, an event and a hook."""
        totals, most = cumulative_local_expert_recv_stats, num_max_dispatch_tokens_per_rank
        options: dict[str, Any] = {"layout": "batched", "low_latency": True}
        if use_fp8:
            options |= {
                "quantize": "fp8",
                "scale_layout": "column_major",
                "scale_dtype": "ue8m0" if use_ue8m0 else torch.float32,
                "round_scale": bool(round_scale),
            }
        pair = _nvfp4_views if use_nvfp4 else joined

        def whole(entry: PoolEntry) -> tuple[Rows, Tensor, LowLatencyHandle, Hook]:
            if most != entry.capacity:
                options["max_rows"] = self._slab_rows(x, most)
            got = entry.ep.dispatch(x, topk_idx, **options)
            if totals is not None:
                totals.add_(got.counts)
            handle = LowLatencyHandle(entry, got.handle, most, topk_idx, _writes(topk_idx))
            return pair(got.x, got.scales), got.counts, handle, None

        def first_half(entry: PoolEntry) -> tuple[Rows, Tensor, LowLatencyHandle, Hook]:
            if most != entry.capacity:
                options["max_rows"] = self._slab_rows(x, most)
            pending, early = internals.start_dispatch(entry.ep, x, topk_idx, **options)
            handle = LowLatencyHandle(entry, pending, most, topk_idx, _writes(topk_idx))

            def hook() -> None:
                got = pending.wait()
                if totals is not None and handle.source is pending:
                    totals.add_(got.counts)
                handle.source = got.handle

            return pair(early.x, early.scales), early.routing.counts, handle, hook

        def prepare() -> tuple[Need, Send[tuple[Rows, Tensor, LowLatencyHandle, Hook]]]:
            if use_nvfp4:
                if use_fp8:
                    raise InputError("use_nvfp4=True needs use_fp8=False: rows have one format")
                scale = _global_scale(x_global_scale)
                options.update(quantize="nvfp4", scale_layout="swizzled", global_scale=scale)
            if not (
                use_ue8m0_for_sf is False and topk_weights is dispatch_wait_recv_cost_stats is None
            ):
                _reject("NVFP4's scales are E4M3", use_ue8m0_for_sf=use_ue8m0_for_sf)
                _reject("give them to low_latency_combine only", topk_weights=topk_weights)
                _reject(_NO_COSTS, dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
            _check_one_way(async_finish, return_recv_hook)
            if not most > 0:
                raise InputError(f"num_max_dispatch_tokens_per_rank={most} must be positive")
            tokens, top_k = matrix("topk_idx", topk_idx).shape
            need = Need(kind_of(x, num_experts, self.group_size, True), most, tokens, top_k, None)
            return need, first_half if return_recv_hook else whole

        (rows, counts, handle, hook), event = self._comm.run(
            lambda: self.runtime.declared(prepare, True, return_recv_hook),
            (x, topk_idx, totals),
            None,
            async_finish,
        )
        if async_finish:
            handle.arrival = event.event
        return rows, counts, handle, event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 0,
        threshold: int = 0,
        num_sms: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """The weighted sums, an event and a hook. The keywords after `overlap` only serve it."""
        handle = self.runtime.check_handle(handle, LowLatencyHandle, True, return_recv_hook)

        def send(entry: PoolEntry) -> tuple[Tensor, Hook]:
            if not (use_logfmt is overlap is False and combine_wait_recv_cost_stats is None):
                _reject("it is lossy, and sums always travel in full", use_logfmt=use_logfmt)
                _reject(_NO_OVERLAP, overlap=overlap)
                _reject(_NO_COSTS, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
            _check_one_way(async_finish, return_recv_hook)
            ep, rows = entry.ep, _zero_copy_rows(x, handle) if zero_copy else x
            weights = matrix("topk_weights", topk_weights)
            if not _same_ids(matrix("topk_idx", topk_idx), handle):
                weights = weights.masked_fill(topk_idx < 0, 0)
            handle.buffer = None
            if not return_recv_hook:
                return ep.combine(rows, handle.handle, topk_weights=weights, out=out), None
            sums = rows.new_empty((weights.shape[0], ep.hidden)) if out is None else out
            if entry.blocks:
                return sums, _combine_later(handle, rows.clone(), weights.clone(), sums)
            pending = ep.start_combine(rows, handle.handle, topk_weights=weights, out=sums)

            def hook() -> None:
                pending.wait()

            return sums, hook

        (sums, hook), event = self._comm.run(
            lambda: handle.entry.run(send, return_recv_hook),
            (x, topk_idx, topk_weights, out),
            None,
            async_finish,
        )
        return sums, event, hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """Fill it, and then combine with `zero_copy=True`."""
        handle = self.runtime.check_handle(handle, LowLatencyHandle, low_latency=None)
        routing = handle.handle
        # An inference tensor would not count the writes to it.
        with torch.inference_mode(False):
            handle.buffer = buffer = handle.entry.ep.combine_buffer(routing)
        handle.fetched_at = buffer._version
        return buffer

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share no memory, and no flag is ever cleared, so nothing is due."""

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Every rank that is to take part must call it."""
        self._masks("low_latency_update_mask_buffer").update(rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills in 1 for each masked rank, in stream order. The host waits only after a fault."""
        self._masks("low_latency_query_mask_buffer").query(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Every rank must call it. One that does not is masked."""
        self._masks("low_latency_clean_mask_buffer").set(frozenset())

    def _prebuild(self, nbytes: int) -> None:
        """Collective. Makes ready for a CUDA graph that no eager call precedes."""
        hint, device, need = _HINTS.pop(self.group_size, None), _graph_device(), None
        if device and hint and 0 < hint.nbytes <= nbytes and hint.experts % self.group_size == 0:
            kind = Kind(hint.hidden, hint.experts, True, torch.bfloat16, device)
            need = Need(kind, hint.tokens, 0, _ANY_TOP_K, None)
        if entry := self.runtime.prebuild(need):
            ep = entry.ep  # Its first call copies tables to the device.
            x = torch.empty(0, ep.hidden, dtype=ep.dtype, device=ep.device)
            ids = torch.empty(0, ep.top_k, dtype=torch.int64, device=ep.device)
            ep.dispatch(x, ids, layout="plain", low_latency=True)

    def _slab_rows(self, x: Tensor, most: int) -> int:
        """For a call that declares fewer tokens than its executor has room for."""
        if len(x) > most:
            raise CapacityError(
                f"x has {len(x)} tokens, and num_max_dispatch_tokens_per_rank is {most}"
            )
        return self.group_size * most

    def _masks(self, call: str) -> Masks:
        if self.runtime.masks is None:
            raise ConfigError(f"{call} needs a Buffer that was constructed with enable_shrink=True")
        if capturing():
            raise InputError(f"{call} may wait on the host, which a CUDA graph cannot capture")
        return self.runtime.masks


def _reject(reason: str, **options: object) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise unsupported(name, reason)


def _global_scale(inverse: object) -> Tensor:
    """Servers give one for each expert, all equal. If they are not, dispatch refuses the NaN."""
    if not isinstance(inverse, Tensor) or inverse.dtype != torch.float32 or not inverse.numel():
        raise InputError(
            "use_nvfp4=True needs x_global_scale, a float32 tensor of 6 * 448 / amax, "
            f"and it is {inverse!r}"
        )
    if inverse.numel() == 1:
        return inverse.reciprocal()
    least, most = inverse.aminmax()
    return least.reciprocal().masked_fill_(least != most, torch.nan)


def _nvfp4_views(rows: Tensor | None, scales: Tensor | None) -> Rows:
    """`[M, H / 2, L]` bytes, and scales of `[32, 4, M / 128, 4, H / 64, L]`, rounded up."""
    assert rows is not None and scales is not None
    experts, height, width = scales.shape
    tiles = scales.view(experts, height // 128, width // 4, 32, 4, 4)
    return rows.view(torch.uint8).permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)


def _check_one_way(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise InputError("give async_finish or return_recv_hook, not both")


def _graph_device() -> torch.device | None:
    """The GPU on which the caller may capture, if it has chosen one."""
    if not torch.cuda.is_initialized():
        return None
    return torch.device("cuda", torch.cuda.current_device())


def _writes(ids: Tensor) -> int:
    return 0 if ids.is_inference() else ids._version


def _same_ids(ids: Tensor, handle: LowLatencyHandle) -> bool:
    """Whether they are the dispatch's own, with no slot set to -1 since."""
    sent = handle.ids
    same_view = ids is sent or (
        is_plain(ids) and (ids.data_ptr(), ids.stride()) == (sent.data_ptr(), sent.stride())
    )
    return same_view and _writes(sent) == handle.ids_version


def _combine_later(handle: LowLatencyHandle, rows: Tensor, weights: Tensor, out: Tensor) -> Hook:
    """Where even a started call waits for every rank, the hook makes the whole call."""
    due = [(rows, weights)]

    def send(entry: PoolEntry) -> None:
        rows, weights = due.pop()
        entry.ep.combine(rows, handle.handle, topk_weights=weights, out=out)

    return lambda: handle.entry.run(send) if due else None


def _zero_copy_rows(x: Tensor, handle: LowLatencyHandle) -> Tensor:
    """DeepEP's callers may pass any tensor beside the flag, once they have filled the buffer."""
    buffer = handle.buffer
    if buffer is not None and x.data_ptr() == buffer.data_ptr():
        return x
    if buffer is not None and buffer._version != handle.fetched_at:
        return buffer
    raise InputError(
        "zero_copy=True, but x is not this handle's buffer: fetch one for each combine with "
        "get_next_low_latency_combine_buffer(handle), fill it, and pass it as x"
    )
