"""Looking at the program's own objects, without running any of its code."""

import ctypes
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.opencl import optional

ITEMS_SEARCHED = 64  # of one container
_MEMORY = (cl.MemoryObjectHolder, optional.SVMPointer)
_POINTERS = (ctypes._Pointer, ctypes.c_void_p)
MEMORY_HOLDERS = (*_MEMORY, *_POINTERS, Array)
_LOWEST_ADDRESS = 1 << 22  # no heap begins below it
_dict_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)  # whatever a class makes of `__dict__`
)


def is_ours(module: object) -> bool:
    return str(module).startswith("cmdbuf.")


def attributes(holder: object) -> dict[str, Any]:
    """An instance's own, from its dict and its slots."""
    kind, found = type(holder), {}
    if issubclass(kind, type | ModuleType):
        return {}
    if issubclass(kind, threading.local):
        found.update(threading.local.__getattribute__(holder, "__dict__"))  # type: ignore[arg-type]
    elif kind.__dictoffset__:
        found.update(dict.items(_dict_of(ctypes.py_object(holder), None)))
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # it is unset
                    found[name] = member.__get__(holder)
    return found


def variables(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # The frame keeps this snapshot, and with it values that the program drops. It is written back
    # at once, or that would happen as a profile function returns, and undo other threads' stores.
    write_back, given = ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame)
    snapshot = frame.f_locals
    write_back(given, 0)
    found = dict(snapshot)
    if sys.getrefcount(snapshot) == 3:  # not while eval() or the like is using it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def memory_in(holder: Any, depth: int = 2) -> Iterator[Any]:
    """PyOpenCL's objects, and numbers that may be the handles of a library that does without."""
    if issubclass(type(holder), _MEMORY):
        yield holder
    elif issubclass(type(holder), _POINTERS):
        yield from memory_in(ctypes.c_void_p.from_buffer(holder).value)
    elif type(holder) is int:
        if holder > _LOWEST_ADDRESS:
            yield holder
    elif issubclass(type(holder), Array) and not depth:
        yield from memory_in(vars(holder).get("base_data"), 0)
    elif depth:
        for field in _fields(holder):
            yield from memory_in(field, depth - 1)


def _fields(holder: Any) -> Iterable[object]:
    if type(holder) in (tuple, list, dict):
        return list(islice(holder.values() if type(holder) is dict else holder, ITEMS_SEARCHED))
    return attributes(holder).values()


def handle_of(memory: Any) -> int:
    if type(memory) is int:
        return memory
    return int(memory.svm_ptr if isinstance(memory, optional.SVMPointer) else memory.int_ptr)
