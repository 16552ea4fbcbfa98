"""Construction: each rank checks its own arguments, and then all compare them."""

import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hybrid_ep.analysis.layer import HOPPER_SMS, even_traffic, transfer_sms
from hybrid_ep.backend import Context
from hybrid_ep.backend.cuda.link_model import as_modelled, link_share
from hybrid_ep.errors import ConfigError, Error
from hybrid_ep.plan import Cluster, Placement, Plan, Shape
from hybrid_ep.plan.limits import (
    MAX_INDEX,
    check_fit,
    make_placement,
    owners_of,
    within_limit,
    worst_grouped_rows,
)
from hybrid_ep.plan.planner import make_plan
from hybrid_ep.runtime.bootstrap import Bootstrap
from hybrid_ep.topology import Topology, detect, detect_node_sizes
from hybrid_ep.version import __version__

DEFAULT_TIMEOUT = 600.0
_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_STEP = "the executor's construction"
# A rank with bad arguments lingers this many seconds at most, in case it hosts the group's store.
_GRACE = 5.0
# The default combine buffer leaves room for the padding of the usual GEMM tiles.
_USUAL_ALIGN = 128


@dataclass(frozen=True)
class Arguments:
    """The constructor's arguments, unchecked. `sizes` holds the integer fields of `Shape`."""

    topology: object
    sizes: dict[str, object]
    dtype: object
    device: Any
    placement: object
    buffer_rows: object
    sms: object
    timeout: object
    masking: object = False
    intermediate: object = None


@dataclass(frozen=True)
class _CheckedArguments:
    topology: Topology | None
    shape: Shape
    device: torch.device
    placement: Placement
    buffer_rows: int
    sms: int | None
    timeout: float
    masking: bool
    intermediate: int | None


@dataclass(frozen=True)
class Setup:
    """What the ranks agreed on. `rated` is the topology with the rates that a rank really has."""

    topology: Topology
    rated: Topology
    placement: Placement
    context: Context
    intermediate: int | None


def agree(group: dist.ProcessGroup | DeviceMesh | Bootstrap | None, arguments: Arguments) -> Setup:
    """Collective. Allocates nothing."""
    peers = group if isinstance(group, Bootstrap) else Bootstrap.of(group, DEFAULT_TIMEOUT)
    try:
        own = _check(arguments, peers.size)
    except Exception as error:
        with suppress(Error):
            peers.gather(str(error), _STEP, _GRACE)
        raise
    peers.timeout = own.timeout
    _compare(peers.gather(_fields(own), _STEP))

    if own.topology is None:
        topology, cluster = detect(peers), Cluster(tuple(detect_node_sizes(peers)))
    else:
        topology, cluster = own.topology, covered_cluster(own.topology, peers.global_ranks)
    plan = make_plan(topology, replace(cluster, maskable=own.masking), own.shape, own.sms)
    rated = topology if (share := link_share()) is None else as_modelled(topology, share)
    if own.intermediate and own.sms is None and topology.kernels.sms == "auto":
        room = _sms_of_a_rank(peers, own.device)
        plan = _for_layer(
            plan, topology, transfer_sms(even_traffic(plan), rated, own.intermediate, room)
        )
    dtype = getattr(torch, own.shape.dtype)
    context = Context(plan, peers, own.device, dtype, own.timeout, own.buffer_rows)
    return Setup(topology, rated, own.placement, context, own.intermediate)


def _sms_of_a_rank(peers: Bootstrap, device: torch.device) -> int:
    """The fewest that any has, where ranks that share a GPU divide it. Collective."""
    if device.type != "cuda":
        return HOPPER_SMS
    gpu = torch.cuda.get_device_properties(device)
    gpus = peers.gather((str(gpu.uuid), gpu.multi_processor_count), _STEP)
    crowds = Counter(uuid for uuid, _ in gpus)
    return min(int(sms) // crowds[uuid] for uuid, sms in gpus)


def _for_layer(usual: Plan, topology: Topology, sms: int) -> Plan:
    """Low-latency calls keep their `usual` SMs."""
    decoding = topology.replace(kernels={"decode_sms": usual.tuning.decode_sms})
    return make_plan(decoding, usual.cluster, usual.shape, sms)


def _check(given: Arguments, ranks: int) -> _CheckedArguments:
    if not isinstance(given.dtype, torch.dtype) or given.dtype not in _DTYPES:
        raise ConfigError(
            f"dtype={given.dtype!r} must be torch.bfloat16, torch.float16 or torch.float32 "
            "(FP8 is an option of dispatch)"
        )
    sizes = {name: within_limit(name, value) for name, value in given.sizes.items()}
    shape = Shape(**sizes, dtype=_DTYPES[given.dtype])
    check_fit(shape, ranks)
    if given.placement is None:
        placement = Placement.contiguous(shape.num_experts, ranks)
    else:
        owners = owners_of(given.placement, ConfigError)
        placement = make_placement(owners, shape.num_experts, ranks, ConfigError)
    if given.buffer_rows is None:
        buffer_rows = _default_buffer_rows(shape, placement)
    else:
        buffer_rows = within_limit("buffer_rows", given.buffer_rows)
    sms = None if given.sms is None else within_limit("sms", given.sms)
    topology = _topology(given.topology)
    timeout = checked_timeout(given.timeout, topology)
    if not isinstance(given.masking, bool):
        raise ConfigError(f"masking={given.masking!r} must be True or False")
    device = checked_device(given.device)
    inner = given.intermediate
    inner = None if inner is None else within_limit("intermediate", inner)
    return _CheckedArguments(
        topology, shape, device, placement, buffer_rows, sms, timeout, given.masking, inner
    )


def _default_buffer_rows(shape: Shape, placement: Placement) -> int:
    rows = 2 * shape.max_tokens * shape.top_k
    if shape.decode_tokens:
        tokens = placement.ranks * shape.decode_tokens
        experts = max(map(len, placement.experts))
        grouped = worst_grouped_rows(tokens, shape.top_k, experts, _USUAL_ALIGN)
        rows = max(rows, grouped, experts * tokens)
    return min(rows, MAX_INDEX)


def _topology(given: object) -> Topology | None:
    if given is None or isinstance(given, Topology):
        return given
    if isinstance(given, str | os.PathLike):
        return Topology.load(given)
    raise ConfigError(f"topology must be a Topology, a path or None, not a {type(given).__name__}")


def checked_timeout(given: object, topology: Topology | None) -> float:
    if given is None:
        return DEFAULT_TIMEOUT if topology is None else topology.timeout
    if isinstance(given, Real) and not isinstance(given, bool) and 0 < float(given) < math.inf:
        return float(given)
    raise ConfigError(f"timeout={given!r} must be a positive, finite number of seconds")


def checked_device(given: Any) -> torch.device:
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device={given!r} is not a device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= gpus:
        raise ConfigError(f"device={given!r} must be the CPU or one of the {gpus} visible GPUs")
    if torch.cuda.is_current_stream_capturing():
        raise ConfigError(
            "an Executor allocates and compiles, which a CUDA graph cannot capture: "
            "construct it before the capture"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)


def _fields(own: _CheckedArguments) -> dict[str, Any]:
    """All that must be equal on every rank."""
    return {
        "version": __version__,
        **asdict(own.shape),
        "device": own.device.type,
        "placement": list(own.placement.owners),
        "topology": own.topology and own.topology.model_dump(),
        "buffer_rows": own.buffer_rows,
        "sms": own.sms,
        "timeout": own.timeout,
        "masking": own.masking,
        "intermediate": own.intermediate,
    }


def _compare(reports: list[Any]) -> None:
    """Each report is a rank's fields, or its complaint."""
    bad = [rank for rank, report in enumerate(reports) if isinstance(report, str)]
    if bad:
        raise ConfigError(f"ranks {bad} rejected their arguments; rank {bad[0]}: {reports[bad[0]]}")
    for rank, report in enumerate(reports):
        if report != reports[0]:
            name, first, other = _difference("", reports[0], report)
            raise ConfigError(
                f"the ranks differ in {name}: rank 0 has {first}, and rank {rank} has {other}. "
                "Give every rank the same arguments, topology and version of hybrid_ep"
            )


def _difference(name: str, first: Any, other: Any) -> tuple[str, str, str]:
    """The first field in which two unequal values differ, and what each holds there."""
    if isinstance(first, dict) and isinstance(other, dict):
        # Files that differ tend to differ in their labels too, which says least.
        keys = sorted(first | other, key=lambda key: key == "name")
        key = next(key for key in keys if first.get(key, ...) != other.get(key, ...))
        return _difference(f"{name}.{key}" if name else key, first.get(key), other.get(key))
    if isinstance(first, list) and isinstance(other, list) and len(first) == len(other):
        index = next(index for index, item in enumerate(first) if item != other[index])
        return _difference(f"{name}[{index}]", first[index], other[index])
    shown = ["one" if isinstance(value, dict) else repr(value) for value in (first, other)]
    return name, shown[0], shown[1]


def covered_cluster(topology: Topology, global_ranks: tuple[int, ...]) -> Cluster:
    """The part of the cluster that a group covers."""
    positions = global_ranks
    if max(global_ranks) >= topology.ranks:
        if len(global_ranks) != topology.ranks:
            raise ConfigError(
                f"the topology has nodes={topology.nodes} and ranks_per_node="
                f"{topology.ranks_per_node}, but the group has {len(global_ranks)} ranks, up to "
                f"global rank {max(global_ranks)}: describe the whole cluster, or just the group"
            )
        positions = tuple(range(topology.ranks))
    nodes = groupby(position // topology.ranks_per_node for position in positions)
    return Cluster(tuple(len(list(members)) for _, members in nodes))
