"""The cases that can be measured, as plain data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from hybrid_ep.errors import ConfigError
from hybrid_ep.plan import Format
from hybrid_ep.topology import Model

RoutingKind = Literal["uniform", "recorded", "one_rank", "unseen"]
"""The last is the second half of the recorded tokens."""

PEERS = ("all_to_all", "deep_ep_v2", "deep_ep_hybrid", "deep_ep_v1")
DECODE_TOKENS = 128
_Pass = Literal["forward", "step"]
_PASSES: tuple[_Pass, ...] = ("forward", "step")
_ROUTINGS: tuple[RoutingKind, ...] = ("uniform", "recorded", "one_rank")


@dataclass(frozen=True)
class Workload:
    """What every rank sends. Cases with equal workloads share their inputs.

    `placed` moves the experts to where `hybrid-ep plan` would, given the recording's first half.
    """

    hidden: int
    num_experts: int
    top_k: int
    tokens: int
    routing: RoutingKind = "uniform"
    placed: bool = False

    @classmethod
    def of(cls, model: Model, tokens: int, routing: RoutingKind = "uniform") -> "Workload":
        return cls(model.hidden, model.num_experts, model.top_k, tokens, routing)


@dataclass(frozen=True)
class Modelled:
    """How a case uses the link model. Delays and rates are the topology's unless it says so."""

    read_seconds: float | None = None
    limits_rate: bool = True


@dataclass(frozen=True)
class Case:
    """One thing to time.

    A low-latency dispatch casts to FP8 and carries weights; another with `fp8` sends rows already
    cast. `host` times the CPU instead of the device. `max_tokens` is the executor's capacity, where
    that is above the workload's tokens. `nodes` asks for 8 ranks as pretend nodes on NVSHMEM.
    `drop_in` goes through the `deep_ep` adapters. With `weights` a dispatch carries them, and a
    combine applies them. `links` turns on the link model. "forward" and "step" time the expert
    layer, or with `baseline` the same from the executor's calls. `ranks` is the count it needs.
    `spares` is the layer's `spare_experts`.
    A normal dispatch casts to `quantize` on its way, and a combine may send `fp8_sums`.
    """

    name: str
    operation: Literal["dispatch", "combine", "round_trip", "layer", "forward", "step"]
    work: Workload
    layout: Literal["grouped", "plain"] = "grouped"
    fp8: bool = False
    zero_copy: bool = False
    low_latency: bool = False
    host: bool = False
    max_tokens: int = 0
    sms: int | None = None
    nodes: int | None = None
    bypass_scope: str | None = None
    intermediate: int = 0
    micro_batches: int = 1
    drop_in: bool = False
    weights: bool = False
    links: Modelled | None = None
    baseline: bool = False
    ranks: int | None = None
    quantize: Format | None = None
    fp8_sums: bool = False
    spares: int = 0

    @property
    def weighted(self) -> bool:
        return self.weights or self.low_latency


@dataclass(frozen=True)
class Catalogue:
    """All cases, for a GPU's default shapes or a CPU's, or for the model and tokens given."""

    on_gpu: bool
    model: Model | None = None
    tokens: int | None = None

    def select(self, suites: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[Case]:
        """The cases of `suites` that match any pattern. "decode/*" names its own suite."""
        for suite in suites:
            if suite not in SUITES:
                raise ConfigError(f"there is no suite {suite!r}: choose from {', '.join(SUITES)}")
        named = [suite for suite in SUITES if any(p.startswith(f"{suite}/") for p in patterns)]
        plain = not patterns or any("/" not in pattern for pattern in patterns)
        chosen = dict.fromkeys([*(suites or ["table"] * (plain or not named)), *named])
        cases = [case for suite in chosen for case in SUITES[suite](self)]
        for pattern in patterns:
            if not any(fnmatchcase(case.name, pattern) for case in cases):
                raise ConfigError(
                    f"no case of {' or '.join(chosen)} matches {pattern!r}: "
                    "`hybrid-ep bench --list`, with any --suite, shows their names"
                )
        return [c for c in cases if any(fnmatchcase(c.name, p) for p in patterns or ["*"])]

    def _model(self) -> Model:
        return self.model or Model.load("deepseek-v3" if self.on_gpu else "granite-3.1-1b")

    def _prefill(self) -> Workload:
        return Workload.of(self._model(), self.tokens or (4096 if self.on_gpu else 256))

    def _table(self) -> Iterator[Case]:
        work = self._prefill()
        recorded = replace(work, routing="recorded")
        decode = replace(work, tokens=DECODE_TOKENS if self.on_gpu else 16)
        if self.on_gpu and self.model is None:
            decode = replace(decode, num_experts=128)
        yield Case("dispatch_grouped_bf16", "dispatch", work)
        yield Case("dispatch_grouped_fp8", "dispatch", work, fp8=True)
        yield Case("dispatch_plain_bf16", "dispatch", work, "plain")
        yield Case("combine_grouped", "combine", work)
        yield Case("combine_plain", "combine", work, "plain")
        yield Case("dispatch_grouped_bf16_recorded", "dispatch", recorded)
        yield Case("combine_grouped_recorded", "combine", recorded)
        yield Case("combine_grouped_zero_copy", "combine", work, zero_copy=True)
        yield Case("combine_plain_zero_copy", "combine", work, "plain", zero_copy=True)
        yield Case("dispatch_grouped_bf16_4sm", "dispatch", work, sms=4)
        yield Case("combine_grouped_4sm", "combine", work, sms=4)
        trip = Case("decode_round_trip", "round_trip", decode, low_latency=True)
        yield trip
        yield replace(trip, name="decode_round_trip_zero_copy", zero_copy=True)
        yield Case("host_decode_dispatch", "dispatch", decode, low_latency=True, host=True)
        yield Case("host_decode_combine", "combine", decode, low_latency=True, host=True)
        yield Case("host_dispatch", "dispatch", decode, host=True)
        yield Case("host_combine", "combine", decode, host=True)
        yield Case("dispatch_grouped_bf16_2x4", "dispatch", work, nodes=2)
        yield Case("combine_grouped_2x4", "combine", work, nodes=2)

    def _links(self) -> Iterator[Case]:
        """On 2 SMs each, 8 ranks that share a GPU are a node at one-eighth scale."""
        wide, model = self._prefill(), Modelled()
        narrow = Workload.of(Model.load("qwen3-30b"), wide.tokens)
        for suffix, work in (("", wide), ("_narrow", narrow)):
            dispatch = Case("", "dispatch", work, sms=2, weights=True)
            combine = Case("", "combine", work, sms=2)
            for name, case in {
                "dispatch": dispatch,
                "dispatch_fp8": replace(dispatch, fp8=True),
                "combine": combine,
                "combine_weighted": replace(combine, weights=True),
            }.items():
                name = f"link_{name}{suffix}"
                yield replace(case, name=name, links=model)
                yield replace(case, name=f"{name}_3us", links=Modelled(read_seconds=3e-6))
                yield replace(case, name=f"{name}_off")
        cast = Case("", "dispatch", wide, sms=2, weights=True, links=model)
        yield replace(cast, name="link_dispatch_mxfp8", quantize="mxfp8")
        yield replace(cast, name="link_dispatch_nvfp4", quantize="nvfp4")
        yield Case("link_combine_fp8", "combine", wide, sms=2, links=model, fp8_sums=True)
        trip = next(case for case in self._table() if case.name == "decode_round_trip")
        delays = Modelled(limits_rate=False)
        yield replace(trip, name="link_decode_round_trip", links=delays)
        for case in self._table():
            if case.sms == 4:
                yield replace(case, name=f"link_{case.operation}_4sm", links=delays)
        yield replace(cast, name="link_dispatch_2x4", nodes=2)
        yield replace(cast, name="link_dispatch_mxfp8_2x4", nodes=2, quantize="mxfp8")
        yield replace(cast, name="link_dispatch_nvfp4_2x4", nodes=2, quantize="nvfp4")
        across = Case("link_combine_2x4", "combine", wide, sms=2, nodes=2, links=model)
        yield across
        yield replace(across, name="link_combine_fp8_2x4", fp8_sums=True)
        yield replace(across, name="link_combine_fp8_2x4_4sm", fp8_sums=True, sms=4)

    def _decode(self) -> Iterator[Case]:
        models = [self.model] if self.model else map(Model.load, ("deepseek-v3", "kimi-k3"))
        sizes = [self.tokens] if self.tokens else [1, 8, 32, 128, 256]
        for model in models:
            for tokens in sizes:
                name, work = f"decode/{model.name}/{tokens}", Workload.of(model, tokens)
                yield Case(name, "round_trip", work, low_latency=True, max_tokens=max(sizes))

    def _both_ways(self, prefix: str, work: Workload) -> list[Case]:
        return [
            Case(f"{prefix}/dispatch", "dispatch", work),
            Case(f"{prefix}/combine", "combine", work),
        ]

    def _scope(self) -> Iterator[Case]:
        for sms in (12, 16):
            for scope in ("gpu", "sys"):
                for case in self._both_ways(f"scope/{scope}/{sms}sm", self._prefill()):
                    yield replace(case, sms=sms, nodes=2, bypass_scope=scope)

    def _sms(self) -> Iterator[Case]:
        for sms in (2, 4, 8, 16):
            for case in self._both_ways(f"sms/{sms}", self._prefill()):
                yield replace(case, sms=sms)

    def _shapes(self) -> Iterator[Case]:
        models = [self.model] if self.model else map(Model.load, Model.shipped())
        sizes = [1, 16, 256, 4096, 16384] if self.on_gpu else [1, 16, 256]
        sizes = [self.tokens] if self.tokens else sizes
        for model in models:
            for tokens in sizes:
                for routing in _ROUTINGS:
                    work = Workload.of(model, tokens, routing)
                    for case in self._both_ways(f"shapes/{model.name}/{tokens}/{routing}", work):
                        yield replace(case, max_tokens=max(sizes))

    def _placement(self) -> Iterator[Case]:
        """Granite's own rows are narrow, so on a GPU its routing also carries wide ones."""
        model = self.model or Model.load("granite-3.1-1b")
        work = Workload.of(model, self._prefill().tokens, "unseen")
        for hidden in dict.fromkeys([work.hidden, self._prefill().hidden]):
            for name, placed in (("default", False), ("proposed", True)):
                sized = replace(work, hidden=hidden, placed=placed)
                yield Case(f"placement/{hidden}/{name}", "round_trip", sized)

    def _layer(self) -> Iterator[Case]:
        inner = self._model().intermediate or 2048
        serial = Case("layer/serial", "layer", self._prefill(), intermediate=inner)
        yield serial
        yield replace(serial, name="layer/overlapped", micro_batches=2)
        for case in self._expert_layers(serial):
            yield case
            # Spare slots are compared with the same layer without them.
            yield replace(case, name=f"{case.name}_baseline", baseline=not case.spares, spares=0)

    def _expert_layers(self, serial: Case) -> Iterator[Case]:
        """On one GPU, ranks divide 128 SMs, and each has the experts and tokens of one in 8."""

        def modelled(name: str, operation: _Pass, model: Model, ranks: int) -> Case:
            work = replace(Workload.of(model, 4096), num_experts=model.num_experts * ranks // 8)
            case = Case(name, operation, work, sms=16 // ranks, links=Modelled(), ranks=ranks)
            return replace(case, intermediate=model.intermediate or 0)

        models = [Model.load(name) for name in ("qwen3-30b", "qwen3-235b", "deepseek-v3")]
        for operation in _PASSES:
            yield replace(serial, name=f"layer/{operation}", operation=operation)
        if self.on_gpu:
            for model in models:
                for operation in _PASSES:
                    name = f"layer_{operation}_{model.name.replace('-', '_')}"
                    yield modelled(name, operation, model, 2)
            yield modelled("layer_step_8_ranks", "step", models[0], 8)
            yield replace(modelled("layer_step_2x4", "step", models[0], 8), nodes=2)
            spared = replace(modelled("layer_step_replicas", "step", models[0], 8), spares=4)
            yield replace(spared, work=replace(spared.work, routing="recorded"))
            yield replace(spared, name="layer_step_replicas_balanced")

    def _drop_in(self) -> Iterator[Case]:
        for case in self._table():
            if case.name in ("dispatch_plain_bf16", "combine_plain", "decode_round_trip"):
                yield replace(case, name=f"drop-in/{case.name}", drop_in=True)


SUITES: dict[str, Callable[[Catalogue], Iterator[Case]]] = {
    "table": Catalogue._table,
    "links": Catalogue._links,
    "decode": Catalogue._decode,
    "scope": Catalogue._scope,
    "sms": Catalogue._sms,
    "shapes": Catalogue._shapes,
    "layer": Catalogue._layer,
    "placement": Catalogue._placement,
    "drop-in": Catalogue._drop_in,
}
