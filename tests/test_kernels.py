"""What the compiler makes of the kernels: one GPU cannot show a scope or a fence to be wrong."""

import re
from dataclasses import replace

import pytest

from hybrid_ep import Topology
from hybrid_ep._resources import resource_dir
from hybrid_ep.backend._nvshmem import link_nvshmem
from hybrid_ep.backend._tuned import _abi
from hybrid_ep.backend._tuned._kernels import families, kernel_spec
from hybrid_ep.executor._planner import make_plan
from hybrid_ep.jit import build
from hybrid_ep.plan import Cluster, Shape
from tests.responder.installs import install

FAMILIES = ("dispatch", "combine", "decode_dispatch", "decode_combine")
STREAMED = FAMILIES[:2]


def spec_for(family, transport="none", arch="sm_90", dtype="bfloat16", bypass="gpu", masking=False):
    nodes = 1 if transport == "none" else 2
    topology = Topology(
        nodes=nodes, ranks_per_node=4, kernels={"release_scope": {"bypass": bypass}}
    )
    cluster = Cluster((4,) * nodes, maskable=masking)
    plan = make_plan(topology, cluster, Shape(64, 8, 2, 16, 4, dtype=dtype))
    assert families(plan) == FAMILIES
    spec = kernel_spec(plan, family, arch)
    return replace(spec, defines=(*spec.defines, ("HEP_TRANSPORT", f'"transport/{transport}.cuh"')))


@pytest.mark.parametrize(
    ("transport", "arch", "dtype", "nvshmem"),
    [
        ("none", "sm_90", "bfloat16", None),
        ("none", "sm_100", "float16", None),
        ("ibgda", "sm_90", "float32", None),
        ("ibgda", "sm_100", "bfloat16", None),
        ("nvshmem", "sm_90", "bfloat16", "3.4.5"),
        ("nvshmem", "sm_100", "bfloat16", "3.7.2"),
    ],
)
def test_every_family_compiles(transport, arch, dtype, nvshmem):
    masking = transport == "ibgda"  # test_ptx.py builds that transport without.
    specs = [spec_for(family, transport, arch, dtype, masking=masking) for family in FAMILIES]
    if nvshmem:
        specs = [link_nvshmem(spec, install(nvshmem)) for spec in specs]
    for family, cubin in zip(FAMILIES, build(specs), strict=True):
        assert cubin.startswith(b"\x7fELF") and f".text.{family}\0".encode() in cubin


@pytest.mark.parametrize(
    ("name", "fields"), [("World", _abi.World._fields), ("Call", _abi.CALL_FIELDS)]
)
def test_the_host_mirrors_the_structs(name, fields):
    source = (resource_dir("csrc") / "core" / "abi.cuh").read_text()
    body = re.search(rf"struct {name} {{(.*?)\n}};", source, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)\s*[,;]", re.sub(r"//.*", "", body))) == fields
