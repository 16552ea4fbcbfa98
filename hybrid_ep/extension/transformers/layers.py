"""Finds a model's experts, and tells what they compute."""

from itertools import product
from typing import Any

import torch

from hybrid_ep.errors import ConfigError
from hybrid_ep.nn.gate import Gate, activate
from hybrid_ep.nn.wrappers import ExpertsModule

# transformers puts these on every experts module whose computation may be replaced.
_LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def expert_layers(model: torch.nn.Module) -> dict[str, Any]:
    layers = {
        name: module
        for name, module in model.named_modules()
        if all(hasattr(module, flag) for flag in _LAYOUT_FLAGS)
    }
    if not layers:
        raise ConfigError(
            f"{type(model).__name__} has no experts that can be sharded: pass a Mixture-of-Experts "
            "model of transformers 5 whose class supports `experts_implementation`"
        )
    for name, layer in layers.items():
        _check_layer(name, layer)
    shapes = {shape_of(layer) for layer in layers.values()}
    if len(shapes) > 1:
        raise ConfigError(
            f"the layers differ in (experts, hidden size), {sorted(shapes)}, and one executor has "
            "one shape: call shard_experts on each submodule whose layers are alike"
        )
    return layers


def _check_layer(name: str, layer: Any) -> None:
    if isinstance(layer, ExpertsModule):
        raise ConfigError(f"{name} is sharded already: load the model again to shard it anew")
    expected = parameter_names(layer)
    held = dict(layer.named_parameters(recurse=False))
    if set(held) != set(expected) or any(held[key].dtype not in _DTYPES for key in expected):
        found = {key: str(value.dtype) for key, value in held.items()}
        raise ConfigError(
            f"{name} holds {found}, not just {expected} in bfloat16, float16 or float32: "
            "load the model unquantised, in one of those"
        )


def parameter_names(layer: Any) -> list[str]:
    names = ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if layer.has_bias]


def shape_of(layer: Any) -> tuple[int, int]:
    """Experts and hidden size, from the weights: some models route in a narrower space."""
    return layer.down_proj.shape[0], layer.down_proj.shape[2 if layer.is_transposed else 1]


def intermediate_of(layer: Any) -> int | None:
    """For the executor's planner, if the experts will run as `hybrid_ep.nn`'s layer."""
    return layer.down_proj.shape[1 if layer.is_transposed else 2] if gate_of(layer) else None


def top_k_of(layer: Any) -> int:
    for name in _TOP_K_NAMES:
        value = getattr(layer.config, name, None)
        if isinstance(value, int):
            return value
    raise ConfigError(
        f"{type(layer.config).__name__} has none of {', '.join(_TOP_K_NAMES)}: "
        "pass the number of experts that a token chooses as top_k"
    )


def gate_of(layer: Any) -> Gate | None:
    """The `Gate` that gives what the layer's own activation does, if there is one.

    Each model writes its activation as code, so the candidates are tried on values of every size.
    """
    if not layer.has_gate or any(True for child in layer.children() for _ in child.parameters()):
        return None
    width = layer.gate_up_proj.shape[2 if layer.is_transposed else 1]
    like: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    probe = torch.randn(64, width, generator=torch.Generator().manual_seed(0), **like)
    probe *= torch.logspace(-1, 4, len(probe), **like)[:, None]
    wanted = layer._apply_gate(probe.clone())

    def numbers(*names: str) -> list[float]:
        values = (getattr(layer, name, None) for name in names)
        return [float(value) for value in values if isinstance(value, int | float) and value > 0]

    alphas, limits = numbers("alpha", "swiglu_alpha"), numbers("limit", "swiglu_limit")
    for settings in product([1.0, *alphas], [None, *limits], (0.0, 1.0), (False, True)):
        found = activate(gate := Gate(*settings), probe)
        if found.shape == wanted.shape and torch.allclose(found, wanted, 1e-5, 1e-7):
            return gate
    return None
