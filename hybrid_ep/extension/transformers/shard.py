"""`shard_experts`: a whole model that is already loaded, cut down to this rank's experts."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from hybrid_ep.errors import ConfigError
from hybrid_ep.executor import Executor
from hybrid_ep.extension.transformers import layers, plain_state
from hybrid_ep.extension.transformers.module import ParallelExperts, adapted_experts
from hybrid_ep.extension.transformers.save import guard_save_method
from hybrid_ep.nn.clip import PLAIN_EXPERTS
from hybrid_ep.nn.mesh import mesh_of
from hybrid_ep.nn.sharding import Sharding
from hybrid_ep.nn.wrappers import mixed_by_fsdp
from hybrid_ep.topology import Topology


def shard_experts(
    model: torch.nn.Module,
    group: dist.ProcessGroup | None = None,
    topology: Topology | str | os.PathLike[str] | None = None,
    *,
    max_tokens: int = 4096,
    top_k: int | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> Executor:
    """Leaves each rank of `group` with only its own experts of `model`, which it changes in place.

    Every rank calls this with the same model, and from then on runs as many forward and backward
    passes as the others, each on its own batch of at most `max_tokens` tokens. `top_k` defaults to
    the model's configuration. With `device`, the model moves there once it has shrunk. `options`
    go to the `Executor`, which serves all layers and is returned: close it when done.
    """
    found = layers.expert_layers(model)
    for name, layer in found.items():
        if any(p.is_meta or isinstance(p, DTensor) for p in layer.parameters(recurse=False)):
            raise ConfigError(
                f"{name} is offloaded, distributed or not loaded: shard the experts of a whole "
                "model, loaded without device_map or a parallel plan"
            )
    first = next(iter(found.values()))
    num_experts, hidden = layers.shape_of(first)
    options.setdefault("dtype", first.down_proj.dtype)
    options.setdefault("intermediate", layers.intermediate_of(first))
    executor = Executor(
        group,
        topology,
        hidden=hidden,
        num_experts=num_experts,
        top_k=layers.top_k_of(first) if top_k is None else top_k,
        max_tokens=max_tokens,
        device=first.down_proj.device if device is None else device,
        **options,
    )
    sharding = Sharding(executor, mesh_of(group, executor.device))
    for layer in found.values():
        _PlainExperts.adopt(layer, sharding)
        for name in layers.parameter_names(layer):
            whole = getattr(layer, name)
            index = torch.tensor(sharding.experts, dtype=torch.int64, device=whole.device)
            # A slice would keep the whole tensor alive; this copies.
            shard = whole.detach().index_select(0, index)
            setattr(layer, name, torch.nn.Parameter(shard, whole.requires_grad))
        layer.register_state_dict_post_hook(plain_state.mark_module_state)
    if device is not None:
        model.to(device)
    plain_state.watch_optimizers()
    guard_save_method(model)
    return executor


class _PlainExperts(ParallelExperts):
    """Its parameters are plain tensors of this rank's experts, and their gradients are sums."""

    _under_ddp = False

    def own(self, name: str, scale: float) -> Tensor:
        if self._under_ddp and parametrize.is_parametrized(self):
            raise adapted_experts()
        parameter = getattr(self, name)
        if not torch.compiler.is_compiling():
            PLAIN_EXPERTS[parameter] = self.sharding  # A copy of the model has new ones.
        if self._under_ddp and parameter.requires_grad and torch.is_grad_enabled():
            parameter = parameter.view_as(parameter)
            parameter.register_hook(_refuse_training)
        return parameter

    def scale(self) -> float:
        return 1.0

    def under_ddp(self, ranks: set[int]) -> None:
        self._under_ddp = True

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` installs its shards through this, since the class has one of its own."""
        if isinstance(value, DTensor) and value.shape[:1] != (len(self.sharding.owners),):
            if self.meets_peers_in(value.device_mesh.mesh.flatten().tolist()):
                raise mixed_by_fsdp()
        elif isinstance(value, torch.nn.Parameter) and not isinstance(value, DTensor):
            PLAIN_EXPERTS[value] = self.sharding
        super().__setattr__(name, value)


def _refuse_training(_: Tensor) -> None:
    raise ConfigError(
        "DistributedDataParallel and Trainer cannot train the experts of shard_experts, whose "
        "gradients are sums that differ by rank: use from_pretrained and Trainer of "
        "hybrid_ep.extension.transformers. To handle them by hand, first name them in the "
        "model's _ddp_params_and_buffers_to_ignore"
    )
