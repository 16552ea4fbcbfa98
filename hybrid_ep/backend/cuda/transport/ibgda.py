"""The `ibgda` backend: the kernels post to the NIC themselves, on NVSHMEM's queue pairs."""

import torch

from hybrid_ep.allocator.nvshmem import Install, NvshmemWorld, Version
from hybrid_ep.backend.cuda import CudaBackend
from hybrid_ep.backend.cuda.transport.nvshmem import HeapTransport, compiler_obstacle
from hybrid_ep.backend.interface import Context
from hybrid_ep.errors import ConfigError
from hybrid_ep.jit import KernelSpec, Module, build

# The releases whose private state csrc/transport/ibgda/state.cuh describes, and whether each lists
# its queue pairs by queue first. Nothing in the state tells, and a wrong guess posts to another
# peer, so a release is added only after its headers have been read.
_BY_QUEUE = {
    Version(3, 4, 5): False,
    Version(3, 5, 19): True,
    Version(3, 5, 21): True,
    Version(3, 6, 5): True,
    Version(3, 7, 0): True,
    Version(3, 7, 1): True,
    Version(3, 7, 2): True,
}


def lists_by_queue(version: Version) -> bool:
    if version not in _BY_QUEUE:
        raise ConfigError(
            f"the ibgda backend does not know the queue pairs of NVSHMEM {version}: "
            f"install one of {', '.join(map(str, _BY_QUEUE))}, or use the nvshmem backend"
        )
    return _BY_QUEUE[version]


def state_spec(install: Install, arch: str) -> KernelSpec:
    """The module that holds NVSHMEM's state. The kernels themselves need nothing of `install`."""
    return KernelSpec("transport/ibgda/state.cu", arch, include_dirs=(str(install.include),))


class IbgdaTransport(HeapTransport):
    header = "transport/ibgda.cuh"
    needs_ibgda = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        install, device = self.world.install, self.world.device
        by_queue = lists_by_queue(install.version)
        major, minor = torch.cuda.get_device_capability(device)
        (cubin,) = build([state_spec(install, f"sm_{major}{minor}")])
        self._module = Module(cubin, device.index)
        self.world.library.register(self._module)
        try:
            self._check_started()
        except BaseException:
            self.close(peers_alive=False)
            raise
        names = ("nvshmemi_device_state_d", "nvshmemi_ibgda_device_state_d")
        addresses = [self._module.global_address(name)[0] for name in names]
        self._state = torch.tensor([*addresses, by_queue], dtype=torch.int64, device=device)

    @property
    def state(self) -> int:
        return self._state.data_ptr()

    def close(self, peers_alive: bool) -> None:
        if self._module.handle:
            self.world.library.unregister(self._module)
            self._module.close()

    def _check_started(self) -> None:
        answers = self.ask_all(self._module, "has_queue_pairs")
        if failed := [rank for rank, ok in enumerate(answers) if not ok]:
            raise ConfigError(
                f"NVSHMEM runs without IBGDA's queue pairs on ranks {failed}: set "
                "NVSHMEM_IB_ENABLE_IBGDA=1 before anything starts NVSHMEM, keep "
                "NVSHMEM_IBGDA_NUM_RC_PER_PE above 0, and set NVSHMEM_DEBUG=INFO to see the cause"
            )


class IbgdaBackend(CudaBackend):
    name = "ibgda"
    transport_type = IbgdaTransport

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        if reason := super().unusable(context):
            return reason
        preflight = NvshmemWorld.preflight(context.peers, context.device)
        try:
            if preflight.version:
                lists_by_queue(preflight.version)
        except ConfigError as error:
            return str(error)
        return preflight.obstacle(needs_ibgda=True) or compiler_obstacle(context, links=False)
