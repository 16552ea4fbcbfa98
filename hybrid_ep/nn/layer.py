"""The expert layer, for a caller who owns the weights. docs/layer.md is its manual."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybrid_ep.executor import Executor
from hybrid_ep.executor.turns import Turns
from hybrid_ep.nn import schedule, traced
from hybrid_ep.nn.call import Options, prepare
from hybrid_ep.nn.checks import check_executor
from hybrid_ep.nn.gate import SWIGLU, Gate
from hybrid_ep.nn.local import Matrices
from hybrid_ep.nn.overlap import Overlap, overlap_for
from hybrid_ep.nn.replicas.passes import forward_turns, spares_in_call
from hybrid_ep.runtime.torch_compat import outside_graph


def swiglu_experts(
    ep: Executor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate: Gate = SWIGLU,
    max_rows: int | None = None,
    low_latency: bool = False,
    placement: Sequence[int] | None = None,
    sms: int | None = None,
    spare_experts: int = 0,
    waves: int | None = None,
) -> Tensor:
    """The weighted sum, over each token's experts, of `down(silu(gate(x)) * up(x))`. Collective.

    The gradient of this rank's experts is the sum over all ranks' tokens.

    Args:
        ep: Moves the rows.
        x: `[..., H]`. The result has its shape, and the executor's dtype.
        topk_ids: `[..., K]` integers. -1 means no expert.
        topk_weights: Shaped like the ids.
        gate_up: `[L, 2I, H]` with the gate's rows first, in the order of `ep.local_experts`.
        down: `[L, H, I]`.
        gate_up_bias: `[L, 2I]`.
        down_bias: `[L, H]`.
        gate: Another activation of the same family, such as gpt-oss's.
        max_rows: The most rows that this rank's experts may get, so that the host does not wait.
        low_latency: Uses the decode protocol, for up to `ep.decode_tokens` tokens.
        placement: The rank of each expert, in place of the executor's.
        sms: The SMs that the fast path's GEMMs may use. By default, all.
        spare_experts: Slots on each rank for copies of busy ranks' experts, which even the load.
        waves: Cuts the tokens into 1 to 4, whose transfers run beside the others' GEMMs. By
            default the planner chooses.
    """
    matrices = Matrices(gate_up, down, gate_up_bias, down_bias)
    options = Options(gate, max_rows, low_latency, placement, sms, 1.0, spare_experts, waves)
    return apply(ep, (x, topk_ids, topk_weights), matrices, options)


def apply(
    ep: Executor, tokens: tuple[Tensor, Tensor, Tensor], matrices: Matrices, options: Options
) -> Tensor:
    compiling = torch.compiler.is_compiling()
    fixed = options.max_rows is not None or options.low_latency
    if compiling and (options.spare_experts != 0 or options.waves not in (None, 1) or not fixed):
        return outside_graph(apply, ep, tokens, matrices, options)
    check_executor(ep)
    overlap = Overlap() if compiling else overlap_for(ep, matrices, options)
    try:
        call, flat, matrices = prepare(ep, tokens, matrices, options)
    except Exception:
        spares = spares_in_call(ep, options.spare_experts, fixed)
        Turns(forward_turns(ep, spares, overlap.waves), options.low_latency is True).refuse()
        raise
    if compiling:
        return traced.run(call, *flat, matrices).view(tokens[0].shape)
    return schedule.run(call, overlap, *flat, matrices).view(tokens[0].shape)
