"""A plan: the stages that a token goes through, and the memory that they need."""

from dataclasses import dataclass
from functools import cached_property

from hybrid_ep.plan.cluster import Cluster
from hybrid_ep.plan.layout import Memory, lay_out
from hybrid_ep.plan.shape import Shape
from hybrid_ep.plan.stages import Stage, combine_stages, dispatch_stages, low_latency_stages
from hybrid_ep.plan.tuning import Tuning
from hybrid_ep.plan.warps import WarpMap, combine_warp_map, dispatch_warp_map
from hybrid_ep.topology import Links


@dataclass(frozen=True)
class Plan:
    """The same on every rank, and for every backend. The kernels run its warp maps."""

    cluster: Cluster
    shape: Shape
    links: Links
    tuning: Tuning

    @property
    def has_rails(self) -> bool:
        return len(self.cluster.nodes) > 1

    def has_forwarders(self, low_latency: bool) -> bool:
        """Whether rows pass a rank between a rail and NVLink. Low-latency ones go straight."""
        return self.has_rails and not low_latency

    @property
    def dispatch_warps(self) -> WarpMap:
        return dispatch_warp_map(self.sms, self.has_rails)

    @property
    def combine_warps(self) -> WarpMap:
        return combine_warp_map(self.sms, self.has_rails)

    @property
    def dispatch(self) -> tuple[Stage, ...]:
        return dispatch_stages(self.dispatch_warps, self.tuning)

    @property
    def combine(self) -> tuple[Stage, ...]:
        return combine_stages(self.combine_warps, self.tuning)

    @property
    def decode(self) -> tuple[Stage, ...]:
        """Empty without `decode_tokens`."""
        return low_latency_stages(self.tuning, self.has_rails) if self.shape.decode_tokens else ()

    @property
    def sms(self) -> int:
        return self.tuning.sms

    @cached_property
    def memory(self) -> Memory:
        """What a CUDA backend allocates on each rank."""
        return lay_out(self.cluster, self.shape, self.tuning)

    def __str__(self) -> str:
        sizes = self.cluster.node_sizes
        nodes = (
            f"{len(sizes)} x {sizes[0]}" if len(set(sizes)) == 1 else " + ".join(map(str, sizes))
        )
        shape = self.shape
        lines = [
            f"{nodes} ranks, hidden {shape.hidden} {shape.dtype}, {shape.num_experts} experts, "
            f"top-{shape.top_k}, up to {shape.max_tokens} tokens"
        ]
        calls = {"dispatch": self.dispatch, "combine": self.combine, "decode": self.decode}
        for call, stages in calls.items():
            for number, stage in enumerate(stages):
                title = "" if number else call
                lines.append(f"{title:<9}{stage.name:<12}{stage.link:<8}{stage.does}")
        return "\n".join(lines)


def fits_side_stream(plan: Plan, gpu_sms: int) -> bool:
    """Whether a normal call may leave the caller's stream, and so meet a low-latency one.

    Without room for both, each could get only some of its SMs, and both would hang.
    """
    return plan.sms + plan.tuning.decode_sms * bool(plan.decode) <= gpu_sms
