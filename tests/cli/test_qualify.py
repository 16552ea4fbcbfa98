"""`hybrid-ep qualify`: it passes what is right, and catches what is not. No time is judged."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hybrid_ep import Executor, Topology
from hybrid_ep.bench.rank_sync import RankSync
from hybrid_ep.launch.launcher import launch
from hybrid_ep.launch.world import describe
from hybrid_ep.qualify import verdict
from hybrid_ep.qualify.budget import Budget
from hybrid_ep.qualify.inputs import LOCAL_EXPERTS, TokenMaker, most_rows
from hybrid_ep.qualify.links import measure_links
from hybrid_ep.qualify.request import QualifyRequest
from hybrid_ep.qualify.soak import _executor, _Track, soak
from hybrid_ep.qualify.speed import measure_speed
from hybrid_ep.runtime.resources import resource_dir
from hybrid_ep.topology import Model
from tests.support.commands import command, on_cpu, spoil  # noqa: F401
from tests.support.qualify import brief

REQUEST = QualifyRequest(None, ["torch"], False, time.time(), 0, 7, None, None, None, True, 30)


@pytest.fixture
def qualify(capfd, monkeypatch):
    return lambda *words: command(capfd, monkeypatch, "qualify", *words)


def test_it_passes_alone_and_writes_the_links(qualify, tmp_path):
    # In this process, ranks would write to the stderr of the test that started the fork server.
    words = ["-m", "hybrid_ep", "qualify", *brief(tmp_path), "--write", tmp_path / "found.yaml"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "soaking torch" in done.stderr, done.stderr
    out = done.stdout
    assert "PASSED: no wrong row on torch." in out
    assert "none of the kernels ran" in out and "DeepEP was not timed" in out
    gb_s = re.search(r"in a node +2 of 2 +\S+ +\S+ +(\S+)", out)[1]
    links = Topology.load(tmp_path / "found.yaml").links
    assert links.nvlink.bandwidth == pytest.approx(float(gb_s) * 1e9)
    assert "--force" in qualify("--write", tmp_path / "found.yaml")[2]


def run_with_a_bad_row(world, request):
    """Rank 1's twentieth combine of any tokens changes one value."""
    from hybrid_ep.qualify.run import run

    calls = iter(range(1, 10**9))
    if world.rank == 1:
        spoil("combine", lambda out: len(out) and next(calls) == 20 and out.data[-1, 5].add_(1))
    return run(world, request)


def run_and_die(world, request):
    if world.rank == 1:
        os._exit(3)
    world.gather(None)


def launch_instead(monkeypatch, function):
    monkeypatch.setattr(
        "hybrid_ep.cli.qualify.launch", lambda _, *a, **k: launch(function, *a, **k)
    )


def test_a_wrong_row_comes_with_a_command_that_repeats_it(qualify, monkeypatch):
    launch_instead(monkeypatch, run_with_a_bad_row)
    status, out, err = qualify("--budget", 600, "--json")
    report = json.loads(out)
    result = report["backends"]["torch"]
    wrong = result["wrong"]
    assert (status, report["verdict"], report["ranks"], result["faults"]) == (1, "failed", 2, 1)
    assert (wrong["rank"], wrong["call"], wrong["seed"]) == (1, "combine", report["seed"])
    assert f"on rank 1, the combine of round {wrong['round']} with seed {wrong['seed']}" in err

    status, out, _ = qualify(*shlex.split(result["repeat"])[2:], "--json")
    assert status == 1 and json.loads(out)["backends"]["torch"]["wrong"] == wrong


def test_a_rank_that_dies_still_leaves_a_verdict(qualify, monkeypatch):
    launch_instead(monkeypatch, run_and_die)
    status, out, _ = qualify("--ranks", 2, "--json")
    report = json.loads(out)
    assert status == 1 and "rank 1 ended with status 3" in report["problems"][0]


def test_the_files_backend_and_ranks_are_required(qualify):
    status, out, err = qualify("h800-4x8-ibgda", "--ranks", 1, "--rounds", 1)
    assert status == 1 and "FAILED" in out and "PASSED" not in out
    assert "only 1 of the file's 32 ranks ran" in err and "ibgda backend is unavailable" in err


def soaked(world, rounds):
    sync = RankSync(describe(world.device))
    request = replace(REQUEST, rounds=rounds, timeout=world.bed.timeout)
    return soak(sync, world.topology(), request, Budget(sync, time.time(), 0), 0)


def test_the_soak_passes_with_every_feature(world):
    rounds = 48 if world.bed.cuda else 32  # The first replay is each executor's third batch.
    result = soaked(world, rounds)
    assert (result["status"], result["rounds"], result["faults"]) == ("passed", rounds, 0), result
    used = result["rounds_with"]
    assert bool(used.pop("graph")) == (world.bed.cuda and world.bed.has_kernels)
    assert all(used.values()) and result["tokens_checked"] > 32 * world.size


class NoHostReads(TorchDispatchMode):
    """Refuses what would spoil a capture: a value or a size for the host, or data from it."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not re.search("local_scalar|nonzero|lift_fresh|masked_select", str(operator))
        return operator(*arguments, **(options or {}))


@pytest.mark.beds("emulated:1x3")
def test_a_graphs_batch_needs_no_host_and_has_new_inputs_each_time(world):
    ep = _executor(describe(world.device), world.topology(), "least", world.bed.timeout)
    with ep, mock.patch("torch.cuda.CUDAGraph"), mock.patch("torch.cuda.graph") as capture:
        mode = NoHostReads()
        capture.return_value.__enter__ = lambda _: mode.__enter__()
        capture.return_value.__exit__ = lambda _, *raised: mode.__exit__(*raised)
        track, totals = _Track(ep, "least", 1, captures=True), []
        for turn in (1, 2, 3):
            track.run(turn, 8 * turn)
            graph, graph.replay = track._graphs[0]
            totals.append(torch.tensor(ep.stats()["expert_rows"]))
    assert track.covered["graph"] == 16 and track.totals()[1] == 0
    assert any(world.gather(not torch.equal(totals[1] - totals[0], totals[2] - totals[1])))


@pytest.mark.beds("torch:2x2")
def test_an_installed_deep_ep_is_shown_at_its_best(world):
    def peers(bench, cases, names):
        assert names and all(name.startswith("deep_ep") for name in names)
        for result in ({"us": 9.0}, {"us": 7.0}, {"failed": "it trapped"}, {"us": 8.0}):
            yield "deep_ep_v2", cases[1], result

    model = Model(hidden=16, num_experts=4, top_k=2)
    request = replace(REQUEST, model=model, tokens=2)
    sync = RankSync(describe(world.device))
    with (
        mock.patch.multiple("hybrid_ep.bench.timing", CALLS=1, BATCHES=1, copy_rate=lambda _: 1.0),
        mock.patch("hybrid_ep.qualify.speed.measure_peers", peers),
    ):
        speed = measure_speed(sync.world, world.topology(), request, Budget(sync, time.time(), 1e9))
    assert len(speed["cases"]) == 6 and speed["deep_ep"] is None
    assert speed["cases"]["combine_grouped"]["peers"] == {"deep_ep_v2": 7.0}


def test_every_link_is_measured(world):
    sync = RankSync(describe(world.device))
    with mock.patch("hybrid_ep.qualify.links._CPU_SIZE", (144, 16)):
        topology = world.topology(kernels={"sms": 2})
        found = measure_links(sync, topology, 30, Budget(sync, time.time(), 0), 1e9)
    cluster = world.cluster
    pairs = {(a, b) for node in cluster.nodes for a in node for b in node}
    pairs |= {(source, rank) for rank in range(world.size) for source in cluster.sources(rank)}
    measured = [link for kind in found["kinds"].values() for link in kind["measured"]]
    assert sorted((at["source"], at["target"]) for at in measured) == sorted(
        (a, b) for a, b in pairs if a != b
    )
    assert all(link["gb_s"] > 0 < link["latency_us"] for link in measured)


@pytest.mark.beds("torch:2x2")
@pytest.mark.parametrize(
    ("field", "what"), [("counts", "count"), ("x", "row"), ("weights", "weights or ids")]
)
def test_each_part_of_a_dispatch_is_checked(world, field, what):
    honest = Executor.dispatch

    def spoilt(ep, *arguments, **options):
        got = honest(ep, *arguments, **options)
        if ep.rank == 2 and got.scales is None and getattr(got, field) is not None:
            getattr(got, field).data[:1] += 1
        return got

    with mock.patch.object(Executor, "dispatch", spoilt):
        wrong = soaked(world, 8)["wrong"]
    assert (wrong["rank"], wrong["call"], wrong["what"], wrong["row"]) == (2, "dispatch", what, 0)


@pytest.mark.beds("torch:2x2")
@pytest.mark.parametrize(("leaf", "what"), [(0, "row"), (1, "weights")])
def test_gradients_are_checked(world, leaf, what):
    honest = torch.autograd.grad

    def spoilt(*arguments):
        gradients = honest(*arguments)
        gradients[leaf].add_(1)
        return gradients

    with mock.patch.object(torch.autograd, "grad", spoilt):
        wrong = soaked(world, 8)["wrong"]
    assert (wrong["call"], wrong["what"]) == ("backward", what)


# One build of the dispatch kernel holds all the faults, and a variable chooses among them.
FAULTY = """
extern "C" char* getenv(const char*);
inline bool fault_is(char letter) { return *getenv("FAULT") == letter; }
template <class To, class From, class... Rest>
void faulty_store(To to, From from, Rest... rest) {
  static int stores = 0;
  const bool due = ++stores % 101 == 0;
  if (due && fault_is('c')) ((char*)from)[1] ^= 0x40;
  if (!(due && fault_is('l'))) hep::ptx::bulk_store(to, from, rest...);
}
"""
CHANGES = [
    (r"\bptx::bulk_store\(", "faulty_store("),
    (r"(u32 await\([^{]*\{)", r"\1 if (step == Step::receive && fault_is('d')) return ~0u;"),
]


def faulty_dispatch(spec, load):
    """The module of `spec`, built from a changed copy of the sources."""
    with tempfile.TemporaryDirectory() as folder:
        sources = shutil.copytree(resource_dir("csrc"), Path(folder, "csrc"))
        for pattern, replacement in CHANGES:
            files = [
                file for file in sources.rglob("*.cu*") if re.search(pattern, file.read_text())
            ]
            assert files, f"the kernels no longer hold {pattern}"
            for file in files:
                file.write_text(re.sub(pattern, replacement, file.read_text()))
        main = sources / spec.source
        main.write_text(f'#include "common/ptx.cuh"\n{FAULTY}{main.read_text()}')
        with mock.patch("hybrid_ep.jit.spec.resource_dir", lambda name: sources):
            return load(spec)


@pytest.mark.beds("emulated:1x3")
@pytest.mark.parametrize("fault", ["dropped wait", "corrupted row", "lost store", "none"])
def test_broken_kernels_are_caught(world, fault):
    from tests.backends import emulated

    honest = emulated.load

    def load(spec):
        return (
            faulty_dispatch(spec, honest) if spec.source == "normal/dispatch.cu" else honest(spec)
        )

    with mock.patch.object(emulated, "load", load), mock.patch.dict(os.environ, FAULT=fault):
        result = soaked(world, 16)
    if fault == "none":
        assert result["status"] == "passed"
    else:
        assert result["status"] == "failed" and result["wrong"], result
        assert (result["wrong"]["call"], result["wrong"]["seed"]) == ("dispatch", REQUEST.seed)


@pytest.mark.parametrize("ranks", [3, 64])
def test_routing_changes_is_skewed_and_fits(ranks):
    ep = mock.Mock(ranks=ranks, num_experts=LOCAL_EXPERTS * ranks, max_tokens=8, hidden=16)
    ep.device, ep.dtype = torch.device("cpu"), torch.bfloat16
    drawn = TokenMaker(ep, 1).draw(torch.arange(200), torch.full((200, ranks), 8))
    loads = [(one.ids[one.ids >= 0] // LOCAL_EXPERTS).bincount().max() for one in drawn]
    assert len({one.ids.numpy().tobytes() for one in drawn}) == len(drawn)
    assert min(loads) < 16 and 3 * 32 <= max(loads) <= most_rows(ranks, 8)


def findings(**changes):
    """Of two GPUs, each with its own rank."""
    found = {"ranks": 2, "hosts": 1, "node_sizes": [2], "gpu": "H100", "shared_gpu": False}
    found |= {"topology": Topology(nodes=1, ranks_per_node=2), "seconds": 0, "speed": None}
    found |= {"backends": {"intranode": {"status": "passed"}}, "chosen_backend": "intranode"}
    return verdict.conclude(found | {"links": None} | changes, REQUEST, None)


def test_a_slow_link_fails_only_between_real_gpus():
    times = [(400, 5), (400, 5), (100, 5), (400, 20)]
    measured = [
        {"source": 0, "target": rank, "gb_s": rate, "latency_us": us}
        for rank, (rate, us) in enumerate(times)
    ]
    kind = {"links": 4, "typical_gb_s": 400, "typical_latency_us": 5, "measured": measured}
    links = {"failed": None, "kinds": {"nvlink": kind}}
    problems = findings(links=links)["problems"]
    assert [re.search(r"to rank (\d)", line)[1] for line in problems] == ["2", "3"]
    assert findings(links=links, shared_gpu=True)["ok"]


def test_a_fall_back_to_torch_does_not_qualify_gpus():
    backends = {"torch": {"status": "passed"}}
    backends["intranode"] = {"status": "unavailable", "cause": "no compiler"}
    (problem,) = findings(backends=backends, chosen_backend="torch")["problems"]
    assert "falls back to torch" in problem and "no compiler" in problem


def test_the_report_names_no_host_address_or_folder():
    private = [socket.gethostname(), "gpu-07.lab.example", "10.1.2.3", "fe80::1a:2b", "alice"]
    private += [str(Path.home()), "0a1b2c3d-1111-2222-3333-444455556666"]
    cause = (
        "{} and {} ([{}]:29500, {}) lack /scratch/{}/env/nvcc, {}/x/y.py and GPU-{}: "
        "50 GB/s, NVSHMEM 3.4.5, /dev/infiniband"
    ).format(*private)
    report = {"host_names": ["gpu-07"], "backends": {"a": {"cause": cause}}, "problems": [cause]}
    shared = verdict.shareable(report, None)
    assert not [word for word in [*private, "gpu-07", "example"] if word in json.dumps(shared)]
    assert "…/nvcc, …/y.py" in shared["problems"][0]
    assert shared["problems"][0].endswith("50 GB/s, NVSHMEM 3.4.5, /dev/infiniband")
