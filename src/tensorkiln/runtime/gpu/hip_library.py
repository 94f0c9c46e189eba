"""The functions and constants of AMD's HIP library. A test compares them with its header."""

import contextlib
import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from pathlib import Path
from typing import Any

from tensorkiln.errors import DeviceError

CONSTANTS = {
    "hipErrorOutOfMemory": 2,
    "hipErrorNoDevice": 100,
    "hipErrorInvalidDevice": 101,
    "hipStreamNonBlocking": 1,
    "hipDeviceAttributeMultiprocessorCount": 63,
}

_COPY = (c_void_p, c_void_p, c_size_t, c_void_p)
_STATUS_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "hipGetDeviceCount": (POINTER(c_int),),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipGetLastError": (),
    "hipDeviceGetName": (c_char_p, c_int, c_int),
    "hipDeviceTotalMem": (POINTER(c_size_t), c_int),
    "hipDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "hipGetDeviceProperties": (c_void_p, c_int),
    "hipDeviceSynchronize": (),
    "hipMalloc": (POINTER(c_void_p), c_size_t),
    "hipFree": (c_void_p,),
    "hipMemcpyHtoDAsync": _COPY,
    "hipMemcpyDtoHAsync": _COPY,
    "hipMemcpyDtoDAsync": _COPY,
    "hipMemsetD8Async": (c_void_p, c_ubyte, c_size_t, c_void_p),
    "hipStreamCreateWithFlags": (POINTER(c_void_p), c_uint),
    "hipStreamDestroy": (c_void_p,),
    "hipStreamSynchronize": (c_void_p,),
    "hipModuleLoadData": (POINTER(c_void_p), c_void_p),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, *[c_void_p] * 3),
}
# Each function's result, and then its parameters.
SIGNATURES = {name: (c_int, *parameters) for name, parameters in _STATUS_FUNCTIONS.items()}
SIGNATURES["hipGetErrorString"] = (c_char_p, c_int)

# Since ROCm 6, the header turns the first name into the second.
RENAMED = {"hipGetDeviceProperties": "hipGetDevicePropertiesR0600"}

# `hipDeviceProp_t` starts with the GPU's name, and the rest of it changes between releases.
NAME_BYTES, MAX_PROPERTY_BYTES = 256, 8192

_NAMES = ("libamdhip64.so", *(f"libamdhip64.so.{major}" for major in (7, 6, 5)))


def load_library() -> ctypes.CDLL:
    library = _open_library()
    for name, (result, *parameters) in SIGNATURES.items():
        function = getattr(library, RENAMED.get(name, name), None) or getattr(library, name, None)
        if function is None:
            raise DeviceError(f"{library._name} has no {name}. ROCm 5 or later is needed.")
        function.restype, function.argtypes = result, parameters
        setattr(library, name, function)
    return library


def _open_library() -> ctypes.CDLL:
    """One that is loaded already comes first, since two copies couldn't share memory."""
    folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    for name in _NAMES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    for path in (*(str(folder / name) for name in _NAMES), *_NAMES):
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            if not str(error).startswith(f"{path}: cannot open"):
                raise DeviceError(f"AMD's HIP library ({path}) can't be loaded: {error}") from None
    raise DeviceError(
        f"AMD's HIP library (libamdhip64.so) isn't in {folder} or on the library path.\n"
        "  Install ROCm, or set ROCM_PATH to where it is."
    )
