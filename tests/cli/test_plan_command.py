"""`hybrid-ep plan`: its counts against the transport's, its placements, and what it prints."""

import json
import sys
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from hybrid_ep import ConfigError, Topology
from hybrid_ep.analysis import analyze, propose_placement
from hybrid_ep.analysis.demand import Demand, recorded
from hybrid_ep.analysis.placement import _swap_gains, propose
from hybrid_ep.analysis.recording import Recording, read_routing
from hybrid_ep.analysis.report import Job, report_on
from hybrid_ep.launch.launcher import launch
from hybrid_ep.plan import Cluster, Placement
from hybrid_ep.topology import Model
from tests.support.commands import ROOT, command, on_cpu, python  # noqa: F401

GRANITE = ["h100-1x8", "--model", "granite-3.1-1b"]


@pytest.fixture
def plan(capfd, monkeypatch):
    return lambda *words: command(capfd, monkeypatch, "plan", *words)


@pytest.mark.beds("torch:2x2", "emulated:2x2")
@pytest.mark.parametrize("decode", [False, True])
def test_the_counts_are_those_of_stats(world, decode):
    import torch

    ep = world.shared()
    tokens = ep.decode_tokens if decode else ep.max_tokens
    # Some slots are empty, and some name an expert twice.
    ids = np.random.default_rng(1).integers(-1, ep.num_experts, (1, world.size, tokens, ep.top_k))
    model = Model(hidden=ep.hidden, num_experts=ep.num_experts, top_k=ep.top_k)
    report = report_on(Job(ep.topology, model, decode=decode, recording=Recording("ids", ids)))

    before = ep.stats()
    x = torch.ones(tokens, ep.hidden, dtype=ep.dtype)
    got = ep.dispatch(x, torch.from_numpy(ids[0, world.rank]), low_latency=decode)
    ep.combine(got.x, got.handle)
    after = ep.stats()
    for link in ("nvlink", "rail"):
        moved = {
            call: world.gather(after[call][f"{link}_rows"] - before[call][f"{link}_rows"])
            for call in ("dispatch", "combine")
        }
        for call, rows in moved.items():
            counted = report[call]["links"][link]
            assert counted["rows_received"] == rows
            assert counted["row_bytes"] == max(map(max, moved.values())) * x[0].nbytes > 0
    assert report["expert_rows"] == world.gather(int(got.counts.sum()))


@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "top_groups": 2}])
def test_uniform_demand_is_the_mean_of_all_choices(groups):
    model, cluster = Model(hidden=8, num_experts=12, top_k=3, **groups), Cluster((3, 2))
    pools = combinations(np.arange(12).reshape(model.num_groups or 1, -1), model.top_groups or 1)
    ids = np.array([ids for pool in pools for ids in combinations(np.concatenate(pool), 3)])
    counted = Demand.of(np.array(Placement.contiguous(12, 5).owners)[ids], cluster)
    expected = Demand.uniform(model, len(ids), cluster)
    for name in ("rows", "visits", "lone", "entries"):
        assert getattr(expected, name) == pytest.approx(getattr(counted, name)), name


def test_formats_shrink_the_rows():
    sizes = {None: 14336, "fp8": 7392, "mxfp8": 7392, "nvfp4": 4032}
    for name, nbytes in sizes.items():
        report = analyze("h100-2x8-ib", "deepseek-v3", quantize=name, fp8_combine=bool(name))
        assert report["dispatch"]["bytes_per_row"] == nbytes
        for link, size in (("nvlink", 14336), ("rail", 7392 if name else 14336)):
            load = report["combine"]["links"][link]
            assert load["row_bytes"] == max(load["rows_sent"]) * size
    for options in ({"quantize": "int8"}, {"quantize": "nvfp4", "fp8": True}):
        with pytest.raises(ConfigError, match="quantize="):
            analyze("h100-1x8", "deepseek-v3", **options)


def test_a_case_worked_by_hand():
    """Every token of two lone ranks crosses the rail."""
    topology = Topology(nodes=2, ranks_per_node=1, kernels={"sms": 8})
    report = report_on(
        Job(topology, Model(hidden=1024, num_experts=2, top_k=2), 400, quantize="fp8")
    )
    # Each channel has a header and 16 bytes of counts. A token's record is two vectors.
    notify = 8 * (32 + 16) + 400 * 32
    rail = report["dispatch"]["links"]["rail"]
    assert (rail["row_bytes"], rail["greeting_bytes"]) == (400 * (1024 + 32), notify)
    assert report["combine"]["links"]["rail"]["row_bytes"] == 400 * 2048
    assert report["dispatch"]["links"]["nvlink"]["greeting_bytes"] == 0
    assert report["dispatch"]["bottleneck"] == "rail"
    us = 20 + 2 * 5 + (400 * 1056 + notify) / 50e3
    assert report["dispatch"]["estimated_us"] == pytest.approx(us, abs=0.05)
    assert sum(report["memory_regions"].values()) == report["memory_bytes"]


def test_a_swap_gains_what_a_recount_says():
    random = np.random.default_rng(0)
    tokens = np.where(random.random((50, 3)) < 0.2, -1, random.random((50, 8)).argsort()[:, :3])
    owners, cluster = np.array([0, 0, 0, 1, 1, 1, 2, 2]), Cluster((3,))

    def loads(owners):
        demand = Demand.of(np.append(owners, -1)[tokens], cluster)
        return demand.rows + 2 * demand.visits

    gains = _swap_gains(tokens, owners, np.arange(8), visit_cost=2)
    for pair in map(list, combinations(range(8), 2)):
        swapped = owners.copy()
        swapped[pair] = owners[pair[::-1]]
        fall = (loads(owners) ** 4 - loads(swapped) ** 4).sum() / loads(owners).mean() ** 4
        assert gains[tuple(pair)] == pytest.approx(fall)


@pytest.mark.parametrize("sizes", [(8,), (4, 4), (3, 2)])
def test_a_placement_helps_tokens_that_it_was_not_fitted_to(sizes):
    cluster = Cluster(sizes)
    seen, unseen = np.split(read_routing().ids[2], 2, axis=1)
    default, placed = (
        Placement.contiguous(32, cluster.ranks),
        propose(seen, 32, cluster),
    )
    assert Counter(placed.owners) == Counter(default.owners)
    old, new = (recorded(unseen, 256, placement, cluster) for placement in (default, placed))
    assert sum(d.rows for d in new).max() < sum(d.rows for d in old).max()
    assert sum(d.visits for d in new).sum() < sum(d.visits for d in old).sum()


def measure_placements(world):
    from hybrid_ep.bench.runner import Bench

    with Bench(world, tokens=300) as bench:
        cases = bench.catalogue.select(["placement"])
        inputs = bench.attempt(cases[1], lambda found: {"us": 0, "inputs": found})["inputs"]
        return [bench.measure(case) for case in cases], inputs.ids.tolist(), inputs.placement


def test_the_bench_fits_on_one_half_and_measures_on_the_other():
    (default, proposed), ids, placement = launch(measure_placements, ranks=2)
    recording = read_routing()
    seen, unseen = np.split(recording.ids[recording.most_skewed_layer(2), :2], 2, axis=1)
    assert ids == np.resize(unseen[0], (300, 8)).tolist()
    assert placement == propose(seen, 32, Cluster((2,)))
    assert default["us"] > 0 < proposed["us"]
    assert proposed["estimated_sm_us"] < default["estimated_sm_us"]


def test_spare_experts_even_out_the_load(plan, tmp_path):
    words = (*GRANITE, "--spare-experts", 4, "--tokens", 4000)
    report = json.loads(plan(*words, "--routing", "granite", "--json")[1])
    spared = report["routing"]["replicas"]
    assert sum(spared["expert_rows"]) == sum(report["expert_rows"]) and spared["skew"] <= 1.05
    assert spared["weight_bytes"] % (3 * 512 * 1024 * 2) == 0 < spared["estimated_step_gain"] < 0.4
    status, out, _ = plan(*words, "--routing", "granite", "--plot", tmp_path / "plan.png")
    assert status == 0 and "4 spare experts" in out
    assert plan(*words)[0] == 1


def test_routing_gives_a_placement_to_paste(plan):
    status, out, _ = plan(*GRANITE, "--routing", "granite", "--json")
    routing = json.loads(out)["routing"]
    assert status == 0 and routing["skew"] == max(routing["skew_by_layer"]) > routing["placed_skew"]
    assert routing["estimated_gain"] > 0.1 and routing["held_out_gain"] > 0.1
    assert f"placement={routing['placement']}\n" in plan(*GRANITE, "--routing", "granite")[1]


def test_python_gets_what_the_command_prints(plan):
    printed = json.loads(plan(*GRANITE, "--routing", "granite", "--layer", 1, "--json")[1])
    ids = read_routing("granite").ids
    model = Model.load("granite-3.1-1b").model_dump()
    report = analyze(Topology.load("h100-1x8"), model, routing=ids, layer=1)
    report["routing"]["file"] = printed["routing"]["file"]
    assert json.loads(json.dumps(report)) == printed
    assert propose_placement("h100-1x8", ids[1], 32) == printed["routing"]["placement"]
    with pytest.raises(ConfigError, match="must be at least 32"):
        propose_placement("h100-1x8", ids, 16)
    for bad in ({"tokens": 0}, {"ranks": 0}, {"routing": ids, "layer": -1}, {"routing": ids / 2}):
        with pytest.raises(ConfigError):
            analyze("h100-1x8", model, **bad)


def test_even_routing_keeps_the_default(plan, tmp_path):
    np.savez(tmp_path / "ids.npz", topk_ids=np.arange(32).reshape(8, 4))
    status, out, _ = plan(*GRANITE, "--routing", tmp_path / "ids.npz")
    assert status == 0 and "No placement was found" in out


def test_a_thousand_ranks_need_no_torch_and_little_memory(tmp_path):
    Topology(nodes=128, ranks_per_node=8).save(tmp_path / "big.yaml")
    code = """
import re, sys
from hybrid_ep.cli.app import app
app(sys.argv[1:], standalone_mode=False)
assert "torch" not in sys.modules
assert int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) < 500_000
"""
    words = ["plan", tmp_path / "big.yaml", "--model", "deepseek-v3", "--experts", 1024, "--json"]
    report = json.loads(python("-c", code, *words))
    assert report["ranks"] == 1024 and report["dispatch"]["bottleneck"] == "rail"


def test_a_group_has_no_more_ranks_than_experts(plan):
    report = json.loads(plan("h100-2x8-ib", "--model", "mixtral", "--json")[1])
    assert report["node_sizes"] == [8] and "8 of the 16 ranks" in report["notes"][0]


@pytest.mark.parametrize(
    ("nodes", "size", "words"), [(2, 3, ["--decode"]), (5, 8, ["--fp8"]), (1, 1, [])]
)
def test_names_stay_text_in_print_and_plot(plan, tmp_path, nodes, size, words):
    name = r"[red]$\frac{$ :smile:"
    Topology(name=name, nodes=nodes, ranks_per_node=size).save(tmp_path / "odd.yaml")
    words = [tmp_path / "odd.yaml", "--model", "gpt-oss", "--plot", tmp_path / "plan.png", *words]
    status, out, _ = plan(*words)
    assert status == 0 and name in out and "Estimated time" in out
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["h100-1x8", "--model", "mixtral", "--routing", "granite"], "top-2 of 8 experts"),
        ([*GRANITE, "--routing", "granite", "--layer", 4], "has layers 0 to 3"),
        ([*GRANITE, "--routing", "absent.npz"], "absent.npz: No such file"),
        ([*GRANITE, "--layer", 1], "give its file with --routing"),
        ([*GRANITE, "--ranks", 9], "the cluster has 8"),
        ([*GRANITE, "--tokens", sys.maxsize], "must be an integer from 1 to"),
        ([*GRANITE, "--plot", "plan.txt"], "end its name with .png"),
        ([*GRANITE, "--plot", "absent/plan.png"], "cannot write absent/plan.png"),
    ],
)
def test_bad_input(plan, words, message):
    status, out, err = plan(*words)
    assert (status, out) == (1, "") and message in err


def test_the_manual_has_the_present_estimates():
    lines = (ROOT / "docs/estimates.md").read_text().split("\n")
    rows = [line.split("|")[2:-1] for line in lines if line.endswith("% |")]
    assert rows
    for hardware, ranks, experts, tokens, _, _, estimated, _ in rows:
        links = {"nvlink": {"bandwidth": 200e9 if "H800" in hardware else 450e9}}
        topology = Topology(nodes=int(ranks) // 8, ranks_per_node=8, links=links)
        model = Model(hidden=7168, num_experts=int(experts), top_k=8)
        job = Job(topology, model, int(tokens), quantize="fp8", decode=int(tokens) == 128)
        report = report_on(job)
        found = [report[call]["estimated_us"] for call in ("dispatch", "combine")]
        assert found == pytest.approx(list(map(float, estimated.split("/"))), rel=0.02)
