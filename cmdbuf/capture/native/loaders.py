"""Put the layer into each OpenCL loader of a running process.

A process often has two: PyOpenCL's own, and the system's, to which C libraries are linked. Each
reads OPENCL_LAYERS once, when it is first asked for platforms. Until then it passes calls straight
to the driver, and a library that is given PyOpenCL's queue never asks.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.layer.launcher import shim_path
from cmdbuf.layer.native import shim
from cmdbuf.opencl.internals import loader_path

_LOADER = re.compile(r"/.*/libOpenCL[^/\n]*$", re.MULTILINE)
_has_layer: dict[str, bool] = {}  # by path


def put_layer_in() -> None:
    """Have every loader of the process load the layer, or raise why one cannot."""
    if sys.platform != "linux":
        raise Error(Code.INVALID_OPERATION, "track_native_calls() works only on Linux")
    layers = [*filter(None, os.environ.get("OPENCL_LAYERS", "").split(":"))]
    if shim_path() not in layers:  # as it is under `python -m cmdbuf run`
        ctypes.c_int.in_dll(shim, "cmdbuf_only_listens").value = True
        layers.append(shim_path())
    # PyOpenCL's first, since the layer passes the calls of all to the first one's drivers.
    with _environment(OPENCL_LAYERS=":".join(layers)):
        is_in = _initialize(loader_path())
    if not is_in:
        raise Error(
            Code.INVALID_OPERATION,
            "track_native_calls() came too late, or PyOpenCL's loader has no driver or does not "
            "load layers. Call it before the first OpenCL call, such as making a context, or "
            "importing a package that looks for devices",
        )
    with suppress(OSError):  # then no library can be linked to it
        ctypes.CDLL("libOpenCL.so.1")
    if fault := why_layer_is_missing():
        raise Error(Code.INVALID_OPERATION, f"track_native_calls() failed: {fault}")


def known_count() -> int:
    """Return how many loaders have been found so far."""
    return len(_has_layer)


def why_layer_is_missing() -> str | None:
    """Put the layer into any new loader, and return why some loader lacks it, or None."""
    # Without a driver a loader loads no layers, and the embedded one is known only to PyOpenCL's.
    folder = Path(cl.__file__).with_name(".libs")
    drivers = {"OCL_ICD_VENDORS": str(folder)} if any(folder.glob("*.icd")) else {}
    for path in sorted(set(_LOADER.findall(Path("/proc/self/maps").read_text(errors="replace")))):
        if path not in _has_layer:
            with _environment(OPENCL_LAYERS=shim_path(), **drivers):
                _has_layer[path] = _initialize(path)
    loader = next((path for path, has_it in _has_layer.items() if not has_it), None)
    if loader is None:
        return None
    if not os.path.exists(loader) or b"OPENCL_LAYERS" in Path(loader).read_bytes():
        return (
            f"{loader} was in use before cmdbuf could add its layer, or has no driver. Import "
            "the library that brings it, and then call track_native_calls() before any OpenCL "
            "call. If the import itself makes one, start with `python -m cmdbuf run -- python ...`"
        )
    return (
        f"{loader} does not load layers. Put the Khronos loader, or ocl-icd 2.3 or later, first in "
        "LD_LIBRARY_PATH"
    )


def _initialize(path: str) -> bool:
    """Have a loader load its drivers and layers, and return whether it has ours."""
    try:
        loader = ctypes.CDLL(path)
        loader.clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint32()))
        find = loader.clGetExtensionFunctionAddress
    except (OSError, AttributeError):
        return False
    find.restype = ctypes.c_void_p
    return bool(find(b"cmdbuf_layer"))


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Set environment variables only for a moment, so that child processes do not get the layer."""
    try:
        for name, value in values.items():
            os.putenv(name, value)
        yield
    finally:
        for name in values:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
