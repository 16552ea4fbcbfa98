"""Makes a model's own experts module expert-parallel, under its own class and parameter names."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from hybrid_ep.errors import ConfigError
from hybrid_ep.executor import Dispatched
from hybrid_ep.extension.transformers.layers import gate_of, parameter_names
from hybrid_ep.nn.call import Options
from hybrid_ep.nn.gate import Gate
from hybrid_ep.nn.layer import apply
from hybrid_ep.nn.local import Matrices
from hybrid_ep.nn.plain import has_grouped_kernel
from hybrid_ep.nn.sharding import Sharding
from hybrid_ep.nn.wrappers import ExpertsModule, watch_wrappers


class ParallelExperts(ExpertsModule):
    """Goes before the model's own class. A subclass says how the parameters are held.

    It is not a registered implementation: those are chosen in the configuration, which other models
    may share, and any other choice would index the shard with global ids.
    """

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    _known_gate: Gate | None
    _spare_experts: int

    @classmethod
    def adopt(cls, layer: Any, sharding: Sharding, spare_experts: int = 0) -> None:
        gate = gate_of(layer)
        if spare_experts and gate is None:
            raise ConfigError("spare_experts needs experts whose activation is a hybrid_ep.nn.Gate")
        layer.sharding, layer._known_gate, layer._spare_experts = sharding, gate, spare_experts
        layer.__class__ = _joined(cls, type(layer))  # type: ignore[arg-type]
        vars(layer).pop("forward", None)
        watch_wrappers()

    def own(self, name: str, scale: float) -> Tensor:
        """This rank's experts of a parameter, whose gradient is to be multiplied by `scale`."""
        raise NotImplementedError

    def scale(self) -> float:
        """What turns the sum of the ranks' gradients into the one that is promised."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        sharding, gate = self.sharding, self._known_gate
        tokens = (hidden_states.to(sharding.ep.dtype), top_k_index, top_k_weights)
        # The layer scales the gradients inside its GEMMs.
        own = [self.own(n, 1.0 if gate else self.scale()) for n in parameter_names(self)]
        first, down = (m.mT if self.is_transposed else m for m in own[:2])
        matrices = Matrices(first, down, *(own[2:] or (None, None)))
        if gate is None:
            return self._any_activation(tokens, matrices).to(hidden_states.dtype)
        # The planner's waves suit full batches, and generation's steps are far smaller.
        waves = None if self.training else 1
        settings = (sharding.placement, None, self.scale(), self._spare_experts, waves)
        options = Options(gate, None, False, *settings)
        return apply(sharding.ep, tokens, matrices, options).to(hidden_states.dtype)

    def _any_activation(self, tokens: tuple[Tensor, Tensor, Tensor], matrices: Matrices) -> Tensor:
        ep, layer = self.sharding.ep, self
        got = ep.dispatch(*tokens, placement=self.sharding.placement)
        inner = _project(got.x, matrices.gate_up, matrices.gate_up_bias, got)
        activation: Any = layer._apply_gate if self.has_gate else layer.act_fn
        y = _project(activation(inner), matrices.down, matrices.down_bias, got)
        return ep.combine(y.to(ep.dtype), got.handle, weights=got.weights)


def adapted_experts() -> ConfigError:
    return ConfigError(
        "the experts have an adapter, and different ranks' would be averaged as if they were "
        "copies: adapt only dense layers, such as q_proj and v_proj"
    )


@cache
def _joined(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})


def _project(x: Tensor, matrices: Tensor, bias: Tensor | None, got: Dispatched) -> Tensor:
    """Multiplies each local expert's rows by its own matrix, and adds its own bias."""
    assert got.host_counts is not None and got.offsets is not None
    x, weight = x.to(matrices.dtype), matrices.mT
    if has_grouped_kernel(x, weight.shape):
        y = torch._grouped_mm(x.contiguous(), weight, offs=got.offsets[1:])
    elif got.host_counts:
        parts = zip(x.split(got.host_counts), weight.unbind(), strict=True)
        y = torch.cat([rows @ matrix for rows, matrix in parts])
    else:
        y = x @ weight.sum(0)  # No experts and no rows here, but the same graph as on other ranks.
    return y if bias is None else y + bias.repeat_interleave(got.counts, dim=0, output_size=len(y))
