"""An all-gather that launches no kernel. Users reach it through `hybrid_ep.extension`."""

from hybrid_ep.extension._all_gather._gather import AllGather

__all__ = ["AllGather"]
