"""The public interface. docs/api.md is its manual."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import disable, is_compiling
from torch.distributed.device_mesh import DeviceMesh

from hybrid_ep.backend import select_backend
from hybrid_ep.backend.fault.masking import Masking
from hybrid_ep.errors import ConfigError, InputError
from hybrid_ep.executor import compile
from hybrid_ep.executor.calls import Calls
from hybrid_ep.executor.companion import Companion
from hybrid_ep.executor.handle import Dispatched, Handle, Pending
from hybrid_ep.executor.recorder import Recorder
from hybrid_ep.executor.setup import Arguments, agree
from hybrid_ep.executor.side import SideStream
from hybrid_ep.executor.validate import DispatchArgs
from hybrid_ep.executor.waves import Waves, start_waves
from hybrid_ep.plan import Plan
from hybrid_ep.plan.limits import mask_of
from hybrid_ep.runtime.bootstrap import Bootstrap
from hybrid_ep.runtime.torch_compat import outside_graph
from hybrid_ep.topology import Topology


class Executor:
    """Sends tokens to the ranks that hold their experts, and sums the answers at their source.

    One executor serves all layers. Construction and every call are collective: all ranks make the
    same calls in the same order, with the same options. Only the number of tokens may differ.

    Args:
        group: Any `torch.distributed` group, a one-dimensional mesh, or None for the default one.
        topology: A `Topology`, the path or name of its file, or None to detect it.
        hidden: Channels in a row.
        num_experts: Experts over all ranks.
        top_k: The most experts that a token may choose.
        max_tokens: The most tokens that a rank may bring to a call.
        dtype: Of the rows: bfloat16, float16 or float32.
        device: By default the current GPU, or the CPU where there is none.
        placement: The rank of each expert. By default they are dealt out in order.
        decode_tokens: The most tokens that a rank may bring to a low-latency call.
        in_flight: How many started calls, and zero-copy buffers of each kind, may be alive.
        buffer_rows: Rows of a `combine_buffer`. By default twice the balanced load.
        sms: Overrides the topology's number of SMs.
        timeout: Overrides the topology's bound on every wait, in seconds.
        masking: Masks a rank that dies or stalls, so that the others can carry on. See `set_mask`.
        intermediate: The width of `hybrid_ep.nn`'s experts, if it is to serve them. The planner
            then chooses `sms` for the whole layer, unless that or the topology names a number.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | DeviceMesh | Bootstrap | None = None,
        topology: Topology | str | os.PathLike[str] | None = None,
        *,
        hidden: int,
        num_experts: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        placement: Sequence[int] | Tensor | None = None,
        decode_tokens: int = 0,
        in_flight: int = 1,
        buffer_rows: int | None = None,
        sms: int | None = None,
        timeout: float | None = None,
        masking: bool = False,
        intermediate: int | None = None,
    ) -> None:
        sizes: dict[str, object] = {
            "hidden": hidden,
            "num_experts": num_experts,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "decode_tokens": decode_tokens,
            "in_flight": in_flight,
        }
        arguments = Arguments(
            *(topology, sizes, dtype, device, placement, buffer_rows),
            *(sms, timeout, masking, intermediate),
        )
        self._setup = setup = agree(group, arguments)
        self._context = context = setup.context
        self._given_topology = None if topology is None else setup.topology
        self._companion = Companion()
        self._side: SideStream | None = None
        backend_type = select_backend(setup.topology.backend, context)
        self._masking = Masking(context, backend_type) if masking else None
        self._backend = self._masking or backend_type(context)
        self._calls = Calls(self._backend, context, setup.placement)
        if self._masking:
            # Weakly, since the backend outlives a dropped executor until it has been freed.
            self._masking.on_change = weakref.WeakMethod(self._calls.abandon)
        self._name = compile.register(self._calls, context, setup.placement)

    def dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        routing_map: Tensor | None = None,
        handle: Handle | None = None,
        layout: str | None = None,
        align: int | None = None,
        max_rows: int | None = None,
        overflow: str | None = None,
        low_latency: bool | None = None,
        placement: Sequence[int] | Tensor | None = None,
        scales: Tensor | None = None,
        quantize: str | None = None,
        scale_layout: str = "row_major",
        scale_dtype: torch.dtype | str = torch.float32,
        round_scale: bool = False,
        grad_proxy: Tensor | None = None,
        global_scale: Tensor | float | None = None,
    ) -> Dispatched:
        """Sends each row of `x` to its experts, and returns the rows that reach this rank.

        Args:
            x: `[T, hidden]`.
            topk_ids: `[T, at most top_k]` integers. -1 means no expert.
            topk_weights: Shaped like the ids, or like the map. They travel with the rows.
            routing_map: A boolean `[T, num_experts]`, in place of ids.
            handle: Repeats an earlier routing, with its layout and size, in place of ids.
            layout: "grouped" (the default), "plain" or "batched".
            align: Pads each expert's grouped rows to a multiple of this.
            max_rows: Fixes the output's rows, so that the host does not wait.
            overflow: "raise" (the default) or "drop", for rows past `max_rows`.
            low_latency: Uses the low-latency protocol, for up to `decode_tokens` tokens.
            placement: Overrides the executor's, for this routing.
            scales: Those of an `x` that is already cast. Their dtype tells the format.
            quantize: "fp8", "mxfp8" or "nvfp4" casts the rows on their way.
            scale_layout: Of the output's scales: "row_major", "column_major" or "swizzled".
            scale_dtype: Of FP8's scales in the output: torch.float32 or "ue8m0".
            round_scale: Makes the scales of a cast to FP8 powers of two.
            grad_proxy: With `scales`, the `[T, hidden]` tensor that takes the rows' gradient.
            global_scale: NVFP4's, the same on all ranks: a value is code * scale * global_scale.
        """
        args = DispatchArgs(
            x,
            topk_ids,
            topk_weights,
            routing_map,
            handle,
            layout,
            align,
            max_rows,
            overflow,
            low_latency,
            placement,
            scales,
            quantize,
            scale_layout,
            scale_dtype,
            round_scale,
            grad_proxy,
            global_scale,
        )
        if is_compiling():
            return compile.dispatch(self._calls, self._name, args)
        return self._calls.dispatch(False, args)

    def combine(
        self,
        y: Tensor,
        handle: Handle,
        *,
        weights: Tensor | None = None,
        topk_weights: Tensor | None = None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        quantize: str | None = None,
    ) -> Tensor:
        """Returns `[T, hidden]`: the sum of each token's rows in `y`, or zeros if it has none.

        Args:
            y: Shaped like the dispatch's `x`, in the executor's dtype.
            handle: The dispatch's.
            weights: One for each row of `y`.
            topk_weights: In place of `weights`, the sender's own, shaped as for its dispatch.
            bias: `[T, hidden]`, added to the sums.
            out: `[T, hidden]`, filled and returned.
            quantize: "fp8" sends the partial sums to their source as FP8 with block scales.
        """
        if is_compiling():
            options = (weights, topk_weights, bias, out, quantize)
            return compile.combine(self._calls, self._name, y, handle, *options)
        return self._calls.combine(False, y, handle, weights, topk_weights, bias, out, quantize)

    def start_dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        **options: Any,
    ) -> Pending[Dispatched]:
        """Like `dispatch`, but returns with the transfer running. Leave the inputs unchanged."""
        args = DispatchArgs(x, topk_ids, topk_weights, **options)
        start = self._calls.dispatch
        return (disable(start) if is_compiling() else start)(True, args)

    def start_combine(self, y: Tensor, handle: Handle, **options: Any) -> Pending[Tensor]:
        """Like `combine`, but returns with the transfer running. Leave the inputs unchanged."""
        start = self._calls.combine
        return (disable(start) if is_compiling() else start)(True, y, handle, **options)

    def start_waves(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        waves: int = 3,
        **options: Any,
    ) -> Waves:
        """Starts a dispatch and its combine in 1 to 4 `waves` of tokens, beside the caller's GEMMs.

        The other arguments are those of `dispatch`. Leave the inputs unchanged until `wait`.
        """
        args = DispatchArgs(x, topk_ids, topk_weights, **options)
        return outside_graph(start_waves, self, args, waves)

    def combine_weights(self, w: Tensor, handle: Handle) -> Tensor:
        """Returns a value for each dispatched weight to its source, shaped as that was sent."""
        if is_compiling():
            return compile.combine_weights(self._calls, self._name, w, handle)
        return self._calls.combine_weights(w, handle)

    def combine_buffer(self, handle: Handle) -> Tensor:
        """A tensor shaped like the dispatch's `x`, which the handle's combine reads in place."""
        return outside_graph(self._calls.combine_buffer, handle)

    def dispatch_buffer(self, num_tokens: int) -> Tensor:
        """A `[num_tokens, hidden]` tensor, which one dispatch reads in place."""
        return outside_graph(self._calls.dispatch_buffer, num_tokens)

    def check(self) -> None:
        """Waits for all calls so far, and raises the first fault that they found."""
        try:
            self._calls.sequencer.check()
        finally:
            self._companion.check()

    def set_mask(self, ranks: Iterable[int] = ()) -> None:
        """Masks `ranks`, and takes all others back. Every rank that is to take part must call it.

        A masked rank's tokens and experts are left out of all calls. Started calls, handles and
        zero-copy buffers from before are void. It needs `masking=True`.
        """
        self._calls.sequencer.require_open()
        if self._masking is None:
            raise ConfigError("set_mask needs an executor that was constructed with masking=True")
        if self._calls.sequencer.capturing():
            raise InputError("set_mask waits on the host, which a CUDA graph cannot capture")
        self._masking.set_mask(mask_of(ranks, self.ranks))

    def stats(self) -> dict[str, Any]:
        """What the transport has moved to this rank since construction."""
        self._calls.sequencer.require_open()
        return self._companion.add_stats(self._backend.stats())

    @contextmanager
    def record_routing(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Saves the ids of the block's dispatches, on all ranks, to an .npz file on rank 0."""
        self._calls.sequencer.require_open()
        if self._calls.recorder is not None:
            raise InputError("record_routing is already running on this executor")
        if self.masked_ranks:
            raise InputError(f"record_routing needs every rank, and {self.masked_ranks} are masked")
        recorder = self._calls.recorder = Recorder(self._context.peers, self.plan.shape)
        try:
            yield
        finally:
            self._calls.recorder = None
        recorder.write(path)

    def close(self) -> None:
        """Frees everything, in bounded time, even if peers are gone. May be repeated."""
        self._companion.close()
        self._calls.sequencer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model share its executor, as they share its process group."""
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Executor belongs to its process and cannot be pickled, nor can a module that holds "
            "one: save the module's state_dict(), and construct a new executor where you load it"
        )

    def __repr__(self) -> str:
        return f"<Executor on {self.backend}, rank {self.rank} of {self.ranks}, {self.plan.shape}>"

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    @property
    def topology(self) -> Topology:
        return self._setup.topology

    @property
    def plan(self) -> Plan:
        """For reading by people. Its fields may change between versions."""
        return self._context.plan

    @property
    def memory_bytes(self) -> int:
        """The device memory that the executor holds between calls."""
        own = 0 if self._calls.sequencer.closed else self._backend.memory_bytes()
        return own + self._companion.memory_bytes()

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts, ascending."""
        return list(self._setup.placement.experts[self.rank])

    @property
    def placement(self) -> list[int]:
        """The rank of each expert."""
        return list(self._setup.placement.owners)

    @property
    def rank(self) -> int:
        return self._context.peers.rank

    @property
    def ranks(self) -> int:
        return self._context.peers.size

    @property
    def hidden(self) -> int:
        return self._context.plan.shape.hidden

    @property
    def num_experts(self) -> int:
        return self._context.plan.shape.num_experts

    @property
    def top_k(self) -> int:
        return self._context.plan.shape.top_k

    @property
    def max_tokens(self) -> int:
        return self._context.plan.shape.max_tokens

    @property
    def decode_tokens(self) -> int:
        return self._context.plan.shape.decode_tokens

    @property
    def in_flight(self) -> int:
        return self._context.plan.shape.in_flight

    @property
    def dtype(self) -> torch.dtype:
        return self._context.dtype

    @property
    def device(self) -> torch.device:
        return self._context.device

    @property
    def buffer_rows(self) -> int:
        return self._context.buffer_rows

    @property
    def sms(self) -> int:
        return self._context.plan.sms

    @property
    def timeout(self) -> float:
        return self._context.timeout

    @property
    def masking(self) -> bool:
        return self._masking is not None

    @property
    def intermediate(self) -> int | None:
        return self._setup.intermediate

    @property
    def masked_ranks(self) -> list[int]:
        """Ascending, and the same on all ranks that are not among them."""
        return sorted(self._masking.masked) if self._masking else []
