"""Stages, regions and scopes, as plain data. Internal."""

from hybrid_ep.plan.abi import SCALE_GROUP
from hybrid_ep.plan.c_layout import round_up
from hybrid_ep.plan.cluster import Cluster
from hybrid_ep.plan.placement import Placement
from hybrid_ep.plan.plan import Plan
from hybrid_ep.plan.shape import Shape
from hybrid_ep.plan.stages import Stage
from hybrid_ep.plan.tuning import Tuning
from hybrid_ep.plan.warps import (
    LOW_LATENCY_SUMMING,
    MOVING,
    SUMMING,
    Geometry,
    WarpMap,
)
from hybrid_ep.plan.wire import Format, WireFormat
from hybrid_ep.plan.workspace import Workspace

__all__ = [
    "LOW_LATENCY_SUMMING",
    "MOVING",
    "SCALE_GROUP",
    "SUMMING",
    "Cluster",
    "Format",
    "Geometry",
    "Placement",
    "Plan",
    "Shape",
    "Stage",
    "Tuning",
    "WarpMap",
    "WireFormat",
    "Workspace",
    "round_up",
]
