"""Checks a call's arguments, and puts them in the form that backends take."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid_ep.backend import Context, Fp8, RouteSpec
from hybrid_ep.backend.outputs import leading_shape
from hybrid_ep.backend.scales import ROW_DTYPES, SCALE_DTYPES, is_global_scale
from hybrid_ep.errors import CapacityError, InputError
from hybrid_ep.executor.buffers import LEASED, lease_of
from hybrid_ep.executor.handle import Handle, LayoutSpec, RouteRecord, Slots, as_float32
from hybrid_ep.plan import Format, Placement
from hybrid_ep.plan.limits import make_placement, owners_of, within_limit, worst_grouped_rows
from hybrid_ep.plan.wire import BLOCKS, WireFormat, block_count
from hybrid_ep.runtime.tensors import as_plain, is_freed, require_eager, require_writable

_LAYOUTS = ("grouped", "plain", "batched")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_IDS = (torch.int64, torch.int32, torch.int16)
_FORMATS: dict[object, Format] = {dtype: name for name, dtype in SCALE_DTYPES.items()}
"""Of rows that are already cast, by the dtype of their scales."""
_SCALES = (*SCALE_DTYPES.values(), torch.int32)


@dataclass(slots=True)
class DispatchArgs:
    """As the caller gave them, until the checks make `x` and `scales` plain."""

    x: Tensor
    topk_ids: Tensor | None = None
    topk_weights: Tensor | None = None
    routing_map: Tensor | None = None
    handle: Handle | None = None
    layout: str | None = None
    align: int | None = None
    max_rows: int | None = None
    overflow: str | None = None
    low_latency: bool | None = None
    placement: Sequence[int] | Tensor | None = None
    scales: Tensor | None = None
    quantize: str | None = None
    scale_layout: str = "row_major"
    scale_dtype: torch.dtype | str = torch.float32
    round_scale: bool = False
    grad_proxy: Tensor | None = None
    global_scale: Tensor | float | None = None


class Validator:
    """Messages are built only on failure. It is also the `owner` of its executor's routings."""

    def __init__(self, context: Context, placement: Placement) -> None:
        self._shape = shape = context.plan.shape
        self._placement, self._rank = placement, context.peers.rank
        self._device = context.device
        self._dtypes = (context.dtype,)
        self._slots = [Slots(shape.top_k, width) for width in range(shape.top_k + 1)]
        self.most_tokens = (shape.max_tokens, shape.decode_tokens)  # By `low_latency`.
        self.all_slots = self._slots[-1]
        self.slot_ids = 0  # See `Companion`.

    def route_of(self, handle: object) -> RouteRecord:
        if not isinstance(handle, Handle):
            raise InputError(f"handle must be a dispatch's .handle, not a {type(handle).__name__}")
        route = handle._route
        if route.owner is not self:
            raise InputError("handle belongs to another executor: use the one that dispatched")
        return route

    def layout(self, args: DispatchArgs, placement: Placement | None = None) -> LayoutSpec:
        """That of a new routing. `placement` is the arguments', if it has been checked before."""
        layout = one_of("layout", "grouped" if args.layout is None else args.layout, _LAYOUTS)
        overflow = "raise" if args.overflow is None else args.overflow
        drop = one_of("overflow", overflow, ("raise", "drop")) == "drop"
        low_latency = bool(one_of("low_latency", args.low_latency or False, (False, True)))
        align = 1 if args.align is None else within_limit("align", args.align, InputError)
        max_rows = args.max_rows
        if max_rows is not None:
            max_rows = within_limit("max_rows", max_rows, InputError)
        if align != 1 and layout != "grouped":
            raise InputError(f"align={align} pads the grouped layout only, not {layout!r}")
        if placement is None and args.placement is not None:
            owners, ranks = owners_of(args.placement, InputError), self._placement.ranks
            ids = self._shape.num_experts
            ids += self.slot_ids * (len(owners) == ids + self.slot_ids)
            placement = make_placement(owners, ids, ranks, InputError)
        placement = placement or self._placement
        experts = len(placement.experts[self._rank])
        if low_latency:
            max_rows = self._decode_rows(layout, align, max_rows, experts)
        elif layout == "batched":
            raise InputError("layout='batched' needs low_latency=True")
        hidden = self._shape.hidden
        return LayoutSpec(
            RouteSpec(layout, align, max_rows, drop, low_latency, placement),
            experts,
            hash((_LAYOUTS.index(layout), low_latency, placement.digest)),
            None if max_rows is None else (*leading_shape(layout, experts, max_rows), hidden),
        )

    def dispatch(
        self, args: DispatchArgs, route: RouteRecord | None, low_latency: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Slots, Tensor | None]:
        """Gives the rows, ids, weights and slots, and the tensor that takes the rows' gradient."""
        require_eager()
        format = None if args.scales is None else _format_of(args.scales)
        args.x = self._plain("x", args.x, (ROW_DTYPES[format],) if format else self._dtypes)
        tokens = self._tokens(args.x, format, low_latency)
        if route is None:
            ids, slots = self._routing(args.topk_ids, args.routing_map, tokens)
        elif tokens == route.routing.tokens:
            ids, slots = None, route.slots
        else:
            raise InputError(f"x has {tokens} tokens, but its handle {route.routing.tokens}")
        weights = args.topk_weights
        if weights is not None:
            weights = self._topk_weights(weights, tokens, slots)
        source = self._gradient_source(args, tokens)
        return as_rows(args.x), ids, weights, slots, source

    def combine(
        self,
        route: RouteRecord,
        y: Tensor,
        weights: Tensor | None,
        topk_weights: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Gives the rows, the weights, the sender's weights and the bias."""
        require_eager()
        tokens, hidden = route.routing.tokens, self._shape.hidden
        y = self.exact("y", y, route.rows_shape)
        if weights is not None or topk_weights is not None:
            if route.layout.spec.layout == "plain":
                raise InputError("a plain row serves several experts: weight it before combine")
            if topk_weights is None:
                weights = self.row_values("weights", weights, route.leading_shape)
            elif weights is None:
                topk_weights = self._topk_weights(topk_weights, tokens, route.slots)
            else:
                raise InputError("give weights or topk_weights, not both")
        if bias is not None:
            bias = self.exact("bias", bias, (tokens, hidden)).contiguous()
        if out is not None:
            self.exact("out", out, (tokens, hidden))
            if LEASED and lease_of(out):
                raise InputError(
                    "out is a zero-copy buffer, which peers may read: use another tensor"
                )
            require_writable("out", out)
        return y, weights, topk_weights, bias

    def exact(
        self, name: str, value: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = ()
    ) -> Tensor:
        """`value` made plain, if it has this shape and one of `dtypes`, or the executor's."""
        tensor = self._plain(name, value, dtypes or self._dtypes)
        if tensor.shape != shape:
            raise _wrong_shape(name, tensor, str(list(shape)))
        return tensor

    def global_scale(self, value: Any) -> Tensor:
        """As one float32 on the device. The backend checks a tensor's value, without a wait."""
        if isinstance(value, Tensor):
            value = self._plain("global_scale", value, (torch.float32,))
            if value.numel() != 1:
                raise _wrong_shape("global_scale", value, "[], one for all rows")
            return value
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not is_global_scale(float(value))
        ):
            raise InputError(
                f"global_scale={value!r} must be a positive, normal float32: "
                "give amax / (6 * 448), with the amax of all ranks' rows"
            )
        return torch.full((), float(value), dtype=torch.float32, device=self._device)

    def row_values(self, name: str, values: Any, shape: tuple[int, ...]) -> Tensor:
        return as_float32(self.exact(name, values, shape, _FLOATS))

    def _decode_rows(self, layout: str, align: int, max_rows: int | None, experts: int) -> int:
        tokens = self._placement.ranks * self._shape.decode_tokens
        if not tokens:
            raise InputError("low_latency=True needs an executor constructed with decode_tokens")
        if max_rows is None:
            if layout == "grouped":
                return worst_grouped_rows(tokens, self._shape.top_k, experts, align)
            return tokens
        return max_rows

    def _tokens(self, x: Tensor, format: Format | None, low_latency: bool) -> int:
        """Checks the shape of a dispatch's rows, and counts them."""
        shape, size = self._shape, x.shape
        width = WireFormat.of(shape, format=format).items if format else shape.hidden
        if len(size) != 2 or size[1] != width:
            raise _wrong_shape("x", x, f"[tokens, {width}], as hidden={shape.hidden}")
        capacity = self.most_tokens[low_latency]
        if size[0] > capacity:
            limit = "decode_tokens" if low_latency else "max_tokens"
            raise CapacityError(
                f"x has {size[0]} tokens, and the executor has {limit}={capacity}: "
                f"split the batch, or construct it with a larger {limit}"
            )
        return size[0]

    def _scales(self, scales: Any, tokens: int) -> Tensor:
        scales = self._plain("scales", scales, _SCALES)
        size, format = scales.shape, _format_of(scales)
        blocks = block_count(self._shape, format)
        if format != "fp8" and size != (tokens, blocks):
            wanted = f"[{tokens}, {blocks}]: row-major, with one for each {BLOCKS[format]} values"
            raise _wrong_shape("scales", scales, wanted)
        if len(size) != 2 or size[0] != tokens or not 1 <= size[1] <= blocks:
            raise _wrong_shape("scales", scales, f"[{tokens}, 1 to {blocks}]")
        return scales

    def _routing(self, ids: Any, routing_map: Any, tokens: int) -> tuple[Tensor, Slots]:
        """Contiguous `[T, K]` ids, and how the caller's weights line up with them."""
        top_k = self._shape.top_k
        if (ids is None) == (routing_map is None):
            raise InputError("give exactly one of topk_ids, routing_map and handle")
        if ids is None:
            whole = (tokens, self._shape.num_experts)
            return _ids_of_map(self.exact("routing_map", routing_map, whole, (torch.bool,)), top_k)
        ids = self._plain("topk_ids", ids, _IDS)
        size = ids.shape
        if len(size) != 2 or size[0] != tokens or size[1] > top_k:
            wanted = f"[{tokens}, at most {top_k}], as x has {tokens} tokens and top_k={top_k}"
            raise _wrong_shape("topk_ids", ids, wanted)
        if size[1] < top_k:
            ids = pad(ids, (0, top_k - size[1]), value=-1)
        return ids.contiguous(), self._slots[size[1]]

    def _topk_weights(self, weights: Any, tokens: int, slots: Slots) -> Tensor:
        return slots.pack(self.exact("topk_weights", weights, (tokens, slots.width), _FLOATS))

    def _gradient_source(self, args: DispatchArgs, tokens: int) -> Tensor | None:
        """The tensor that takes the rows' gradient. Checks what goes with rows already cast."""
        if args.scales is None:
            if args.grad_proxy is not None:
                raise InputError(
                    "grad_proxy= goes with scales=: other rows take their own gradient"
                )
            return args.x
        args.scales = self._scales(args.scales, tokens)
        if (proxy := args.grad_proxy) is not None:
            size = (tokens, self._shape.hidden)
            if isinstance(proxy, Tensor) and is_freed(proxy):  # It is never read.
                self.exact("grad_proxy", proxy.new_empty(()).expand(proxy.shape), size)
                return proxy
            return self.exact("grad_proxy", proxy, size)
        if args.x.requires_grad and torch.is_grad_enabled():
            raise InputError(
                "x is FP8 and requires grad, and autograd would round its gradient to FP8: "
                "give the rows from before the cast as grad_proxy=, or detach x"
            )
        return None

    def _plain(self, name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if not isinstance(value, Tensor):
            raise InputError(f"{name} must be a tensor, not a {type(value).__name__}")
        if value.dtype not in dtypes:
            if name == "x" and value.dtype in ROW_DTYPES.values():
                raise InputError(
                    "x is already FP8 or FP4: give its scales=, as float32 or int32 for FP8, "
                    "float8_e8m0fnu for MXFP8, and float8_e4m3fn for NVFP4"
                )
            wanted = " or ".join(map(str, dtypes))
            raise InputError(f"{name} has dtype {value.dtype}: convert it to {wanted}")
        if value.device != self._device:
            raise InputError(f"{name} is on {value.device}: move it to {self._device}")
        return as_plain(name, value)


def check_repeat(args: DispatchArgs, route: RouteRecord) -> None:
    """A dispatch along a handle may restate the handle's options, but not change them."""
    if args.topk_ids is not None or args.routing_map is not None:
        raise InputError("handle= repeats a routing: leave out topk_ids and routing_map")
    if args.layout is args.align is args.max_rows is None and (
        args.overflow is args.low_latency is args.placement is None
    ):
        return
    spec = route.layout.spec
    for name, given, kept in (
        ("layout", args.layout, spec.layout),
        ("align", args.align, spec.align),
        ("max_rows", args.max_rows, route.leading_shape[-1]),
        ("overflow", args.overflow, "drop" if spec.drop else "raise"),
        ("low_latency", args.low_latency, spec.low_latency),
    ):
        if given is not None and given != kept:
            raise InputError(f"{name}={given!r} contradicts the handle's {kept!r}: leave it out")
    if args.placement is not None and (
        owners_of(args.placement, InputError) != spec.placement.owners
    ):
        raise InputError("placement contradicts the handle's: leave it out")


def fp8_of(args: DispatchArgs) -> Fp8 | None:
    """How the rows are cast and their scales come out, or None if they stay in the dtype."""
    format = one_of("quantize", args.quantize, (None, *BLOCKS))
    if (cast := format is not None) and args.scales is not None:
        raise InputError("quantize= casts rows and scales= sends rows already cast: give one")
    if args.scales is not None:
        format = _format_of(args.scales)
    if args.global_scale is not None and format != "nvfp4":
        raise InputError("global_scale= belongs to NVFP4: leave it out, or give quantize='nvfp4'")
    if format is None:
        return None
    if format != "fp8":
        return _block_format_of(args, format, cast)
    layout = one_of("scale_layout", args.scale_layout, ("row_major", "column_major"))
    packed = one_of("scale_dtype", args.scale_dtype, (torch.float32, "ue8m0")) == "ue8m0"
    one_of("round_scale", args.round_scale, (False, True))
    if cast:
        return Fp8(True, packed or bool(args.round_scale), packed, layout == "column_major")
    packed = packed and getattr(args.scales, "dtype", None) is not torch.int32
    return Fp8(False, False, packed, layout == "column_major")


def _block_format_of(args: DispatchArgs, format: Format, cast: bool) -> Fp8:
    layout = one_of("scale_layout", args.scale_layout, ("row_major", "swizzled"))
    if args.scale_dtype is not torch.float32 or args.round_scale is not False:
        raise InputError(f"{format} fixes its own scales: leave out scale_dtype and round_scale")
    if cast and format == "nvfp4" and args.global_scale is None:
        raise InputError(
            "quantize='nvfp4' needs a global_scale=: give amax / (6 * 448), "
            "with the amax of all ranks' rows"
        )
    return Fp8(cast, False, False, False, format, layout == "swizzled")


def _format_of(scales: object) -> Format:
    return _FORMATS.get(getattr(scales, "dtype", None), "fp8")


def as_rows(tensor: Tensor) -> Tensor:
    """Two-dimensional, with a unit column stride, and rows that do not overlap."""
    if tensor.dim() != 2:
        tensor = tensor.flatten(0, -2)
    if tensor.is_contiguous() or (tensor.stride(1) == 1 and tensor.stride(0) > tensor.shape[1]):
        return tensor
    return tensor.contiguous()


def _ids_of_map(routing_map: Tensor, top_k: int) -> tuple[Tensor, Slots]:
    """Each token's experts, ascending, then -1.

    Counting them on the host would be a wait. So a token with too many gets the id E, which the
    backend reports as out of range.
    """
    experts = routing_map.shape[1]
    names = torch.arange(experts, dtype=torch.int32, device=routing_map.device)
    keys = pad(torch.where(routing_map, names, experts), (0, top_k + 1), value=experts)
    lowest = keys.topk(top_k + 1, dim=1, largest=False).values
    picks = lowest[:, :top_k].masked_fill(lowest[:, :top_k] == experts, -1).long()
    ids = picks.masked_fill(lowest[:, top_k:] < experts, experts).contiguous()
    return ids, Slots(top_k, experts, picks)


def one_of(name: str, value: Any, choices: tuple[object, ...]) -> Any:
    if value not in choices:
        raise InputError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}")
    return value


def _wrong_shape(name: str, tensor: Tensor, wanted: str) -> InputError:
    return InputError(f"{name} has shape {list(tensor.shape)}, but must be {wanted}")
