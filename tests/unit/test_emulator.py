"""The emulator gives CUDA's answers, and catches what hardware might let through."""

import multiprocessing
import os
import re
import resource
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hybrid_ep import jit
from hybrid_ep.runtime.bootstrap import Bootstrap
from hybrid_ep.runtime.resources import resource_dir
from tests.support import emulator
from tests.support.emulator.memory import EmulatedHostWords, EmulatedRegion
from tests.support.emulator.module import HERE

PROBE = jit.KernelSpec(str(HERE / "probe.cu"), "sm_90")

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
with_hardware = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])


def run(name, blocks, threads, out, source, value=0, device="cpu"):
    """Runs a kernel of probe.cu, which fills `out`. Gives the words at `world.own`."""
    if device == "cpu":
        module = emulator.load(PROBE)
    else:
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
        module = jit.Module(jit.build([jit.KernelSpec(PROBE.source, arch)])[0], 0)
    own = torch.zeros(4, dtype=torch.int64, device=device)
    result, source = out.to(device), source.to(device)
    launch = module.launcher(name, blocks, threads, 100_000, (0, own.data_ptr(), 0))
    launch(0, (result.data_ptr(), source.data_ptr(), value))
    out.copy_(result)
    module.close()
    return own.tolist()


def test_every_ptx_wrapper_has_a_stand_in():
    real = (resource_dir("csrc") / "common" / "ptx.cuh").read_text()
    wrappers = set(re.findall(r"__device__ [^(]*?(\w+)\(", real))
    stand_ins = set(re.findall(r"\w+", (HERE / "include" / "common" / "ptx.cuh").read_text()))
    assert "bulk_load" in wrappers and not wrappers - stand_ins


def warp_results(values):
    """What `collectives` gives one warp, by column."""
    lanes = np.arange(32)
    positive = np.flatnonzero(values > 0)
    return {
        0: values[5] << 33,
        1: values[np.where(lanes < 3, lanes, lanes - 3)],
        2: values[lanes ^ 9],
        3: (1 << positive).sum(),
        4: (19 in values) + 2 * (-20 not in values),
        5: (values[:, None] == values) @ (1 << lanes),
        6: values.sum(),
        7: values.min(),
        8: (values % 2**32).max(),
        9: np.bitwise_or.reduce(1 << (values % 32)),
        11: np.append(positive, [2**32 - 1] * (32 - len(positive))),
        12: 0x77442200 + lanes % 2 * 0x11,
        14: values[np.where(lanes % 8 < 6, lanes + 2, lanes)],
    }


@with_hardware
def test_collectives(device):
    blocks, threads = 8, 768
    values = np.random.default_rng(0).integers(-20, 20, blocks * threads)
    out = torch.zeros(blocks * threads, 16, dtype=torch.int64)
    run("collectives", blocks, threads, out, torch.tensor(values).int(), device=device)
    for got, warp in zip(out.numpy().reshape(-1, 32, 16), values.reshape(-1, 32), strict=True):
        for column, expected in warp_results(warp).items():
            assert (got[:, column] == expected).all(), column
    assert out[:, 10].tolist() == [1] * threads + [2] * (blocks - 1) * threads
    assert out[:, 13].tolist() == values.reshape(blocks, threads)[:, ::-1].flatten().tolist()
    tickets = out[:, 15].tolist()
    assert sorted(tickets) == list(range(blocks * threads)) != tickets


@with_hardware
def test_conversions_round_as_torch_does(device):
    # Every sign and exponent, with each format's ties and their neighbours.
    upper = torch.arange(1 << 20) << 12
    x = (
        torch.cat([upper[::7], upper[::8], upper[::8] + 1, upper[::8] - 1])
        .int()
        .view(torch.float32)
    )
    out = torch.zeros(len(x), 4, dtype=torch.int32)
    run("convert", 2, 64, out, x, len(x), device)
    halves = torch.arange(len(x)).short().view(torch.float16)
    for got, expected in [
        (out[:, 0].short().view(torch.bfloat16), x.bfloat16()),
        (out[:, 1].short().view(torch.float16), x.half()),
        (out[:, 2].byte().view(torch.float8_e4m3fn), x.clamp(-448, 448).to(torch.float8_e4m3fn)),
        (out[:, 3].view(torch.float32), halves),
    ]:
        torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_bulk_copies_happen_late():
    source, out = torch.arange(10, 18), torch.full((8,), 5)
    before_test, before_landing, after_landing, _ = run("copy", 1, 1, out, source, value=99)
    assert (before_test, before_landing, after_landing) == (-1, 5, 10)
    assert out.tolist() == [10, 99, *range(12, 18)]


@pytest.mark.beds("torch:1x3")
def test_ranks_relay_through_shared_memory(world):
    peers, laps = Bootstrap.of(None, 30), 20
    region = EmulatedRegion(peers, range(world.size), 64)
    alarm = EmulatedHostWords(8)
    fixed = (world.rank, region.address, region.addresses[(world.rank + 1) % world.size])
    emulator.load(PROBE).launcher("relay", 2, 768, 0, fixed)(0, (alarm.address, 0, laps))
    world.gather(None)
    words = region.tensor().view(torch.int64)
    region.close()
    assert words[0] == laps and not alarm.array.any()


def misbehave(module, rule):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGABRT, signal.SIG_DFL)
    region = EmulatedRegion(Bootstrap(dist.HashStore(), 0, [0], 5), range(1), 4096)
    module.launcher("misbehave", 1, 64, 128, ())(0, (region.address, 0, rule))
    os._exit(0)


BROKEN_RULES = [
    "but others wait at",
    "deadlock in block 0",
    "only the full mask",
    r"24 bytes(.|\n)*probe\.cu:\d+",
    "of 0 bytes",
    "global address",
    "shared offset 8",
    "outside the 128 bytes",
    "have not read their source",
    "not initialised",
    "misaligned",
    "Segmentation fault",
    "Segmentation fault",
]


def misbehave_in_a_child(world, rule):
    child = multiprocessing.get_context("fork").Process(
        target=misbehave, args=(emulator.load(PROBE), rule)
    )
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


@pytest.mark.beds("torch:1x1")
@pytest.mark.parametrize(("rule", "message"), list(enumerate(BROKEN_RULES)))
def test_a_broken_rule_aborts_with_a_message(ranks, capsys, rule, message):
    assert ranks.run(misbehave_in_a_child, rule) == [-signal.SIGABRT]
    assert re.search(f"emulator: .*{message}", capsys.readouterr().out)
