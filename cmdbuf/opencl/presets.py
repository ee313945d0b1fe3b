"""Note the arguments that are preset on kernels, which OpenCL gives no way to read back.

This goes on from the import of cmdbuf, since a program sets them long before it has a trace. So it
has to cost next to nothing, and keeps no memory alive. A kernel that is only ever called with its
arguments has no notes.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.errors import CaptureError
from cmdbuf.opencl import _divert, _presets
from cmdbuf.opencl.diversion import Native, entry_point
from cmdbuf.opencl.internals import WeakObject, argument_setters

_NOTES, _STAMP, _WEAK = "_cmdbuf_presets", "_cmdbuf_stamp", "_cmdbuf_weak"
_NUMBERS = {bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")}
_KEPT: frozenset[Any] = frozenset({*_NUMBERS, bytes, type(None), cl.LocalMemory, cl.Sampler})
_UNKNOWN = NotImplemented


class _Role(IntEnum):
    SETS_ONE = 0
    SETS_PAIRS = 1
    SETS_TRIPLES = 2
    SETS_ALL = 3
    SETS_OTHER = 4
    # With a kernel's handle, native code or another wrapper may set arguments unseen.
    GIVES_HANDLE = 5
    TAKES_HANDLE = 6


_ROLES = {
    "set_arg": _Role.SETS_ONE,
    "_set_arg_multi": _Role.SETS_PAIRS,
    "_set_arg_buf_multi": _Role.SETS_PAIRS,
    "_set_arg_buf_pack_multi": _Role.SETS_TRIPLES,
    "set_args": _Role.SETS_ALL,
    "from_int_ptr": _Role.TAKES_HANDLE,
}


def presets_of(kernel: cl.Kernel) -> dict[int, Any]:
    """Return the notes of a kernel's arguments by index, which stay up to date from now on.

    A note is the value itself, a WeakObject for memory, a pair of a declared type and a number, or
    NotImplemented. An argument that may have been set unseen has none.
    """
    notes = vars(kernel).setdefault(_NOTES, {}) if _presets.originals else None
    return {} if notes is None else notes


def leaving(kernel: cl.Kernel, constants: dict[int, Any]) -> Callable[..., None]:
    """Return a function that sets these arguments, and those in two flat tuples that it is given.

    Each has indices and values in turn: the first of memory, and the second of bytes. The constants
    are skipped if nothing has been set since the last call, as PyOpenCL is slow to set some.
    """
    own, stamp, is_watched = vars(kernel), object(), bool(_presets.originals)
    set_any, set_bytes = kernel._set_arg_multi, kernel._set_arg_buf_multi
    others, packed = (
        tuple(
            part
            for pair in constants.items()
            if (type(pair[1]) is bytes) == of_bytes
            for part in pair
        )
        for of_bytes in (False, True)
    )

    def leave(memory: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        if own.get(_STAMP) is not stamp:
            memory, scalars = memory + others, scalars + packed
        if memory:
            set_any(memory)
        if scalars:
            set_bytes(scalars)
        if is_watched and own.get(_NOTES, ()) is not None:
            own[_STAMP] = stamp

    return leave


def _record(value: Any, declared: bytes | None = None) -> Any:
    """Return the note for a value that cannot be kept as it is."""
    if isinstance(value, cl.MemoryObjectHolder):
        return vars(value).setdefault(_WEAK, WeakObject(value))
    if isinstance(value, np.ndarray | np.void) and not declared:
        return value.tobytes("A") if not value.dtype.hasobject else _UNKNOWN  # as it is in memory
    return _UNKNOWN


def _begin() -> Native:
    """Start to take notes, and return a getter of a kernel's handle that does not end that."""
    getter = vars(cl.Kernel)["int_ptr"].fget
    with suppress(CaptureError):  # PyOpenCL has been patched, so no argument is known
        roles = {setter: _Role.SETS_OTHER for setter, _ in argument_setters()}
        roles |= {getattr(cl.Kernel, name): role for name, role in _ROLES.items()}
        roles[getter] = _Role.GIVES_HANDLE
        entries = {function: entry_point(function) for function in roles}
        _presets.bind(_NOTES, _STAMP, _WEAK, _KEPT, _record)
        for function, entry in entries.items():
            _presets.originals.setdefault(function, (entry.value, roles[function]))
            entry.value = _presets.trampoline
        return _divert.bypass(getter, _presets.originals[getter][0])
    return getter


handle_of = _begin()
