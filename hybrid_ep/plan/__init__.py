"""Stages, regions and scopes, as plain data. Internal."""

from hybrid_ep.plan._cluster import Cluster
from hybrid_ep.plan._placement import Placement
from hybrid_ep.plan._plan import Plan, Stage
from hybrid_ep.plan._shape import SCALE_GROUP, Shape

__all__ = ["SCALE_GROUP", "Cluster", "Placement", "Plan", "Shape", "Stage"]
