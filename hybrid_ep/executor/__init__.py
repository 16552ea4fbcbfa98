"""What runs, in what order? Users reach these classes through `hybrid_ep`."""

from hybrid_ep.executor.executor import Executor
from hybrid_ep.executor.handle import Dispatched, Handle, Pending
from hybrid_ep.executor.waves import Waves

__all__ = ["Dispatched", "Executor", "Handle", "Pending", "Waves"]
