"""Note the arguments that are set on kernels, which OpenCL gives no way to read back."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.capture.scope import Scope
from cmdbuf.capture.session import own_session
from cmdbuf.opencl import optional
from cmdbuf.opencl.diversion import CMDBUF_OR_PYOPENCL, Diversion, Native, Wrapper, is_called_by
from cmdbuf.opencl.internals import Assignment, WeakObject, argument_setters, kernel_functions
from cmdbuf.opencl.presets import handle_of
from cmdbuf.record.arguments import TRACKED
from cmdbuf.record.temporaries import Temporaries

_UNCHANGING = (
    *(cl.MemoryObjectHolder, np.number, int, float, bytes, type(None)),
    *(cl.LocalMemory, cl.Sampler, optional.SVMPointer, cl.CommandQueue),
)


class Notes(dict[int, Assignment]):
    """Hold the arguments of one cl_kernel, by index. All of its Python wrappers share them."""

    is_exposed = False  # the program has the raw handle, so native code may set arguments
    watches = 0

    def values_set(self) -> list[Any]:
        """Return the arguments' values, with None for memory that has been freed."""
        values = [value for _, _, value in list(self.values())]
        return [value() if type(value) is WeakObject else value for value in values]


_is_permanent = False
_by_handle: weakref.WeakValueDictionary[int, Notes] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_trackers: dict[object, int] = {}  # the thread of each open block
_noted: list[cl.Kernel] = []  # those whose notes are wiped when the last block ends


def track_arguments() -> None:
    """Note the kernel arguments that are set from now on, also outside any capture."""
    global _is_permanent
    _setters.hold(track_arguments)
    _is_permanent = True


class Tracking(Scope[None]):
    """Note the arguments that any thread sets, until the last such block ends."""

    def __init__(self) -> None:
        self._key = object()  # not the block itself, which must be free to die

    def begin(self) -> None:
        _setters.hold(self._key)
        _trackers[self._key] = threading.get_ident()

    def end(self) -> None:
        with _lock:
            _trackers.pop(self._key, None)
            _forget_unless_tracked()
        _setters.release(self._key)

    abandon = end


class ArgumentWatch:
    """Keep one kernel's notes up to date while this lives, so that a new argument is seen."""

    def __init__(self, kernel: cl.Kernel) -> None:
        _setters.hold(key := object())
        notes_of(kernel).watches += 1
        weakref.finalize(self, _end_watch, kernel, key).atexit = False


def _end_watch(kernel: cl.Kernel, key: object) -> None:
    with _lock:
        notes_of(kernel).watches -= 1
        _noted.append(kernel)
        _forget_unless_tracked()
    _setters.release(key)


def _forget_unless_tracked() -> None:
    while _noted and not _trackers:
        if not _is_permanent and not getattr(vars(_noted[-1]).get(TRACKED), "watches", 0):
            vars(_noted[-1]).get(TRACKED, {}).clear()
            vars(_noted[-1]).pop(TRACKED, None)
        _noted.pop()  # last, so that Ctrl-C leaves no stale notes behind


def is_capturing() -> bool:
    """Return whether this thread is capturing, or is between two steps of a capture."""
    return threading.get_ident() in _trackers.values()


def notes_of(kernel: cl.Kernel) -> Notes:
    """Return the arguments that are known to be set on a kernel."""
    notes: Notes | None = vars(kernel).get(TRACKED)
    if notes is not None:
        return notes
    with _lock:
        if not _trackers and not _is_permanent:
            return _by_handle.get(handle_of(kernel), Notes())
        if TRACKED not in vars(kernel):
            _noted.extend(() if _is_permanent else [kernel])
            vars(kernel)[TRACKED] = _by_handle.setdefault(handle_of(kernel), Notes())
        return vars(kernel)[TRACKED]


def let_go_of_temporaries(kernel: cl.Kernel, temporaries: Temporaries) -> None:
    """Make a launched kernel's notes refer to temporaries weakly, so that they can be freed."""
    notes = {} if _is_permanent else notes_of(kernel)
    for index, declared, value in list(notes.values()):
        if temporary := temporaries.find(value):
            notes[index] = index, declared, temporary.owner


def _noting(read: Callable[..., Iterable[Assignment]], original: Native) -> Native:
    def setter(kernel: cl.Kernel, *args: Any, **keywords: Any) -> None:
        notes = notes_of(kernel)
        try:
            original(kernel, *args, **keywords)
            _note(kernel, notes, read(*args, **keywords))
        except BaseException:
            notes.clear()  # there is no telling how many were set, or noted
            raise

    return setter


def _note(kernel: cl.Kernel, notes: dict[int, Assignment], made: Iterable[Assignment]) -> None:
    for assignment in made:
        index, declared, value = notes[assignment[0]] = assignment
        if not isinstance(value, _UNCHANGING):
            notes[index] = index, declared, _snapshot(value, declared)
            if session := own_session():
                session.live.note_value(value, f"argument {index} of {kernel.function_name}")


def _snapshot(value: Any, declared: bytes | None) -> Any:
    try:
        return np.array(value)[()] if declared else bytes(memoryview(value))
    except TypeError:  # a kind that recording will refuse by name
        return value


def _cloning(original: Native) -> Native:
    def clone(kernel: cl.Kernel) -> cl.Kernel:
        copy = original(kernel)
        notes_of(copy).update(notes_of(kernel))
        return copy

    return clone


def _exposing(original: Native) -> Native:
    def handle(kernel: cl.Kernel) -> int:
        if not is_called_by(CMDBUF_OR_PYOPENCL):
            notes_of(kernel).is_exposed = True
        return original(kernel)

    return handle


def _wrappers() -> Iterator[tuple[Any, Wrapper]]:
    for function, read in argument_setters():
        yield function, partial(_noting, read)
    for role, function in kernel_functions():
        yield function, _cloning if role == "clone" else _exposing


_setters = Diversion(_wrappers)
