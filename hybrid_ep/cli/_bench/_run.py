"""A whole run of the bench, on each rank."""

from typing import Any

import torch

from hybrid_ep.cli._bench import _report, _timing
from hybrid_ep.cli._bench._command import Request
from hybrid_ep.cli._bench._peers import measure_peers
from hybrid_ep.cli._bench._runner import Bench
from hybrid_ep.cli._routing import GRANITE, read_routing
from hybrid_ep.cli._world import World


def run(world: World, request: Request) -> dict[str, Any]:
    """Rank 0 shows and saves each result as it comes."""
    path = request.output or _report.default_path(world.hardware)

    def show(text: str) -> None:
        if world.rank == 0 and not request.quiet:
            print(text, flush=True)

    def record(name: str, result: dict[str, Any]) -> None:
        show(_report.line(name, width, result))
        if world.rank == 0:
            _report.write(report, path)

    with Bench(
        world,
        request.topology,
        model=request.model,
        tokens=request.tokens,
        recording=read_routing(request.routing or GRANITE),
        timeout=request.timeout,
    ) as bench:
        cases = bench.catalogue.select(request.suites, request.patterns)
        width = max(len(case.name) for case in cases)
        report = _front_matter(bench)
        show(f"{world}. A large copy moves {bench.copy_gb_s:,.0f} GB/s.\n{report['method']}\n")
        show(_report.heading(width))
        for case in cases:
            report["cases"][case.name] = bench.measure(case)
            record(case.name, report["cases"][case.name])
        # Peers come last: one that traps or hangs then costs none of the other results.
        shown = set()
        for peer, their_case, result in measure_peers(bench, cases if request.peers else []):
            if peer not in shown:
                show("" if their_case is None else f"\n{peer}:")
                shown.add(peer)
            if their_case is None:
                report["not_measured"][peer] = result
                record(peer, result)
                continue
            ours = report["cases"][their_case.name]
            if "us" in ours and "us" in result:
                result["times_ours"] = round(result["us"] / ours["us"], 3)
            ours.setdefault("peers", {})[peer] = result
            record(their_case.name, result)
    show(f"\n{_report.FOOTNOTE}\nWrote {path}")
    return report


def _front_matter(bench: Bench) -> dict[str, Any]:
    world = bench.world
    return {
        "commit": _report.commit() if world.rank == 0 else None,
        "gpu": world.hardware if world.on_gpu else None,
        "ranks": world.size,
        "shared_gpu": world.shared_gpu,
        "test_bed": str(world),
        "torch": str(torch.__version__),
        "copy_gb_s": round(bench.copy_gb_s, 1),
        "method": _timing.method(world),
        "topology": bench.topology.model_dump(mode="json"),
        "recording": bench.recording.name,
        "cases": {},
        "not_measured": {},
    }
