"""Call OpenCL directly, for what PyOpenCL lacks or does too slowly."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any

from cmdbuf.errors import Error
from cmdbuf.opencl.internals import loader_path

_loader = ctypes.CDLL(loader_path())


def address_of(name: str) -> int:
    """Return the address of an OpenCL function, or 0 if the loader is too old to have it."""
    return ctypes.cast(getattr(_loader, name, 0), c_void_p).value or 0


def _declare(name: str, result: type, *parameters: type) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(result, *parameters)(address_of(name))


_QUERY = (c_uint, c_size_t, c_void_p, c_void_p)
get_mem_info = _declare("clGetMemObjectInfo", c_int, c_void_p, *_QUERY)
get_argument_info = _declare("clGetKernelArgInfo", c_int, c_void_p, c_uint, *_QUERY)
get_work_group_info = _declare("clGetKernelWorkGroupInfo", c_int, c_void_p, c_void_p, *_QUERY)
set_kernel_argument = _declare("clSetKernelArg", c_int, c_void_p, c_uint, c_size_t, c_void_p)
set_exec_info = _declare("clSetKernelExecInfo", c_int, c_void_p, c_uint, c_size_t, c_void_p)
enqueue_marker = _declare("clEnqueueMarkerWithWaitList", c_int, c_void_p, c_uint, *[c_void_p] * 2)
_create_kernel = _declare("clCreateKernel", c_void_p, c_void_p, c_char_p, c_void_p)
_clone_kernel = _declare("clCloneKernel", c_void_p, c_void_p, c_void_p)
_release_kernel = _declare("clReleaseKernel", c_int, c_void_p)
_retain_memory = _declare("clRetainMemObject", c_int, c_void_p)
_release_memory = _declare("clReleaseMemObject", c_int, c_void_p)
_launch = _declare(
    "clEnqueueNDRangeKernel",
    c_int,
    *[c_void_p] * 2,
    c_uint,
    *[c_void_p] * 3,
    c_uint,
    *[c_void_p] * 2,
)


def is_pocl(device: Any) -> bool:
    return bool(device.platform.name == "Portable Computing Language")


class _Number(ctypes.Union):
    _fields_ = ("narrow", ctypes.c_uint32), ("wide", ctypes.c_uint64)


def _refusal(code: int, subject: Sequence[int]) -> Error:
    return Error(code, f"the driver refused query {subject[-1]:#x}")


def query(function: Callable[..., int], *subject: int) -> bytes:
    """Return the answer of a clGet*Info function, as bytes."""
    size = c_size_t()
    code = function(*subject, 0, None, ctypes.byref(size))
    answer = ctypes.create_string_buffer(size.value)
    if code := code or function(*subject, size, answer, None):
        raise _refusal(code, subject)
    return answer.raw


def query_number(function: Callable[..., int], *subject: int) -> int:
    """Return the answer of a clGet*Info function, as a number.

    This makes one call where `query` makes two, since jit asks about each buffer that is new to it.
    """
    answer, size = _Number(), c_size_t()
    if code := function(*subject, 8, ctypes.byref(answer), ctypes.byref(size)):
        raise _refusal(code, subject)
    return answer.narrow if size.value == 4 else answer.wide


def query_text(function: Callable[..., int], *subject: int) -> str:
    """Return the answer of a clGet*Info function, as text."""
    return query(function, *subject).rstrip(b"\0").decode(errors="replace")


class Finalized:
    """Let each instance set its own `__del__`, to a callable that runs no Python code.

    Ctrl-C is raised in whatever Python code runs next, and within a destructor it would be lost.
    """

    __slots__ = ("__del__",)
    __del__: Callable[[], object]


class RetainedMemory(Finalized):
    """Keep a reference to a cl_mem for as long as this object lives."""

    __slots__ = ()

    def __init__(self, handle: int) -> None:
        _retain_memory(handle)
        self.__del__ = partial(_release_memory, handle)


class PrivateKernel(Finalized):
    """Own a cl_kernel that the program never sees.

    One takes microseconds to make, where a pyopencl.Kernel takes a millisecond.
    """

    __slots__ = ("handle", "kept_alive")

    def __init__(self, make: Callable[..., int], *origin: Any) -> None:
        self.kept_alive: object = None  # its arguments, since a cl_kernel does not retain them
        code = c_int()
        self.handle = make(*origin, ctypes.byref(code))
        if code.value:
            raise Error(code.value, "the driver could not make a private copy of a kernel")
        self.__del__ = partial(_release_kernel, self.handle)

    @classmethod
    def create(cls, program: int, name: str) -> "PrivateKernel":
        return cls(_create_kernel, program, name.encode())

    @classmethod
    def clone(cls, kernel: int) -> "PrivateKernel":
        return cls(_clone_kernel, kernel)

    def for_table(self) -> "PrivateKernel":
        """Return the kernel that a table launches, where this one carries the arguments."""
        return self.clone(self.handle)

    def launch(self, queue: Any, size: Sequence[int], group: Sequence[int]) -> int:
        """Launch the kernel, wait for it, and return the driver's code."""
        sizes = [(c_size_t * len(size))(*each) for each in (size, group)]
        code = _launch(queue.int_ptr, self.handle, len(size), None, *sizes, 0, None, None)
        queue.finish()
        return code


class BorrowedKernel(PrivateKernel):
    """Stand for the program's own kernel, which is launched with the arguments that it has then."""

    __slots__ = ()

    def __init__(self, kernel: object, handle: int) -> None:
        self.kept_alive, self.handle, self.__del__ = kernel, handle, tuple

    def for_table(self) -> PrivateKernel:
        return self
