"""Find the device memory that one of the program's objects holds."""

import ctypes
from collections.abc import Iterator
from typing import Any

from pyopencl.array import Array

from cmdbuf.opencl import heap, optional
from cmdbuf.opencl.memory import MEMORY_TYPES

_POINTERS = (ctypes._Pointer, ctypes.c_void_p)
MEMORY_HOLDERS = (*MEMORY_TYPES, *_POINTERS, Array)
_LOWEST_ADDRESS = 1 << 22  # no heap begins below it


def memory_in(holder: Any, depth: int = 2) -> Iterator[Any]:
    """Yield the memory that is at most `depth` attributes or items away from `holder`.

    Besides PyOpenCL's objects, that is any number which may be the handle of a library that does
    without PyOpenCL.
    """
    for part in heap.walk([holder], _members, max_depth=depth):
        if issubclass(type(part), Array):
            part = vars(part).get("base_data")
        elif issubclass(type(part), _POINTERS):
            part = ctypes.c_void_p.from_buffer(part).value
        if issubclass(type(part), MEMORY_TYPES) or (type(part) is int and part > _LOWEST_ADDRESS):
            yield part


def _members(thing: Any) -> list[Any]:
    return [] if issubclass(type(thing), (*MEMORY_TYPES, *_POINTERS)) else heap.members(thing)


def handle_of(memory: Any) -> int:
    """Return the driver's handle of something that `memory_in` has yielded."""
    if type(memory) is int:
        return memory
    return int(memory.svm_ptr if isinstance(memory, optional.SVMPointer) else memory.int_ptr)
