"""MXFP8 and NVFP4 rows, and combine's sums as FP8."""

import math
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from unittest import mock

import pytest
import torch

from hybrid_ep import ConfigError, InputError, PeerError
from tests.suite.format_oracle import BLOCKS, block_cast, hard_rows, unswizzled
from tests.suite.test_faults import fails, several
from tests.suite.trip import MODES, Rig, Trip, assert_same, bits
from tests.unit.executor_cases import poisoned_memory

FORMATS = {"mxfp8": {"quantize": "mxfp8"}, "nvfp4": {"quantize": "nvfp4", "global_scale": 0.013}}
THREE = ("grouped", "plain-fixed", "batched-decode")
formats = pytest.mark.parametrize("name", FORMATS)
# The emulator takes seconds for each build, and rails carry these rows as they do any others.
one_build = pytest.mark.only(when=lambda bed: bed.backend != "ibgda_emulated")
any_build = pytest.mark.only(when=lambda bed: bed.cuda or not bed.has_kernels)


@one_build
@formats
def test_cast(world, name):
    """The default rows have 5 or 9 scales, which are no whole words."""
    rig = Rig(world)
    with poisoned_memory():
        rig.round_trips(routing="sparse", **FORMATS[name])
        rig.round_trips(1, THREE, scale_layout="swizzled", **FORMATS[name])


def check_shape(world, hidden, dtype):
    rig = Rig(world, fresh=True, hidden=hidden, dtype=dtype, max_tokens=8, decode_tokens=8, top_k=2)
    for options in FORMATS.values():
        for mode, layout in (("grouped-fixed", "row_major"), ("plain-decode", "swizzled")):
            trip = Trip(rig, 1, 8, scale_layout=layout, **options, **MODES[mode])
            if "global_scale" in options:
                trip.options["global_scale"] = 2.0**-3 if layout == "swizzled" else 0.013
            for mine in trip.oracle.inputs:
                mine.x.copy_(hard_rows(hidden, dtype))
            trip.x.copy_(mine.x)
            got = trip.dispatch()
            trip.check_dispatch(got)
            if options is FORMATS["mxfp8"]:
                sums, due = (
                    trip.combine(got, quantize="fp8"),
                    trip.oracle.combined(rig.rank, fp8=True),
                )
                torch.testing.assert_close(sums.cpu(), due, rtol=0, atol=0, equal_nan=True)


@one_build
@pytest.mark.parametrize("hidden", [1, 7545])
def test_hard_values_in_odd_rows(world, hidden):
    """The wide rows take two shares of shared memory, and have whole words of scales."""
    check_shape(world, hidden, torch.bfloat16)


@any_build
@pytest.mark.parametrize(
    ("hidden", "dtype"), [(7168, "bfloat16"), (2880, "float16"), (4128, "float32")]
)
def test_hard_values_in_every_dtype(world, hidden, dtype):
    check_shape(world, hidden, getattr(torch, dtype))


@one_build
@formats
def test_experts_start_at_whole_tiles(world, name):
    rig = Rig(world)
    trip = Trip(rig, 2, align=128, scale_layout="swizzled", **FORMATS[name])
    got = trip.run()
    table = rig.ep.dispatch(trip.x, handle=got.handle, **FORMATS[name]).scales
    starts = got.offsets.tolist()
    for start, end in pairwise(starts):
        own = unswizzled(got.scales[start:end])[:, : table.shape[1]]
        assert_same(bits(own), bits(table[start:end]), "an expert's scales")


@one_build
@formats
def test_rows_already_cast(world, name):
    rig = Rig(world)
    for mode, layout in zip(THREE, ("row_major", "swizzled", "swizzled"), strict=True):
        trip = Trip(rig, 3, scale_layout=layout, **MODES[mode])
        all_rows, all_scales = block_cast(trip.oracle.everyone("x"), **FORMATS[name])
        rows, scales = (t.to(rig.device) for t in block_cast(trip.x.cpu(), **FORMATS[name]))
        for given in (scales.contiguous(), scales.T.contiguous().T):
            got = rig.ep.dispatch(rows, trip.ids, scales=given, **trip.options)
            trip.check_rows(got.x, all_rows)
            trip.check_scales(got.scales, all_scales, got.x.shape[-2])


@one_build
@formats
def test_gradients_flow_through_the_proxy(world, name):
    rig = Rig(world)
    for mode in THREE:
        trip = Trip(
            rig, 4, routing="sparse", scale_layout="swizzled", **FORMATS[name], **MODES[mode]
        )
        trip.x.requires_grad_()
        with poisoned_memory():
            got = trip.dispatch(start=True).wait()
        real = len(trip.oracle.index(rig.rank)[0].unique())
        for tensor in (got.x, unswizzled(got.scales)):  # Unused rows are zero.
            assert bits(tensor).any(-1).sum() == real
        got.grad_proxy.backward(trip.answers(got))
        trip.check_combine(trip.x.grad)


@one_build
@pytest.mark.parametrize("mode", ["grouped", "batched-decode"])
def test_a_bad_global_scale(world, mode):
    rig = Rig(world)
    on_device = [torch.tensor(value, device=rig.device) for value in (0.0, -1.0, torch.nan)]
    for step, bad in enumerate([None, 0.0, *on_device][:: 1 if mode == "grouped" else 4]):
        culprit = step % world.size
        trip = Trip(rig, step, **FORMATS["nvfp4"], **MODES[mode])
        if world.rank == culprit:
            trip.options["global_scale"] = bad
        error = fails(rig, culprit, InputError, trip.dispatch)
        assert world.rank != culprit or "global_scale" in str(error)


@one_build
@several
@pytest.mark.parametrize("mode", ["grouped", "grouped-decode"])
def test_ranks_that_disagree(world, mode):
    rig, culprit = Rig(world), world.size - 1
    for usual, odd in [
        (FORMATS["nvfp4"], FORMATS["nvfp4"] | {"global_scale": 0.014}),
        (FORMATS["mxfp8"], {"quantize": "fp8"}),
    ]:
        trip = Trip(rig, 5, **(odd if world.rank == culprit else usual), **MODES[mode])
        fails(rig, culprit, PeerError, trip.dispatch)


@one_build
def test_bad_options(world):
    rig = Rig(world)
    trip = Trip(rig, 6, 4)
    rows, scales = (t.to(rig.device) for t in block_cast(trip.x.cpu(), **FORMATS["nvfp4"]))
    wide = trip.x.to(torch.float8_e4m3fn)
    for message, options in [
        (r"scales has shape \[4, 8\], but must be \[4, 9\]", {"x": rows, "scales": scales[:, :8]}),
        (
            r"x has shape \[4, 71\], but must be \[tokens, 72\]",
            {"x": rows[:, 1:], "scales": scales},
        ),
        ("float8_e8m0fnu for MXFP8", {"x": wide, "scales": scales}),
        ("give its scales", {"x": rows}),
        ("belongs to NVFP4", {"quantize": "mxfp8", "global_scale": 1.0}),
        ("global_scale has shape", {"quantize": "nvfp4", "global_scale": trip.weights[0]}),
        ("scale_layout='swizzled'", {"quantize": "fp8", "scale_layout": "swizzled"}),
        ("scale_layout='column_major'", {"quantize": "mxfp8", "scale_layout": "column_major"}),
        ("fixes its own scales", {"quantize": "mxfp8", "scale_dtype": "ue8m0"}),
    ]:
        with pytest.raises(InputError, match=message):
            rig.ep.dispatch(**{"x": trip.x, "topk_ids": trip.ids} | options)
    with pytest.raises(InputError, match="quantize='nvfp4' must be one of None, 'fp8'"):
        trip.combine(trip.dispatch(), quantize="nvfp4")
    trip.run()


@pytest.mark.only(when=lambda bed: not bed.has_kernels)
def test_a_backend_that_knows_only_fp8(world):
    rig = Rig(world)
    dispatch = rig.ep._backend.dispatch

    def as_fp8(call):
        return dispatch(replace(call, fp8=replace(call.fp8, format="fp8")))

    with (
        mock.patch.object(rig.ep._backend, "dispatch", as_fp8),
        pytest.raises(ConfigError, match="does not know mxfp8"),
    ):
        Trip(rig, 6, **FORMATS["mxfp8"]).dispatch()


@pytest.mark.only(when=lambda bed: bed.cuda and bed.has_kernels)
def test_a_graph_reads_the_global_scale_at_each_replay(world):
    """On one node the capture is the build's first use, as in a server with no eager call."""
    rig, scale = Rig(world, fresh=True), torch.tensor(1.0, device=world.device)
    Trip(rig, 9, **MODES["batched-decode"]).run()
    options = {"quantize": "nvfp4", "global_scale": scale, "scale_layout": "swizzled"}
    trip, graph = Trip(rig, 9, **options, **MODES["batched-decode"]), torch.cuda.CUDAGraph()
    if world.bed.nodes > 1:
        refused = torch.cuda.CUDAGraph()
        with torch.cuda.graph(refused), pytest.raises(ConfigError, match="once before capturing"):
            trip.dispatch()
        trip.check_dispatch(trip.dispatch())
    with torch.no_grad(), torch.cuda.graph(graph):
        got = trip.dispatch()
    for value in (0.013, 0.5):
        scale.fill_(value)
        graph.replay()
        trip.check_dispatch(got)
    scale.zero_()
    graph.replay()
    with pytest.raises(InputError, match="global_scale"):
        rig.ep.check()


@pytest.mark.only(when=lambda bed: bed.has_kernels and bed.nodes == 1)
@pytest.mark.skipif(not find_spec("torchao"), reason="torchao is not installed")
def test_the_bits_are_torchaos(world):
    """torchao takes only whole blocks. It runs on the CPU, where its divisions round once."""
    hidden = 7168 if world.device.type == "cuda" else 1136
    rig = Rig(world, fresh=True, hidden=hidden, max_tokens=200, decode_tokens=0)
    x = torch.cat([hard_rows(hidden, rig.dtype), Trip(rig, 7, 130).x.cpu()])[
        : 200 * (rig.rank == 0)
    ]
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=rig.device)
    for name, scale in (("mxfp8", None), ("nvfp4", 0.013), ("nvfp4", 2.0**-3)):
        options = {"quantize": name, "global_scale": scale}
        got = rig.ep.dispatch(x.to(rig.device), ids, **options)
        tiled = rig.ep.dispatch(x.to(rig.device), ids, scale_layout="swizzled", **options)
        if rig.rank == 0:
            rows, scales, blocked = torchao_cast(x, name, scale)
            # Under a NaN scale, torchao's codes are what is left of the NaN's own bits.
            valid = ~x.isnan().view(len(x), -1, 16).any(2).repeat_interleave(8, 1)
            if name == "nvfp4":
                assert_same(bits(got.x) * valid, bits(rows) * valid, "values")
            else:
                assert_same(bits(got.x), bits(rows)[:, :hidden], "values")
            assert_same(bits(got.scales), bits(scales), "scales")
            assert_same(bits(tiled.scales).flatten(), bits(blocked), "swizzled scales")
        world.gather(None)


def torchao_cast(x, name, global_scale):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    if name == "mxfp8":
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % BLOCKS[name]))
        scales, rows = to_mx(x, torch.float8_e4m3fn, BLOCKS[name], ScaleCalculationMode.RCEIL)
    else:
        scales, rows = nvfp4_quantize(x, BLOCKS[name], torch.tensor(global_scale))
    return rows, scales, to_blocked(scales)


@pytest.mark.parametrize("mode", MODES)
def test_sums_as_fp8(world, mode):
    trip = Trip(Rig(world), 8, routing="duplicates", **MODES[mode])
    got = trip.dispatch()
    trip.check_combine(trip.combine(got, quantize="fp8"), fp8=True)
    trip.check_combine(trip.combine(got, quantize="fp8", bias=trip.bias), bias=True, fp8=True)
    if trip.layout != "plain":
        for weights in ({"weights": got.weights}, {"topk_weights": trip.weights}):
            with torch.no_grad():
                started = trip.combine(got, start=True, quantize="fp8", **weights)
            trip.check_combine(started.wait(), weighted=True, fp8=True)


@pytest.mark.parametrize("mode", ["plain", "grouped-decode"])
def test_fp8_sums_from_a_zero_copy_buffer(world, mode):
    rig = Rig(world)
    trip = Trip(rig, 10, **MODES[mode])
    got = trip.dispatch()
    y = rig.ep.combine_buffer(got.handle).copy_(trip.answers(got))
    trip.check_combine(rig.ep.combine(y, got.handle, quantize="fp8"), fp8=True)


@several
def test_fp8_sums_of_opposite_infinities_are_nan(world):
    """An infinity travels as a finite code and scale, whose product overflows."""
    rig = Rig(world)
    ids = torch.full((1, rig.top_k), -1, device=rig.device)
    ids[0, 0], ids[0, 1] = 0, rig.num_experts - 1
    x = torch.ones(1, rig.hidden, dtype=rig.dtype, device=rig.device)
    got = rig.ep.dispatch(x, ids, layout="plain")
    y = got.x.clone()
    y[:, 0] = -math.inf if rig.rank else math.inf
    out = rig.ep.combine(y, got.handle, quantize="fp8")
    assert out[0, 0].isnan()
    assert (out[0, 32:] == 2).all()
