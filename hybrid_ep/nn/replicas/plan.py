"""Replica experts for a caller with GEMMs of its own. docs/replicas.md is the manual."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybrid_ep.errors import InputError
from hybrid_ep.executor import Executor
from hybrid_ep.executor.turns import Turns
from hybrid_ep.nn.checks import check_executor, check_placement, check_spare_experts
from hybrid_ep.nn.replicas.courier import Trip
from hybrid_ep.nn.replicas.packing import Packing
from hybrid_ep.nn.replicas.spares import Slots, Spares
from hybrid_ep.runtime.tensors import as_plain, require_writable

_GRAD_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class ReplicaPlan:
    """Evens out one routing with spare slots. Construction and both methods are collective.

    Dispatch `topk_ids` with `placement`. Each rank then gets a group of rows for each of its own
    experts, and after those one for each of its slots.

    Args:
        ep: Moves the rows. Its slots are shared by all plans and layers.
        topk_ids: `[T, K]` integers. -1 means no expert.
        weights: Tensors `[L, ...]` of any dtypes, with all that this rank's experts consist of.
        spare_experts: n, the slots on each rank.
        placement: The rank of each expert, in place of the executor's.
        grad_dtype: In which gradients travel. By default the first weight's, or float32 for FP8.

    Attributes:
        topk_ids: The given ones, with E + s on the rows that slot s takes.
        placement: The rank of each expert, and then of each slot.
        slot_experts: int32 `[R, n]` on the device: the expert in each slot, or -1.
    """

    def __init__(
        self,
        ep: Executor,
        topk_ids: Tensor,
        weights: Sequence[Tensor],
        spare_experts: int,
        *,
        placement: Sequence[int] | None = None,
        grad_dtype: torch.dtype | None = None,
    ) -> None:
        check_executor(ep)
        made = Spares.made(ep)
        try:
            check_spare_experts(spare_experts, InputError, least=1)
            check_placement(placement)
            self._device, self._own = ep.device, list(placement or ep.placement).count(ep.rank)
            weights = self._checked("weights", weights, self._own)
            slots = Slots(spare_experts, Packing(weights), _grad_dtype(grad_dtype, weights[0]))
            topk_ids = self._tensor("topk_ids", topk_ids)
            Spares.check_call(ep, slots, topk_ids, placement)
        except Exception:
            Turns([ep, ep] if made is None else [made.courier.ep], False).refuse()
            raise
        spares = Spares.of(ep, slots)
        self._slots, self._courier = slots, spares.courier
        with Turns([spares.courier.ep], False) as turns:
            self._balance = balance = spares.balance(ep, turns, topk_ids, placement)
        self.topk_ids, self.placement = balance.ids, list(balance.placement)
        self.slot_experts = balance.experts.clone()
        self._trip: Trip | None = None

    @torch.no_grad()
    def copy_weights(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """New tensors `[n, ...]` with this rank's slots. An empty one holds anything."""
        packing = self._slots.packing
        with self._courier.turns(packing) as turns:
            weights = self._checked("weights", weights, self._own)
            if (given := Packing(weights).parts) != packing.parts:
                raise InputError(
                    f"weights are {given} for an expert, and the plan's {packing.parts}"
                )
            loans = self._balance.loans()._replace(borrowed=self._slots.number)
            packed, self._trip = self._courier.lend(turns, loans, packing, weights)
        return packing.views(packed)

    @torch.no_grad()
    def return_grads(
        self, slot_grads: Sequence[Tensor | None], grads: Sequence[Tensor | None]
    ) -> None:
        """Adds all slots' gradients to their owners' `grads` in place, in a fixed order.

        Args:
            slot_grads: For each of the weights, `[n, ...]`. Those of empty slots are not read.
            grads: For each of the weights, `[L, ...]`. Both have None for one that takes none.
        """
        courier, slots = self._courier, self._slots
        like = [torch.empty(0, *shape, device="meta") for shape, _ in slots.packing.parts]
        packing = Packing(like, slots.dtype)
        with courier.turns(packing) as turns:
            if self._trip is None:
                raise InputError("gradients return the way that weights came: call copy_weights")
            given = self._grads("slot_grads", slot_grads, slots.number)
            owned = self._grads("grads", grads, self._own)
            packed = courier.empty(slots.number, packing, self._trip.rows)
            for part, (out, grad) in enumerate(zip(packing.views(packed), given, strict=True)):
                if (grad is None) != (owned[part] is None):
                    raise InputError(f"give both slot_grads[{part}] and grads[{part}], or neither")
                if grad is not None:
                    require_writable(f"grads[{part}]", grads[part])  # type: ignore[arg-type]
                    out.copy_(grad)
            courier.settle(turns, self._trip, packing, packed, grads)
        torch.autograd.graph.increment_version([grad for grad in grads if grad is not None])

    def _grads(self, name: str, grads: Sequence[Tensor | None], length: int) -> list[Tensor | None]:
        parts = self._slots.packing.parts
        if not isinstance(grads, list | tuple) or len(grads) != len(parts):
            raise InputError(f"{name} must be a list of {len(parts)}, one for each of the weights")
        for part, (grad, (shape, _)) in enumerate(zip(grads, parts, strict=True)):
            if grad is None:
                continue
            plain = self._tensor(f"{name}[{part}]", grad)
            if plain.shape != (length, *shape) or plain.dtype not in _GRAD_DTYPES:
                raise InputError(
                    f"{name}[{part}] is {list(grad.shape)} {grad.dtype}, but must be "
                    f"{[length, *shape]} in bfloat16, float16 or float32"
                )
            if name == "grads" and plain is not grad:
                raise InputError(f"grads[{part}] is a wrapper: give the tensor that is added to")
        return list(grads)

    def _checked(self, name: str, tensors: Sequence[Tensor], length: int) -> list[Tensor]:
        if not isinstance(tensors, list | tuple) or not tensors:
            raise InputError(f"{name} must be a list of one or more tensors")
        plain = [self._tensor(f"{name}[{part}]", tensor) for part, tensor in enumerate(tensors)]
        for part, tensor in enumerate(plain):
            if tensor.shape[:1] != (length,):
                raise InputError(
                    f"{name}[{part}] has shape {list(tensor.shape)}, but must be [{length}, ...]: "
                    f"this rank holds {length} experts"
                )
        return plain

    def _tensor(self, name: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise InputError(f"{name} must be a tensor, not a {type(value).__name__}")
        if value.device != self._device:
            raise InputError(f"{name} is on {value.device}: move it to {self._device}")
        return as_plain(name, value)


def _grad_dtype(given: torch.dtype | None, weight: Tensor) -> torch.dtype:
    if given is None:
        return weight.dtype if weight.dtype in _GRAD_DTYPES else torch.float32
    if given not in _GRAD_DTYPES:
        raise InputError(f"grad_dtype={given!r} must be bfloat16, float16 or float32")
    return given
