"""Measures cases from inside running ranks."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

import torch

from hybrid_ep.analysis.recording import Recording, read_routing
from hybrid_ep.backend.cuda import link_model
from hybrid_ep.bench import byte_counts, drop_in, timing, trials
from hybrid_ep.bench.cases import Case, Catalogue, Workload
from hybrid_ep.bench.inputs import Inputs
from hybrid_ep.bench.rank_sync import RankSync, Result, Skip, WrongResult
from hybrid_ep.errors import Error
from hybrid_ep.executor import Executor
from hybrid_ep.launch.world import World
from hybrid_ep.runtime.bootstrap import Bootstrap
from hybrid_ep.topology import Model, Topology, detect
from hybrid_ep.topology.topology import BUILT_IN

_PRETEND_RANKS = 8
_KEPT_INPUTS = 3
_USABLE_MEMORY = 0.8


class Bench:
    """Every method is collective. Inputs, and the last executor, carry over between cases.

    with Bench(world) as bench:
        us = bench.measure("combine_grouped", topology.replace(kernels={"sms": 8}))["us"]
    """

    def __init__(
        self,
        world: World,
        topology: Topology | None = None,
        *,
        model: Model | None = None,
        tokens: int | None = None,
        recording: Recording | None = None,
        timeout: float = 60,
    ) -> None:
        self.world, self.timeout = world, timeout
        self.topology = topology or detect(Bootstrap.of(None, timeout))
        self.catalogue = Catalogue(world.on_gpu, model, tokens)
        self.recording = recording or read_routing()
        self.sync = RankSync(world)
        self.copy_gb_s = timing.copy_rate(world)
        self._inputs: dict[Workload, Inputs] = {}
        self._executor: Executor | None = None
        self._built_from: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the executor. The next case builds another."""
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()

    def measure(self, case: Case | str, topology: Topology | None = None) -> Result:
        """The time under "us" and what goes with it, or else a reason under "skipped" or "failed".

        `topology` stands in for the bench's own. Pretend nodes keep its backend if it has as many.
        """
        found = self.catalogue.select(patterns=[case])[0] if isinstance(case, str) else case
        return self.attempt(found, lambda inputs: self._measure(found, inputs, topology))

    def attempt(self, case: Case, work: Callable[[Inputs], Result]) -> Result:
        """Runs `work` on the case's inputs, and catches what goes wrong on any rank."""
        began = time.monotonic()
        result = self.sync.attempt(lambda: self._with_inputs(case, work))
        if "us" not in result:
            # The ranks may be out of step. If the device is lost too, the verdict matters more.
            with suppress(Error, RuntimeError):
                self.close()
        return result | {"wall_s": round(time.monotonic() - began, 2)}

    def _with_inputs(self, case: Case, work: Callable[[Inputs], Result]) -> Result:
        if case.ranks not in (None, self.world.size):
            raise Skip(f"it takes {case.ranks} ranks, and there are {self.world.size}")
        self._check_memory(case)
        if case.work not in self._inputs:
            if len(self._inputs) == _KEPT_INPUTS:
                del self._inputs[next(iter(self._inputs))]
            if self.world.on_gpu:
                torch.cuda.empty_cache()  # What one rank has cached, another on its GPU may need.
            self._inputs[case.work] = Inputs(self.sync, case.work, self.recording, self.topology)
        with torch.no_grad():
            return work(self._inputs[case.work])

    def _measure(self, case: Case, inputs: Inputs, topology: Topology | None) -> Result:
        topology = self._topology(case, topology or self.topology)
        share = self._link_share(case, topology)
        ep = self._executor_for(case, inputs, topology, share)
        has_kernels = ep.backend != "torch"
        if not has_kernels and (case.sms or case.host or case.links):
            raise Skip("the torch backend has no kernels of its own")
        graph = has_kernels and case.low_latency and case.operation == "round_trip"
        trial = trials.prepare(case, inputs, ep)
        try:
            with link_model.building_with(share):  # Spare slots get their executor on first use.
                us = timing.check_and_time(self.sync, trial, graph, case.host)
        except WrongResult:
            ep.check()  # A call that timed out has written no result, and the cause is a peer's.
            raise
        ep.check()
        result = {"us": round(us, 1), **asdict(case.work), "backend": ep.backend}
        if has_kernels:
            result["sms"] = ep.plan.sms
        if share is not None:
            topology = link_model.as_modelled(topology, share)
            result["link_model"] = topology.links.model_dump(mode="json")
        if case.drop_in:
            return result | drop_in.measure(self.sync, case, inputs, ep, us)
        result["memory_bytes"] = max(self.sync.gather(ep.memory_bytes))
        for name, value in trial.details().items():
            result[name] = max(self.sync.gather(value))
        if not case.host and not case.intermediate:
            result |= self._bounds(case, inputs, ep, topology, share is not None)
        return result

    def _bounds(
        self, case: Case, inputs: Inputs, ep: Executor, topology: Topology, modelled: bool
    ) -> Result:
        has_links = modelled or not self.world.shared_gpu
        limits = ["nvlink", "rail", "posting"] * has_links + ["sms"] * (ep.backend != "torch")
        rate = self.world.devices * self.copy_gb_s * 1e9
        bounds = byte_counts.count(case, inputs, ep.plan, topology, limits, rate)
        bounds["floor_us"] = round(bounds["moved_bytes"] / rate * 1e6, 1)
        return bounds

    def _topology(self, case: Case, topology: Topology) -> Topology:
        if case.nodes is not None:
            if not self.world.on_gpu:
                raise Skip("the nvshmem backend needs a GPU")
            if self.world.size != _PRETEND_RANKS:
                raise Skip(f"it takes {_PRETEND_RANKS} ranks, and there are {self.world.size}")
            size = _PRETEND_RANKS // case.nodes
            if (topology.nodes, topology.ranks_per_node) != (case.nodes, size):
                topology = topology.replace(
                    nodes=case.nodes, ranks_per_node=size, backend="nvshmem"
                )
        if case.bypass_scope is not None:
            topology = topology.replace(kernels={"release_scope": {"bypass": case.bypass_scope}})
        if case.links is not None and case.links.read_seconds is not None:
            topology = topology.replace(links={"nvlink": {"latency": case.links.read_seconds}})
        return topology

    def _link_share(self, case: Case, topology: Topology) -> float | None:
        """A rank's share of each modelled link. The variable puts every case under the model."""
        if case.links is None:
            return link_model.link_share()
        if self.world.on_gpu and not self.world.shared_gpu:
            raise Skip("these GPUs have real links, which need no model")
        if case.nodes is not None and topology.backend in BUILT_IN:
            raise Skip("only the software NIC models a rail: use benchmarks/rails.py")
        return self.world.devices / self.world.size if case.links.limits_rate else math.inf

    def _check_memory(self, case: Case) -> None:
        """Refuses before allocating: the rows twice over, the tokens, and a layer's weights."""
        work = case.work
        rows = self.world.size * work.tokens * work.top_k
        values = (2 * rows + 6 * self.world.size * work.tokens) * work.hidden
        values += 3 * case.intermediate * (work.num_experts * work.hidden + 2 * rows)
        need = 2 * values / (1 if work.routing == "one_rank" else self.world.devices)
        if need > _USABLE_MEMORY * self.world.memory:
            raise Skip(
                f"it needs about {need / 2**30:.0f} GiB on one device, "
                f"which has {self.world.memory / 2**30:.0f} GiB"
            )

    def _executor_for(
        self, case: Case, inputs: Inputs, topology: Topology, share: float | None
    ) -> Executor:
        work = case.work
        capacity = max(work.tokens, case.max_tokens)
        sms = self.world.sms(topology, case.sms)
        if case.sms not in (None, sms):
            raise Skip(f"only {sms} SMs a rank fit on the shared GPU")
        settings: dict[str, Any] = {
            "topology": topology,
            "hidden": work.hidden,
            "num_experts": work.num_experts,
            "top_k": work.top_k,
            "max_tokens": capacity,
            "decode_tokens": capacity if case.low_latency or case.host else 0,
            "in_flight": case.micro_batches,
            "sms": sms,
            "placement": inputs.placement.owners,
        }
        is_layer = case.operation in ("forward", "step") and not case.baseline
        if is_layer and topology.kernels.sms == "auto":
            settings |= {"sms": None, "intermediate": case.intermediate}
        if self._executor is None or (settings, share, case.spares) != self._built_from:
            self.close()
            with link_model.building_with(share):
                self._executor = Executor(
                    device=self.world.device, timeout=self.timeout, **settings
                )
            self._built_from = settings, share, case.spares
        return self._executor
