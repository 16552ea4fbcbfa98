"""Where bytes live, and who may map them. Internal: none of this is public interface."""

from hybrid_ep.allocator._host import HostWords
from hybrid_ep.allocator._region import Region, device_tensor
from hybrid_ep.allocator._shared import SharedRegion

__all__ = ["HostWords", "Region", "SharedRegion", "device_tensor"]
