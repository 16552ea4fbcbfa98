"""Replica experts: busy ranks' experts are copied into idle ranks' spare slots, in each call."""

from hybrid_ep.nn.replicas.plan import ReplicaPlan
from hybrid_ep.nn.replicas.spares import Spares

__all__ = ["ReplicaPlan", "Spares"]
