"""Checks the models in tests/protocol with spin, over every interleaving at small sizes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parent
WRONG_ROW, DEADLOCK = "assertion violated", "invalid end state"

TWO_RANKS = "RANKS=2 CALLS=5"
THREE_RANKS = "RANKS=3 CALLS=3"
FOUR_CALLS = "RANKS=3 CALLS=4"
ONE_FORWARDER = "FORWARDERS=1 ENTRIES=6 DEPTH=2"
TWO_FORWARDERS = "FORWARDERS=2 ENTRIES=3 DEPTH=1"
LONG_RAIL = "CHUNKS=5 DEPTH=2 CALLS=1"
FOUR_WAVES = "WAVES=4"
REUSED_RAIL = "CHUNKS=3 DEPTH=2 CALLS=2"


@pytest.fixture
def verify(tmp_path):
    """A function that gives the first error in a model, or None after a complete search."""
    if not shutil.which("spin"):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("spin is missing: apt-get install spin")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def verify(model, defines):
        run("spin", *(f"-D{name}" for name in defines.split()), "-a", MODELS / f"{model}.pml")
        run("cc", "-w", "-DSAFETY", "-DNOFAIR", "-DMEMLIM=1024", "-opan", "pan.c")
        report = run("./pan", "-n", "-w20")
        if error := re.search(r"^pan:1: (.*)", report, re.MULTILINE):
            return error[1]
        assert "errors: 0" in report
        assert not re.search("not completed|too small|MEMLIM", report), report
        return None

    return verify


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("notify", TWO_RANKS),
        ("notify", THREE_RANKS),
        ("stall", FOUR_CALLS),
        ("ring", ONE_FORWARDER),
        ("ring", TWO_FORWARDERS),
        ("ring", f"{ONE_FORWARDER} BATCH=3"),
        ("rail", LONG_RAIL),
        ("rail", REUSED_RAIL),
        ("low_latency", TWO_RANKS),
        ("low_latency", THREE_RANKS),
        ("low_latency", f"{TWO_RANKS} REPLAY"),
        ("waves", FOUR_WAVES),
    ],
)
def test_no_wrong_row_and_no_deadlock(verify, model, sizes):
    assert verify(model, sizes) is None


@pytest.mark.parametrize(
    ("model", "sizes", "fault", "errors"),
    [
        ("notify", TWO_RANKS, "NO_PARITY", (WRONG_ROW, DEADLOCK)),
        ("notify", TWO_RANKS, "FLAG_BEFORE_NOTIFY", WRONG_ROW),
        ("notify", TWO_RANKS, "STAGE_BEFORE_NOTIFIES", WRONG_ROW),
        ("notify", TWO_RANKS, "PROGRESS_BEFORE_ROW", WRONG_ROW),
        ("notify", TWO_RANKS, "UNTAGGED_PROGRESS", WRONG_ROW),
        ("notify", TWO_RANKS, "NO_DRAIN", WRONG_ROW),
        ("stall", FOUR_CALLS, "NO_STALLS", DEADLOCK),
        ("stall", FOUR_CALLS, "ANY_RIVAL", (WRONG_ROW, DEADLOCK)),
        ("stall", FOUR_CALLS, "ONE_STALL_WORD", DEADLOCK),
        ("stall", FOUR_CALLS, "RIVALS_NOT_COUNTED", (WRONG_ROW, DEADLOCK)),
        ("ring", ONE_FORWARDER, "NO_CREDIT", WRONG_ROW),
        ("ring", f"{ONE_FORWARDER} BATCH=3", "WAIT_FOR_THE_WHOLE_BATCH", DEADLOCK),
        ("ring", ONE_FORWARDER, "CREDIT_BEFORE_READ", WRONG_ROW),
        ("ring", ONE_FORWARDER, "PROGRESS_BEFORE_ROW", WRONG_ROW),
        ("ring", ONE_FORWARDER, "PROGRESS_OF_THE_FASTEST", WRONG_ROW),
        ("ring", ONE_FORWARDER, "WAIT_BEFORE_ADVANCE", DEADLOCK),
        ("ring", TWO_FORWARDERS, "SINGLE_ROWS_NEED_NO_CREDIT", WRONG_ROW),
        ("rail", REUSED_RAIL, "NO_INVITATION", WRONG_ROW),
        ("rail", REUSED_RAIL, "INVITE_BEFORE_READ", WRONG_ROW),
        ("rail", REUSED_RAIL, "REFILL_UNINVITED", WRONG_ROW),
        ("rail", REUSED_RAIL, "SEND_BEFORE_ROWS", WRONG_ROW),
        ("rail", REUSED_RAIL, "SIGNAL_PASSES_DATA", WRONG_ROW),
        ("rail", REUSED_RAIL, "ONE_FLAG", (WRONG_ROW, DEADLOCK)),
        ("rail", REUSED_RAIL, "UNSTAMPED_FLAGS", WRONG_ROW),
        ("low_latency", TWO_RANKS, "NO_PARITY", (WRONG_ROW, DEADLOCK)),
        ("low_latency", TWO_RANKS, "ONE_SEND_BUFFER", WRONG_ROW),
        ("low_latency", TWO_RANKS, "POST_BEFORE_ALL_CHANNELS", WRONG_ROW),
        ("low_latency", TWO_RANKS, "NO_RELEASE", WRONG_ROW),
        ("low_latency", TWO_RANKS, "SIGNAL_PASSES_DATA", WRONG_ROW),
        ("low_latency", TWO_RANKS, "WAIT_ONLY_FOR_ROWS", (WRONG_ROW, DEADLOCK)),
        ("low_latency", TWO_RANKS, "REPLAY NO_WORKSPACE_GUARD", (WRONG_ROW, DEADLOCK)),
        ("low_latency", TWO_RANKS, "TWO_SENDS_IN_A_WORKSPACE", (WRONG_ROW, DEADLOCK)),
        ("waves", FOUR_WAVES, "NO_FORK", WRONG_ROW),
        ("waves", FOUR_WAVES, "NO_JOIN", WRONG_ROW),
        ("waves", FOUR_WAVES, "NO_MARK", WRONG_ROW),
        ("waves", FOUR_WAVES, "NO_KEEP", WRONG_ROW),
        ("waves", FOUR_WAVES, "NO_DEADLINE", DEADLOCK),
    ],
)
def test_a_broken_protocol_fails(verify, model, sizes, fault, errors):
    error = verify(model, f"{sizes} {fault}")
    assert error is not None and error.startswith(errors)
