"""What differs between the CUDA backends: where memory comes from, and how rails are driven."""

from dataclasses import replace

from hybrid_ep.allocator import Region, SharedRegion
from hybrid_ep.backend.interface import Context
from hybrid_ep.jit import KernelSpec, Module


class Transport:
    """The host side of a `hep::Transport` (csrc/transport/transport.cuh). This has no rails."""

    header = "transport/none.cuh"

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def state(self) -> int:
        """The device address that kernels get as `Transport::state`."""
        return 0

    def specialise(self, spec: KernelSpec) -> KernelSpec:
        """`spec` with what this transport needs to compile and link."""
        return replace(spec, defines=(*spec.defines, ("HEP_TRANSPORT", f'"{self.header}"')))

    def allocate(self, nbytes: int) -> Region:
        """Zeroed memory that this node's ranks map and that rails can read. Collective.

        The first allocation is the region that the verbs address. A put may also read a later one,
        at its distance from the first, modulo 2**64. The caller closes it.
        """
        cluster, peers = self.context.plan.cluster, self.context.peers
        node = cluster.nodes[cluster.node_of[peers.rank]]
        return SharedRegion(peers, node, nbytes, self.context.device)

    def attach(self, module: Module) -> None:
        """Prepares a module that has just been loaded, after the first allocation."""

    def detach(self, module: Module) -> None:
        """Undoes `attach`, before the module is closed."""

    def close(self, peers_alive: bool) -> None:
        """Called last, after the regions are closed. Collective only if `peers_alive`."""
