"""Mixture-of-Experts dispatch and combine: logic in Python, kernels in CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING

from hybrid_ep.errors import CapacityError, ConfigError, Error, InputError, PeerError
from hybrid_ep.version import __version__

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
    "Waves",
    "__version__",
]

# Imported on first use: torch takes seconds to load, and reading a file needs none of it.
_PACKAGE_OF = {
    "Dispatched": "executor",
    "Executor": "executor",
    "Handle": "executor",
    "Pending": "executor",
    "Topology": "topology",
    "Waves": "executor",
}

if TYPE_CHECKING:
    from hybrid_ep.executor import Dispatched, Executor, Handle, Pending, Waves
    from hybrid_ep.topology import Topology
else:

    def __getattr__(name: str) -> object:
        if name not in _PACKAGE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
