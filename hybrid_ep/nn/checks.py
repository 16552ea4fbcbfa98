"""Checks of the arguments that the layer, its modules and `ReplicaPlan` have in common."""

from hybrid_ep.errors import Error, InputError
from hybrid_ep.executor import Executor


def check_executor(ep: object) -> None:
    if not isinstance(ep, Executor):
        raise InputError(f"ep must be a hybrid_ep.Executor, not a {type(ep).__name__}")


def check_placement(placement: object) -> None:
    if not (placement is None or isinstance(placement, list | tuple)):
        kind = type(placement).__name__
        raise InputError(f"placement must be a list of each expert's rank, not a {kind}")


def check_spare_experts(count: object, error: type[Error], least: int = 0) -> None:
    if type(count) is not int or count < least:
        raise error(f"spare_experts={count!r} must be an integer of at least {least}")
