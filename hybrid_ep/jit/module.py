"""A cubin that is loaded on a device."""

from collections.abc import Sequence
from typing import Any

from hybrid_ep.errors import ConfigError
from hybrid_ep.jit.native import Launcher
from hybrid_ep.runtime.driver import (
    DriverError,
    DriverFunction,
    api,
    call,
    entry_point,
    on_device,
    primary_context,
)

_IDLE: dict[tuple[bytes, int], list[int]] = {}
"""The handles of modules that wait to be reused, by cubin and GPU."""


class Module:
    """`handle` is the CUmodule, and 0 once it is closed.

    None is ever unloaded, since driver 580 can lose 0.5 MiB each time, as it does with those that
    hold NVSHMEM's state. A closed one serves the next load of its cubin, variables and all.
    """

    def __init__(self, cubin: bytes, device_index: int) -> None:
        self._device_index = device_index
        self._launchers: list[Launcher] = []
        self._idle = _IDLE.setdefault((cubin, device_index), [])
        if self._idle:
            self.handle = self._idle.pop()
            return
        try:
            with on_device(device_index):
                self.handle = int(call("cuModuleLoadData", cubin))
        except DriverError as error:
            raise ConfigError(
                f"GPU {device_index} cannot load the kernels ({error}): check that it has free "
                "memory, and that the compiler is no newer than the driver (hybrid-ep doctor)"
            ) from error

    def global_address(self, name: str) -> tuple[int, int]:
        """The address and size of a `__device__` or `__constant__` variable."""
        address, size = self._look_up("cuModuleGetGlobal", name)
        return int(address), int(size)

    def launcher(
        self, name: str, blocks: int, threads: int, shared_bytes: int, fixed: Sequence[int]
    ) -> Launcher:
        """Launches `extern "C" __global__ void name(World, Call)`, with `fixed` as its World.

        The kernel is loaded now. Left to the first launch, loading could wait for a running kernel
        that itself waits for that launch.
        """
        function = self._look_up("cuModuleGetFunction", name)
        attributes = api().CUfunction_attribute
        with on_device(self._device_index):
            # Reading an attribute loads the function, also on drivers that lack cuFuncLoad.
            most = call(
                "cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function
            )
            if threads > most:
                raise ConfigError(f"the kernel {name} takes at most {most} threads, not {threads}")
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if shared_bytes > call("cuFuncGetAttribute", limit, function):
                try:
                    call("cuFuncSetAttribute", function, limit, shared_bytes)
                except DriverError as error:
                    raise ConfigError(
                        f"this GPU cannot give the kernel {name} {shared_bytes} bytes of shared "
                        f"memory ({error}): use the torch backend"
                    ) from error
        launcher = Launcher(
            entry_point("cuLaunchKernel"),
            int(function),
            blocks,
            threads,
            shared_bytes,
            tuple(fixed),
            int(primary_context(self._device_index)),
            entry_point("cuCtxGetCurrent"),
            entry_point("cuCtxSetCurrent"),
        )
        self._launchers.append(launcher)
        return launcher

    def close(self) -> None:
        """Repeatable. The module's kernels must have ended."""
        while self._launchers:
            self._launchers.pop().close()
        handle, self.handle = self.handle, 0
        if handle:
            self._idle.append(handle)

    def _look_up(self, getter: DriverFunction, name: str) -> Any:
        try:
            with on_device(self._device_index):
                return call(getter, api().CUmodule(self.handle), name.encode())
        except DriverError as error:
            raise DriverError(f"looking up {name!r}: {error}", error.code) from error
