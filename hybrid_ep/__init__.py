"""Mixture-of-Experts dispatch and combine: logic in Python, kernels in CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING

from hybrid_ep._errors import CapacityError, ConfigError, Error, InputError, PeerError

__version__ = "0.1.0"

__all__ = [
    "CapacityError",
    "ConfigError",
    "Dispatched",
    "Error",
    "Executor",
    "Handle",
    "InputError",
    "PeerError",
    "Pending",
    "Topology",
    "__version__",
]

# Imported on first use: torch takes seconds to load, and reading a file needs none of it.
_ROOM_OF = {
    "Dispatched": "executor",
    "Executor": "executor",
    "Handle": "executor",
    "Pending": "executor",
    "Topology": "topology",
}

if TYPE_CHECKING:
    from hybrid_ep.executor import Dispatched, Executor, Handle, Pending
    from hybrid_ep.topology import Topology
else:

    def __getattr__(name: str) -> object:
        if name not in _ROOM_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ROOM_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
