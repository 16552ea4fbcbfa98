"""The process that owns a bed's arenas and runs its NIC: `python -m tests.responder.server CONFIG`.

A rank cannot run the NIC itself, since synchronising its device, freeing memory or loading a
module would wait for the NIC's kernel. This prints the arenas' IPC handles, starts at the first
line of its input, and ends with the input.
"""

import ctypes
import json
import select
import sys

from hybrid_ep._driver import api, call, on_device
from hybrid_ep.jit import KernelSpec, Module, build
from tests.responder.fabric import HEAP_OFFSET, HERE, Config

# The ranks' kernels need 128 of a Hopper's 132 SMs to themselves.
BLOCKS, THREADS = 2, 1024
SHIFT_NS = 2_000_000


def spec(arch):
    return KernelSpec(str(HERE / "server.cu"), arch)


def _arch():
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    attributes = (getattr(api().CUdevice_attribute, name) for name in names)
    major, minor = (call("cuDeviceGetAttribute", a, call("cuDeviceGet", 0)) for a in attributes)
    return f"sm_{major}{minor}"


def main(config):
    assert config.ranks**2 * config.queues * config.nics <= BLOCKS * THREADS
    arenas = [call("cuMemAlloc", HEAP_OFFSET + config.heap_bytes) for _ in range(config.ranks)]
    module = Module(build([spec(_arch())])[0], 0)
    launch = module.launcher("serve", BLOCKS, THREADS, 0, config.words([*map(int, arenas)]))
    handles = [call("cuIpcGetMemHandle", arena) for arena in arenas]
    print(json.dumps([handle_bytes(handle)[:].hex() for handle in handles]), flush=True)
    if not sys.stdin.readline():
        return
    while not select.select([sys.stdin], [], [], 0)[0]:
        launch(0, (SHIFT_NS,))
        call("cuCtxSynchronize")


def handle_bytes(handle):
    """The memory of a CUipcMemHandle. Some releases of cuda-bindings do not expose its field."""
    return (ctypes.c_char * 64).from_address(handle.getPtr())


if __name__ == "__main__":
    with on_device(0):
        main(Config(*json.loads(sys.argv[1])))
