"""The whole expert layer, beside a baseline that is written with the executor's calls alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid_ep.bench.cases import Case
from hybrid_ep.bench.inputs import Inputs
from hybrid_ep.bench.rank_sync import WrongResult
from hybrid_ep.bench.reference import Trial
from hybrid_ep.executor import Executor
from hybrid_ep.nn import Gate, swiglu_experts
from hybrid_ep.nn.call import Options
from hybrid_ep.nn.gemms import sms_of
from hybrid_ep.nn.local import Matrices
from hybrid_ep.nn.overlap import overlap_for

SMS_PER_TRANSFER_SM = 8
"""A rank has this many SMs for each of the baseline's transfers, which stands for a link's rate."""

_NAMES = ("output", "gradient of the rows", "gradient of the routing weights")
_TOLERANCE = 3e-2


class Layer:
    """SwiGLU experts of width `inner`. Every GEMM is held to this rank's SMs.

    Otherwise a rank that shares a GPU would borrow the SMs of an idle one, which hides both skew
    and the lack of overlap.
    """

    def __init__(self, case: Case, inputs: Inputs, ep: Executor) -> None:
        self._case, self._inputs, self._ep = case, inputs, ep
        self._forward: Callable[[], Tensor] = self._baseline if case.baseline else self._fused
        self.sms = inputs.sm_limit or sms_of(ep.device)
        if case.sms:
            self.sms = min(self.sms, SMS_PER_TRANSFER_SM * case.sms)
        leaves = (inputs.x.clone(), inputs.weights.clone(), *self._own_experts())
        self._leaves = [leaf.requires_grad_() for leaf in leaves]
        self._grad = self._grad_of(inputs.numbers)

    def trial(self) -> Trial:
        """Forward alone, or as a step forward and backward."""
        step = self._case.operation == "step"

        def call() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(step), self._held():
                out = self._forward()
                return out, *(torch.autograd.grad(out, self._leaves, self._grad) if step else ())

        def details() -> dict[str, int]:
            return {"waves": self._waves()} | ({"saved_bytes": self._saved_bytes()} if step else {})

        return Trial(call, self._check, details)

    def _saved_bytes(self) -> int:
        """What a forward pass keeps for backward, apart from its inputs. Collective."""
        sizes = {}

        def note(tensor: Tensor) -> None:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            kept.append(tensor.detach())  # Or a later tensor might get its address.

        kept: list[Tensor] = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: kept[0]):
            self._forward()
        inputs = {leaf.untyped_storage().data_ptr() for leaf in self._leaves}
        return sum(size for address, size in sizes.items() if address not in inputs)

    def _waves(self) -> int:
        """As the planner chooses them for the layer."""
        if self._case.baseline:
            return 1
        gate_up, down = self._leaves[2:]
        options = Options(Gate(), None, False, None, self.sms)
        return overlap_for(self._ep, Matrices(gate_up, down, None, None), options).waves

    def _fused(self) -> Tensor:
        x, weights, gate_up, down = self._leaves
        return swiglu_experts(
            self._ep,
            x,
            self._inputs.ids,
            weights,
            gate_up,
            down,
            sms=self.sms,
            spare_experts=self._case.spares,
        )

    def _baseline(self) -> Tensor:
        x, weights, gate_up, down = self._leaves
        got = self._ep.dispatch(x, self._inputs.ids, weights)
        assert got.offsets is not None
        ends = got.offsets[1:]
        y = torch._grouped_mm(_swiglu(torch._grouped_mm(got.x, gate_up.mT, ends)), down.mT, ends)
        return self._ep.combine(y, got.handle, weights=got.weights)

    @contextmanager
    def _held(self) -> Iterator[None]:
        before = torch._C._get_sm_carveout_experimental()
        torch._C._set_sm_carveout_experimental(sms_of(self._ep.device) - self.sms or None)
        try:
            yield
        finally:
            torch._C._set_sm_carveout_experimental(before)

    def _check(self, found: tuple[Tensor, ...]) -> None:
        for name, got, wanted in zip(_NAMES, found, self._dense_tokens, strict=False):
            _compare(name, got, wanted)
        for place, expert in enumerate(self._inputs.local_experts if len(found) > 1 else ()):
            numbers, slots = (self._inputs.all_ids == expert).nonzero(as_tuple=True)
            for got, wanted in zip(found[3:], self._dense(expert, numbers, slots)[3:], strict=True):
                _compare(f"gradient of expert {expert}", got[place], wanted)

    @cached_property
    def _dense_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's output and its tokens' gradients, from all the experts in turn."""
        inputs = self._inputs
        out, grad_x = (torch.zeros_like(inputs.x, dtype=torch.float32) for _ in range(2))
        grad_weights = torch.zeros_like(inputs.weights)
        for expert in range(inputs.work.num_experts):
            tokens, slots = (inputs.ids == expert).nonzero(as_tuple=True)
            y, of_x, of_weights, *_ = self._dense(expert, inputs.numbers[tokens], slots)
            out.index_add_(0, tokens, y)
            grad_x.index_add_(0, tokens, of_x)
            grad_weights[tokens, slots] = of_weights
        return out, grad_x, grad_weights

    @torch.enable_grad()
    def _dense(self, expert: int, numbers: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        """One expert's weighted output for these tokens, and its four gradients, in float32."""
        inputs = self._inputs
        given = (inputs.rows(numbers), inputs.all_weights[numbers, slots], *self._expert(expert))
        x, weights, gate_up, down = leaves = [t.float().requires_grad_() for t in given]
        y = _swiglu(x @ gate_up.T) @ down.T * weights[:, None]
        return y.detach(), *torch.autograd.grad(y, leaves, self._grad_of(numbers).float())

    def _own_experts(self) -> tuple[Tensor, Tensor]:
        """Filled in place: a stack's parts would stay cached, in memory that other ranks need."""
        numbers = self._inputs.local_experts
        gate_up, down = (one.new_empty(len(numbers), *one.shape) for one in self._expert(0))
        for place, number in enumerate(numbers):
            gate_up[place], down[place] = self._expert(number)
        return gate_up, down

    def _expert(self, number: int) -> tuple[Tensor, Tensor]:
        """Any rank can make any expert."""
        device, hidden, inner = self._ep.device, self._ep.hidden, self._case.intermediate
        seeded = torch.Generator(device).manual_seed(number)
        gate_up, down = (
            (torch.randn(size, generator=seeded, device=device) * size[1] ** -0.5).bfloat16()
            for size in ((2 * inner, hidden), (hidden, inner))
        )
        return gate_up, down

    def _grad_of(self, numbers: Tensor) -> Tensor:
        return self._inputs.rows(numbers).flip(1)


def _swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return F.silu(gate) * up


def _compare(name: str, got: Tensor, wanted: Tensor) -> None:
    error, largest = float((got.detach() - wanted).abs().max()), float(wanted.abs().max())
    if not error <= _TOLERANCE * largest:
        raise WrongResult(f"the {name} is off by {error:.3g}, among values up to {largest:.3g}")
