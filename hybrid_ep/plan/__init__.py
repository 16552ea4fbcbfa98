"""Stages, regions and scopes, as plain data. Internal."""

from hybrid_ep.plan._cluster import Cluster
from hybrid_ep.plan._crew import MOVING, SUMMING, Crew, Geometry, combine_crew, dispatch_crew
from hybrid_ep.plan._memory import Lane, round_up
from hybrid_ep.plan._placement import Placement
from hybrid_ep.plan._plan import Plan, Stage
from hybrid_ep.plan._shape import SCALE_GROUP, Shape
from hybrid_ep.plan._tuning import Tuning

__all__ = [
    "MOVING",
    "SCALE_GROUP",
    "SUMMING",
    "Cluster",
    "Crew",
    "Geometry",
    "Lane",
    "Placement",
    "Plan",
    "Shape",
    "Stage",
    "Tuning",
    "combine_crew",
    "dispatch_crew",
    "round_up",
]
