"""A plan: the stages that a token goes through, and the memory that they need."""

from dataclasses import dataclass
from typing import Literal

from hybrid_ep.plan._cluster import Cluster
from hybrid_ep.plan._shape import Shape

Scope = Literal["gpu", "sys"]
Link = Literal["local", "bypass", "nvlink", "rail"]


@dataclass(frozen=True)
class Stage:
    """One step of a call. `scope` is that of the signal with which it publishes its rows."""

    name: str
    link: Link
    scope: Scope
    sms: int


@dataclass(frozen=True)
class Plan:
    """The same on every rank, and for every backend."""

    cluster: Cluster
    shape: Shape
    sms: int
    dispatch: tuple[Stage, ...] = ()
    combine: tuple[Stage, ...] = ()
