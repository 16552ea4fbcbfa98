"""Everything that is known of a layer on a cluster, as the data of `hybrid-ep plan --json`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hybrid_ep.analysis.demand import Demand, recorded, tally
from hybrid_ep.analysis.estimate import estimate, round_trip_seconds
from hybrid_ep.analysis.layer import as_planned
from hybrid_ep.analysis.placement import propose
from hybrid_ep.analysis.recording import Recording, Routing, as_recording
from hybrid_ep.analysis.replicas import study_replicas
from hybrid_ep.analysis.traffic import CALLS, LINKS, Call, Mode, Traffic
from hybrid_ep.errors import ConfigError
from hybrid_ep.plan import Cluster, Format, Placement, Plan, Shape
from hybrid_ep.plan.limits import LIMITS, check_fit, within_limit
from hybrid_ep.plan.planner import make_plan
from hybrid_ep.plan.wire import BLOCKS
from hybrid_ep.topology import Model, Topology

_REGION_KEYS = {
    "outbox": "send_buffer",
    "inbox": "recv_buffer",
    "returns": "return_buffer",
    "ring": "ring",
}
"""The report's released keys, and the region that each stands for."""

Report = dict[str, Any]

# The gain on unseen tokens takes a second search, which doubles the time.
_MOST_RANKS_FITTED_TWICE = 256


@dataclass(frozen=True)
class Job:
    """What is to be planned. None leaves a choice to `report_on`."""

    topology: Topology
    model: Model
    tokens: int | None = None
    ranks: int | None = None
    quantize: Format | None = None
    decode: bool = False
    recording: Recording | None = None
    layer: int | None = None
    spare_experts: int = 0
    fp8_combine: bool = False

    @property
    def mode(self) -> Mode:
        cast = self.quantize is not None
        return Mode("grouped", self.decode, self.quantize, cast, fp8_sums=self.fp8_combine)


def analyze(
    topology: Topology | str | os.PathLike[str],
    model: Model | Mapping[str, Any] | str | os.PathLike[str],
    *,
    tokens: int | None = None,
    ranks: int | None = None,
    fp8: bool = False,
    decode: bool = False,
    routing: Routing | None = None,
    layer: int | None = None,
    spare_experts: int = 0,
    quantize: str | None = None,
    fp8_combine: bool = False,
) -> Report:
    """A layer's rows, bytes, memory and estimated times: the report of `hybrid-ep plan --json`.

    `model` is a file, a shipped one's name, or a dict of a file's keys. `routing` is a file, or
    ids of its shape. With it, the report proposes a placement.
    """
    if layer is not None and routing is None:
        raise ConfigError("layer is a layer of recorded routing: give that as routing")
    if type(spare_experts) is not int or not 0 <= spare_experts <= LIMITS["num_experts"][1]:
        raise ConfigError(f"spare_experts={spare_experts!r} must be a number of slots, from 0")
    if spare_experts and routing is None:
        raise ConfigError("spare experts even out recorded routing: give that too")
    format = _format(quantize, fp8)
    if tokens is not None:
        within_limit("max_tokens", tokens)
    if isinstance(model, Mapping):
        model = Model(**model)
    elif not isinstance(model, Model):
        model = Model.load(model)
    recording = None if routing is None else as_recording(routing)
    options = (tokens, ranks, format, decode, recording, layer, spare_experts, fp8_combine)
    return report_on(Job(_topology(topology), model, *options))


def propose_placement(
    topology: Topology | str | os.PathLike[str], routing: Routing, num_experts: int
) -> list[int]:
    """The rank of each expert, for `Executor(placement=...)`, fitted to all the ids of `routing`.

    Every rank of the topology keeps its number of experts. The same ids give the same placement.
    """
    if isinstance(routing, np.ndarray) and routing.ndim == 3:
        routing = routing[None]  # Here it does not matter which the axes are.
    topology, recording = _topology(topology), as_recording(routing)
    cluster = Cluster((topology.ranks_per_node,) * topology.nodes)
    least = max(recording.num_experts, within_limit("ranks", cluster.ranks))
    if within_limit("num_experts", num_experts) < least:
        raise ConfigError(
            f"num_experts={num_experts} must be at least {least}: the topology has "
            f"{cluster.ranks} ranks, and {recording.name} has ids up to {recording.num_experts - 1}"
        )
    return list(propose(recording.ids, num_experts, cluster).owners)


def _format(quantize: str | None, fp8: bool) -> Format | None:
    if fp8 and quantize not in (None, "fp8"):
        raise ConfigError(f"fp8 and quantize={quantize!r} contradict each other: leave one out")
    formats: dict[str, Format] = {name: name for name in BLOCKS}
    if quantize is not None and quantize not in formats:
        raise ConfigError(f"quantize={quantize!r} must be one of {', '.join(formats)}")
    return "fp8" if fp8 else None if quantize is None else formats[quantize]


def _topology(given: Topology | str | os.PathLike[str]) -> Topology:
    return given if isinstance(given, Topology) else Topology.load(given)


def report_on(job: Job) -> Report:
    cluster = _group(job)
    plan = make_plan(job.topology, cluster, _shape(job, cluster))
    default = Placement.contiguous(job.model.num_experts, cluster.ranks)
    routing = None
    if job.recording is None:
        demand = Demand.uniform(job.model, plan.shape.max_tokens, cluster)
        traffic = Traffic(plan, default, [demand] * cluster.ranks, job.mode)
    else:
        traffic, routing = _study(job, job.recording, plan, default)
    return {
        "topology": job.topology.model_dump(),
        "model": job.model.model_dump(exclude_none=True),
        "node_sizes": list(cluster.node_sizes),
        "ranks": cluster.ranks,
        "tokens": plan.shape.max_tokens,
        "fp8": job.quantize == "fp8",
        "quantize": job.quantize,
        "fp8_combine": job.fp8_combine,
        "decode": job.decode,
        "kernels": asdict(plan.tuning),
        "memory_bytes": plan.memory.nbytes,
        "memory_regions": _regions(plan),
        "expert_rows": _whole(traffic.expert_rows),
        **{call: _call(traffic, call, job.topology) for call in CALLS},
        "estimated_us": _us(round_trip_seconds(traffic, job.topology)),
        "expert_layer": _expert_layer(job, traffic),
        "routing": routing,
        "notes": _notes(job, cluster),
    }


def _group(job: Job) -> Cluster:
    """The first ranks of the cluster. A group has no more ranks than experts."""
    topology, size = job.topology, job.topology.ranks_per_node
    ranks = job.ranks
    if ranks is None:
        ranks = min(topology.ranks, job.model.num_experts)
        ranks -= ranks % size if ranks > size else 0
    if ranks > topology.ranks:
        raise ConfigError(f"ranks is {ranks}, and the cluster has {topology.ranks}: lower it")
    nodes, rest = divmod(within_limit("ranks", ranks), size)
    return Cluster((size,) * nodes + (rest,) * bool(rest))


def _shape(job: Job, cluster: Cluster) -> Shape:
    """Refuses what an executor would refuse."""
    usual = job.recording.ids.shape[2] if job.recording else 128 if job.decode else 4096
    tokens, model = job.tokens or usual, job.model
    shape = Shape(model.hidden, model.num_experts, model.top_k, tokens, tokens * job.decode)
    for name in ("hidden", "num_experts", "top_k", "max_tokens", "decode_tokens"):
        within_limit(name, getattr(shape, name))
    check_fit(shape, cluster.ranks)
    return shape


def _regions(plan: Plan) -> dict[str, int]:
    """Bytes by use. "routing" is all that holds no rows: ids, counts, weights and flags."""
    sizes = {region.name: region.nbytes for region in plan.memory.normal.regions}
    regions = {key: sizes[name] for key, name in _REGION_KEYS.items()}
    regions["decode"] = sum(workspace.nbytes for workspace in plan.memory.decode)
    regions["routing"] = plan.memory.nbytes - sum(regions.values())
    return {name: nbytes for name, nbytes in regions.items() if nbytes}


def _call(traffic: Traffic, call: Call, topology: Topology) -> Report:
    plan, time = traffic.plan, estimate(traffic, call, topology)
    links = {}
    for link in LINKS:
        rows = traffic.rows(call, link)
        links[link] = {
            "rows_sent": _whole(rows.sent),
            "rows_received": _whole(rows.received),
            "row_bytes": round(rows.busiest) * traffic.row_bytes(call, link),
            "greeting_bytes": round(traffic.notify_bytes(call, link).busiest),
        }
    stages = plan.decode if traffic.mode.low_latency else getattr(plan, call)
    return {
        "stages": list(map(asdict, stages)),
        "bytes_per_row": traffic.row_bytes(call),
        "links": links,
        "busy_us": {name: _us(seconds) for name, seconds in time.busy.items()},
        "latency_us": _us(time.latency),
        "bottleneck": time.bottleneck,
        "estimated_us": _us(time.seconds),
    }


def _expert_layer(job: Job, traffic: Traffic) -> Report | None:
    """`hybrid_ep.nn` on Hopper."""
    if (inner := job.model.intermediate) is None or job.mode != Mode():
        return None
    sms, found = as_planned(traffic, job.topology, inner)

    def of_pass(seconds: float, gemms: float) -> Report:
        share = round(1 - gemms / seconds, 3)
        return {"estimated_us": _us(seconds), "gemms_us": _us(gemms), "communication_share": share}

    forward, step = of_pass(found.forward, found.gemms), of_pass(found.step, found.step_gemms)
    return {"sms": sms, "waves": found.waves, "forward": forward, "step": step}


def _study(
    job: Job, recording: Recording, plan: Plan, default: Placement
) -> tuple[Traffic, Report]:
    """One layer's traffic with the default placement, and what a better one would gain."""
    _check_recording(job, recording)
    cluster, layers = plan.cluster, recording.ids[:, : plan.cluster.ranks]
    owners = np.array([*default.owners, -1], dtype=np.int16)
    skews = [_skew(tally(owners[ids], cluster.ranks)) for ids in layers]
    layer = int(np.argmax(skews)) if job.layer is None else job.layer
    ids = layers[layer]

    def traffic(ids: np.ndarray, placement: Placement) -> Traffic:
        demands = recorded(ids, plan.shape.max_tokens, placement, cluster)
        return Traffic(plan, placement, demands, job.mode)

    def gain(before: Traffic, after: Traffic) -> float:
        old, new = (round_trip_seconds(case, job.topology) for case in (before, after))
        return round(1 - new / old, 4)

    placement = propose(ids, job.model.num_experts, cluster)
    before, after = traffic(ids, default), traffic(ids, placement)
    held_out = None
    if gain(before, after) <= 0:
        placement, after = default, before
    elif ids.shape[1] > 1 and cluster.ranks <= _MOST_RANKS_FITTED_TWICE:
        seen, unseen = np.array_split(ids, 2, axis=1)
        fitted = propose(seen, job.model.num_experts, cluster)
        held_out = gain(traffic(unseen, default), traffic(unseen, fitted))
    replicas = {}
    if job.spare_experts:
        inner = job.model.intermediate
        replicas["replicas"] = study_replicas(ids, before, job.topology, job.spare_experts, inner)
    return before, {
        "file": recording.name,
        "layer": layer,
        "skew_by_layer": skews,
        "skew": _skew(before.expert_rows),
        "placement": list(placement.owners),
        "placed_expert_rows": _whole(after.expert_rows),
        "placed_skew": _skew(after.expert_rows),
        "placed_estimated_us": _us(round_trip_seconds(after, job.topology)),
        "estimated_gain": gain(before, after),
        "held_out_gain": held_out,
        **replicas,
    }


def _check_recording(job: Job, recording: Recording) -> None:
    model, (layers, _, _, top_k) = job.model, recording.ids.shape
    if recording.num_experts > model.num_experts or top_k > model.top_k:
        raise ConfigError(
            f"{recording.name} has top-{top_k} ids up to {recording.num_experts - 1}, but "
            f"{model.name} is top-{model.top_k} of {model.num_experts} experts: "
            "give the model that it was recorded from"
        )
    if job.layer is not None and job.layer not in range(layers):
        raise ConfigError(
            f"layer is {job.layer}, and {recording.name} has layers 0 to {layers - 1}"
        )


def _notes(job: Job, cluster: Cluster) -> list[str]:
    notes, model, recording = [], job.model, job.recording
    if job.ranks is None and cluster.ranks < job.topology.ranks:
        notes.append(
            f"A group has at most one rank for each expert, so this is a group of {cluster.ranks} "
            f"of the {job.topology.ranks} ranks. --experts plans a wider model."
        )
    if job.topology.backend == "torch":
        notes.append("The rows are the torch backend's too. SMs, memory and times are not.")
    if recording and 2 * recording.num_experts <= model.num_experts:
        notes.append(
            f"{recording.name} names only the first {recording.num_experts} of "
            f"{model.num_experts} experts. Was it recorded from another model?"
        )
    if recording and (ranks := recording.ids.shape[1]) != cluster.ranks:
        how = "repeated" if ranks < cluster.ranks else "cut short"
        notes.append(f"The recording's {ranks} ranks are {how} to make {cluster.ranks}.")
    return notes


def _skew(rows: np.ndarray) -> float:
    """The busiest rank's rows over the mean."""
    return round(float(rows.max() / rows.mean()), 3) if rows.any() else 1.0


def _whole(counts: np.ndarray) -> list[int]:
    return np.rint(counts).astype(np.int64).tolist()


def _us(seconds: float) -> float:
    return round(seconds * 1e6, 1)
