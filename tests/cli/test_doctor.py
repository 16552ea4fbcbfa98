"""`hybrid-ep doctor`: on this machine, on faulty ranks, and on links with given times."""

import json
import os
import re
import signal
import types

import pytest

from hybrid_ep import Topology
from hybrid_ep.doctor.links import Outcome, RankPair, rounds, time_links
from hybrid_ep.doctor.verdict import judge
from hybrid_ep.launch.launcher import launch
from hybrid_ep.plan import Cluster
from tests.support.commands import TORCHRUN, command, on_cpu, python, spoil  # noqa: F401

CLUSTER = Cluster((3, 3))


@pytest.fixture
def doctor(capfd, monkeypatch):
    return lambda *words: command(capfd, monkeypatch, "doctor", *words)


def statuses(report):
    return {name: result["status"] for name, result in report["backends"].items()}


def test_without_a_gpu_only_torch_works(doctor, tmp_path):
    # One rank has no links, whose times on a busy machine could decide the status.
    # A process of its own knows none of the backends that other tests have registered.
    out = python("-m", "hybrid_ep", "doctor", "--ranks", 1, "--write", tmp_path / "found.yaml")
    assert "OK: the torch backend works" in out and "falls back" in out
    assert out.count("works:") == 1 and out.count("unavailable:") == 3 and "no  a GPU" in out
    assert re.search("`import deep_ep` gives\\s+none", out)
    assert Topology.load(tmp_path / "found.yaml").ranks == 1

    status, _, err = doctor("--write", tmp_path / "found.yaml")
    assert status == 1 and "--force" in err


def test_a_backend_that_the_file_names_must_work(doctor):
    status, out, err = doctor("h800-4x8-ibgda", "--json")
    report = json.loads(out)
    assert status == 1 and not report["ok"] and "the ibgda backend is unavailable" in err
    assert report["backends"]["ibgda"]["fixes"] and report["links"] is None
    assert "cannot reach across 4 nodes" in report["backends"]["intranode"]["cause"]
    assert "unknown backend 'nccl'" in doctor("--backend", "nccl")[2]


def test_a_jobs_group_ends_before_its_process(tmp_path):
    """Otherwise its threads may still want the interpreter as that exits, which aborts the rank."""
    (tmp_path / "job.py").write_text(
        "import weakref, torch.distributed as dist\n"
        "from hybrid_ep.launch.launcher import launch\n"
        "def work(world):\n"
        "    import hybrid_ep.doctor.ranks\n"
        "    return weakref.ref(dist.group.WORLD)\n"
        "print(launch(work)() is None)\n"
    )
    assert python(*TORCHRUN, tmp_path / "job.py").count("True") == 2


def test_under_torchrun_rows_cross_the_links(tmp_path):
    Topology(nodes=2, ranks_per_node=1, backend="torch").save(tmp_path / "two.yaml")
    (tmp_path / "patient.py").write_text(
        "from hybrid_ep.cli import main\n"
        "from hybrid_ep.doctor import links\n"
        "links._SLOW = float('inf')\n"
        "main()\n"
    )
    words = ["doctor", tmp_path / "two.yaml", "--json", "--write", tmp_path / "found.yaml"]
    report = json.loads(python(*TORCHRUN, tmp_path / "patient.py", *words))
    rail = report["links"]["kinds"]["rail"]
    assert report["ok"] and (rail["links"], rail["verified"], rail["broken"]) == (2, 2, [])
    assert len(report["hosts"]) == 1 and Topology.load(tmp_path / "found.yaml").ranks_per_node == 2


def exercise_with_bad_rows(world, *arguments):
    from hybrid_ep.doctor.ranks import exercise

    if world.rank == 1:
        spoil("dispatch", lambda got: got.x[-1:, :1].add_(64))
    return exercise(world, *arguments)


def exercise_and_die(world, given, names, *arguments):
    from hybrid_ep.doctor.ranks import exercise

    if "nvshmem" in names and world.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return exercise(world, given, names, *arguments)


def exercise_with(monkeypatch, function):
    def instead(target, *arguments, **options):
        return launch(function if target.endswith(":exercise") else target, *arguments, **options)

    monkeypatch.setattr("hybrid_ep.doctor.examine.launch", instead)


def test_wrong_rows_name_the_backend_and_the_link(doctor, monkeypatch):
    exercise_with(monkeypatch, exercise_with_bad_rows)
    status, out, err = doctor("--backend", "torch", "--json")
    report = json.loads(out)
    assert status == 1 and statuses(report) == {"torch": "broken"}
    broken = report["links"]["kinds"]["nvlink"]["broken"]
    assert [(link["source"], link["target"]) for link in broken] == [(0, 1)]
    assert "the link from rank 0 to rank 1, in a node, is broken" in err


def test_a_backend_that_ends_a_rank_is_told_from_the_others(doctor, monkeypatch):
    exercise_with(monkeypatch, exercise_and_die)
    status, out, err = doctor("--backend", "torch", "--backend", "nvshmem", "--json")
    assert status == 1 and statuses(json.loads(out)) == {"torch": "works", "nvshmem": "broken"}
    assert "rank 1 was ended by SIGTERM" in err


@pytest.mark.beds("emulated:2x2")
def test_the_kernels_carry_the_probe(world):
    from hybrid_ep.bench.rank_sync import RankSync
    from hybrid_ep.doctor.probe import _Probe

    sync = RankSync(types.SimpleNamespace(gather=world.gather, synchronize=lambda: None))
    probe = _Probe(sync, world.executor(num_experts=world.size, top_k=1, max_tokens=5))
    for kind in rounds(world.cluster).values():
        for links in (kind[0], kind[0][:1]):
            assert probe(links)[1:] == ({}, False)


@pytest.mark.parametrize("sizes", [(1,), (4,), (3, 3, 3), (3, 1, 2)])
def test_rounds_hold_every_link_once(sizes):
    cluster = Cluster(sizes)
    found = [link for kind in rounds(cluster).values() for links in kind for link in links]
    wanted = {(a, b) for node in cluster.nodes for a in node for b in node}
    wanted |= {(source, rank) for rank in range(cluster.ranks) for source in cluster.sources(rank)}
    assert sorted(found) == sorted((a, b) for a, b in wanted if a != b)


def timed(seconds, rates=None):
    return time_links(CLUSTER, lambda at: Outcome(max(map(seconds, at)), {}), 10**9, rates or {})


@pytest.mark.parametrize("most_alone", [256, 1])
def test_a_slow_link_is_named(monkeypatch, most_alone):
    monkeypatch.setattr("hybrid_ep.doctor.links._MOST_ALONE", most_alone)
    found = timed(lambda link: 4 if link in ((0, 1), (5, 2)) else 1)
    assert found["nvlink"]["slow"] == [{"source": 0, "target": 1, "gb_s": 0.25}]
    assert found["rail"]["slow"] == [{"source": 5, "target": 2, "gb_s": 0.25}]
    assert found["nvlink"]["verified"] == 12 and found["rail"]["typical_gb_s"] == 1


def test_a_hiccup_is_forgiven_but_not_a_cluster_that_is_slow_all_over():
    times = iter([9, 9, 9])
    assert not timed(lambda link: next(times, 1) if link == (0, 1) else 1)["nvlink"]["slow"]
    found = timed(lambda link: 1, {"nvlink": 450e9, "rail": 5e9})
    assert len(found["nvlink"]["slow"]) == 12 and not found["rail"]["slow"]


def test_nothing_is_sent_after_a_link_is_lost():
    sent = []

    def send(links):
        sent.append(links)
        return Outcome(0, {RankPair(1, 2): "rank 2 is silent"}, lost=True)

    found = time_links(CLUSTER, send, 1, {})
    assert len(sent) == 1 and list(found) == ["nvlink"] and found["nvlink"]["verified"] == 0
    assert found["nvlink"]["broken"] == [{"source": 1, "target": 2, "cause": "rank 2 is silent"}]


def test_nvshmem_inside_one_host_does_not_vouch_for_the_network():
    def verdict(nodes):
        check = {"group": "rdma", "what": "an active RDMA port", "ok": False, "fix": "plug it in"}
        backends = {name: {"status": "works"} for name in ("torch", "intranode", "nvshmem")}
        report = {"hosts": [{"checks": [check]}], "backends": backends, "links": None, "ranks": 2}
        return judge(report, Topology(nodes=nodes, ranks_per_node=2), False, one_host=True)

    assert not verdict(1)["problems"] and verdict(1)["chosen_backend"] == "intranode"
    assert verdict(2)["problems"] == [
        "nvshmem cannot leave this host, which lacks an active RDMA port"
    ]


def test_gpus_and_nics_are_described(monkeypatch, tmp_path):
    import torch

    from hybrid_ep.doctor.host import describe_host

    port = tmp_path / "sys/class/infiniband/mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    sizes = {"minor": 0, "multi_processor_count": 132, "total_memory": 80 << 30}
    monkeypatch.setattr("hybrid_ep.doctor.host.lacks_nvlink", lambda a, b: True)
    gpus = [
        types.SimpleNamespace(name=n, uuid=n, major=m, **sizes)
        for n, m in (("H100", 9), ("A100", 8))
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: a == 0)
    monkeypatch.setattr("hybrid_ep.doctor.host.call", lambda name: 13000)
    host = describe_host(tmp_path)
    fixes = {check["what"]: check["fix"] for check in host["checks"]}
    assert fixes["a driver for CUDA 13.0"] is fixes["GPU 0: H100, sm_90, 132 SMs, 80 GiB"] is None
    assert "none between GPUs 0 and 1" in fixes["NVLink among 2 GPUs"]
    assert "Hopper" in fixes["GPU 1: A100, sm_80, 132 SMs, 80 GiB"]
    assert "from GPU 1 to 0:" in fixes["peer access among 2 GPUs"] and fixes["an active RDMA port"]
    assert [list(nic.values()) for nic in host["nics"]] == [
        ["mlx5_0:1", "DOWN", "400 Gb/sec (4X NDR)", "unknown"]
    ]
