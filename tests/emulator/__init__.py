"""Runs the CUDA sources on an x86-64 CPU, with ranks as processes over shared memory.

It checks a kernel's logic, its alignment and the order of its bulk copies. It cannot check scopes,
proxy fences or speed. A broken rule aborts the process, with the thread and source line on stderr.
HYBRID_EP_EMULATOR_SEED picks another order of warps.
"""

from tests.emulator._memory import EmulatedHostWords, EmulatedRegion
from tests.emulator._module import EmulatedModule, load

__all__ = ["EmulatedHostWords", "EmulatedModule", "EmulatedRegion", "load"]
