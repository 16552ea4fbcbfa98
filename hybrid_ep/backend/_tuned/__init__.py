"""The host side of the CUDA kernels, which `intranode`, `nvshmem` and `ibgda` share."""

from hybrid_ep.backend._tuned._backend import TunedBackend
from hybrid_ep.backend._tuned._transport import Transport

__all__ = ["Transport", "TunedBackend"]
