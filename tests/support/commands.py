"""Runs `hybrid-ep` and Python for the tests of commands."""

import subprocess
import sys
from pathlib import Path

import pytest

from hybrid_ep.cli import main

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]


@pytest.fixture(autouse=True)
def on_cpu(request, monkeypatch):
    if "bed" not in request.fixturenames:  # Its ranks may need the GPU.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def command(capfd, monkeypatch, *words):
    """The status, output and errors of `hybrid-ep`. In this process, all share one fork server."""
    monkeypatch.setattr(sys, "argv", ["hybrid-ep", *map(str, words)])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, *capfd.readouterr()


def python(*words):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def spoil(method, how):
    """Changes one value of what this rank's executors return."""
    from hybrid_ep import Executor

    honest = getattr(Executor, method)

    def spoilt(*args, **options):
        result = honest(*args, **options)
        how(result)
        return result

    setattr(Executor, method, spoilt)
