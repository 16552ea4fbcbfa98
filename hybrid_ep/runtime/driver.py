"""Checked calls to the CUDA driver. Importing this needs neither a driver nor a GPU."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol, cast

from hybrid_ep.errors import ConfigError, Error

# Entry points change signature between versions. These are the ones that native.cpp declares.
_ENTRY_POINT_VERSION = 12000

DriverFunction = Literal[
    "cuCtxGetCurrent",
    "cuCtxPushCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetUuid",
    "cuDevicePrimaryCtxRetain",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy",
    "cuEventQuery",
    "cuEventRecord",
    "cuFuncGetAttribute",
    "cuFuncSetAttribute",
    "cuGetProcAddress",
    "cuLaunchKernel",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemCreate",
    "cuMemExportToShareableHandle",
    "cuMemFreeHost",
    "cuMemGetAllocationGranularity",
    "cuMemGetInfo",
    "cuMemHostAlloc",
    "cuMemHostGetDevicePointer",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuMemImportFromShareableHandle",
    "cuMemMap",
    "cuMemRelease",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuMemcpyDtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuMemcpyHtoDAsync",
    "cuMemsetD8",
    "cuModuleGetFunction",
    "cuModuleGetGlobal",
    "cuModuleLoadData",
    "cuStreamBatchMemOp",
    "cuStreamIsCapturing",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
]
"""Those in use. The bindings have no type stubs, so this is what catches a misspelt name."""


class DriverApi(Protocol):
    """The rest of the bindings that is in use."""

    CU_MEMHOSTALLOC_DEVICEMAP: Any
    CU_MEMHOSTALLOC_PORTABLE: Any
    CU_MEMHOSTREGISTER_DEVICEMAP: Any
    CU_MEMHOSTREGISTER_PORTABLE: Any
    CUdevice_attribute: Any
    CUdriverProcAddress_flags: Any
    CUevent_flags: Any
    CUfunction_attribute: Any
    CUmemAccessDesc: Any
    CUmemAccess_flags: Any
    CUmemAllocationGranularity_flags: Any
    CUmemAllocationHandleType: Any
    CUmemAllocationProp: Any
    CUmemAllocationType: Any
    CUmemLocationType: Any
    CUmodule: Any
    CUresult: Any
    CUstreamBatchMemOpType: Any
    CUstreamCaptureMode: Any
    cuCtxPopCurrent: Any


class DriverError(Error):
    """A driver call failed. `code` is the name of its CUresult."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def api() -> DriverApi:
    """`cuda.bindings.driver`, initialised."""
    try:
        driver = importlib.import_module("cuda.bindings.driver")
        (result,) = driver.cuInit(0)
    except (ImportError, OSError, RuntimeError) as error:
        raise ConfigError(
            f"the CUDA driver cannot be loaded ({error}): install NVIDIA's driver and the "
            "cuda-bindings package, or use the torch backend"
        ) from error
    if int(result):
        raise ConfigError(
            f"the CUDA driver did not start ({result.name}): check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use the torch backend"
        )
    return cast(DriverApi, driver)


def call(name: DriverFunction, *arguments: Any) -> Any:
    """Calls a driver function, and returns its outputs: None, the only one, or a tuple."""
    result, *outputs = getattr(api(), name)(*arguments)
    if int(result):
        raise DriverError(f"{name} failed with {result.name}", result.name)
    if len(outputs) > 1:
        return tuple(outputs)
    return outputs[0] if outputs else None


@functools.cache
def primary_context(device_index: int) -> Any:
    """The context that torch uses too, retained for the life of the process."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device_index))


def device_uuid(device_index: int) -> bytes:
    """The same in every process, whatever GPUs it can see."""
    return bytes(call("cuDeviceGetUuid", call("cuDeviceGet", device_index)).bytes)


@contextmanager
def on_device(device_index: int) -> Iterator[None]:
    """Makes the device's primary context current for a while, on any thread."""
    call("cuCtxPushCurrent", primary_context(device_index))
    try:
        yield
    finally:
        # Unchecked: after a device fault this fails too, and would hide the first error.
        api().cuCtxPopCurrent()


def entry_point(name: DriverFunction) -> int:
    """The address of a driver function, for which stream 0 is the legacy stream, as in torch."""
    legacy_stream = int(api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    address, _ = call("cuGetProcAddress", name.encode(), _ENTRY_POINT_VERSION, legacy_stream)
    if not address:
        raise ConfigError(f"the CUDA driver has no {name}: install a driver for CUDA 12 or later")
    return int(address)
