"""Compiling, caching, launching and waiting."""

import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.pathfinder import DynamicLibNotFoundError

from hybrid_ep.allocator import HostWords
from hybrid_ep.errors import ConfigError
from hybrid_ep.jit import KernelSpec, Launcher, Module, build, emit_ptx, find_nvcc, wait_word
from hybrid_ep.jit.cache import Cache
from hybrid_ep.jit.toolchain import cuda_major, find_compiler

ROOT = Path(__file__).resolve().parents[2]

# Counts its builds, and "compiles" to the text of the header of macros.
FAKE_NVCC = """#!/bin/sh
[ "$1" = --version ] && exec echo "release {release}"
echo >> {log}
while [ $# -gt 0 ]; do
  case "$1" in -include) macros=$2;; -o) out=$2;; -broken) echo "no such flag"; exit 1;; esac
  shift
done
sleep {seconds}
cp "$macros" "$out"
"""


class Toolkit:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.log.touch()
        (folder / "bin").mkdir()
        (folder / "include").mkdir()
        (folder / "k.cu").write_text('#include "near.h"\n#include CHOSEN\n')
        (folder / "near.h").write_text("#include <far.h>\n")
        for name in ("include/far.h", "include/chosen.h", "include/unused.h", "lib.a"):
            (folder / name).touch()
        self.spec = KernelSpec(
            str(folder / "k.cu"), "sm_90", (("CHOSEN", '"chosen.h"'),), (str(folder / "include"),)
        )
        self.cubin = self.spec.macros().encode()
        self.install()

    def install(self, release="13.0", seconds=0):
        nvcc, log = self.folder / "bin" / "nvcc", shlex.quote(str(self.log))
        nvcc.write_text(FAKE_NVCC.format(release=release, log=log, seconds=seconds))
        nvcc.chmod(0o755)

    @property
    def builds(self):
        return self.log.stat().st_size


@pytest.fixture
def awkward(tmp_path, monkeypatch):
    """A folder that holds the cache, with a name that a shell or nvcc would take apart."""
    folder = tmp_path / """a b,'c' "d" $HOME `false`;"""
    folder.mkdir()
    monkeypatch.setenv("HYBRID_EP_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture
def toolkit(awkward, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(awkward))
    monkeypatch.setenv("HYBRID_EP_COMPILER", "nvcc")
    return Toolkit(awkward)


@pytest.fixture
def nvcc():
    try:
        return find_nvcc()
    except ConfigError:
        pytest.skip("needs nvcc")


def test_a_warm_build_is_silent_and_compiles_nothing(toolkit, capsys):
    other = replace(toolkit.spec, defines=(("A", "1"),))
    expected = [toolkit.cubin, b"#define A 1\n", toolkit.cubin]
    assert build([toolkit.spec, other, toolkit.spec]) == expected
    assert "compiled 2/2" in capsys.readouterr().err
    assert build([other, toolkit.spec]) == expected[1:]
    assert (toolkit.builds, capsys.readouterr().err) == (2, "")


@pytest.mark.parametrize(
    "name", ["k.cu", "near.h", "include/far.h", "include/chosen.h", "bin/nvcc", "include/unused.h"]
)
def test_only_a_file_that_matters_rebuilds(toolkit, name):
    build([toolkit.spec])
    with open(toolkit.folder / name, "a") as file:
        file.write("\n")
    build([toolkit.spec])
    assert toolkit.builds == (1 if "unused" in name else 2)


def test_every_field_is_in_the_key(toolkit):
    linked = replace(toolkit.spec, archives=(str(toolkit.folder / "lib.a"),))
    changes = [{}, {"arch": "sm_100"}, {"flags": ("-G",)}, {"tag": "3.7"}, {"include_dirs": ()}]
    digests = {replace(linked, **change).digest() for change in changes}
    (toolkit.folder / "lib.a").write_text("new")
    assert len(digests | {linked.digest(), toolkit.spec.digest()}) == len(changes) + 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(toolkit, damage):
    build([toolkit.spec])
    (entry,) = (path for path in Cache().folder.iterdir() if not path.suffix)
    entry.write_bytes(damage(entry.read_bytes()))
    assert build([toolkit.spec]) == build([toolkit.spec]) == [toolkit.cubin]
    assert toolkit.builds == 2


def test_eight_processes_compile_once(toolkit):
    toolkit.install(seconds=1)
    code = f"from hybrid_ep.jit import *; print(build([{toolkit.spec!r}]))"

    def start(_):
        return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, timeout=120)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(start, range(8))) == {f"{[toolkit.cubin]}\n".encode()}
    assert toolkit.builds == 1


def test_a_stuck_builder_only_delays_the_others(toolkit, monkeypatch):
    monkeypatch.setattr("hybrid_ep.jit.builder._PATIENCE", 0.1)
    build([toolkit.spec])
    (entry,) = (path for path in Cache().folder.iterdir() if not path.suffix)
    entry.unlink()
    with Cache().claim([entry.name], 5):
        assert build([toolkit.spec]) == [toolkit.cubin]


def test_a_stuck_compiler_is_stopped(toolkit, monkeypatch):
    monkeypatch.setattr("hybrid_ep.jit.nvcc.TIMEOUT", 0.3)
    toolkit.install(seconds=60)
    with pytest.raises(ConfigError, match="did not finish"):
        build([toolkit.spec])


def test_the_cache_is_private(toolkit):
    folder = Cache().folder
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(ConfigError, match=r"other users can write.*HYBRID_EP_CACHE"):
        build([toolkit.spec])
    folder.rmdir()
    folder.symlink_to(toolkit.folder)
    with pytest.raises(ConfigError, match="it is a link"):
        build([toolkit.spec])


def test_the_cache_may_be_named_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HYBRID_EP_CACHE", "~/x")
    assert Cache().folder.parent == tmp_path / "x"


def test_a_full_disk_is_not_the_compilers_fault(toolkit, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: mock.Mock(free=0))
    with pytest.raises(ConfigError, match=r"^there is no room in .*set TMPDIR"):
        build([replace(toolkit.spec, flags=("-broken",))])


def test_errors_name_the_fix(toolkit, monkeypatch):
    with pytest.raises(ConfigError, match=r"(?s)failed.*no such flag"):
        build([replace(toolkit.spec, flags=("-broken",))])
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.cu"):
        build([KernelSpec("absent.cu", "sm_90")])
    toolkit.install(release="12.4")
    with pytest.raises(ConfigError, match=r"nvcc 12\.4.*sm_100 need 12\.8.*CUDA_HOME"):
        build([replace(toolkit.spec, arch="sm_100")])
    hide_nvcc(monkeypatch)
    with pytest.raises(ConfigError, match="install the CUDA toolkit"):
        find_nvcc()
    monkeypatch.setenv("HYBRID_EP_COMPILER", "clang")
    with pytest.raises(ConfigError, match="set it to nvcc, nvrtc or auto"):
        find_compiler()


def hide_nvcc(monkeypatch, from_pip=None):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: from_pip)


def hide_libraries(monkeypatch):
    missing = mock.Mock(side_effect=DynamicLibNotFoundError("absent"))
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", missing)


def test_nvcc_is_chosen_where_it_is_found_and_matches(toolkit, monkeypatch):
    monkeypatch.delenv("HYBRID_EP_COMPILER")
    toolkit.install(release=f"{cuda_major()}.9")
    assert find_compiler(["sm_90"]).name == "nvcc"
    hide_nvcc(monkeypatch, from_pip=str(toolkit.folder / "bin/nvcc"))
    assert find_compiler(["sm_90"]).name == "nvcc"
    toolkit.install(release=f"{cuda_major() + 1}.10")
    assert find_compiler(["sm_90"]).name == "NVRTC"
    with monkeypatch.context() as without:
        hide_libraries(without)
        assert find_compiler(["sm_90"]).name == "nvcc"
    hide_nvcc(monkeypatch)
    assert find_compiler(["sm_90"]).name == "NVRTC"
    hide_libraries(monkeypatch)
    with pytest.raises(ConfigError, match=r"nvcc is not in.*install a CUDA build of torch"):
        find_compiler()


def test_nvrtc_reports_what_is_wrong(awkward, monkeypatch):
    monkeypatch.setenv("HYBRID_EP_COMPILER", "nvrtc")
    (awkward / "k.cu").write_text("\n__global__ void k() { nonsense(); }")
    spec = KernelSpec(str(awkward / "k.cu"), "sm_90", (("A", "1"),))
    with pytest.raises(ConfigError, match=r"(?s)NVRTC.*k\.cu\(2\).*nonsense"):
        build([spec])
    (awkward / "k.cu").write_text("__device__ void absent(); __global__ void k() { absent(); }")
    subprocess.run(["ar", "rcs", awkward / "lib.a"], check=True, timeout=60)
    with pytest.raises(ConfigError, match=r"nvJitLink failed to link.*lib\.a"):
        build([replace(spec, archives=(str(awkward / "lib.a"),))])


@pytest.mark.parametrize(
    "fields",
    [{"arch": "90"}, {"defines": (("A B", ""),)}, {"defines": (("A", "\n"),)}, {"flags": ("$X",)}],
)
def test_a_spec_refuses_what_cannot_stay_text(fields):
    with pytest.raises(ConfigError):
        KernelSpec(**{"source": "k.cu", "arch": "sm_90", **fields})


@pytest.mark.parametrize("name", ["nvcc", "nvrtc"])
def test_text_stays_text_through_a_device_link(nvcc, awkward, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HYBRID_EP_COMPILER", name)
    (tmp_path / "lib.cu").write_text("__device__ int from_the_archive(int x) { return x + 1; }")
    subprocess.run([nvcc, "-arch=sm_90", "-dc", "lib.cu"], cwd=tmp_path, check=True, timeout=120)
    subprocess.run(["ar", "rcs", awkward / "lib.a", tmp_path / "lib.o"], check=True, timeout=60)
    (awkward / "near.h").write_text("__device__ int from_the_archive(int);")
    (awkward / "k.cu").write_text(
        '#include "near.h"\n#include "common/ptx.cuh"\n__device__ char text[] = TEXT;\n'
        'extern "C" __global__ void k(int* x) {'
        "*x = from_the_archive(text[*x]); hep::ptx::pause(); }"
    )
    text = "a b, 'c' $HOME `false`"
    spec = KernelSpec(
        str(awkward / "k.cu"), "sm_90", (("TEXT", f'"{text}"'),), archives=(str(awkward / "lib.a"),)
    )
    (cubin,) = build([spec])
    assert cubin.startswith(b"\x7fELF") and text.encode() in cubin
    assert b".text._Z16from_the_archivei" in cubin
    assert "nanosleep" in emit_ptx(spec)


Word, Words = ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64)
LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, Word, *[ctypes.c_uint] * 7, Word, ctypes.POINTER(Words), Word
)


class FakeLaunch:
    """The three entry points of a launcher, which record what they are given."""

    def __init__(self, context=7, result=0):
        self.context, self.result, self.seen = context, result, None
        self._entries = (
            LAUNCH(self._launch),
            ctypes.CFUNCTYPE(ctypes.c_int, Words)(self._get),
            ctypes.CFUNCTYPE(ctypes.c_int, Word)(self._set),
        )
        launch, get, set_ = (ctypes.cast(entry, ctypes.c_void_p).value for entry in self._entries)
        self.launcher = Launcher(launch, 1234, 3, 64, 500, (10, -2), 7, get, set_)

    def _launch(self, *arguments):
        *shape, parameters, extra = arguments
        self.seen = (*shape, parameters[0][:3], parameters[1][:4], extra, self.context)
        return self.result

    def _get(self, context):
        context[0] = self.context
        return 0

    def _set(self, context):
        self.context = context
        return 0


@pytest.mark.parametrize(("before", "after"), [(7, 7), (0, 7), (9, 9)])
def test_a_launch_passes_both_parameters_in_the_right_context(before, after):
    fake = FakeLaunch(context=before)
    fake.launcher(55, namedtuple("Call", "a b c")(-1, True, 2**64 + 5))
    world, call = [10, 2**64 - 2, 0], [2**64 - 1, 1, 5, 0]
    assert fake.seen == (1234, 3, 1, 1, 64, 1, 1, 500, 55, world, call, 0, 7)
    assert fake.context == after


def test_a_bad_launch_raises():
    fake = FakeLaunch(result=701)
    for words, error in [((1.5,), TypeError), ((None,), TypeError), ((0,) * 257, ValueError)]:
        with pytest.raises(error):
            fake.launcher(0, words)
    assert fake.seen is None
    with pytest.raises(RuntimeError, match="CUDA error 701"):
        fake.launcher(0, ())
    fake.launcher.close()
    with pytest.raises(RuntimeError, match="has been closed"):
        fake.launcher(0, ())


def test_a_wait_ends_on_the_value_an_abort_the_deadline_or_ctrl_c():
    word, abort = Word(), Word()

    def wait(value, timeout=60.0, meanwhile=lambda: None):
        timer = threading.Timer(0.05, meanwhile)
        timer.start()
        try:
            return wait_word(ctypes.addressof(word), value, ctypes.addressof(abort), timeout)
        finally:
            timer.join()

    assert not wait(1, timeout=0.01)
    assert wait(2**63, meanwhile=lambda: setattr(word, "value", 2**63))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        wait(1, 3600, meanwhile=lambda: os.kill(os.getpid(), signal.SIGINT))
    signal.signal(signal.SIGINT, earlier)
    assert not wait(1, 3600, meanwhile=lambda: setattr(abort, "value", 1))
    assert wait(2**63)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_new_thread_launches_a_kernel_that_answers_in_host_memory():
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    module = Module(build([KernelSpec(str(ROOT / "tests/support/emulator/probe.cu"), arch)])[0], 0)
    words = HostWords(2)
    launch = module.launcher("echo", 1, 1, 200_000, (50,))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, 0, (words.address, 0, -8)).result()
    assert wait_word(words.address, 42, words.address + 8, 10)
    assert module.global_address("table")[1] == 24
    with pytest.raises(ConfigError, match="shared memory"):
        module.launcher("echo", 1, 1, 1 << 20, ())
    torch.cuda.synchronize()
    module.close()
    module.close()
    words.close()
