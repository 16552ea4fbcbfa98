"""Gives the adapters the module paths under which callers import DeepEP."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from hybrid_ep.errors import ConfigError
from hybrid_ep.extension.deep_ep.buffer import Buffer
from hybrid_ep.extension.deep_ep.config import Config, HybridEpConfigInstance, topk_idx_t
from hybrid_ep.extension.deep_ep.elastic import ElasticBuffer, EPBuffer
from hybrid_ep.extension.deep_ep.elastic_handle import EPHandle
from hybrid_ep.extension.deep_ep.events import EventHandle, EventOverlap
from hybrid_ep.extension.deep_ep.hybrid import HybridEPBuffer
from hybrid_ep.extension.deep_ep.hybrid_routing import indices_to_map
from hybrid_ep.extension.deep_ep.redundancy import BufferAllocator

ORIGIN = "hybrid_ep"
_VERSION = "2.1.0+hybrid.ep"
_EVENTS = (EventHandle, EventOverlap)
_BUFFERS = (Buffer, ElasticBuffer, EPBuffer, HybridEPBuffer)
# A package comes before its modules.
_MODULES = {
    "deep_ep": (*_BUFFERS, *_EVENTS, BufferAllocator, Config, EPHandle, HybridEpConfigInstance),
    "deep_ep._C": (Config, EventHandle),
    "deep_ep.buffer": (Buffer, Config, *_EVENTS),
    "deep_ep.buffers": (),
    "deep_ep.buffers.allocator": (BufferAllocator,),
    "deep_ep.buffers.elastic": (ElasticBuffer, EPHandle),
    "deep_ep.buffers.ep": (EPBuffer, EPHandle),
    "deep_ep.buffers.legacy": (Buffer, Config),
    "deep_ep.hybrid_ep_buffer": (HybridEPBuffer, indices_to_map),
    "deep_ep.utils": _EVENTS,
    "deep_ep.utils.event": _EVENTS,
    "hybrid_ep_cpp": (HybridEpConfigInstance,),
}


def install() -> None:
    """Makes `import deep_ep` give these adapters, in this process. May be repeated.

    Call it before importing the framework, since frameworks look for `deep_ep` as they load.
    """
    if (present := sys.modules.get("deep_ep")) is not None:
        if getattr(present.__spec__, "origin", None) == ORIGIN:
            return
        raise ConfigError(
            f"another deep_ep is already imported ({present!r}): "
            "call install() before importing it, or any framework that does"
        )
    for name, members in _MODULES.items():
        is_package = any(other.startswith(f"{name}.") for other in _MODULES)
        module = module_from_spec(ModuleSpec(name, None, origin=ORIGIN, is_package=is_package))
        vars(module).update({member.__name__: member for member in members})  # type: ignore[attr-defined]
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    vars(sys.modules["deep_ep"]).update(__version__=_VERSION, topk_idx_t=topk_idx_t)
    vars(sys.modules["deep_ep._C"]).update(topk_idx_t=topk_idx_t)
