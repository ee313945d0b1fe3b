"""Read a kernel's invoker: the function that PyOpenCL generates to set a call's arguments."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.opencl.internals import BULK_SETTERS, fields_of, struct_format, unrecognised
from cmdbuf.opencl.presets import handle_of

_WORD = ctypes.sizeof(ctypes.c_void_p)
_offsets: list[int] = []


def invoker_cell(kernel: cl.Kernel) -> "ctypes.py_object[Any]":
    """Return a cell whose `value` is the function behind `kernel.set_args`.

    The cell is valid for as long as the kernel lives. PyOpenCL keeps the function in a C++ field,
    found here by watching where a sample is put.
    """
    if not _offsets:
        twin, sample = cl.Kernel.from_int_ptr(handle_of(kernel)), object()
        twin._set_enqueue_and_set_args(len, sample)
        count = cl.Kernel.__dictoffset__ // _WORD - 3  # less nanobind's header
        words = list((ctypes.c_size_t * max(count, 0)).from_address(fields_of(twin)))
        if words.count(id(sample)) != 1:
            raise unrecognised("the layout of Kernel")
        _offsets.append(words.index(id(sample)) * _WORD)
    cell = ctypes.py_object.from_address(fields_of(kernel) + _offsets[0])
    return vars(kernel).setdefault("_cmdbuf_invoker", cell)


class CallParameter(NamedTuple):
    """Name a parameter of the call, or an attribute of one, such as an array's `base_data`."""

    number: int
    attribute: str = ""


class Source(NamedTuple):
    """Say where a kernel argument comes from. With a struct format, the operands are packed."""

    format: str
    operands: tuple[CallParameter, ...]


class _Probe:
    """Stand for one of a call's parameters, and note which attribute the invoker takes from it."""

    flags = SimpleNamespace(forc=True)

    def __init__(self, operand: CallParameter) -> None:
        self.operand = operand

    def __getattr__(self, name: str) -> "_Probe":
        return _Probe(CallParameter(self.operand.number, name))


def _packed(format: str, *probes: _Probe) -> Source:
    return Source(format, tuple(each.operand for each in probes))


@lru_cache(maxsize=1024)
def sources_of(invoker: FunctionType) -> tuple[Source, ...]:
    """Return the source of each kernel argument, found by running the invoker once on probes."""
    sources = {}

    def note(read: Callable[..., Any], flat: Sequence[Any]) -> None:
        for index, declared, given in read(flat):
            format = struct_format(declared)
            sources[index] = given if isinstance(given, Source) else _packed(format, given)

    kernel = SimpleNamespace(**{name: partial(note, read) for name, read in BULK_SETTERS.items()})
    probes = (_Probe(CallParameter(number)) for number in range(parameter_count(invoker)))
    FunctionType(invoker.__code__, invoker.__globals__ | {"pack": _packed})(kernel, *probes)
    return tuple(sources[index] for index in range(len(sources)))


def parameter_count(invoker: FunctionType) -> int:
    """Return how many arguments a call of the kernel takes."""
    return invoker.__code__.co_argcount - 1
