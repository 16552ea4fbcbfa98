"""The project's one estimate of a call's time. docs/estimates.md says how good it is."""

import math
from dataclasses import dataclass

import numpy as np

from hybrid_ep.analysis.traffic import CALLS, LINKS, Call, Traffic
from hybrid_ep.plan import MOVING, SUMMING
from hybrid_ep.plan.abi import Role
from hybrid_ep.plan.warps import warps_with
from hybrid_ep.topology import Topology

# Of one Hopper SM, fitted to the bench's `links` suite: the bytes a second that dispatch
# stores and that combine loads, and the seconds that each row costs on top. Those of combine lie
# halfway between a weighted and an unweighted call.
SM_RATES = {"dispatch": 49.5e9, "combine": 77e9}
ROW_SECONDS = {"dispatch": 16e-9, "combine": 18e-9}
FP8_SUMS_FACTORS = {False: 1.5, True: 1.4}
"""How much longer a combine's SMs take with FP8 sums, by whether the call has forwarders.

These are with one copy of the kernel on a GPU. The bench has eight: see docs/formats.md.
"""
CAST_SECONDS = {("nvfp4", False): 0.2e-9, ("mxfp8", True): 0.38e-9, ("nvfp4", True): 0.3e-9}
"""A dispatching SM's time for a value, by format and the same. Other casts hide."""
CALL_SECONDS = 20e-6
"""A launch, and the work on notifies and routes. It is half of a round trip of one token."""
POST_SECONDS = 7e-6
"""A warp's time for one batch of requests to a NIC, counted from its atomics and fences."""


@dataclass(frozen=True)
class Estimate:
    """`busy` has the seconds of "nvlink", "rail", "posting" and "sms", each where it is longest.

    They work at the same time, so the busiest sets the pace. `latency` comes on top.
    """

    busy: dict[str, float]
    latency: float

    @property
    def bottleneck(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def seconds(self) -> float:
        return self.latency + max(self.busy.values())

    @property
    def link_seconds(self) -> float:
        """The time if the SMs kept up."""
        return self.latency + max(self.busy[link] for link in LINKS)


def estimate(traffic: Traffic, call: Call, topology: Topology) -> Estimate:
    links, low_latency = topology.links, traffic.mode.low_latency
    nvlink, rail = (traffic.link_bytes(call, link).busiest for link in LINKS)
    on_request = _bytes_on_request(traffic, call)
    busy = {
        "nvlink": max(nvlink / links.nvlink.bandwidth, nvlink / on_request * links.nvlink.latency),
        "rail": rail / links.rail.bandwidth,
        "posting": _batches_a_warp(traffic, call) * POST_SECONDS if rail else 0.0,
        "sms": _sm_seconds(traffic, call),
    }
    within = bool(nvlink) * _nvlink_trips(traffic, call) * links.nvlink.latency / 2
    across = bool(rail) * links.rail.latency
    # A normal call's notifies cross every hop, and then its rows do.
    return Estimate(
        busy, CALL_SECONDS + (max(within, across) if low_latency else within + 2 * across)
    )


def round_trip_seconds(traffic: Traffic, topology: Topology) -> float:
    return sum(estimate(traffic, call, topology).seconds for call in CALLS)


def _pulls(traffic: Traffic, call: Call) -> bool:
    mode = traffic.mode
    pushed = mode.low_latency or traffic.plan.tuning.push_window
    return call == "dispatch" or mode.zero_copy or not pushed


def _nvlink_trips(traffic: Traffic, call: Call) -> int:
    """One way each: a normal call's notify, the signal that rows are there, and a read if any."""
    return (not traffic.mode.low_latency) + 1 + 2 * _pulls(traffic, call)


def _bytes_on_request(traffic: Traffic, call: Call) -> float:
    """What a rank can have asked of its peers at one time. Pushes have no such limit."""
    plan = traffic.plan
    if not _pulls(traffic, call):
        return math.inf
    if traffic.mode.low_latency:
        return plan.tuning.decode_sms * MOVING.workers * MOVING.slot_bytes
    if call == "dispatch":
        return warps_with(Role.RECEIVE, plan.dispatch_warps) * MOVING.slot_bytes
    return warps_with(Role.NODE_SUM, plan.combine_warps) * SUMMING.slot_bytes


def _batches_a_warp(traffic: Traffic, call: Call) -> float:
    """A batch goes to each peer in a low-latency call, and else for each chunk on each rail."""
    plan, cluster = traffic.plan, traffic.plan.cluster
    if traffic.mode.low_latency:
        peers = cluster.ranks - min(cluster.node_sizes)
        return math.ceil(peers / (plan.tuning.decode_sms * MOVING.warps))
    chunks = (len(cluster.nodes) - 1) * traffic.tokens.max() / plan.tuning.chunk_tokens
    # On a large cluster most tokens skip most nodes, and an empty chunk costs nothing.
    batches = -chunks * np.expm1(-traffic.rows(call, "rail").sent.max() / max(chunks, 1))
    warp_map = plan.dispatch_warps if call == "dispatch" else plan.combine_warps
    return float(batches) / warps_with(Role.SEND, warp_map)


def _sm_seconds(traffic: Traffic, call: Call) -> float:
    """A dispatch's loads hide behind its stores, and a combine's stores behind its loads."""
    plan, mode, forwarded = traffic.plan, traffic.mode, traffic.has_forwarders
    if call == "combine":
        rows = float(traffic.summed_rows.max())
        seconds = rows * (plan.shape.row_bytes / SM_RATES[call] + ROW_SECONDS[call])
        seconds *= FP8_SUMS_FACTORS[forwarded] if mode.fp8_sums else 1
    else:
        stored = float(traffic.work(call).stored.max())
        seconds = stored / SM_RATES[call] + stored / traffic.row_bytes(call) * ROW_SECONDS[call]
        if mode.cast and mode.format:
            values = float(traffic.tokens.max()) * plan.shape.hidden
            seconds = max(seconds, values * CAST_SECONDS.get((mode.format, forwarded), 0))
    return seconds / (plan.tuning.decode_sms if mode.low_latency else plan.sms)
