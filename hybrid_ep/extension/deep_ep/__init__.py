"""DeepEP's interfaces, as adapters over `Executor`. docs/frameworks.md is the manual."""

from hybrid_ep.extension.deep_ep._buffer import Buffer
from hybrid_ep.extension.deep_ep._config import Config, HybridEpConfigInstance, topk_idx_t
from hybrid_ep.extension.deep_ep._elastic import ElasticBuffer, EPBuffer
from hybrid_ep.extension.deep_ep._elastic_handle import EPHandle
from hybrid_ep.extension.deep_ep._events import EventHandle, EventOverlap
from hybrid_ep.extension.deep_ep._hybrid import HybridEPBuffer
from hybrid_ep.extension.deep_ep._install import install

__all__ = [
    "Buffer",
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
