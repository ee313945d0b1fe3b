"""Ask the driver's compiler about a program, by building a variant of it."""

import os
import re
import threading
import warnings
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from cmdbuf.opencl import background
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.internals import full_options, is_array_kernel, maker_of

# Quotes may open in the middle of a word, and one that never closes is an ordinary character.
_OPTION = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_FORCED_AT_IMPORT = os.environ.get("PYOPENCL_BUILD_OPTIONS")
_building: set[int] = set()  # threads


def split_options(options: str) -> list[str]:
    """Split build options into words. Quotes are kept, so that the words can be joined again."""
    return _OPTION.findall(options)


def array_kernel_options(kernel: cl.Kernel) -> str:
    """Return the build options of a kernel that PyOpenCL made for its arrays, or else "".

    PyOpenCL keeps those very objects, and builds them with only the options that it always adds.
    """
    return full_options(kernel.context) if _is_as_imported() and is_array_kernel(kernel) else ""


def makers_options(source: str, context: cl.Context) -> list[str] | None:
    """Return the options that the object which built this source remembers, or None.

    This is slow, and is for when the driver has lost them.
    """
    maker = maker_of(source) if _is_as_imported() else None
    return maker and split_options(full_options(context, getattr(maker, "options", None)))


def _is_as_imported() -> bool:
    return os.environ.get("PYOPENCL_BUILD_OPTIONS") == _FORCED_AT_IMPORT


class _MatchesOurBuilds(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return threading.get_ident() in _building and issubclass(category, UserWarning)


class _OfOurBuild(Warning, metaclass=_MatchesOurBuilds):
    """Stand in a filter for the warnings of our builds. `catch_warnings` is not for threads."""


def build(
    device: Device, source: str, options: Sequence[str], *, cached: bool = True
) -> cl.Program:
    """Build a program through PyOpenCL, whose cache, or the driver's, serves the next process."""
    background.stop_if_unwanted()
    warnings.filterwarnings("ignore", category=_OfOurBuild)
    try:
        _building.add(threading.get_ident())
        program = cl.Program(device.context, source)
        if not cached:
            _ = program.int_ptr  # a program that exists before it is built bypasses the cache
        return program.build(list(options))
    finally:
        _building.discard(threading.get_ident())


def evaluate(
    device: Device, source: str, options: Sequence[str], expressions: Sequence[str]
) -> list[int]:
    """Return the values of integer expressions, as they stand at the end of `source`."""
    body = "".join(f"cmdbuf_out[{at}] = \n{text}\n;\n" for at, text in enumerate(expressions))
    source += f"\n__kernel void cmdbuf_evaluate(__global long *cmdbuf_out) {{\n{body}}}\n"
    kernel = cl.Kernel(build(device, source, options), "cmdbuf_evaluate")
    values = np.empty(len(expressions), np.int64)
    result = cl.Buffer(device.context, cl.mem_flags.WRITE_ONLY, values.nbytes)
    kernel(device.side_queue, (1,), (1,), result)
    cl.enqueue_copy(device.side_queue, values, result)
    return [int(value) for value in values]
