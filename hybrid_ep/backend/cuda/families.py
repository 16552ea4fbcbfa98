"""The kernel families, and what each is compiled for.

Shapes are arguments, not template parameters, so one build serves all but unaligned rows.
MXFP8, NVFP4 and FP8 sums would slow the other calls, so they have a `block_scaled` build of their
own, made on first use.
"""

from hybrid_ep.backend.cuda.link_model import link_share
from hybrid_ep.jit import KernelSpec
from hybrid_ep.plan import LOW_LATENCY_SUMMING, MOVING, SUMMING, Geometry, Plan

_REGISTERS = 65536
_SOURCES = {
    "dispatch": "normal/dispatch",
    "combine": "normal/combine",
    "low_latency_dispatch": "low_latency/dispatch",
    "low_latency_combine": "low_latency/combine",
}


def is_unaligned(plan: Plan, block_scaled: bool = False) -> bool:
    """Whether some form of a row, cast too, is no multiple of the 16 bytes that TMA needs."""
    return plan.shape.hidden % (32 if block_scaled else 16) != 0


def geometry(family: str) -> Geometry:
    return {"combine": SUMMING, "low_latency_combine": LOW_LATENCY_SUMMING}.get(family, MOVING)


def families(plan: Plan) -> tuple[str, ...]:
    normal = ("dispatch", "combine")
    return (*normal, "low_latency_dispatch", "low_latency_combine") if plan.decode else normal


def kernel_spec(plan: Plan, family: str, arch: str, block_scaled: bool = False) -> KernelSpec:
    """All but the transport's part."""
    block = geometry(family)
    defines = {
        "HEP_ITEM": plan.shape.dtype,
        "HEP_UNALIGNED": int(is_unaligned(plan, block_scaled)),
        "HEP_MASKING": int(plan.cluster.maskable),
        "HEP_LINK_MODEL": int(link_share() is not None),
        "HEP_WORKERS": block.workers,
        "HEP_SLOT_BYTES": block.slot_bytes,
        "HEP_BYPASS_SCOPE": plan.tuning.bypass_scope,
        "HEP_NVLINK_SCOPE": plan.tuning.nvlink_scope,
        "HEP_RAIL_SCOPE": plan.tuning.rail_scope,
        "HEP_BLOCK_SCALED": int(block_scaled),
    }
    pairs = tuple((name, str(value)) for name, value in defines.items())
    # Launch bounds do not reach functions that are compiled apart, as they are for a device link.
    registers = _REGISTERS // (32 * block.warps) // 8 * 8
    return KernelSpec(f"{_SOURCES[family]}.cu", arch, pairs, flags=(f"-maxrregcount={registers}",))
