"""Makes a plan from a topology and a shape. Needs no GPU."""

from hybrid_ep.plan import Cluster, Plan, Shape
from hybrid_ep.topology import Topology


def make_plan(topology: Topology, cluster: Cluster, shape: Shape, sms: int | None = None) -> Plan:
    """The plan for the part of `topology` that `cluster` covers. `sms` overrides the file's."""
    wanted = topology.kernels.sms
    return Plan(cluster, shape, sms or (wanted if isinstance(wanted, int) else 16))
