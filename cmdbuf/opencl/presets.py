"""Note the arguments that are preset on kernels, which OpenCL gives no way to read back.

This goes on from the import of cmdbuf, since a program sets them long before it has a trace. So it
has to cost next to nothing, and keeps no memory alive. A kernel that is only ever called with its
arguments has no notes.

The same hooks see each use of a buffer that has a `Lease` as its `_cmdbuf_lease`. They revoke the
lease if the buffer may get to another queue than the lease's, or to native code.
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
from cmdbuf.opencl.internals import (
    WeakObject,
    argument_setters,
    enqueue_functions,
    exposing_functions,
)

_NOTES, _STAMP, _WEAK = "_cmdbuf_presets", "_cmdbuf_stamp", "_cmdbuf_weak"
_LEASE = "_cmdbuf_lease"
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
    ENQUEUES = 7  # on the queue that is its first argument
    EXPOSES = 8  # its buffers, or its kernel's, to uses that are not seen
    EXPOSES_ANY = 9  # the same, but it takes them from any iterable


_ROLES = {
    "set_arg": _Role.SETS_ONE,
    "_set_arg_multi": _Role.SETS_PAIRS,
    "_set_arg_buf_multi": _Role.SETS_PAIRS,
    "_set_arg_buf_pack_multi": _Role.SETS_TRIPLES,
    "set_args": _Role.SETS_ALL,
    "from_int_ptr": _Role.TAKES_HANDLE,
}
_ENQUEUE_ROLES = {"map_buffer": _Role.EXPOSES, "migrate_mem_objects": _Role.EXPOSES_ANY}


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


def note_unseen_launches(kernel: cl.Kernel) -> None:
    """Note that a kernel will be launched by its handle, with whatever arguments it has then."""
    _presets.note_use(kernel, None)
    vars(kernel)[_LEASE] = None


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
    _presets.bind(_NOTES, _STAMP, _WEAK, _KEPT, _record, _LEASE, cl.Buffer, cl.Kernel)
    with suppress(CaptureError):  # PyOpenCL has been patched, so no argument is known
        roles = {setter: _Role.SETS_OTHER for setter, _ in argument_setters()}
        roles |= {getattr(cl.Kernel, name): role for name, role in _ROLES.items()}
        roles[getter] = _Role.GIVES_HANDLE
        _hook(roles)
        return _divert.bypass(getter, _presets.originals[getter][0])
    return getter


def _watch_memory() -> bool:
    """Start to check the uses of leased buffers, and return whether all of them will be seen."""
    with suppress(CaptureError):  # PyOpenCL has been patched
        roles = dict.fromkeys(exposing_functions(), _Role.EXPOSES)
        for name, (function, _) in enqueue_functions().items():
            roles[function] = _ENQUEUE_ROLES.get(name, _Role.ENQUEUES)
        _hook(roles)
        return True
    return False


def _hook(roles: dict[Any, _Role]) -> None:
    """Hook all of these native functions, or raise CaptureError and hook none."""
    entries = {function: entry_point(function) for function in roles}
    for function, entry in entries.items():
        _presets.originals.setdefault(function, (entry.value, roles[function]))
        entry.value = _presets.trampoline


handle_of = _begin()
SEES_ALL_USES = bool(_presets.originals) and _watch_memory()  # or else nothing may be leased
