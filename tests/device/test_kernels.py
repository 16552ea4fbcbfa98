"""What the compiler makes of the kernels: one GPU cannot show a scope or a fence to be wrong."""

import pytest

from hybrid_ep.backend.cuda.transport.nvshmem import link_nvshmem
from hybrid_ep.errors import ConfigError
from hybrid_ep.jit import KernelSpec, build
from hybrid_ep.plan import abi_header
from hybrid_ep.runtime.resources import resource_dir
from tests.device.specs import FAMILIES, spec_for
from tests.support.soft_nic.installs import install


@pytest.mark.parametrize(
    ("transport", "arch", "dtype", "nvshmem", "block_scaled"),
    [
        ("none", "sm_90", "bfloat16", None, False),
        ("none", "sm_100", "float16", None, True),
        ("ibgda", "sm_90", "float32", None, True),
        ("ibgda", "sm_100", "bfloat16", None, False),
        ("nvshmem", "sm_90", "bfloat16", "3.4.5", False),
        ("nvshmem", "sm_100", "bfloat16", "3.7.2", False),
    ],
)
def test_every_family_compiles(transport, arch, dtype, nvshmem, block_scaled):
    masking = transport == "ibgda"  # test_ptx.py builds that transport without.
    specs = [
        spec_for(family, transport, arch, dtype, masking=masking, block_scaled=block_scaled)
        for family in FAMILIES
    ]
    if nvshmem:
        specs = [link_nvshmem(spec, install(nvshmem)) for spec in specs]
    for family, cubin in zip(FAMILIES, build(specs), strict=True):
        assert cubin.startswith(b"\x7fELF") and f".text.{family}\0".encode() in cubin


def test_the_generated_header_is_current():
    written = (resource_dir("csrc") / abi_header.PATH).read_text()
    assert written == abi_header.header(), "run `make generated`"


def test_the_compiler_refuses_a_layout_that_python_has_wrong(tmp_path):
    drifted = abi_header.header().replace("  u16 via;", "  int via;")
    (tmp_path / "drifted.cu").write_text(drifted)
    with pytest.raises(ConfigError, match="static assertion failed"):
        build([KernelSpec(str(tmp_path / "drifted.cu"), "sm_90")])
