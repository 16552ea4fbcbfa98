"""The builds that the tests of the compiler's output look at."""

from dataclasses import replace

from hybrid_ep import Topology
from hybrid_ep.backend.cuda.families import families, kernel_spec
from hybrid_ep.plan import Cluster, Shape
from hybrid_ep.plan.planner import make_plan

FAMILIES = ("dispatch", "combine", "low_latency_dispatch", "low_latency_combine")
NORMAL = FAMILIES[:2]


def spec_for(
    family,
    transport="none",
    arch="sm_90",
    dtype="bfloat16",
    bypass="gpu",
    masking=False,
    block_scaled=False,
):
    nodes = 1 if transport == "none" else 2
    topology = Topology(
        nodes=nodes, ranks_per_node=4, kernels={"release_scope": {"bypass": bypass}}
    )
    cluster = Cluster((4,) * nodes, maskable=masking)
    plan = make_plan(topology, cluster, Shape(64, 8, 2, 16, 4, dtype=dtype))
    assert families(plan) == FAMILIES
    spec = kernel_spec(plan, family, arch, block_scaled)
    return replace(spec, defines=(*spec.defines, ("HEP_TRANSPORT", f'"transport/{transport}.cuh"')))
