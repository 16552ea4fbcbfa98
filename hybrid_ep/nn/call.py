"""Checks a call of the layer, and puts its tensors in the form that the GEMMs take."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid_ep.errors import InputError
from hybrid_ep.executor import Executor
from hybrid_ep.executor.waves import check_waves
from hybrid_ep.nn.checks import check_placement, check_spare_experts
from hybrid_ep.nn.gate import Gate
from hybrid_ep.nn.gemms import Path, path_for, sms_of
from hybrid_ep.nn.local import Matrices
from hybrid_ep.nn.replicas import Spares
from hybrid_ep.nn.replicas.passes import slots_for
from hybrid_ep.nn.replicas.spares import Slots
from hybrid_ep.runtime.tensors import as_plain

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Options(NamedTuple):
    """As the caller gave them. The experts' gradients are multiplied by `scale`."""

    gate: Gate
    max_rows: int | None
    low_latency: bool
    placement: Sequence[int] | None
    sms: int | None
    scale: float = 1.0
    spare_experts: int = 0
    waves: int | None = None


class Call(NamedTuple):
    """All of a checked call but its tensors. `routing` has the options of its dispatch."""

    ep: Executor
    path: Path
    gate: Gate
    sms: int
    scale: float
    routing: dict[str, Any]
    slots: Slots | None


def prepare(
    ep: Executor, tokens: tuple[Tensor, Tensor, Tensor], matrices: Matrices, options: Options
) -> tuple[Call, tuple[Tensor, Tensor, Tensor], Matrices]:
    """`tokens` are the rows, ids and weights, which come back with one leading dimension."""
    _check_options(options)
    x, ids, weights = _flattened(ep, *tokens)
    placement, spares = options.placement, options.spare_experts
    experts = len(ep.local_experts) if placement is None else list(placement).count(ep.rank)
    _check_matrices(ep, matrices, experts)
    if not torch.compiler.is_compiling():
        named = zip(Matrices._fields, matrices, strict=True)
        matrices = Matrices(*[m if m is None else as_plain(name, m) for name, m in named])  # type: ignore[arg-type]
    if torch.is_autocast_enabled(ep.device.type):
        dtype = torch.get_autocast_dtype(ep.device.type)
        x = x.to(ep.dtype) if x.is_floating_point() else x
        matrices = Matrices(*[m if m is None else m.to(dtype) for m in matrices])  # type: ignore[arg-type]
    _check_dtypes(matrices)

    path, max_rows = path_for(ep.device, matrices.down.dtype), options.max_rows
    if max_rows:
        max_rows = (max_rows + (experts + spares) * (path.align - 1)) // path.align * path.align
    routing = {
        "align": path.align,
        "max_rows": max_rows,
        "low_latency": options.low_latency,
        "placement": placement,
    }
    sms = sms_of(ep.device) if options.sms is None else options.sms
    matrices, slots = _widened(matrices, path.inner, options.gate), None
    if spares:
        ids, slots = as_plain("topk_ids", ids), slots_for(spares, matrices)
        Spares.check_call(ep, slots, ids, placement)
    call = Call(ep, path, options.gate, sms, options.scale, routing, slots)
    return call, (x, ids, weights), matrices


def _check_options(options: Options) -> None:
    check_spare_experts(options.spare_experts, InputError)
    gate = options.gate
    if not isinstance(gate, Gate):
        raise InputError(f"gate must be a hybrid_ep.nn.Gate, not a {type(gate).__name__}")
    for name, value in (("alpha", gate.alpha), ("shift", gate.shift)):
        if not (isinstance(value, int | float) and -math.inf < value < math.inf):
            raise InputError(f"the gate's {name}={value!r} must be a finite number")
    if not (gate.limit is None or (isinstance(gate.limit, int | float) and gate.limit > 0)):
        raise InputError(f"the gate's limit={gate.limit!r} must be above 0, or None for no clamp")
    for name, count, least in (("sms", options.sms, 1), ("max_rows", options.max_rows, 0)):
        if count is not None and (not isinstance(count, int) or count < least):
            raise InputError(f"{name}={count!r} must be an integer of at least {least}, or None")
    if not isinstance(options.low_latency, bool):
        raise InputError(f"low_latency={options.low_latency!r} must be True or False")
    if options.waves is not None:
        check_waves(options.waves)
        if options.waves > 1 and options.low_latency:
            raise InputError(f"waves={options.waves} cuts normal calls only: leave out low_latency")
    check_placement(options.placement)


def _flattened(
    ep: Executor, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The executor checks the rest: dtypes, devices and the widths of ids and weights."""
    for name, value in (("x", x), ("topk_ids", ids), ("topk_weights", weights)):
        _check_local(name, value)
    if x.dim() == 0 or x.shape[-1] != ep.hidden:
        raise InputError(f"x has shape {list(x.shape)}, but must be [..., {ep.hidden}]")
    tokens = math.prod(x.shape[:-1])
    for name, value in (("topk_ids", ids), ("topk_weights", weights)):
        if value.dim() == 0 or not (
            value.shape[:-1] == x.shape[:-1] or value.shape[:-1] == (tokens,)
        ):
            raise InputError(
                f"{name} has shape {list(value.shape)}, and x {list(x.shape)}: "
                "give it one row for each token"
            )
    x, ids, weights = (t.reshape(tokens, t.shape[-1]) for t in (x, ids, weights))
    return x, ids, weights


def _check_matrices(ep: Executor, matrices: Matrices, experts: int) -> None:
    for name, value in zip(Matrices._fields, matrices, strict=True):
        if value is not None or not name.endswith("bias"):
            _check_local(name, value)
            if value.device != ep.device:  # type: ignore[union-attr]
                raise InputError(f"{name} is on {value.device}: move it to {ep.device}")  # type: ignore[union-attr]
    hidden, down = ep.hidden, matrices.down
    if down.dim() != 3 or down.shape[:2] != (experts, hidden) or not down.shape[2]:
        raise InputError(
            f"down has shape {list(down.shape)}, but must be [{experts}, {hidden}, intermediate]: "
            f"rank {ep.rank} holds {experts} of the {ep.num_experts} experts, and hidden={hidden}"
        )
    both = 2 * down.shape[2]
    shapes = ((experts, both, hidden), down.shape, (experts, both), (experts, hidden))
    for name, value, shape in zip(Matrices._fields, matrices, shapes, strict=True):
        if value is not None and value.shape != shape:
            raise InputError(
                f"{name} has shape {list(value.shape)}, but must be {list(shape)}, "
                f"as down is {list(down.shape)}"
            )


def _check_dtypes(matrices: Matrices) -> None:
    dtype = matrices.down.dtype
    if dtype not in _DTYPES:
        raise InputError(f"down has dtype {dtype}: convert it to bfloat16, float16 or float32")
    for name, value in zip(Matrices._fields, matrices, strict=True):
        if value is not None and value.dtype != dtype:
            raise InputError(f"{name} has dtype {value.dtype}: convert it to {dtype}, as down is")


def _check_local(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not a {type(value).__name__}")
    if value.layout != torch.strided or hasattr(value, "to_local"):
        raise InputError(f"{name} is sparse or distributed: pass a dense, local tensor")


def _widened(matrices: Matrices, multiple: int, gate: Gate) -> Matrices:
    """Copies whose intermediate size is a multiple. The new channels' gates are zero, and shut."""
    gate_up, down, gate_up_bias, down_bias = matrices
    inner = down.shape[2]
    extra = -inner % multiple
    if not extra:
        return matrices

    def widen(both: Tensor) -> Tensor:
        parts, padding = ((1, 2 * inner), 2 * extra) if gate.interleaved else ((2, inner), extra)
        return pad(both.unflatten(1, parts), (0, 0) * (both.dim() - 2) + (0, padding)).flatten(1, 2)

    gate_up_bias = None if gate_up_bias is None else widen(gate_up_bias)
    return Matrices(widen(gate_up), pad(down, (0, extra)), gate_up_bias, down_bias)
