"""The project's one estimate of a call's time. docs/estimates.md says how good it is."""

import math
from dataclasses import dataclass

import numpy as np

from hybrid_ep.analysis.traffic import CALLS, LINKS, Call, Traffic
from hybrid_ep.plan import MOVING
from hybrid_ep.plan.abi import Role
from hybrid_ep.plan.warps import warps_with
from hybrid_ep.topology import Topology

# Of one SM of an H200, fitted to the bench's `links` suite: the bytes a second that dispatch
# stores and that combine loads, and the seconds that each row costs on top. Those of combine lie
# halfway between a weighted and an unweighted call.
SM_RATES = {"dispatch": 49.5e9, "combine": 61e9}
ROW_SECONDS = {"dispatch": 16e-9, "combine": 47e-9}
CALL_SECONDS = 20e-6
"""A launch, and the work on notifies and routes. It is half of a round trip of one token."""
POST_SECONDS = 7e-6
"""A warp's time for one batch of requests to a NIC, counted from its atomics and fences."""

# One-way trips on NVLink: the notify, the signal that rows are there, and then a read if any.
_NVLINK_TRIPS = {("dispatch", False): 4, ("combine", False): 2, ("dispatch", True): 3}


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
    within = bool(nvlink) * _NVLINK_TRIPS.get((call, low_latency), 1) * links.nvlink.latency / 2
    across = bool(rail) * links.rail.latency
    # A normal call's notifies cross every hop, and then its rows do.
    return Estimate(
        busy, CALL_SECONDS + (max(within, across) if low_latency else within + 2 * across)
    )


def round_trip_seconds(traffic: Traffic, topology: Topology) -> float:
    return sum(estimate(traffic, call, topology).seconds for call in CALLS)


def _bytes_on_request(traffic: Traffic, call: Call) -> float:
    """What a rank can have asked of its peers at one time. Pushes have no such limit."""
    plan, mode = traffic.plan, traffic.mode
    if call == "dispatch":
        warps = warps_with(Role.RECEIVE, plan.dispatch_warps)
        return MOVING.slot_bytes * (
            plan.tuning.decode_sms * MOVING.workers if mode.low_latency else warps
        )
    if (mode.low_latency or plan.tuning.push_window) and not mode.zero_copy:
        return math.inf
    # A worker's share is on request for about half of the time.
    return plan.sms * plan.tuning.read_ahead_kib * 1024 / 2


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
    work, tuning = traffic.work(call), traffic.plan.tuning
    moved = float((work.stored if call == "dispatch" else work.loaded).max())
    seconds = moved / SM_RATES[call] + moved / traffic.row_bytes(call) * ROW_SECONDS[call]
    return seconds / (tuning.decode_sms if traffic.mode.low_latency else tuning.sms)
