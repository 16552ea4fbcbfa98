"""FP8 rows, cast on the way or before, and the forms of their scales."""

import pytest
import torch

from tests.suite.oracle import packed, quantized
from tests.suite.trip import MODES, Rig, Trip

FORMS = [
    {},
    {"round_scale": True},
    {"scale_layout": "column_major"},
    {"scale_dtype": "ue8m0", "round_scale": True},
    {"scale_dtype": "ue8m0", "round_scale": True, "scale_layout": "column_major"},
]


def wide(world):
    """Five scales, the last for a short group, which pack into a whole int32 and a part."""
    return Rig(world, hidden=4 * 128 + 64, max_tokens=11, decode_tokens=3)


@pytest.mark.parametrize("mode", MODES)
def test_cast(world, mode):
    for seed, form in enumerate(FORMS):
        Trip(wide(world), seed, routing="sparse", quantize="fp8", **form, **MODES[mode]).run()


def test_cast_along_a_handle(world):
    rig = wide(world)
    for mode in ("grouped-fixed", "plain", "batched-decode"):
        trip = Trip(rig, 1, **MODES[mode])
        got = rig.ep.dispatch(trip.x, handle=trip.dispatch().handle, quantize="fp8")
        x, scales = quantized(trip.oracle.everyone("x"), round_scale=False)
        trip.check_rows(got.x, x)
        trip.check_scales(got.scales, scales)


@pytest.mark.parametrize("round_scale", [False, True])
def test_cast_of_extreme_values(world, round_scale):
    rig = wide(world)
    for mode in ("grouped", "grouped-decode"):
        trip = Trip(rig, 2, 3, quantize="fp8", round_scale=round_scale, **MODES[mode])
        for mine in trip.oracle.inputs:
            mine.x[0, :128] = 0
            mine.x[0, 128:256] *= 1e-7
            mine.x[1, :128] *= 1e30
            mine.x[2].clamp_(-1, 1)[::128] = -448  # Its scale is a power of two already.
        trip.x.copy_(trip.oracle.inputs[rig.rank].x)
        trip.check_dispatch(trip.dispatch())


@pytest.mark.parametrize("mode", ["grouped-fixed", "plain", "batched-decode"])
def test_rows_already_cast(world, mode):
    rig = wide(world)
    strides = [
        lambda scales: scales,
        lambda scales: scales.T.contiguous().T,
        lambda scales: scales.repeat(1, 3)[:, : scales.shape[1]],
    ]
    cases = [
        ({}, False),
        ({"scale_layout": "column_major"}, False),
        ({"scale_dtype": "ue8m0"}, False),
        ({"scale_dtype": "ue8m0", "scale_layout": "column_major"}, True),
    ]
    for seed, (form, already_packed) in enumerate(cases):
        trip = Trip(rig, seed, **form, **MODES[mode])

        def cast(x, already_packed=already_packed):
            rows, scales = quantized(x.cpu(), round_scale=True)
            return rows, packed(scales) if already_packed else scales

        all_rows, all_scales = cast(trip.oracle.everyone("x"))
        rows, scales = (tensor.to(rig.device) for tensor in cast(trip.x))
        for stride in strides:
            got = rig.ep.dispatch(rows, trip.ids, scales=stride(scales), **trip.options)
            assert got.x.dtype == torch.float8_e4m3fn
            trip.check_rows(got.x, all_rows)
            trip.check_scales(got.scales, all_scales)
        trip.check_combine(trip.combine(got))
