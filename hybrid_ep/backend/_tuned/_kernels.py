"""The kernel families, and what each is compiled for.

Shapes are arguments, not template parameters, so one build serves every model.
"""

from hybrid_ep.backend._tuned import _abi
from hybrid_ep.jit import KernelSpec
from hybrid_ep.plan import WORKERS, Crew, Plan, combine_crew, dispatch_crew


def crews(plan: Plan) -> dict[str, Crew]:
    """The crew of each kind of streamed call."""
    rails = len(plan.cluster.nodes) > 1
    return {
        "dispatch": dispatch_crew(plan.sms, rails),
        "combine": combine_crew(plan.sms, rails, in_place=False),
        "combine_in_place": combine_crew(plan.sms, rails, in_place=True),
    }


def warps_of(crew: Crew) -> int:
    return max(sum(team.warps for team in teams) for teams in crew)


def encode(crew: Crew) -> list[int]:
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
        duties += block + [0] * (warps_of(crew) - len(block))
    return duties


def block_warps(plan: Plan) -> dict[str, int]:
    """The families that `plan` needs, each with the warps in its block."""
    warps = {name: warps_of(crews(plan)[name]) for name in ("dispatch", "combine")}
    if plan.decode:
        warps |= dict.fromkeys(("decode_dispatch", "decode_combine"), WORKERS + 1)
    return warps


def kernel_spec(plan: Plan, family: str, arch: str) -> KernelSpec:
    """All but the transport's part."""
    defines = {
        "HEP_ITEM": plan.shape.dtype,
        "HEP_WARPS": block_warps(plan)[family],
        "HEP_BYPASS_SCOPE": plan.tuning.bypass_scope,
        "HEP_NVLINK_SCOPE": plan.tuning.nvlink_scope,
        "HEP_RAIL_SCOPE": plan.tuning.rail_scope,
        "HEP_SHARED_BYTES": _abi.SHARED_BYTES,
        "HEP_WORLD_WORDS": len(_abi.World._fields),
        "HEP_CALL_WORDS": len(_abi.Call._fields),
    }
    pairs = tuple((name, str(value)) for name, value in defines.items())
    return KernelSpec(f"kernels/{family}.cu", arch, pairs)
