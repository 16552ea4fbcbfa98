"""Seeded random shapes, routings, layouts and orders of calls. `--examples` sets how many."""

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.suite.inputs import ROUTINGS
from tests.suite.schedule import interleave
from tests.suite.trip import MODES, Rig, Trip


@st.composite
def scenarios(draw, ranks):
    experts = draw(st.integers(ranks, 4 * ranks + 3))
    sizes = {
        "hidden": draw(st.integers(1, 300)),
        "num_experts": experts,
        "top_k": draw(st.integers(1, min(experts, 10))),
        "max_tokens": draw(st.integers(1, 70)),
        "decode_tokens": draw(st.integers(1, 12)),
        "in_flight": draw(st.integers(1, 3)),
        "dtype": draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
    }
    extras = {
        "quantize": st.just("fp8"),
        "placement": st.lists(st.integers(0, ranks - 1), min_size=experts, max_size=experts),
    }
    call = st.tuples(
        st.sampled_from(list(MODES)),
        st.fixed_dictionaries({"routing": st.sampled_from(ROUTINGS)}, optional=extras),
    )
    return sizes, draw(st.lists(call, min_size=2, max_size=5)), draw(st.integers(0, 2**20))


def play(world, sizes, calls, seed):
    rig = Rig(world, fresh=True, **sizes)
    trips = [
        Trip(rig, seed + step, **MODES[mode], **extras) for step, (mode, extras) in enumerate(calls)
    ]
    interleave(rig, trips, seed)


def test_random_scenarios(ranks, pytestconfig):
    # No shrinking: each failure costs a new set of processes.
    @settings(
        max_examples=pytestconfig.getoption("examples"),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(scenarios(ranks.bed.size))
    def check(scenario):
        ranks.run(play, *scenario)

    check()
