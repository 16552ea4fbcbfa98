"""What the planner makes of the expert layer."""

import pytest

from hybrid_ep import ConfigError, Topology
from hybrid_ep.analysis import analyze
from hybrid_ep.plan.waves import MOST_WAVES, wave_sizes


def planned(nodes, model, kernels=None, **options):
    topology = Topology(nodes=nodes, ranks_per_node=8, kernels=kernels or {})
    return analyze(topology, model, **options)["expert_layer"]


def test_rails_are_hidden_in_waves_on_few_sms():
    across, within = planned(4, "deepseek-v3"), planned(1, "deepseek-v3")
    assert across["waves"] > 1 and across["sms"] < within["sms"]
    assert across["forward"]["communication_share"] > within["forward"]["communication_share"]


def test_nothing_is_cut_where_that_would_lose():
    assert planned(1, "deepseek-v3")["waves"] == 1  # Its GEMMs would miss the SMs.
    assert planned(4, "deepseek-v3", tokens=32)["waves"] == 1
    assert planned(4, "deepseek-v3", {"sms": 132})["waves"] == 1


def test_the_estimate_is_above_the_gemms_and_below_one_thing_after_another():
    report = analyze(Topology(nodes=4, ranks_per_node=8, kernels={"sms": 16}), "qwen3-235b")
    layer = report["expert_layer"]
    forward, step = layer["forward"], layer["step"]
    assert layer["sms"] == 16
    serial = forward["gemms_us"] + report["estimated_us"]
    assert max(forward["gemms_us"], report["estimated_us"]) < forward["estimated_us"] < serial
    assert step["gemms_us"] == pytest.approx(3 * forward["gemms_us"], rel=0.1)
    share = 1 - step["gemms_us"] / step["estimated_us"]
    assert step["communication_share"] == pytest.approx(share, abs=1e-3)


def test_there_is_no_estimate_without_a_width_or_for_other_calls():
    assert planned(1, {"hidden": 64, "num_experts": 8, "top_k": 2}) is None
    assert planned(1, "qwen3-30b", decode=True) is planned(1, "qwen3-30b", fp8=True) is None


@pytest.mark.parametrize("waves", range(1, MOST_WAVES + 1))
def test_waves_hold_every_token_once(waves):
    for tokens in (0, 1, 5, 600, 4097):
        for span in (None, 4096):
            sizes = wave_sizes(tokens, waves, span)
            assert len(sizes) == waves and sum(sizes) == tokens and min(sizes) >= 0
    assert wave_sizes(600, waves, 4096)[0] == 600


@pytest.mark.beds("torch:2x2")
def test_an_executor_takes_the_planners_sms_unless_it_is_given_some(world):
    sizes = {"hidden": 64, "num_experts": 8, "top_k": 2, "max_tokens": 4096}
    model = {name: sizes[name] for name in ("hidden", "num_experts", "top_k")}
    wanted = analyze(world.topology(), model | {"intermediate": 2**20})["expert_layer"]["sms"]
    ep, usual = world.executor(**sizes, intermediate=2**20), world.executor(**sizes)
    assert ep.sms == wanted != usual.sms and ep.intermediate == 2**20
    assert ep.plan.tuning.decode_sms == usual.plan.tuning.decode_sms
    assert world.executor(**sizes, intermediate=2**20, sms=5).sms == 5
    with pytest.raises(ConfigError, match="intermediate=0"):
        world.executor(intermediate=0)
