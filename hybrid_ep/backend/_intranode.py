"""The `intranode` backend: the tuned kernels within one NVLink domain."""

from hybrid_ep.backend._interface import Context
from hybrid_ep.backend._tuned import TunedBackend


class IntranodeBackend(TunedBackend):
    name = "intranode"

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        if (nodes := len(context.plan.cluster.nodes)) > 1:
            return f"the group spans {nodes} nodes: use backend: nvshmem, ibgda or torch"
        return super().unusable(context)
