"""`plan`'s report, for the terminal."""

from collections.abc import Iterable, Sequence

from rich.padding import Padding

from hybrid_ep.analysis.report import Report
from hybrid_ep.analysis.traffic import CALLS, LINKS
from hybrid_ep.cli.output import console, print_fields, print_table
from hybrid_ep.topology import printable

NAMES = {"nvlink": "NVLink", "rail": "rail", "posting": "posting", "sms": "SMs"}
_LISTED_LAYERS = 12


def title(report: Report) -> str:
    return f"{report['model']['name']} on {report['topology']['name']}"


def subtitle(report: Report) -> str:
    sizes, model = report["node_sizes"], report["model"]
    ranks = f"{len(sizes)} x {sizes[0]}" if sizes[0] == sizes[-1] else str(report["ranks"])
    return (
        f"{ranks} ranks, {report['tokens']} tokens each, hidden {model['hidden']}, "
        f"top-{model['top_k']} of {model['num_experts']}, "
        f"{(report['quantize'] or 'bf16').upper()} dispatch"
        f"{', FP8 combine' * report['fp8_combine']}{', decode' * report['decode']}"
    )


def show(report: Report) -> None:
    print_fields(title(report), _summary(report))
    for note in report["notes"]:
        console.print(Padding(printable(f"Note: {note}"), (0, 2), expand=False))
    calls = {"decode": "dispatch"} if report["decode"] else dict(zip(CALLS, CALLS, strict=True))
    for name, call in calls.items():
        columns = ("name", "link", "scope", "sms", "does")
        stages = ([stage[key] for key in columns] for stage in report[call]["stages"])
        print_table(f"Stages of {name}", ("stage", "link", "scope", ">SMs", ""), stages)
    print_table(
        "Links, on the busiest rank in its busier direction",
        ("call", "link", ">rows", ">rows MB", ">ids and counts MB"),
        _link_lines(report),
    )
    print_table(
        "Estimated time, in us",
        ("call", *(f">{name}" for name in NAMES.values()), ">latency", ">total", "bottleneck"),
        _time_lines(report),
    )
    if layer := report["expert_layer"]:
        waves = f"in {layer['waves']} waves" if layer["waves"] > 1 else "in one wave"
        print_table(
            f"The expert layer on Hopper, {waves}, with {layer['sms']} SMs for its transfers",
            ("pass", ">estimated us", ">GEMMs alone", ">communication's share"),
            _layer_lines(layer),
        )
    if report["routing"]:
        _show_routing(report, report["routing"])


def _summary(report: Report) -> dict[str, object]:
    kernels, routing = report["kernels"], report["routing"]
    keys = ["decode_sms"] if report["decode"] else ["sms", "nvlink_depth"]
    if len(report["node_sizes"]) > 1 and not report["decode"]:
        keys += ["chunk_tokens", "rail_depth"]
    regions = (f"{name} {size / 2**20:,.1f}" for name, size in report["memory_regions"].items())
    return {
        "shape": subtitle(report),
        "routing": f"{routing['file']}, layer {routing['layer']}" if routing else "uniform",
        "kernels": ", ".join(f"{key} {kernels[key]}" for key in keys),
        "memory a rank": f"{report['memory_bytes'] / 2**20:,.1f} MiB ({', '.join(regions)})",
    }


def _link_lines(report: Report) -> Iterable[Sequence[object]]:
    for call in CALLS:
        for link in LINKS if len(report["node_sizes"]) > 1 else LINKS[:1]:
            load = report[call]["links"][link]
            rows = max(load["rows_sent"] + load["rows_received"])
            sizes = (f"{load[key] / 1e6:,.2f}" for key in ("row_bytes", "greeting_bytes"))
            yield call, NAMES[link], f"{rows:,}", *sizes


def _time_lines(report: Report) -> Iterable[Sequence[object]]:
    for call in CALLS:
        time = report[call]
        parts = (*map(time["busy_us"].get, NAMES), time["latency_us"], time["estimated_us"])
        yield call, *(f"{us:,.1f}" for us in parts), NAMES[time["bottleneck"]]
    yield "both", *[""] * (len(NAMES) + 1), f"{report['estimated_us']:,.1f}", ""


def _layer_lines(layer: Report) -> Iterable[Sequence[object]]:
    for key, name in (("forward", "forward"), ("step", "forward and backward")):
        times = (f"{layer[key][field]:,.1f}" for field in ("estimated_us", "gemms_us"))
        yield name, *times, f"{layer[key]['communication_share']:.0%}"


def _show_routing(report: Report, routing: Report) -> None:
    skews = routing["skew_by_layer"]
    listed = ", ".join(f"{skew:.2f}" for skew in skews[:_LISTED_LAYERS])
    fields = {"by layer": listed + ", ..." * (len(skews) > _LISTED_LAYERS)}
    line = "skew {:.2f}, estimated {:,.1f} us"
    fields["default"] = line.format(routing["skew"], report["estimated_us"])
    if routing["estimated_gain"]:
        fields["proposed"] = line.format(routing["placed_skew"], routing["placed_estimated_us"])
        fields["estimated gain"] = f"{routing['estimated_gain']:.1%} of the time"
    if routing["held_out_gain"] is not None:
        fields["on unseen tokens"] = (
            f"{routing['held_out_gain']:.1%} (fitted to the first half, judged on the second)"
        )
    if spared := routing.get("replicas"):
        text = (
            f"skew {spared['skew']:.2f} in the default placement, by {spared['replicas']} replicas"
        )
        fields[f"{spared['spare_experts']} spare experts"] = text
        if spared["weight_bytes"] is not None:
            fields["their weights"] = f"{spared['weight_bytes'] / 1e6:,.1f} MB on the busiest link"
            fields["their estimated gain"] = (
                f"{spared['estimated_step_gain']:.1%} of a training step"
            )
    print()
    print_fields("Skew: the busiest rank's rows over the mean", fields)
    if not routing["estimated_gain"]:
        print("\nNo placement was found that beats the default.")
        return
    print(f"\nFor layer {routing['layer']}, pass this to Executor or to dispatch:")
    print(f"placement={routing['placement']}")
