"""Read and write a C caller's memory, and the shim's notes."""

import ctypes
import logging
from collections.abc import Iterator, Mapping
from ctypes import c_size_t, c_void_p
from enum import IntEnum
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.layer.launcher import shim_path
from cmdbuf.opencl import optional

log = logging.getLogger("cmdbuf")
shim = ctypes.CDLL(shim_path())
shim.cmdbuf_note.argtypes = [c_void_p, c_size_t, c_size_t, c_size_t, c_void_p]
shim.cmdbuf_notes.argtypes = shim.cmdbuf_forget.argtypes = shim.cmdbuf_attach.argtypes = [c_void_p]
shim.cmdbuf_listen.argtypes = [c_void_p]
shim.cmdbuf_give_event.argtypes = [c_void_p] * 3
shim.cmdbuf_are_of_context.argtypes = [c_void_p, ctypes.c_uint, c_void_p]
shim.cmdbuf_notes.restype = c_void_p
unset_or_failed_user_events = ctypes.c_int.in_dll(shim, "cmdbuf_incomplete_user_events")


class Note(IntEnum):
    """List the kinds of note that the shim keeps on an object, as in shim.h."""

    VALUE = 0
    NO_VALUE = 1
    SVM = 2
    EXEC_INFO = 3
    VENDOR_POINTER = 4  # a vendor's setter, and the pointer that it was given
    UNKNOWN_SETTER = 5
    STAND_IN = 6
    FIRST_EVENT = 7
    WORK_COUNTER = 8  # where the work on a captured queue is counted


def mark(address: int, kind: Note, content: bytes) -> None:
    """Make this the only note on an address, which may have had others in an earlier life."""
    shim.cmdbuf_forget(address)
    if code := shim.cmdbuf_note(address, kind, 0, len(content), content):
        raise Error(code, "the layer has run out of host memory")


def notes(handle: int) -> Iterator[tuple[Note, int, int, int]]:
    """Yield the kind, index, size and address of each thing that was set on a kernel."""
    address = shim.cmdbuf_notes(handle)
    while address:
        following, kind, index, size = array(c_size_t, address, 4)
        yield Note(kind), index, size, address + 4 * ctypes.sizeof(c_size_t)
        address = following


def require(condition: object, code: Code = Code.INVALID_VALUE) -> None:
    """Raise the code for a bad argument, unless the condition holds."""
    if not condition:
        raise Error(code, "an argument is not valid")


def unsupported(why: str) -> Error:
    """Log and return the error for a call that the specification allows, but cmdbuf does not.

    The code alone would leave the caller puzzled.
    """
    log.warning("cmdbuf: %s", why)
    return Error(Code.INVALID_OPERATION, why)


def array(kind: Any, address: int, count: int, code: Code = Code.INVALID_VALUE) -> list[Any]:
    """Read a C array, or raise if just one of its address and its count is zero."""
    require(bool(address) == bool(count), code)
    return list((kind * count).from_address(address)) if count else []


def sizes(address: int, count: int = 3) -> tuple[int, ...]:
    return tuple(array(c_size_t, address, count))


def launch_sizes(dimensions: int, *addresses: int) -> list[tuple[int, ...] | None]:
    """Read a launch's global size, local size or offset from each address; NULL gives None."""
    return [sizes(address, dimensions) if address else None for address in addresses]


def data(address: int, size: int) -> bytes:
    require(address)
    return ctypes.string_at(address, size)


def put(kind: Any, address: int, value: int) -> None:
    if address:
        kind.from_address(address).value = value


def answer(answers: Mapping[int, Any], name: int, room: int, value: int, size: int) -> None:
    """Answer a clGet*Info call, given its last four arguments."""
    require(name in answers)
    reply = bytes(answers[name])
    if value:
        require(room >= len(reply))
        ctypes.memmove(value, reply, len(reply))
    put(c_size_t, size, len(reply))


def packed(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


def properties(address: int, allowed: Mapping[int, int]) -> dict[int, int]:
    """Read a property list, checking each entry in turn, since a bad list may have no end."""
    found: dict[int, int] = {}
    while address and (key := ctypes.c_uint64.from_address(address).value):
        require(key in allowed and key not in found)
        found[key] = ctypes.c_uint64.from_address(address + 8).value
        require(not found[key] & ~int(allowed[key]))
        address += 16
    return found


def echoed(address: int, found: Mapping[int, int]) -> Any:
    """Return a property list as a query gives it back: empty if the program passed NULL."""
    flat = [number for pair in found.items() for number in pair]
    return packed(ctypes.c_uint64, [*flat, 0] if address else [])


def adopt(kind: Any, handle: int | None, code: Code) -> Any:
    """Return a PyOpenCL object for a handle, with a reference of its own."""
    require(handle, code)
    try:
        return kind.from_int_ptr(handle, True)
    except cl.Error:
        raise Error(code, "a handle is not valid") from None


class Kernels(dict[int, cl.Kernel]):
    """Map handles to PyOpenCL kernels, and wrap each only once, since that is slow."""

    def __missing__(self, handle: int) -> cl.Kernel:
        return self.setdefault(handle, adopt(cl.Kernel, handle, Code.INVALID_KERNEL))


def memory(handle: int) -> Any:
    return adopt(cl.MemoryObject, handle, Code.INVALID_MEM_OBJECT)


def svm(address: int, size: int = 1) -> "cl.SVM":
    """Return a PyOpenCL SVM pointer for an address."""
    require(address)
    require(optional.HAS_SVM, Code.INVALID_OPERATION)
    return cl.SVM((ctypes.c_char * size).from_address(address))


def svm_allocation_at(address: int) -> "cl.SVM | None":
    """Return the program's SVM allocation around an address. Only `run --save` keeps them."""
    extent = (c_size_t * 2)()
    return svm(*extent) if shim.cmdbuf_svm_allocation(c_size_t(address), extent) else None
