"""Reach what cmdbuf needs from PyOpenCL that PyOpenCL does not make public."""

import ctypes
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyopencl as cl
from pyopencl import _cl, elementwise, tools

from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.living import living


def loader_path() -> str:
    """Return the path of a library in which the cl* symbols are those that PyOpenCL calls."""
    if sys.platform != "win32":
        return str(_cl.__file__)  # a lookup goes on to the libraries that this one is linked to
    bundled = Path(_cl.__file__).parents[1].glob("pyopencl.libs/opencl*.dll")
    return str(next(bundled, "OpenCL.dll"))


# An argument as PyOpenCL sets it: its index, the struct code of its declared type, its value.
Assignment = tuple[int, bytes | None, Any]


def struct_format(declared: bytes | None) -> str:
    """Return the struct format that packs a value of a declared type, or "" if there is none."""
    return (declared or b"").decode().replace("c", "b")  # a char is given as a number


def unrecognised(what: str, kind: type[Error] = Error) -> Error:
    """Return the error for a PyOpenCL whose internals are not as cmdbuf expects."""
    return kind(
        Code.INVALID_OPERATION,
        f"cmdbuf does not recognise {what} in PyOpenCL {cl.VERSION_TEXT}. "
        "Install a PyOpenCL that this cmdbuf supports, or a newer cmdbuf",
    )


def unmarked(source: str) -> str:
    """Return source without the random name that PyOpenCL adds when its cache lacks a program."""
    return re.sub(r"\n\n__constant int pyopencl_defeat_cache_\w+ = 0;\s*\Z", "", source)


def remembered_source(kernel: cl.Kernel) -> str:
    """Return the source that PyOpenCL keeps, even for a program built from a cached binary."""
    try:
        source = kernel._source
    except (TypeError, AttributeError):  # it was never set
        source = None
    return source.decode(errors="replace") if isinstance(source, bytes) else source or ""


def is_array_kernel(kernel: cl.Kernel) -> bool:
    """Return whether PyOpenCL made this kernel for its arrays, and keeps it."""
    getters = (getattr(each, "__wrapped__", None) for each in list(vars(elementwise).values()))
    caches = (getattr(each, "_pyopencl_first_arg_dep_memoize_dic", {}) for each in getters)
    context = kernel.context
    return any(e is kernel for c in caches if c for e in list(c.get(context, {}).values()))


def full_options(context: cl.Context, given: Any = None) -> str:
    """Return the given build options, with those that PyOpenCL adds to every build."""
    return cl.Program._process_build_options(context, given)[0].decode()


def maker_of(source: str) -> Any:
    """Return the ElementwiseKernel or random generator that keeps this very source, if any."""
    from pyopencl import clrandom

    makers = elementwise.ElementwiseKernel, clrandom.PhiloxGenerator, clrandom.ThreefryGenerator
    for maker in living(makers.__contains__):
        for name in "_memoize_dic_get_kernel", "_memoize_dic_get_gen_kernel":
            if any(
                remembered_source(kept[0]) is source for kept in vars(maker).get(name, {}).values()
            ):
                return maker
    return None


# enqueue_copy knows no 1-D image, and no array of those.
copy_image_to_buffer, write_image = _cl._enqueue_copy_image_to_buffer, _cl._enqueue_write_image
read_image = _cl._enqueue_read_image


def bound_queue(allocation: Any) -> cl.CommandQueue | None:
    """Return the queue on which an SVM allocation is freed."""
    queue: cl.CommandQueue | None = allocation._queue
    return queue


def _untyped(flat: Sequence[Any]) -> Iterable[Assignment]:
    return zip(flat[::2], repeat(None), flat[1::2])


def _typed(flat: Sequence[Any]) -> Iterable[Assignment]:
    return zip(flat[::3], flat[1::3], flat[2::3], strict=True)


# The Kernel methods behind set_args() and kernel(...), with a reader for the tuple each takes.
BULK_SETTERS: dict[str, Callable[[Sequence[Any]], Iterable[Assignment]]] = {
    "_set_arg_multi": _untyped,
    "_set_arg_buf_multi": _untyped,
    "_set_arg_buf_pack_multi": _typed,
}
_interception = threading.RLock()


def argument_setters() -> Iterator[tuple[Any, Callable[..., Iterable[Assignment]]]]:
    """Yield each native function that sets kernel arguments, with a reader for its own."""

    def single(arg_index: int, arg: Any = None) -> Iterable[Assignment]:
        return ((arg_index, None, arg),)

    singles = ("set_arg", "_set_arg_null", "_set_arg_buf", "_set_arg_svm")
    readers: dict[str, Any] = {**BULK_SETTERS, **dict.fromkeys(singles, single)}
    if {name for name in vars(cl.Kernel) if name.startswith("_set_arg")} - readers.keys():
        raise unrecognised("how kernel arguments are set", CaptureError)
    for name, reader in readers.items():
        if _is_expected(name):
            yield _native(f"Kernel.{name}"), reader


def enqueue_functions() -> dict[str, tuple[Any, list[str]]]:
    """Return each native enqueue function and its parameters' names, by what follows `enqueue_`."""
    return {
        match[1]: (function, re.findall(r"[(,] ?(\w+): ", str(function.__doc__).split("\n")[0]))
        for name, function in vars(_cl).items()
        if (match := re.fullmatch(r"_?enqueue_(\w+)", name))
    }


def observed_functions() -> Iterator[tuple[str, Any]]:
    """Yield the other native functions that bear on a capture, each after its role."""
    roles = {
        "wait": [
            *("wait_for_events", "Event.wait", "Event.get_info", "Event.get_profiling_info"),
            *("CommandQueue.finish", *_methods_that_order()),
        ],
        "callback": ["Event.set_callback"],
        "handle": ["CommandQueue.int_ptr.fget"],
        "allocate": [
            "AllocatorBase.__call__",
            "MemoryPool.allocate",
            "MemoryPool.__call__",
            "SVMAllocator.__call__",
            "SVMPool.__call__",
        ],
        "expose": [
            *("Buffer.get_sub_region", "Buffer.__getitem__"),
            *("ImageDescriptor.buffer.fset", "SVMPointer.svm_ptr.fget", "SVMPointer.buf.fget"),
        ],
        "expose raw": ["MemoryObjectHolder.int_ptr.fget"],
        "adopt": ["MemoryObject.from_int_ptr"],
        "construct": ["Buffer.__init__", "Image._custom_init", "SVMAllocation.__init__"],
    }
    for role, paths in roles.items():
        yield from ((role, _native(path)) for path in paths if _is_expected(path))


def exposing_functions() -> Iterator[Any]:
    """Yield the native functions that release a buffer, or give another way to reach it."""
    yield from (each for role, each in observed_functions() if role.startswith("expose"))
    yield from (each for role, each in kernel_functions() if role == "clone")
    yield _native("MemoryObject.release")


def _methods_that_order() -> Iterator[str]:
    """Yield the methods, such as MemoryMap.release, that enqueue or wait under another name."""
    for kind in (each for each in vars(_cl).values() if isinstance(each, type)):
        for name, method in vars(kind).items():
            if type(method).__name__ == "nb_method" and (
                "wait_for:" in str(method.__doc__)
                or ("SVM" in kind.__name__ and name in ("bind_to_queue", "unbind_from_queue"))
            ):
                yield f"{kind.__name__}.{name}"


def kernel_functions() -> Iterator[tuple[str, Any]]:
    """Yield the native functions by which a kernel can get arguments without its setters."""
    yield "handle", _native("Kernel.int_ptr.fget")
    if type(clone := vars(cl.Kernel).get("clone")).__name__ == "nb_method":
        yield "clone", clone


def svm_fill_ignores_count(queue: cl.CommandQueue) -> bool:
    """Return whether enqueue_svm_memfill fills all of the memory, whatever `byte_count` says."""
    sample = cl.SVMAllocation(queue.context, 2, 0, cl.svm_mem_flags.READ_WRITE)
    cl.enqueue_svm_memfill(queue, sample, b"\0")
    cl.enqueue_svm_memfill(queue, sample, b"\1", byte_count=1)
    cl.enqueue_copy(queue, optional.SVM(contents := bytearray(2)), sample)
    return bool(contents[1])


def _is_expected(name: str) -> bool:
    return optional.HAS_SVM or "svm" not in name.lower()


def _native(path: str) -> Any:
    try:
        return attrgetter(path)(_cl)
    except AttributeError:
        raise unrecognised(f"what has replaced {path}", CaptureError) from None


def assignments_for(kernel: cl.Kernel, args: Sequence[Any]) -> list[Assignment]:
    """Return what `kernel.set_args(*args)` would set, in its declared types, without setting it.

    Only the kernel's generated invoker knows the declared types, so it runs, with the setters that
    it calls shadowed on this one kernel.
    """
    assignments: list[Assignment] = []
    recording_thread = threading.get_ident()

    def intercept(name: str, flat: Sequence[Any]) -> None:
        if threading.get_ident() == recording_thread:
            assignments.extend(BULK_SETTERS[name](flat))
        else:
            getattr(cl.Kernel, name)(kernel, flat)

    shadows = vars(kernel)
    with _interception:
        try:
            for name in BULK_SETTERS:
                shadows[name] = partial(intercept, name)
            kernel.set_args(*args)
        finally:
            for name in BULK_SETTERS:
                shadows.pop(name, None)
    if not assignments:
        raise unrecognised("how kernel arguments are set")
    return assignments


def program_builders() -> list[Any]:
    """Return the native functions that build a program."""
    return [_native("_Program._build"), _native("_Program.compile")]


class _Mark:
    """Stand in an object's dict, and so die with the object."""


class WeakObject:
    """Refer weakly to one of PyOpenCL's objects, which have a dict but take no weak references."""

    def __init__(self, target: Any) -> None:
        self._pointer = ctypes.py_object(None)
        ctypes.c_size_t.from_buffer(self._pointer).value = id(target)  # counts no reference
        # The callback runs no Python, so no other thread sees the address of a dying object.
        overwrite = partial(setattr, self._pointer, "value")
        self._mark = weakref.ref(vars(target).setdefault("_cmdbuf_mark", _Mark()), overwrite)

    def __call__(self) -> Any:
        target = self._pointer.value
        return None if target is self._mark else target


_WORD = ctypes.sizeof(ctypes.c_void_p)
_SAMPLES: dict[type, Callable[[cl.CommandQueue], Any]] = {
    cl.MemoryObject: lambda queue: cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4),
    tools.PooledBuffer: lambda queue: tools.MemoryPool(tools.ImmediateAllocator(queue))(4),
    optional.PooledSVM: lambda queue: tools.SVMPool(tools.SVMAllocator(queue.context))(4),
}
_flag_offsets: dict[type, int] = {}


def is_released(owner: Any, queue: cl.CommandQueue) -> bool:
    """Return whether `owner.release()` has been called.

    A released object still reports its old handle, which the driver may have freed. The one trace
    is a C++ flag, found here by watching which byte changes when a sample is released.
    """
    if isinstance(owner, optional.SVMAllocation):
        return not owner.svm_ptr
    family = next((family for family in _SAMPLES if isinstance(owner, family)), None)
    if family is None:
        return False
    if family not in _flag_offsets:
        sample = _SAMPLES[family](queue)
        fields, size = fields_of(sample), family.__dictoffset__ - 3 * _WORD
        before = ctypes.string_at(fields, size)
        sample.release()
        after = ctypes.string_at(fields, size)
        cleared = [at for at in range(0, size, _WORD) if (before[at], after[at]) == (1, 0)]
        if len(cleared) != 1:
            raise unrecognised(f"the layout of {family.__name__}")
        _flag_offsets[family] = cleared[0]
    return not ctypes.c_bool.from_address(fields_of(owner) + _flag_offsets[family]).value


def fields_of(instance: Any) -> int:
    """Return the address of the C++ object in a nanobind instance, inline or behind a pointer."""
    header = id(instance) + object.__basicsize__
    slot = id(instance) + ctypes.c_int32.from_address(header).value
    is_inline = ctypes.c_uint32.from_address(header + 4).value & 0b100
    return slot if is_inline else ctypes.c_size_t.from_address(slot).value
