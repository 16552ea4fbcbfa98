"""The expert layer as a module, which owns its weights. docs/layer.md is its manual."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hybrid_ep.errors import ConfigError
from hybrid_ep.executor import Executor
from hybrid_ep.nn.call import Options
from hybrid_ep.nn.checks import check_spare_experts
from hybrid_ep.nn.gate import SWIGLU, Gate
from hybrid_ep.nn.layer import apply
from hybrid_ep.nn.local import Matrices
from hybrid_ep.nn.mesh import from_first, mesh_of, together
from hybrid_ep.nn.sharding import Sharding, local_of
from hybrid_ep.nn.wrappers import ExpertsModule, watch_wrappers

NAMES = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


class Experts(ExpertsModule):
    """SwiGLU experts, of which each rank holds its own. Construction and calls are collective.

    The parameters are DTensors of all the experts, sharded over the executor's ranks. Their
    gradients are those of the mean of the ranks' losses, as with DistributedDataParallel.

    Args:
        ep: Moves the rows. One executor serves all layers.
        intermediate: I, the channels between an expert's two matrices.
        mesh: The executor's group, if that is not the default one. Or a mesh whose "ep" dimension
            is that group, and whose other dimension holds replicas, for data parallelism.
        bias: Gives both matrices a bias.
        gate: Another activation of the same family, such as gpt-oss's.
        dtype: Of the parameters. By default the executor's.
        placement: The rank of each expert of this layer, in place of the executor's.
        sms: The SMs that the fast path's GEMMs may use. By default, all.
        spare_experts: Slots on each rank for copies of busy ranks' experts, which even the load.
    """

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

    def __init__(
        self,
        ep: Executor,
        intermediate: int,
        *,
        mesh: DeviceMesh | dist.ProcessGroup | None = None,
        bias: bool = False,
        gate: Gate = SWIGLU,
        dtype: torch.dtype | None = None,
        placement: Sequence[int] | None = None,
        sms: int | None = None,
        spare_experts: int = 0,
    ) -> None:
        super().__init__()
        mesh = mesh_of(mesh, ep.device)
        with together(mesh, "make its experts"):
            if type(intermediate) is not int or intermediate < 1:
                raise ConfigError(f"intermediate={intermediate!r} must be an integer of at least 1")
            check_spare_experts(spare_experts, ConfigError)
            self.sharding = Sharding(ep, mesh, placement)
            both, hidden = 2 * intermediate, ep.hidden
            shapes = [(both, hidden), (hidden, intermediate), (both,), (hidden,)]
            for name, shape in zip(NAMES, shapes, strict=True):
                size = (len(self.local_experts), *shape)
                own = torch.empty(size, dtype=dtype or ep.dtype, device=ep.device)
                wanted = bias or not name.endswith("bias")
                self.register_parameter(name, self.sharding.parameter(own) if wanted else None)
        first = int(from_first(mesh, torch.tensor([spare_experts], device=ep.device)))
        with together(mesh, "make its experts"):
            if spare_experts != first:
                raise ConfigError(f"spare_experts={spare_experts}, and the first rank has {first}")
        self.gate, self.sms, self.spare_experts = gate, sms, spare_experts
        self.reset_parameters()
        watch_wrappers()

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts, ascending."""
        return list(self.sharding.experts)

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does, but with biases of zero. Collective.

        One draw on the first rank seeds them all, so an expert starts alike wherever it lives.
        """
        device = self.sharding.ep.device
        seed = int(
            from_first(self.sharding.mesh, torch.randint(2**62, (1,), device="cpu").to(device))
        )
        matrices = local_of(self.gate_up_proj), local_of(self.down_proj)
        for place, expert in enumerate(self.local_experts):
            generator = torch.Generator(device).manual_seed(seed + expert)
            for own in matrices:
                bound = own.shape[2] ** -0.5
                own[place].uniform_(-bound, bound, generator=generator)
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                local_of(bias).zero_()

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        max_rows: int | None = None,
        low_latency: bool = False,
        waves: int | None = None,
    ) -> Tensor:
        """See `swiglu_experts`."""
        sharding = self.sharding
        held = (self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias)
        matrices = Matrices(*[p if p is None else sharding.own(p) for p in held])  # type: ignore[arg-type]
        routing = (max_rows, low_latency, sharding.placement)
        options = Options(self.gate, *routing, self.sms, sharding.scale, self.spare_experts, waves)
        return apply(sharding.ep, (x, topk_ids, topk_weights), matrices, options)

    def extra_repr(self) -> str:
        experts, hidden, inner = self.down_proj.shape
        return f"{len(self.local_experts)} of {experts}, hidden={hidden}, intermediate={inner}"
