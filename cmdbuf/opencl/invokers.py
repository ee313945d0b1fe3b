"""A kernel's invoker: the function that PyOpenCL generates to turn a call into its arguments."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.opencl.internals import BULK_SETTERS, fields_of, struct_format, unrecognised

_WORD = ctypes.sizeof(ctypes.c_void_p)
_offsets: list[int] = []


def invoker_cell(kernel: cl.Kernel) -> "ctypes.py_object[Any]":
    """Its `value` is the function behind `kernel.set_args`, for as long as the kernel lives.

    PyOpenCL keeps that in a C++ field, found here by watching where a sample is put.
    """
    if not _offsets:
        twin, sample = cl.Kernel.from_int_ptr(kernel.int_ptr), object()
        twin._set_enqueue_and_set_args(len, sample)
        count = cl.Kernel.__dictoffset__ // _WORD - 3  # less nanobind's header
        words = list((ctypes.c_size_t * max(count, 0)).from_address(fields_of(twin)))
        if words.count(id(sample)) != 1:
            raise unrecognised("the layout of Kernel")
        _offsets.append(words.index(id(sample)) * _WORD)
    cell = ctypes.py_object.from_address(fields_of(kernel) + _offsets[0])
    return vars(kernel).setdefault("_cmdbuf_invoker", cell)


class Operand(NamedTuple):
    """A parameter of the call, or an attribute of one, such as an array's `base_data`."""

    number: int
    attribute: str = ""


class Source(NamedTuple):
    """Where an argument comes from. With a struct format, the operands are packed."""

    format: str
    operands: tuple[Operand, ...]


class _Probe:
    flags = SimpleNamespace(forc=True)

    def __init__(self, operand: Operand) -> None:
        self.operand = operand

    def __getattr__(self, name: str) -> "_Probe":
        return _Probe(Operand(self.operand.number, name))


def _packed(format: str, *probes: _Probe) -> Source:
    return Source(format, tuple(each.operand for each in probes))


@lru_cache(maxsize=1024)
def sources_of(invoker: FunctionType) -> tuple[Source, ...]:
    """For each argument of the kernel. The invoker runs once, on stand-ins."""
    sources = {}

    def note(read: Callable[..., Any], flat: Sequence[Any]) -> None:
        for index, declared, given in read(flat):
            format = struct_format(declared)
            sources[index] = given if isinstance(given, Source) else _packed(format, given)

    kernel = SimpleNamespace(**{name: partial(note, read) for name, read in BULK_SETTERS.items()})
    probes = (_Probe(Operand(number)) for number in range(parameter_count(invoker)))
    FunctionType(invoker.__code__, invoker.__globals__ | {"pack": _packed})(kernel, *probes)
    return tuple(sources[index] for index in range(len(sources)))


def parameter_count(invoker: FunctionType) -> int:
    return invoker.__code__.co_argcount - 1


def bulk_setter(kernel: cl.Kernel, is_bytes: bool) -> Callable[[tuple[Any, ...]], None]:
    """It takes an index and a value for each argument, in one flat tuple."""
    return kernel._set_arg_buf_multi if is_bytes else kernel._set_arg_multi
