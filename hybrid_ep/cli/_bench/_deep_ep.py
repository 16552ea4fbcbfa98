"""An installed DeepEP, in whichever of its three lines it has."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from hybrid_ep.cli._bench import _reference as reference
from hybrid_ep.cli._bench._cases import Case
from hybrid_ep.cli._bench._crew import Skip
from hybrid_ep.cli._bench._inputs import Inputs
from hybrid_ep.cli._bench._reference import Trial

Payload = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
_CAST_SUM_TOLERANCE = reference.FP8_TOLERANCE + 2 * reference.SUM_TOLERANCE


@dataclass(frozen=True)
class Setting:
    """What one of its buffers is built from."""

    deep_ep: Any
    case: Case
    inputs: Inputs
    group: dist.ProcessGroup
    sms: int

    def payload(self) -> Payload:
        return self.inputs.fp8_rows(self.inputs.numbers) if self.case.fp8 else self.inputs.x


def installed() -> Any:
    """The real package. Raises `Skip` if there is none, or only this library's own stand-in."""
    if importlib.util.find_spec("deep_ep") is None:
        raise Skip("deep_ep is not installed")
    try:
        deep_ep = importlib.import_module("deep_ep")
    except (ImportError, OSError) as error:
        raise Skip(f"deep_ep cannot be imported: {error}") from None
    classes = [getattr(deep_ep, line.buffer) for line in LINES if hasattr(deep_ep, line.buffer)]
    if any(base.__module__.split(".")[0] == "hybrid_ep" for c in classes for base in c.__mro__):
        raise Skip("the installed deep_ep is hybrid_ep's own drop-in")
    if not classes:
        raise Skip(f"the installed deep_ep has none of {[line.buffer for line in LINES]}")
    return deep_ep


def _split(payload: Payload) -> tuple[torch.Tensor, torch.Tensor | None]:
    return payload if isinstance(payload, tuple) else (payload, None)


def _prefill(
    setting: Setting,
    dispatch: Callable[[], tuple[Payload, Any]],
    combine: Callable[[torch.Tensor, Any], torch.Tensor],
) -> Trial:
    inputs, layout = setting.inputs, setting.case.layout

    def check(result: tuple[Payload, Any]) -> None:
        x, scales = _split(result[0])
        reference.check_rows_in_any_order(inputs, layout, x, scales)

    if setting.case.operation == "dispatch":
        return Trial(dispatch, check)
    payload, handle = dispatch()
    y = _split(payload)[0] * reference.factor(inputs.arrivals(layout)[1])[:, None]
    return Trial(lambda: combine(y, handle), lambda out: reference.check_sums(inputs, layout, out))


@contextlib.contextmanager
def _v1(setting: Setting) -> Iterator[Trial]:
    if setting.case.low_latency:
        with _v1_decode(setting) as trial:
            yield trial
        return
    inputs, kind, x = setting.inputs, setting.deep_ep.Buffer, setting.payload()
    kind.set_num_sms(setting.sms)
    configs = kind.get_dispatch_config(inputs.ranks), kind.get_combine_config(inputs.ranks)
    size = (2 * inputs.work.hidden, inputs.ranks)
    buffer = kind(
        setting.group,
        max(config.get_nvl_buffer_size_hint(*size) for config in configs),
        max(config.get_rdma_buffer_size_hint(*size) for config in configs),
        explicitly_destroy=True,
    )

    def dispatch() -> tuple[Payload, Any]:
        by_rank, by_node, by_expert, in_rank, _ = buffer.get_dispatch_layout(
            inputs.ids, inputs.work.num_experts
        )
        got = buffer.dispatch(
            x,
            num_tokens_per_rank=by_rank,
            num_tokens_per_rdma_rank=by_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=by_expert,
            topk_idx=inputs.ids,
            topk_weights=inputs.weights,
        )
        return got[0], got[4]

    yield _prefill(setting, dispatch, lambda y, handle: buffer.combine(y, handle)[0])
    buffer.destroy()


@contextlib.contextmanager
def _v1_decode(setting: Setting) -> Iterator[Trial]:
    inputs, kind, work = setting.inputs, setting.deep_ep.Buffer, setting.case.work
    zero_copy = setting.case.zero_copy
    size = kind.get_low_latency_rdma_size_hint(
        work.tokens, work.hidden, inputs.ranks, work.num_experts
    )
    buffer = kind(
        setting.group,
        num_rdma_bytes=size,
        low_latency_mode=True,
        num_qps_per_rank=len(inputs.local_experts),
        explicitly_destroy=True,
    )
    factors = reference.factor(torch.tensor(inputs.local_experts, device=inputs.device))
    y = inputs.x.new_zeros(len(factors), inputs.ranks * work.tokens, work.hidden)

    def round_trip(with_experts: bool = False) -> torch.Tensor:
        (x, scales), _, handle, _, _ = buffer.low_latency_dispatch(
            inputs.x, inputs.ids, work.tokens, work.num_experts
        )
        rows = buffer.get_next_low_latency_combine_buffer(handle) if zero_copy else y
        if with_experts:
            rows.copy_(reference.dequantize(x, scales) * factors[:, None, None])
        return buffer.low_latency_combine(
            y, inputs.ids, inputs.weights, handle, zero_copy=zero_copy
        )[0]

    # Its rows land in order of arrival, so only a trip that runs the experts can be checked.
    yield Trial(
        round_trip,
        lambda _: reference.check_sums(
            inputs, "grouped", round_trip(with_experts=True), True, _CAST_SUM_TOLERANCE
        ),
    )
    buffer.destroy()


@contextlib.contextmanager
def _v2(setting: Setting) -> Iterator[Trial]:
    inputs, case, work = setting.inputs, setting.case, setting.case.work
    buffer = setting.deep_ep.ElasticBuffer(
        setting.group,
        num_max_tokens_per_rank=work.tokens,
        hidden=work.hidden,
        num_topk=work.top_k,
        explicitly_destroy=True,
    )
    x = inputs.fp8_rows(inputs.numbers) if case.low_latency else setting.payload()

    def dispatch() -> tuple[Payload, Any]:
        got = buffer.dispatch(
            x,
            topk_idx=inputs.ids,
            topk_weights=inputs.weights,
            num_experts=work.num_experts,
            num_max_tokens_per_rank=work.tokens,
            expert_alignment=1,
            num_sms=setting.sms,
            do_expand=case.layout == "grouped",
            do_cpu_sync=not case.low_latency,
        )
        return got[0], got[3]

    def combine(y: torch.Tensor, handle: Any) -> torch.Tensor:
        return buffer.combine(y, handle, num_sms=setting.sms)[0]

    yield (_v2_decode if case.low_latency else _prefill)(setting, dispatch, combine)
    buffer.destroy()


def _v2_decode(
    setting: Setting,
    dispatch: Callable[[], tuple[Payload, Any]],
    combine: Callable[[torch.Tensor, Any], torch.Tensor],
) -> Trial:
    """It neither casts nor weights, so its time leaves both out."""
    inputs = setting.inputs
    factors = reference.factor(inputs.arrivals("grouped")[1])[:, None]
    y = torch.zeros_like(dispatch()[0][0], dtype=torch.bfloat16)

    def check(_: torch.Tensor) -> None:
        rows, handle = dispatch()
        y[: len(factors)] = rows[0][: len(factors)].bfloat16() * factors
        wanted = inputs.x.to(torch.float8_e4m3fn).float()
        reference.check_layer(inputs, combine(y, handle), wanted, weighted=False)

    return Trial(lambda: combine(y, dispatch()[1]), check)


@contextlib.contextmanager
def _hybrid(setting: Setting) -> Iterator[Trial]:
    inputs, work = setting.inputs, setting.case.work
    buffer = setting.deep_ep.HybridEPBuffer(
        group=setting.group,
        hidden_dim=work.hidden,
        max_num_of_tokens_per_rank=work.tokens,
        num_local_experts=len(inputs.local_experts),
        use_fp8=setting.case.fp8,
        num_sms_dispatch_api=setting.sms,
        num_sms_combine_api=setting.sms,
        enable_custom_allgather=True,
    )
    x, scales = _split(setting.payload())
    grouped = setting.case.layout == "grouped"
    send = buffer.dispatch_with_permute if grouped else buffer.dispatch
    combine = buffer.combine_with_unpermute if grouped else buffer.combine

    def dispatch() -> tuple[Payload, Any]:
        got = send(
            hidden=x if scales is None else x.view(torch.uint8),
            scaling_factor=scales,
            topk_idx=inputs.ids,
            num_of_experts=work.num_experts,
        )
        return got[0] if scales is None else (got[0], got[2]), got[-1]

    yield _prefill(setting, dispatch, lambda y, handle: combine(hidden=y, handle=handle)[0])


@dataclass(frozen=True)
class Line:
    """`trial` builds a buffer for as long as its block lasts."""

    name: str
    buffer: str
    covers: Callable[[Case], bool]
    trial: Callable[[Setting], contextlib.AbstractContextManager[Trial]]


LINES = (
    Line("deep_ep_v2", "ElasticBuffer", lambda case: not case.zero_copy, _v2),
    Line("deep_ep_hybrid", "HybridEPBuffer", lambda c: not (c.zero_copy or c.low_latency), _hybrid),
    Line(
        "deep_ep_v1",
        "Buffer",
        lambda case: case.low_latency or (case.layout == "plain" and not case.zero_copy),
        _v1,
    ),
)
