"""The all-gather between real processes: on a fake driver with streams, and on a GPU bed."""

import pickle
import threading
import time
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hybrid_ep import ConfigError, InputError, PeerError
from hybrid_ep.allocator import HostWords
from hybrid_ep.extension import AllGather
from hybrid_ep.extension.all_gather import gather, host_flags
from hybrid_ep.jit import KernelSpec, Module, build
from tests.support.emulator.streams import StreamDriver
from tests.support.tensor_kinds import READABLE

pytestmark = pytest.mark.only(when=lambda bed: bed.nodes == 1 and bed.size > 1)
on_fake = pytest.mark.only(when=lambda bed: not bed.cuda)
on_gpu = pytest.mark.only(when=lambda bed: bed.cuda)


@contextmanager
def machine(world):
    """The fake driver, which must get everything back, or None on a GPU."""
    if world.bed.cuda:
        yield None
        return
    fake = StreamDriver()
    fake.stream = 0
    seams = {"_gpu": lambda _: world.device, "_current_stream": lambda _: fake.stream}
    no_gpu = mock.patch.object(torch.cuda, "current_device", lambda: 0)
    with fake.installed(), mock.patch.multiple(gather, **seams), no_gpu:
        yield fake
        fake.finish()
        assert fake.held == 0


@contextmanager
def other_stream(fake):
    if fake is None:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    else:
        with mock.patch.object(fake, "stream", 7):
            yield


def everyones(world, items, seed=0):
    """What a gather of this tensor's row for each rank must give."""
    return (torch.arange(world.size * items).view(world.size, items) + seed).to(world.device)


@pytest.mark.parametrize("use_sms", [False, True])
def test_any_shape_and_dtype_arrives_by_rank(world, use_sms):
    torch.manual_seed(0)
    cases = [((3, 5), torch.bfloat16), ((), torch.int64), ((0, 4), torch.float32)]
    cases += [((1001,), torch.uint8), ((2, 500), torch.float64)]
    options = {"slot_bytes": 1000, "timeout": 10, "use_sms": use_sms}
    with machine(world) as fake, AllGather(**options) as gatherer:
        for shape, dtype in cases:
            expected = (torch.rand(world.size, *shape) * 99).to(world.device, dtype)
            out = gatherer.all_gather(expected[world.rank])
            gatherer.check()
            assert out.dtype == dtype and torch.equal(out, expected)
        assert fake is None or fake.version >= 11070


def test_it_reads_any_readable_kind_and_its_write_is_seen(world):
    expected = everyones(world, 4)
    with machine(world), AllGather(slot_bytes=64, timeout=10) as gatherer:
        for make in READABLE.values():
            out, clones = torch.zeros_like(expected), []
            with keeping_clones(clones):
                gatherer.all_gather(make(expected[world.rank]), out)
            gatherer.check()
            assert torch.equal(out, expected) and out._version == 1
        with pytest.raises(TypeError, match="AllGather belongs to its process"):
            pickle.dumps(gatherer)


@contextmanager
def keeping_clones(clones):
    """Host memory is freed at once, where a GPU's would wait for the fake stream."""
    as_plain = gather.as_plain

    def keep(name, tensor):
        clones.append(as_plain(name, tensor))
        return clones[-1]

    with mock.patch.object(gather, "as_plain", keep):
        yield


@pytest.mark.parametrize("message", ["plain one", "history"])
def test_an_out_that_a_copy_would_get_wrong_is_refused(world, message):
    out = everyones(world, 4).float()
    x = out[0].clone()
    out = out._neg_view() if message == "plain one" else out.requires_grad_() * 2
    with (
        machine(world),
        AllGather(slot_bytes=64, timeout=10) as gatherer,
        pytest.raises(InputError, match=message),
    ):
        gatherer.all_gather(x, out)


def test_a_dropped_gatherer_is_closed(world):
    expected = everyones(world, 4)
    with machine(world):
        gatherer = AllGather(slot_bytes=64, timeout=10)
        out, watchdog = gatherer.all_gather(expected[world.rank]), gatherer._watchdog._thread
        reference = weakref.ref(gatherer)
        del gatherer
        assert reference() is None and not watchdog.is_alive()
        assert torch.equal(out, expected)


def test_it_gathers_in_place_on_a_subgroup(world):
    group = dist.new_group([0, world.size - 1])
    if world.rank in (0, world.size - 1):
        expected, rank = everyones(world, 50)[:2], dist.get_rank(group)
        out = torch.zeros_like(expected)
        out[rank] = expected[rank]
        with machine(world), AllGather(group, slot_bytes=64, timeout=10) as gatherer:
            assert gatherer.all_gather(out[rank], out) is out
        assert torch.equal(out, expected)
    world.gather(None)


def test_no_slot_is_reused_under_a_slow_reader(world):
    """The host runs far ahead, on two streams, while the epoch passes 32 bits."""
    expected = [everyones(world, 20 + 5 * step, 1000 * step) for step in range(12)]
    outs = [torch.zeros_like(tensor) for tensor in expected]
    with machine(world) as fake, AllGather(slot_bytes=256, timeout=10) as gatherer:
        gatherer._epoch = 2**32 - 5
        if fake is None:
            torch.cuda.synchronize()
        elif world.rank == 1:
            fake.delay = 0.004
        for step, (wanted, out) in enumerate(zip(expected, outs, strict=True)):
            with other_stream(fake) if step % 2 else ExitStack():
                gatherer.all_gather(wanted[world.rank], out)
        gatherer.check()
    assert all(map(torch.equal, outs, expected))


@pytest.mark.parametrize("ending", ["check", "close"])
def test_a_missing_rank_is_named_and_the_stream_freed(world, ending):
    x = everyones(world, 100)[0]
    with machine(world), AllGather(slot_bytes=64, timeout=10) as gatherer:
        gatherer._watchdog._timeout = 0.3
        if world.rank != 1:
            # Ranks that are themselves late learn of the failure sooner.
            with pytest.raises(PeerError, match="did not reach") as caught:
                out = gatherer.all_gather(x)  # noqa: F841 (the fake stream writes to it)
                getattr(gatherer, ending)()
            assert 1 in caught.value.ranks
        world.gather(None)
        if world.rank == 1:
            with pytest.raises(PeerError, match="did not reach"):
                gatherer.all_gather(x)
    if world.bed.cuda:
        torch.cuda.synchronize()


@pytest.mark.parametrize("odd", ["size", "type"])
def test_one_ranks_wrong_input_reaches_all_before_the_timeout(world, odd):
    x, out = everyones(world, 4)[0], everyones(world, 4)
    with machine(world), AllGather(timeout=600, slot_bytes=64) as gatherer:
        if world.rank != 1:
            gatherer.all_gather(x, out)
        world.gather(None)
        if world.rank == 1:
            with pytest.raises(PeerError if odd == "size" else InputError):
                gatherer.all_gather(x[:3] if odd == "size" else [1])
        with pytest.raises(PeerError, match=r"24 bytes on rank 1|rejected") as caught:
            gatherer.check()
        assert caught.value.ranks == ([0, 1] if odd == "size" else [1])


def test_input_that_all_ranks_reject_leaves_it_usable(world):
    expected = everyones(world, 4)
    x, out = expected[world.rank], torch.zeros_like(expected)
    with machine(world), AllGather(slot_bytes=64, timeout=10) as gatherer:
        for message, arguments in {
            "x is on meta": (x.to("meta"),),
            "must be contiguous": (x, out[1:]),
            "x overlaps out": (out[world.rank - 1], out),
        }.items():
            with pytest.raises(InputError, match=message):
                gatherer.all_gather(*arguments)
        gatherer.all_gather(x, out)
    assert torch.equal(out, expected)
    gatherer.close()
    with pytest.raises(ConfigError, match="closed"):
        gatherer.all_gather(x)


def test_what_cannot_run_is_refused_on_all_ranks(world):
    with pytest.raises(ConfigError, match=r"needs a GPU.*all_gather_into_tensor"):
        AllGather(device="cpu")
    with machine(world):
        with pytest.raises(ConfigError, match="rank 1: slot_bytes=0"):
            AllGather(slot_bytes=0 if world.rank == 1 else 8)
        with pytest.raises(ConfigError, match="give them all the same"):
            AllGather(slot_bytes=8 + world.rank)
        elsewhere = mock.patch.object(
            host_flags, "open", side_effect=FileNotFoundError, create=True
        )
        refused = pytest.raises(ConfigError, match=r"rank 1: .*not on its host")
        with elsewhere if world.rank == 1 else ExitStack(), refused:
            AllGather()


@on_fake
def test_close_returns_though_other_work_holds_the_stream(world):
    x, out, release = everyones(world, 4)[0], everyones(world, 4), threading.Event()
    with machine(world) as fake, mock.patch.object(gather, "_GRACE", 0.2):
        gatherer = AllGather(slot_bytes=64, timeout=10)
        gatherer._peers.timeout = 0.1
        fake.enqueue(0, release.wait, 10)
        gatherer.all_gather(x, out)
        world.gather(None)
        with pytest.raises(PeerError, match="other work held up"):
            gatherer.close()
        release.set()
        fake.finish()  # Its copies and waits still find their memory.
        assert gather._abandoned.pop() is gatherer
        gatherer._closed = False
        gatherer.close()


@on_gpu
def test_it_finishes_while_a_kernel_holds_every_sm(world):
    gpu = torch.cuda.get_device_properties(world.device)
    blocks = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 1024)
    spec = KernelSpec(str(Path(__file__).parents[1] / "data/hog.cu"), f"sm_{gpu.major}{gpu.minor}")
    module, words = Module(build([spec])[0], world.device.index), HostWords(1 + blocks)
    hog, stream = module.launcher("hog", blocks, 1024, 0, [words.address]), torch.cuda.Stream()
    expected = everyones(world, 1 << 20)
    out = torch.zeros_like(expected)
    with AllGather(timeout=10) as gatherer:
        gatherer.all_gather(expected[0])
        torch.cuda.synchronize()
        world.gather(None)
        if world.rank == 0:
            hog(stream.cuda_stream, ())
            deadline = time.monotonic() + 2
            while not words.array[1:].all() and time.monotonic() < deadline:
                time.sleep(1e-3)
        world.gather(None)
        gatherer.all_gather(expected[world.rank], out)
        gatherer.check()
        world.gather(None)
        states = set(words.array[1:].tolist())
        words.array[0] = 1
        torch.cuda.synchronize()
    module.close()
    assert torch.equal(out, expected) and (world.rank or states == {1})
