"""Plans the expert layer: its waves, what runs beside what, and the SMs of its transfers."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from hybrid_ep.analysis.demand import Demand
from hybrid_ep.analysis.estimate import estimate
from hybrid_ep.analysis.traffic import Call, Mode, Traffic
from hybrid_ep.plan import Placement, Plan
from hybrid_ep.plan.planner import make_plan
from hybrid_ep.plan.waves import MOST_WAVES, wave_shares
from hybrid_ep.topology import Model, Topology

HOPPER_SMS = 132

# Of one SM of an H100, in a second, and its share of the GPU's memory.
_FLOPS = 4.9e12
_MEMORY_BYTES = 21e9
_TILE_ROWS, _TILE_COLUMNS = 128, 256
_LAUNCH_SECONDS = 8e-6
_HOST_SECONDS = 650e-6
"""What the host takes to launch one wave's transfers and GEMMs, on the bench's virtual machine."""
_WORTHWHILE = 0.98
"""More waves must bring the time below this part of what it is without them."""
_AS_FAST = 0.997
"""The same for more SMs."""
_TRANSFER_SMS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Schedule:
    """`beside` counts the matrices, `down` first, whose gradients run beside backward's combines.

    Times are in seconds. A `step` is forward and backward. `gemms` is forward's two GEMMs alone, on
    all the SMs, and `step_gemms` all six.
    """

    waves: int
    beside: int
    forward: float
    step: float
    gemms: float
    step_gemms: float

    @property
    def cost(self) -> float:
        """One schedule serves inference and training."""
        return self.forward / self.gemms + self.step / self.step_gemms


def even_traffic(plan: Plan) -> Traffic:
    """Full batches from a fair router, which every rank can work out alike."""
    shape, cluster = plan.shape, plan.cluster
    top_k = min(shape.top_k, shape.num_experts)
    model = Model(hidden=shape.hidden, num_experts=shape.num_experts, top_k=top_k)
    demands = [Demand.uniform(model, shape.max_tokens, cluster)] * cluster.ranks
    return Traffic(plan, Placement.contiguous(shape.num_experts, cluster.ranks), demands, Mode())


def schedule(
    traffic: Traffic, topology: Topology, inner: int, sms: int, waves: int | None = None
) -> Schedule:
    """The best for a rank of `sms` SMs and experts of width `inner`, or the best with `waves`."""
    rank = _Rank(traffic, topology, inner, sms)
    best = rank.schedule(waves or 1)
    if waves is None and traffic.plan.sms < sms and not traffic.mode.low_latency:
        for more in map(rank.schedule, range(2, MOST_WAVES + 1)):
            best = more if more.cost < _WORTHWHILE * best.cost else best
    return best


def transfer_sms(traffic: Traffic, topology: Topology, inner: int, sms: int) -> int:
    """Few, if the GEMMs can hide the transfers. If not, as many as the links and memory keep busy.

    It stops at half of the rank's SMs, which leaves room for a low-latency call or another GEMM.
    """
    costs = {}
    for count in [count for count in _TRANSFER_SMS if 2 * count <= sms] or [1]:
        costs[count] = schedule(on_sms(traffic, topology, count), topology, inner, sms).cost
    return min(count for count, cost in costs.items() if _AS_FAST * cost <= min(costs.values()))


def as_planned(traffic: Traffic, topology: Topology, inner: int) -> tuple[int, Schedule]:
    """The transfers' SMs on a whole GPU, and the times of `traffic` with the planner's choices.

    It chooses for even routing, whatever the `traffic` then is.
    """
    even, sms = even_traffic(traffic.plan), traffic.plan.sms
    if topology.kernels.sms == "auto":
        sms = transfer_sms(even, topology, inner, HOPPER_SMS)
    waves = schedule(on_sms(even, topology, sms), topology, inner, HOPPER_SMS).waves
    return sms, schedule(on_sms(traffic, topology, sms), topology, inner, HOPPER_SMS, waves)


def on_sms(traffic: Traffic, topology: Topology, sms: int) -> Traffic:
    """The same rows, moved by `sms` SMs. That spares counting them again."""
    plan, moved = traffic.plan, copy(traffic)
    moved.plan = make_plan(topology, plan.cluster, plan.shape, sms)
    return moved


class _Transfer(NamedTuple):
    """`memory` is its time on the rank's share of memory, which GEMMs beside it lose."""

    latency: float
    busy: float
    memory: float

    def of(self, share: float) -> float:
        return self.latency + share * self.busy


class _Rank:
    """The busiest rank, as two queues: one of transfers, and one of GEMMs."""

    def __init__(self, traffic: Traffic, topology: Topology, inner: int, sms: int) -> None:
        plan = traffic.plan
        self._hidden, self._inner, self._item = plan.shape.hidden, inner, plan.shape.item_bytes
        self._rows = float(traffic.expert_rows.max())
        self._experts = -(-plan.shape.num_experts // plan.cluster.ranks)
        self._sms, self._left = sms, max(1, sms - plan.sms)
        self._overlaps = plan.sms < sms and not traffic.mode.low_latency

        def transfer(call: Call) -> _Transfer:
            time, moved = estimate(traffic, call, topology), sum(traffic.work(call)).max()  # type: ignore[union-attr]
            memory = float(moved) / (_MEMORY_BYTES * sms)
            return _Transfer(time.latency, max(*time.busy.values(), memory), memory)

        self._dispatch, self._combine = transfer("dispatch"), transfer("combine")

    def schedule(self, waves: int) -> Schedule:
        shares, hidden, inner = wave_shares(waves), self._hidden, self._inner
        forward = [(hidden, 2 * inner), (inner, hidden)]
        backward = [(hidden, inner), (2 * inner, hidden)]
        _, first = self._pass(shares, forward)
        computed, returned = self._pass(shares, backward)
        ends = [
            self._gradients(waves, n, computed, returned) for n in range(1 + 2 * self._overlaps)
        ]
        gemms = sum(self._gemm(1, *sizes, self._sms) for sizes in forward)
        rest = sum(self._gemm(1, *sizes, self._sms) for sizes in backward)
        rest += self._gradients(1, 0, 0, 0)
        return Schedule(waves, ends.index(min(ends)), first, first + min(ends), gemms, gemms + rest)

    def _pass(self, shares: list[float], gemms: list[tuple[int, int]]) -> tuple[float, float]:
        """When its last GEMM ends, and when its last combine does."""
        sms = self._sms if len(shares) == 1 else self._left
        moved, computed, around = 0.0, [0.0], [0, *shares, 0]
        for wave, share in enumerate(shares):
            moved = max(moved, wave * _HOST_SECONDS) + self._dispatch.of(share)
            work = sum(self._gemm(share, *sizes, sms) for sizes in gemms)
            work += around[wave] * self._combine.memory + around[wave + 2] * self._dispatch.memory
            computed.append(max(computed[-1], moved) + work)
        for share, ready in zip(shares, computed[1:], strict=True):
            moved = max(moved, ready) + self._combine.of(share)
        return computed[-1], moved

    def _gradients(self, waves: int, beside: int, computed: float, returned: float) -> float:
        """When those of both matrices are done, and the rows' has `returned` too."""
        rows = self._rows + waves * self._experts * _TILE_ROWS / 2
        computed += bool(beside) * wave_shares(waves)[-1] * self._combine.memory
        for number, width in enumerate((self._inner, 2 * self._inner)):
            start, sms = (computed, self._left) if number < beside else (returned, self._sms)
            values = self._hidden * width
            moved = self._experts * values + rows * (self._hidden + width)
            computed = max(computed, start) + self._kernel(2 * rows * values, moved, sms)
        return max(computed, returned)

    def _gemm(self, share: float, depth: int, width: int, sms: int) -> float:
        """A wave pads each expert by half a tile, and its SMs end half a tile apart."""
        rows = share * self._rows + self._experts * _TILE_ROWS / 2
        moved = self._experts * depth * width + rows * (depth + width)
        tail = _TILE_ROWS * _TILE_COLUMNS * depth / _FLOPS
        return self._kernel(2 * rows * depth * width, moved, sms) + tail

    def _kernel(self, flops: float, values: float, sms: int) -> float:
        memory = values * self._item / (_MEMORY_BYTES * self._sms)
        return _LAUNCH_SECONDS + max(flops / (_FLOPS * sms), memory)
