"""A whole expert layer, and what it takes to train one. docs/layer.md is its manual."""

from hybrid_ep.nn.clip import clip_grad_norm_
from hybrid_ep.nn.experts import Experts
from hybrid_ep.nn.gate import Gate
from hybrid_ep.nn.layer import swiglu_experts
from hybrid_ep.nn.replicas import ReplicaPlan

__all__ = ["Experts", "Gate", "ReplicaPlan", "clip_grad_norm_", "swiglu_experts"]
