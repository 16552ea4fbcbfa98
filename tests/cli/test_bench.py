"""`hybrid-ep bench`: its report, its checks and its byte counts. No time is judged."""

import json
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hybrid_ep import ConfigError, Topology
from hybrid_ep.bench import results_file
from hybrid_ep.bench.cases import PEERS, SUITES, Catalogue
from hybrid_ep.launch.launcher import launch
from hybrid_ep.topology import Model
from tests.support.commands import command, on_cpu, spoil  # noqa: F401

SMALL = Model(name="small", hidden=136, num_experts=7, top_k=3, intermediate=16)


@pytest.fixture
def small(tmp_path):
    """Options for a quick run, whose results go to results.json."""
    SMALL.save(tmp_path / "model.yaml")
    return [
        "--model",
        tmp_path / "model.yaml",
        "--tokens",
        9,
        "--output",
        tmp_path / "results.json",
    ]


def test_the_table_and_its_file(capfd, monkeypatch, tmp_path, small):
    monkeypatch.setenv("HYBRID_EP_COMMIT", "abc123")
    np.savez(tmp_path / "ids.npz", topk_ids=np.array([[0, 1], [1, -1], [-1, -1], [2, 2]]))
    words = [*small, "--routing", tmp_path / "ids.npz", "--json"]
    status, out, _ = command(capfd, monkeypatch, "bench", *words)
    report = json.loads(out)
    assert status == 0 and report == json.loads((tmp_path / "results.json").read_text())
    assert (report["commit"], report["gpu"], report["shared_gpu"]) == ("abc123", None, False)
    assert report["copy_gb_s"] > 0 and report["recording"] == "ids.npz"
    assert list(report["cases"]) == [case.name for case in Catalogue(on_gpu=True).select()]
    for name, result in report["cases"].items():
        needs_gpu = name.startswith("host_") or name.endswith(("_4sm", "_2x4"))
        assert result["skipped"] if needs_gpu else result["us"] > 0, name
    for name in ("dispatch_grouped_bf16", "combine_grouped", "combine_grouped_recorded"):
        assert report["cases"][name]["peers"]["all_to_all"]["us"] > 0
    assert "deep_ep" in report["not_measured"]["deep_ep"]["skipped"]


def run_briefly(world, request):
    """With one timed call to a batch. The table's test keeps the real count."""
    from hybrid_ep.bench import timing
    from hybrid_ep.bench.run import run

    timing.CALLS = 1
    return run(world, request)


def test_every_suite_runs(capfd, monkeypatch, tmp_path, small):
    monkeypatch.setattr(
        "hybrid_ep.cli.bench.launch", lambda _, *a, **k: launch(run_briefly, *a, **k)
    )
    suites = [word for suite in SUITES if suite != "table" for word in ("--suite", suite)]
    status, _, err = command(capfd, monkeypatch, "bench", *small, *suites, "--no-peers")
    assert status == 0, err
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert {name.split("/")[0] for name in cases if "us" in cases[name]} == {
        "decode",
        "shapes",
        "layer",
        "placement",
    }
    assert (
        0 < cases["layer/step"]["saved_bytes"] < cases["layer/step_baseline"]["saved_bytes"] / 1.9
    )


def run_with_a_bad_combine(world, request):
    from hybrid_ep.bench.run import run

    if world.rank == 1:
        spoil("combine", lambda out: out[-1, -1:].mul_(1.05))
    return run(world, request)


def test_a_wrong_result_fails_the_run_and_stops_no_other_case(capfd, monkeypatch, tmp_path, small):
    monkeypatch.setattr(
        "hybrid_ep.cli.bench.launch", lambda _, *a, **k: launch(run_with_a_bad_combine, *a, **k)
    )
    words = ["--case", "combine_plain", "--case", "dispatch*recorded", "--case", "decode*trip"]
    status, _, err = command(capfd, monkeypatch, "bench", *small, *words, "--no-peers")
    assert status == 1 and "2 failed: combine_plain, decode_round_trip" in err
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert "wrong result on rank 1: combined row 8" in cases["combine_plain"]["failed"]
    assert "us" not in cases["combine_plain"] and "us" in cases["dispatch_grouped_bf16_recorded"]


def measure_swapped_rows(world):
    import torch

    from hybrid_ep.bench.runner import Bench

    def swap(got):
        rows = got.x.view(torch.uint8)
        rows[[0, 1]] = rows[[1, 0]]

    if world.rank == 0:
        spoil("dispatch", swap)
    names = "dispatch_grouped_bf16 dispatch_grouped_fp8 dispatch_plain_bf16 decode_round_trip"
    with Bench(world, model=SMALL, tokens=9) as bench:
        return [bench.measure(name) for name in [*names.split(), "layer/serial", "layer/step"]]


def test_rows_in_the_wrong_order_are_caught():
    for result in launch(measure_swapped_rows, ranks=2):
        assert result["failed"].startswith("wrong result")


def measure_a_step_that_one_rank_leaves(world):
    import torch

    import tests.backends.emulated  # noqa: F401
    from hybrid_ep.bench.runner import Bench

    def run_out(_):
        raise torch.OutOfMemoryError

    if world.rank == 1:
        spoil("dispatch", lambda got: got.x.register_hook(run_out))
    topology = Topology(nodes=1, ranks_per_node=2, backend="emulated", kernels={"sms": 2})
    with Bench(world, topology, model=SMALL, tokens=9, timeout=3) as bench:
        return bench.measure("layer/step_baseline")


def test_what_a_timed_out_call_leaves_is_no_wrong_result():
    """Rank 0's last combine times out in its kernel, and no later call is there to say so."""
    result = launch(measure_a_step_that_one_rank_leaves, ranks=2)
    assert result.get("skipped") == "out of memory on rank 1", result


def count_and_observe_links(world):
    from hybrid_ep import Executor
    from hybrid_ep.bench.runner import Bench

    topology = Topology(nodes=2, ranks_per_node=2)
    with Bench(world, model=SMALL, tokens=30) as bench:
        case = bench.catalogue.select(patterns=["combine_grouped"])[0]
        huge = bench.measure(replace(case, work=replace(case.work, tokens=10**9)))
        counted = bench.measure(case, topology)["link_bytes"]

        def observe(inputs):
            with Executor(None, topology, hidden=136, num_experts=7, top_k=3, max_tokens=30) as ep:
                got = ep.dispatch(inputs.x, inputs.ids)
                ep.combine(got.x, got.handle)
                return ep.stats()

        return huge, counted, world.gather(bench.attempt(case, observe))


def test_link_bytes_are_those_that_the_transport_counts():
    huge, counted, stats = launch(count_and_observe_links, ranks=4)
    assert "GiB" in huge["skipped"]
    for link in ("nvlink", "rail"):
        rows = max(rank[call][f"{link}_rows"] for rank in stats for call in ("dispatch", "combine"))
        assert counted[link] == rows * 136 * 2 > 0


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        # A token has 8 rows, on 5.29 ranks, of which 4.63 are not its own.
        ("dispatch_grouped_bf16", 2 + 5.29 + 8),
        ("dispatch_plain_bf16", 2 + 5.29 + 5.29),
        ("combine_grouped", 8 + 2 * 4.63 + 1),
        ("combine_plain", 5.29 + 2 * 4.63 + 1),
        ("combine_plain_zero_copy", 5.29 + 1),
    ],
)
def test_floors_of_uniform_routing_on_eight_ranks(name, rows):
    import torch

    from hybrid_ep.bench import byte_counts
    from hybrid_ep.plan import Cluster, Placement, Shape
    from hybrid_ep.plan.planner import make_plan

    case = Catalogue(on_gpu=True).select(patterns=[name])[0]
    ids = torch.rand(8 * 4096, 256, generator=torch.Generator().manual_seed(0)).topk(8).indices
    inputs = types.SimpleNamespace(all_ids=ids, placement=Placement.contiguous(256, 8))
    topology = Topology(nodes=1, ranks_per_node=8)
    plan = make_plan(topology, Cluster((8,)), Shape(7168, 256, 8, 4096))
    counted = byte_counts.count(case, inputs, plan, topology, ["nvlink"], 4e12)
    assert counted["moved_bytes"] == pytest.approx(8 * 4096 * 14336 * rows, rel=0.003)
    on_link = 4096 * 14336 * 4.63 / 450e3
    assert counted["estimated_link_us"] == pytest.approx(23 + on_link, rel=0.02)


def test_cases_are_chosen_by_suite_and_pattern():
    def names(*suites, patterns=()):
        return [case.name for case in Catalogue(on_gpu=True).select(suites, patterns)]

    assert names(patterns=["*_2x4"]) == ["dispatch_grouped_bf16_2x4", "combine_grouped_2x4"]
    assert names("sms", patterns=["*/2/*"]) == ["sms/2/dispatch", "sms/2/combine"]
    assert names(patterns=["decode/kimi-k3/1"]) == ["decode/kimi-k3/1"]
    assert {name.split("/")[1] for name in names("shapes")} == set(Model.shipped())
    assert len(set(names(*SUITES))) == len(names(*SUITES))
    with pytest.raises(ConfigError, match="no suite 'all'"):
        names("all")
    with pytest.raises(ConfigError, match="matches 'combined'"):
        names(patterns=["combined"])


@pytest.mark.parametrize(
    ("hardware", "name"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H200", "h200"), ("CPU", "cpu")],
)
def test_the_file_is_named_for_the_card(hardware, name):
    assert results_file.default_path(hardware) == Path(f"benchmarks/results/{name}.json")


def test_our_own_drop_in_is_no_peer(monkeypatch, tmp_path):
    from hybrid_ep.bench import rank_sync
    from hybrid_ep.bench.peers import deep_ep_lines

    (tmp_path / "deep_ep.py").write_text("from hybrid_ep import Executor as Buffer\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    del sys.modules["deep_ep"]
    with pytest.raises(rank_sync.Skip, match="own drop-in"):
        deep_ep_lines.installed(list(deep_ep_lines.LINES))


def run_then_add_peers(world, request):
    """The drop-in plays DeepEP's three lines. One setting of V1 sums wrongly on one rank."""
    from hybrid_ep.bench.peers import deep_ep_lines
    from hybrid_ep.extension import deep_ep

    class Buffer(deep_ep.Buffer):
        def combine(self, *args, config):
            out, *rest = super().combine(*args, config=config)
            return out * (1 + (world.rank == 1 and config is last_config[0])), *rest

    def config(sms, chunk, *rest):
        made = deep_ep.Config(sms, chunk, *rest)
        last_config[0] = made if chunk == 24 else None
        return made

    names = ["dispatch_grouped_fp8", "combine_grouped", "combine_plain", "decode_round_trip"]
    before = run_briefly(
        world, replace(request, patterns=names, peers=list(PEERS), only_peers=False)
    )
    last_config = [None]
    package = types.SimpleNamespace(**vars(deep_ep) | {"Buffer": Buffer, "Config": config})
    deep_ep_lines.installed = lambda _: package
    with pytest.raises(ConfigError, match="with tokens 9, and this run has 10"):
        run_briefly(world, replace(request, tokens=10))
    return run_briefly(world, request) | {"before": before}


def test_peers_are_added_to_a_file_at_their_best_setting(capfd, monkeypatch, tmp_path, small):
    SMALL.model_copy(update={"hidden": 128, "num_experts": 8}).save(tmp_path / "model.yaml")
    monkeypatch.setattr(
        "hybrid_ep.cli.bench.launch", lambda _, *a, **k: launch(run_then_add_peers, *a, **k)
    )
    added = [word for peer in PEERS[1:] for word in ("--add-peer", peer)]
    status, out, err = command(capfd, monkeypatch, "bench", *small, *added, "--json")
    assert status == 0, err
    before, after = json.loads(out)["before"], json.loads((tmp_path / "results.json").read_text())
    assert "deep_ep" in before["not_measured"] and not after["not_measured"]
    assert {name: set(case["peers"]) for name, case in after["cases"].items()} == {
        "dispatch_grouped_fp8": {"deep_ep_v2", "deep_ep_hybrid"},
        "combine_grouped": {"all_to_all", "deep_ep_v2", "deep_ep_hybrid"},
        "combine_plain": {"deep_ep_v2", "deep_ep_hybrid", "deep_ep_v1"},
        "decode_round_trip": {"deep_ep_v2", "deep_ep_v1"},
    }
    tried = after["cases"]["combine_plain"]["peers"]["deep_ep_v1"]["tried"]
    assert tried["chunks of 24 in 256"].startswith("wrong result on rank 1")
    for name, case in after["cases"].items():
        assert case["us"] == before["cases"][name]["us"]
        for peer in case["peers"].values():
            times = [us for us in peer.get("tried", {}).values() if not isinstance(us, str)]
            assert peer["us"] == min(times or [peer["us"]])
            assert peer["times_ours"] == pytest.approx(peer["us"] / case["us"], abs=1e-3)


def test_a_peer_needs_a_known_name_and_a_results_file(capfd, monkeypatch, tmp_path):
    status, _, err = command(capfd, monkeypatch, "bench", "--add-peer", "deep_ep")
    assert status != 0 and "no peer 'deep_ep'" in err
    with pytest.raises(ConfigError, match="cannot read"):
        results_file.read(tmp_path / "results.json")
    (tmp_path / "results.json").write_text('{"cases": []}')
    with pytest.raises(ConfigError, match="not a results file"):
        results_file.read(tmp_path / "results.json")


def test_no_file_is_replaced_unasked(capfd, monkeypatch, tmp_path, small):
    (tmp_path / "results.json").write_text("precious")
    words = ["bench", *small, "--ranks", 1, "--case", "combine_plain", "--no-peers"]
    status, _, err = command(capfd, monkeypatch, *words)
    assert status == 1 and "--force" in err
    assert (tmp_path / "results.json").read_text() == "precious"
    assert command(capfd, monkeypatch, *words, "--force")[0] == 0
    assert list(results_file.read(tmp_path / "results.json")["cases"]) == ["combine_plain"]
