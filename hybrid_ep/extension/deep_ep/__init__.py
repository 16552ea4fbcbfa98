"""DeepEP's interfaces, as adapters over `Executor`. docs/frameworks.md is the manual."""

from hybrid_ep.extension.deep_ep.buffer import Buffer
from hybrid_ep.extension.deep_ep.config import Config, HybridEpConfigInstance, topk_idx_t
from hybrid_ep.extension.deep_ep.elastic import ElasticBuffer, EPBuffer
from hybrid_ep.extension.deep_ep.elastic_handle import EPHandle
from hybrid_ep.extension.deep_ep.events import EventHandle, EventOverlap
from hybrid_ep.extension.deep_ep.hybrid import HybridEPBuffer
from hybrid_ep.extension.deep_ep.module_paths import install
from hybrid_ep.extension.deep_ep.redundancy import BufferAllocator

__all__ = [
    "Buffer",
    "BufferAllocator",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "install",
    "topk_idx_t",
]
