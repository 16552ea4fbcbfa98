"""What runs, in what order? Users reach these classes through `hybrid_ep`."""

from importlib import import_module
from typing import TYPE_CHECKING

from hybrid_ep.executor._planner import make_plan

__all__ = ["Dispatched", "Executor", "Handle", "Pending", "make_plan"]

# Imported on first use, so that making a plan does not load torch.
_MODULE_OF = {
    "Dispatched": "_results",
    "Executor": "_executor",
    "Handle": "_results",
    "Pending": "_results",
}

if TYPE_CHECKING:
    from hybrid_ep.executor._executor import Executor
    from hybrid_ep.executor._results import Dispatched, Handle, Pending
else:

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
