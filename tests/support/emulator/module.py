"""Compiles a kernel file for the CPU, and launches its kernels."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from hybrid_ep.jit import Launcher

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[2] / "build" / "emulator"
TIMEOUT = 300

# Line tables are all that a fault's report reads, and full debug info takes a third of a build.
COMMON = ["-std=c++17", "-g1", "-fPIC", "-fno-strict-aliasing", f"-I{HERE / 'include'}"]
KERNEL = ["-O1", "-ffp-contract=off", "-fvisibility=hidden", "-fno-exceptions", "-Wno-attributes"]
CHECKS = ["-fsanitize=alignment", "-fno-sanitize-recover=all", "-Werror=return-type"]
LINK = ["-shared", "-Wl,-z,now,-z,defs"]

# Passed by reference, any kernel's two parameters are just two pointers to the runtime.
GRID_CONSTANT = re.compile(r"__grid_constant__\s+((?:const\s+)?[\w:]+(?:\s*<[^()]*?>)?)")


class EmulatedModule:
    """Like `jit.Module`, but a launch returns only when the kernel has ended."""

    def __init__(self, path):
        self._launch = _address(ctypes.CDLL(str(_runtime())).emulator_launch)
        self._library = ctypes.CDLL(str(path))
        self._launchers = []

    def launcher(self, name, blocks, threads, shared_bytes, fixed):
        function = _function(_address(self._library[name]))
        launcher = Launcher(
            self._launch, ctypes.addressof(function), blocks, threads, shared_bytes, tuple(fixed)
        )
        self._launchers.append(launcher)
        return launcher

    def close(self):
        while self._launchers:
            self._launchers.pop().close()


def load(spec):
    """The module of a `KernelSpec`. Its architecture, archives and nvcc flags play no part."""
    return EmulatedModule(
        build_once("kernel", spec.digest(), functools.partial(_compile_kernel, spec))
    )


@functools.cache
def _function(kernel):
    """The runtime's `Function`. Cached, so that it outlives every launcher."""
    return (ctypes.c_uint64 * 2)(kernel, int(os.environ.get("HYBRID_EP_EMULATOR_SEED", "0")))


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _own_digest():
    files = [Path(__file__), *sorted(path for path in HERE.glob("[ir]*/**/*") if path.is_file())]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def build_once(kind, key, make):
    """The library that `make(folder)` leaves as out.so, built by one process for all."""
    digest = hashlib.sha256(f"{HERE}{_own_digest()}{key}".encode()).hexdigest()[:24]
    path = BUILD / f"{kind}-{digest}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=TIMEOUT):
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=BUILD) as folder:
                    make(Path(folder))
                    Path(folder, "out.so").replace(path)
    return path


def _runtime():
    sources = sorted(HERE.glob("runtime/*.cpp"))
    # A shadow stack would refuse the fibers' returns.
    flags = [*COMMON, "-O2", "-fcf-protection=none", "-fno-semantic-interposition", *LINK]
    return build_once("runtime", "", lambda folder: _gxx(folder, *flags, *sources, "-o", "out.so"))


def _compile_kernel(spec, folder):
    # A copy, since a header beside the source would win over the stand-in for common/ptx.cuh.
    source = f'{spec.macros()}#line 1 "{spec.path}"\n{spec.path.read_text()}'
    (folder / "unit.cpp").write_text(source)
    includes = [f"-I{path}" for path in (*spec.search_path, spec.path.parent)]
    text = _gxx(folder, *COMMON, *KERNEL, *includes, "-include", "prelude.h", "-E", "unit.cpp")
    (folder / "unit.ii").write_text(GRID_CONSTANT.sub(r"\1&", text))
    _gxx(folder, *COMMON, *KERNEL, *CHECKS, "-c", "unit.ii")
    _gxx(folder, *LINK, "unit.o", _runtime(), "-o", "out.so")


def _gxx(folder, *arguments):
    done = subprocess.run(
        ["g++", *arguments], cwd=folder, capture_output=True, text=True, timeout=TIMEOUT
    )
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr}")
    return done.stdout
