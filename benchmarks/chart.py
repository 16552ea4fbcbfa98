"""Draws the cases of a results file that have peers: `python chart.py RESULTS.json CHART.png`."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "hybrid_ep"
SERIES = {
    OURS: (OURS, "#1b6ca8"),
    "deep_ep_v2": ("DeepEP V2", "#d98e32"),
    "deep_ep_v1": ("DeepEP V1", "#b9b9b9"),
    "deep_ep_hybrid": ("Hybrid-EP", "#6a9f58"),
}


def times(case: dict[str, Any]) -> dict[str, float]:
    results = {OURS: case, **case.get("peers", {})}
    return {name: results[name]["us"] for name in SERIES if "us" in results.get(name, {})}


def draw_case(axes: Axes, case: dict[str, Any], top: int) -> int:
    """Bars in units of our time, from row `top` down. Returns how many there are."""
    bars, floor = times(case), case["floor_us"] / case["us"]
    for row, (name, us) in enumerate(bars.items(), top):
        label, colour = SERIES[name]
        axes.barh(row, us / case["us"], height=0.9, color=colour, label=label)
        axes.text(max(us / case["us"], floor) + 0.01, row, f"{us:,.0f}", va="center", fontsize=8)
    axes.vlines(floor, top - 0.5, top + len(bars) - 0.5, color="black", label="Byte floor")
    return len(bars)


def draw(report: dict[str, Any]) -> Figure:
    cases = {name: case for name, case in report["cases"].items() if len(times(case)) > 1}
    figure = Figure(figsize=(9, 1.5 + 0.65 * len(cases)), layout="constrained")
    axes = figure.subplots()
    top, middles = 0, []
    for case in cases.values():
        rows = draw_case(axes, case, top)
        middles.append(top + (rows - 1) / 2)
        top += rows + 1
    axes.set_yticks(middles, list(cases))
    axes.set_ylim(top - 1, -1)
    axes.set_xlabel(f"Time over {OURS}'s. Labels are microseconds.")
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    shared = ", shared: this measures neither NVLink nor RDMA" if report["shared_gpu"] else ""
    figure.suptitle(f"{report['ranks']} ranks on {report['gpu']}{shared}", fontsize=11)
    return figure


if __name__ == "__main__":
    results, chart = sys.argv[1:]
    draw(json.loads(Path(results).read_text())).savefig(chart, dpi=100)
