"""`hybrid-ep plan`: its options."""

from pathlib import Path
from typing import Annotated

import typer

from hybrid_ep.cli.options import ClusterArgument, ModelOption
from hybrid_ep.cli.output import JsonFlag, print_json
from hybrid_ep.errors import ConfigError
from hybrid_ep.topology import Model, Topology, printable


def plan(
    file: ClusterArgument,
    model: ModelOption,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="Tokens on each rank. [default: the routing's, else 4096; decode: 128]"
        ),
    ] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Dispatch FP8 rows.")] = False,
    quantize: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Dispatch fp8, mxfp8 or nvfp4 rows.")
    ] = None,
    fp8_combine: Annotated[
        bool, typer.Option("--fp8-combine", help="Combine sends its sums as FP8.")
    ] = False,
    decode: Annotated[bool, typer.Option("--decode", help="Plan low-latency calls.")] = False,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, help="Ranks in the group. [default: all, up to one for each expert]"),
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=1, help="Overrides the model's number of experts.")
    ] = None,
    routing: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Recorded routing, for which a placement is proposed: an .npz with `topk_ids`, "
            "or `granite` for the shipped one. [default: uniform routing]",
        ),
    ] = None,
    layer: Annotated[
        int | None, typer.Option(min=0, help="Of the routing. [default: the most skewed]")
    ] = None,
    spare_experts: Annotated[
        int, typer.Option(min=0, help="Slots on each rank for replicas. It needs --routing.")
    ] = 0,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.png", dir_okay=False, help="Draw a token's path and the links' loads."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a layer's stages, bytes, memory and estimated time on a cluster. Needs no GPU.

    Times are estimates, from the file's links and Hopper's SMs. The status is 0, or 1 for bad
    input.

    \b
      hybrid-ep plan h100-2x8-ib --model deepseek-v3 --tokens 4096 --plot plan.png
      hybrid-ep plan h100-1x8 --model granite-3.1-1b --routing granite
    """
    # These import numpy, which the other subcommands' help and `validate` do without.
    from hybrid_ep.analysis import analyze
    from hybrid_ep.cli.plan.show import show

    if layer is not None and routing is None:
        raise ConfigError("--layer is a layer of recorded routing: give its file with --routing")
    topology, shape = Topology.load(file), Model.load(model)
    if experts is not None:
        shape = shape.replace(num_experts=experts)
    report = analyze(
        topology,
        shape,
        tokens=tokens,
        ranks=ranks,
        fp8=fp8,
        quantize=quantize,
        fp8_combine=fp8_combine,
        decode=decode,
        routing=routing,
        layer=layer,
        spare_experts=spare_experts,
    )
    if plot is not None:
        from hybrid_ep.cli.plan.plot import draw

        draw(report, plot)
    if as_json:
        print_json(report)
        return
    show(report)
    if plot is not None:
        print(f"\nWrote {printable(str(plot))}")
