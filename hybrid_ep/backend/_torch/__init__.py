"""The backend that needs nothing but torch.distributed."""

from hybrid_ep.backend._torch._backend import TorchBackend

__all__ = ["TorchBackend"]
