"""The kernel families, and what each is compiled for.

Shapes are arguments, not template parameters, so one build serves all but ragged rows.
"""

from hybrid_ep.backend._tuned import _abi
from hybrid_ep.jit import KernelSpec
from hybrid_ep.plan import MOVING, SUMMING, Crew, Geometry, Plan

_REGISTERS = 65536


def is_ragged(plan: Plan) -> bool:
    """Whether some form of a row, FP8 too, is no multiple of the 16 bytes that TMA needs."""
    return plan.shape.hidden % 16 != 0


def geometry(family: str) -> Geometry:
    return SUMMING if family == "combine" else MOVING


def encode(crew: Crew, family: str) -> list[int]:
    """The `Duty` (see csrc/core/crew.cuh) of each warp of each block."""
    duties = []
    for teams in crew:
        block: list[int] = []
        workers = 0
        for role, channel, warps in teams:
            first = len(block)
            for _ in range(warps):
                block.append(role | first << 4 | workers << 9 | channel << 16)
                workers += role.moves_rows
        duties += block + [0] * (geometry(family).warps - len(block))
    return duties


def families(plan: Plan) -> tuple[str, ...]:
    streamed = ("dispatch", "combine")
    return (*streamed, "decode_dispatch", "decode_combine") if plan.decode else streamed


def kernel_spec(plan: Plan, family: str, arch: str) -> KernelSpec:
    """All but the transport's part."""
    defines = {
        "HEP_ITEM": plan.shape.dtype,
        "HEP_RAGGED": int(is_ragged(plan)),
        "HEP_MASKING": int(plan.cluster.maskable),
        "HEP_WORKERS": geometry(family).workers,
        "HEP_TILE_BYTES": geometry(family).tile_bytes,
        "HEP_BYPASS_SCOPE": plan.tuning.bypass_scope,
        "HEP_NVLINK_SCOPE": plan.tuning.nvlink_scope,
        "HEP_RAIL_SCOPE": plan.tuning.rail_scope,
        "HEP_SHARED_BYTES": _abi.SHARED_BYTES,
        "HEP_WORLD_WORDS": len(_abi.World._fields),
        "HEP_CALL_WORDS": len(_abi.CALL_FIELDS),
    }
    pairs = tuple((name, str(value)) for name, value in defines.items())
    # Launch bounds do not reach functions that are compiled apart, as they are for a device link.
    registers = _REGISTERS // (32 * geometry(family).warps) // 8 * 8
    return KernelSpec(f"kernels/{family}.cu", arch, pairs, flags=(f"-maxrregcount={registers}",))
