"""`hybrid-ep demo`, and what it stands on: the launcher, MPS and recorded routing."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from hybrid_ep import ConfigError, Error, PeerError
from hybrid_ep.analysis.recording import read_routing
from hybrid_ep.cli import demo
from hybrid_ep.launch import launcher, mps
from hybrid_ep.launch.launcher import launch
from tests.support.commands import ROOT, TORCHRUN, command, on_cpu, python  # noqa: F401


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_demo_matches_the_dense_layer(capfd, monkeypatch):
    status, out, _ = command(capfd, monkeypatch, "demo", "--json", "--tokens", 40)
    report = json.loads(out)
    assert (status, report["ok"], report["ranks"], report["backend"]) == (0, True, 2, "torch")
    assert sum(report["rows"]) == 2 * 40 * 8
    assert len(report["errors"]) == 4 and 0 < max(report["errors"].values()) < 1e-5
    assert list(report["ms"]) == ["dispatch", "experts", "combine", "backward", "layer"]


def test_demo_starts_the_ranks_of_a_topology(capfd, monkeypatch, tmp_path):
    (tmp_path / "three.yaml").write_text("nodes: 3\nranks_per_node: 1\n")
    words = ["--topology", tmp_path / "three.yaml", "--tokens", 5, "--dtype", "bfloat16"]
    status, out, _ = command(capfd, monkeypatch, "demo", *words)
    assert status == 0 and "3 ranks on CPU" in out and "OK:" in out


def test_demo_joins_torchrun():
    report = json.loads(python(*TORCHRUN, "-m", "hybrid_ep", "demo", "--json", "--tokens", 8))
    assert report["ok"] and report["ranks"] == 2


def test_decode_example():
    assert "OK: 5 steps run eagerly" in python(*TORCHRUN, "examples/decode_graphs.py")


def test_waves_example():
    assert "OK: three waves" in python(*TORCHRUN, "examples/grouped_mm_waves.py")


def demo_with_a_bad_combine(world, *arguments):
    from hybrid_ep.demo.layer import run
    from hybrid_ep.executor.calls import Calls

    combine = Calls.combine
    if world.rank == 1:
        Calls.combine = lambda *args, **options: combine(*args, **options) * 1.001
    return run(world, *arguments)


def test_a_wrong_result_fails_the_demo(capfd, monkeypatch):
    monkeypatch.setattr(demo, "launch", lambda _, *a, **k: launch(demo_with_a_bad_combine, *a, **k))
    status, out, err = command(capfd, monkeypatch, "demo", "--tokens", 4)
    assert status == 1 and "OK" not in out and "differs from the dense one" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ranks", 500], "cannot start 500 ranks"),
        (["--topology", "missing.yaml"], "no such file"),
        (["--prompt", "hello"], "--checkpoint"),
        (["--tokens", 10**10], "lower --tokens"),
        (["--checkpoint", "x", "--ranks", 1, "--prompt", "a", "--prompt", "b"], "2 prompts for 1"),
    ],
)
def test_bad_options_get_one_clear_error(capfd, monkeypatch, words, message):
    status, _, err = command(capfd, monkeypatch, "demo", *words)
    assert status == 1 and err.count(message) == 1 and "Traceback" not in err


def misbehave(world, how, folder):
    """Rank 1 does as told, once every rank has a child and has left both process ids."""
    child = subprocess.Popen(["sleep", "600"])
    Path(folder, f"{os.getpid()}-{child.pid}").touch()
    world.gather(None)
    if world.rank == 0 and how != "sleep":
        if how == "raise":
            raise PeerError("rank 1 stalled", [1])
        world.gather(None)
    if how == "raise":
        raise ValueError("the cause")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def assert_all_ended(folder):
    pids = [pid for file in folder.iterdir() for pid in file.name.split("-")]
    assert len(pids) == 4
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)^rank 1 failed.*ValueError: the cause$"),
        ("die", "rank 1 was ended by SIGKILL"),
    ],
)
def test_the_cause_is_raised_and_nothing_is_left(tmp_path, how, message):
    with pytest.raises(Error, match=message):
        launch(misbehave, how, tmp_path, ranks=2)
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_ranks_end_with_the_command(tmp_path, number):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from hybrid_ep.launch.launcher import launch;"
        f"launch('tests.cli.test_demo:misbehave', 'sleep', {str(tmp_path)!r}, ranks=2)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as parent:
        try:
            eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        finally:
            parent.send_signal(number)
        assert parent.wait(60) != 0
    assert_all_ended(tmp_path)


@pytest.fixture
def mps_log(monkeypatch, tmp_path):
    """A stand-in for MPS's control program on the PATH, and the commands that it was given."""
    log, control = tmp_path / "log", tmp_path / "nvidia-cuda-mps-control"
    control.write_text(
        f"""#!/bin/sh
        up="$CUDA_MPS_PIPE_DIRECTORY/up"
        if [ "$1" = -d ]; then echo start >> {log}; touch "$up"; exit; fi
        [ -e "$up" ] || exit 1
        while read -r word rest; do
            case $word in get_server_list) echo 4242;; *) echo $word >> {log};; esac
        done"""
    )
    control.chmod(0o755)
    log.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    return lambda: log.read_text().split()


def one_gpu(_):
    return 1


def complain_of_pipes(world):
    raise ConfigError(os.environ["CUDA_MPS_PIPE_DIRECTORY"])


def test_a_shared_gpu_gets_a_private_daemon_that_a_failure_ends(monkeypatch, mps_log):
    monkeypatch.setattr(launcher, "_count_gpus", one_gpu)
    with pytest.raises(ConfigError, match="hybrid-ep-mps-") as raised:
        launch(complain_of_pipes, ranks=2)
    assert mps_log() == ["start", "terminate_client", "terminate_client", "quit"]
    assert not Path(str(raised.value)).exists()


@pytest.mark.parametrize(("answers", "commands"), [(True, []), (False, ["start", "quit"])])
def test_a_running_daemon_is_used_and_kept(monkeypatch, tmp_path, mps_log, answers, commands):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    if answers:
        (tmp_path / "up").touch()
    with mps.service(1) as daemon:
        assert (daemon.environment["CUDA_MPS_PIPE_DIRECTORY"] == str(tmp_path)) == answers
    assert mps_log() == commands


def test_the_shipped_routing_is_skewed_and_repeats():
    recording = read_routing()
    assert recording.ids.shape == (4, 8, 512, 8) and recording.num_experts == 32
    assert recording.skew(recording.most_skewed_layer(8), 8) > 1.2
    tiled = recording.tiled(2, ranks=9, tokens=600)
    assert (tiled[8, 512:] == recording.ids[2, 0, :88]).all()


def test_a_routing_may_leave_out_layers_and_ranks(tmp_path):
    np.savez(tmp_path / "ids.npz", topk_ids=np.array([[3, -1], [0, 1]]))
    assert read_routing(tmp_path / "ids.npz").ids.tolist() == [[[[3, -1], [0, 1]]]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "No such file"),
        ("some text", "no readable .npz file"),
        ({"ids": np.zeros((2, 2), int)}, "no array 'topk_ids'"),
        ({"topk_ids": np.zeros((2, 2))}, "holds float64"),
        ({"topk_ids": np.array([[{}]])}, "holds object"),
        ({"topk_ids": np.zeros(4, int)}, r"shape \[4\]"),
        ({"topk_ids": np.zeros((0, 4), int)}, r"shape \[0, 4\]"),
        (
            {"topk_ids": np.zeros((24, 9, 2), int)},
            r"ambiguous.*ids\[:, None\] if yours are \[layers",
        ),
        ({"topk_ids": np.array([[-2, 1]])}, "from -2 to 1"),
        ({"topk_ids": np.array([[0, 2**40]])}, "must lie between"),
    ],
)
def test_a_bad_routing_file_is_explained(tmp_path, arrays, message):
    path = tmp_path / "ids.npz"
    if isinstance(arrays, str):
        path.write_text(arrays)
    elif arrays:
        np.savez(path, **arrays)
    with pytest.raises(ConfigError, match=message):
        read_routing(path)
