"""`from_pretrained`: a model that is sharded from the start."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hybrid_ep.errors import ConfigError
from hybrid_ep.executor import Executor
from hybrid_ep.extension.transformers import dense, layers
from hybrid_ep.extension.transformers.files import Checkpoint
from hybrid_ep.extension.transformers.module import ParallelExperts
from hybrid_ep.extension.transformers.save import guard_save_method
from hybrid_ep.nn.checks import check_spare_experts
from hybrid_ep.nn.mesh import ep_group, is_first, mesh_of, together
from hybrid_ep.nn.sharding import Sharding
from hybrid_ep.topology import Topology


def from_pretrained(
    path: str | os.PathLike[str],
    group: DeviceMesh | dist.ProcessGroup | None = None,
    topology: Topology | str | os.PathLike[str] | None = None,
    *,
    max_tokens: int = 4096,
    dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    placement: Sequence[int] | Sequence[Sequence[int]] | None = None,
    spare_experts: int = 0,
    shard_dense: bool = True,
    revision: str | None = None,
    top_k: int | None = None,
    **options: Any,
) -> Any:
    """A causal language model whose ranks each read only their own experts. Collective.

    FSDP2 shards the rest. After `backward()`, every gradient is that of the mean of the ranks'
    losses. `model.executor` serves all layers: close it when done.

    Args:
        path: A folder, or a model's name on the Hub. Its weights must be safetensors.
        group: A process group, or a mesh with an "ep" dimension and perhaps a data-parallel one.
        topology: As for `Executor`.
        max_tokens: The most tokens that a rank brings to one forward pass.
        dtype: Of the parameters. By default the checkpoint's.
        compute_dtype: Of the copies that passes work on, and of the rows. By default `dtype`.
        device: By default the current GPU, or the CPU where there is none.
        placement: The rank of each expert, or one such list for each layer that has experts.
        spare_experts: Slots on each rank for copies of busy ranks' experts, which even the load.
        shard_dense: False gives each rank a whole copy of the rest, which speeds up generation.
        revision: Of a model on the Hub.
        top_k: The experts that a token chooses. By default it is read from the configuration.
        options: Those that `Executor` takes go to it, and the others change the configuration.
    """
    path, device = os.fspath(path), _device(device, group)
    mesh = mesh_of(group, device)
    if compute_dtype is not None and not shard_dense:
        raise ConfigError("compute_dtype is FSDP's doing: with shard_dense=False, use autocast")
    known = inspect.signature(Executor).parameters.keys() - {"hidden", "num_experts"}
    for_executor = {name: options.pop(name) for name in known & options.keys()}
    with together(mesh, f"read {path}"):
        check_spare_experts(spare_experts, ConfigError)
        skeleton = _skeleton(path, revision, dtype, options)
        found = layers.expert_layers(skeleton)
        placements = _by_layer(placement, len(found))
        checkpoint = Checkpoint(path, revision, skeleton)
        model = _without_experts(skeleton, found, checkpoint, path, revision)
        first = next(iter(found.values()))
        top_k = layers.top_k_of(first) if top_k is None else top_k
        for_executor.setdefault("intermediate", layers.intermediate_of(first))
    num_experts, hidden = layers.shape_of(first)
    executor = Executor(
        ep_group(mesh),
        topology,
        hidden=hidden,
        num_experts=num_experts,
        top_k=top_k,
        max_tokens=max_tokens,
        dtype=compute_dtype or first.down_proj.dtype,
        device=device,
        **for_executor,
    )
    try:
        with together(mesh, f"read its experts from {path}"):
            for name, own in zip(found, placements, strict=True):
                sharding = Sharding(executor, mesh, own)
                _SpreadExperts.adopt(model.get_submodule(name), sharding, spare_experts)
            _read_experts(model, list(found), checkpoint, quiet=not is_first(mesh))
        if shard_dense:
            dense.shard(model, mesh, compute_dtype)
        else:
            dense.replicate(model.to(executor.device), mesh)
    except BaseException:
        executor.close()
        raise
    model.executor = executor
    guard_save_method(model)
    return model


class _SpreadExperts(ParallelExperts):
    """Its parameters are DTensors, and their gradients are means."""

    def own(self, name: str, scale: float) -> Tensor:
        return self.sharding.own(getattr(self, name), scale).to(self.sharding.ep.dtype)

    def scale(self) -> float:
        return self.sharding.scale

    def under_ddp(self, ranks: set[int]) -> None:
        raise ConfigError(
            "a model of from_pretrained is data-parallel already: use it without "
            "DistributedDataParallel, and with the Trainer of hybrid_ep.extension.transformers"
        )


def _device(device: torch.device | str | None, group: object) -> torch.device:
    if device is not None:
        return torch.device(device)
    if isinstance(group, DeviceMesh):
        return torch.device(group.device_type)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _by_layer(placement: Any, count: int) -> list[Any]:
    placement = placement.tolist() if hasattr(placement, "tolist") else placement
    if not (isinstance(placement, list | tuple) and placement and hasattr(placement[0], "__len__")):
        return [placement] * count
    if len(placement) != count:
        raise ConfigError(f"placement has {len(placement)} lists, but {count} layers have experts")
    return list(placement)


def _skeleton(path: str, revision: str | None, dtype: Any, changes: dict[str, Any]) -> Any:
    """The model, on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config, unknown = AutoConfig.from_pretrained(
        path, revision=revision, trust_remote_code=False, return_unused_kwargs=True, **changes
    )
    if strangers := sorted(unknown.keys() & changes.keys()):
        raise ConfigError(
            f"neither Executor nor {type(config).__name__} has {', '.join(strangers)}"
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(
            "its weights are quantised: load them dequantised with transformers, and save that"
        )
    with torch.device("meta"):
        chosen = config.dtype if dtype in (None, "auto") else dtype
        return AutoModelForCausalLM.from_config(config, dtype=chosen, trust_remote_code=False)


def _without_experts(
    skeleton: Any, found: dict[str, Any], checkpoint: Checkpoint, path: str, revision: str | None
) -> Any:
    """transformers loads the rest in its own way. For each expert parameter it gets one value."""
    from transformers import GenerationConfig

    stand_ins = {
        name: torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        for prefix, layer in found.items()
        for name, parameter in layer.named_parameters(prefix, recurse=False)
    }
    try:
        generation = GenerationConfig.from_pretrained(path, revision=revision)
    except OSError:
        generation = GenerationConfig.from_model_config(skeleton.config)
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=checkpoint.all_but(set(stand_ins)) | stand_ins,
        dtype=skeleton.config.dtype,
        generation_config=generation,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"the checkpoint has no weights for {', '.join(missing[:4])}")
    model.name_or_path = model.config.name_or_path = path
    model._weight_conversions = checkpoint.conversions
    return model


def _read_experts(model: Any, names: list[str], checkpoint: Checkpoint, quiet: bool) -> None:
    from transformers.utils.logging import tqdm

    for prefix in tqdm(names, "Loading experts", unit="layer", disable=quiet):
        layer = model.get_submodule(prefix)
        sharding = layer.sharding
        for name in layers.parameter_names(layer):
            whole = getattr(layer, name)
            size = (len(sharding.experts), *whole.shape[1:])
            own = torch.empty(size, dtype=whole.dtype, device=sharding.ep.device)
            experts = checkpoint.experts(f"{prefix}.{name}", whole.shape, sharding.experts)
            for place, expert in enumerate(experts):
                own[place] = expert
            setattr(layer, name, sharding.parameter(own))
