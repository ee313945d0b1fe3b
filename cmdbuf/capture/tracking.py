"""Noting the arguments that are set on kernels, which OpenCL gives no way to read back."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.capture.diversion import Diversion, Native, Wrapper
from cmdbuf.errors import Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.internals import Setting, argument_setters
from cmdbuf.opencl.memory import Memory, Operand, SharedMemory
from cmdbuf.preset import TRACKED

_UNCHANGING = (
    *(cl.MemoryObjectHolder, np.number, int, float, bytes, type(None)),
    *(cl.LocalMemory, cl.Sampler, optional.SVMPointer, cl.CommandQueue),
)
_is_permanent = False
# By capturing thread: its device, and the kernels whose notes it must wipe.
_watchers: dict[int, tuple[Device, dict[int, cl.Kernel]]] = {}


def track_arguments() -> None:
    """From now on, see the kernel arguments that are set outside any capture."""
    global _is_permanent
    if not _is_permanent:
        _setters.__enter__()
        _is_permanent = True


@contextmanager
def tracking(device: Device) -> Iterator[None]:
    """Track what this thread sets, until the outermost such block ends."""
    thread = threading.get_ident()
    if thread in _watchers:
        yield
        return
    with _setters:
        _watchers[thread] = device, {}
        try:
            yield
        finally:
            for kernel in _watchers.pop(thread)[1].values():
                notes = vars(kernel).pop(TRACKED, {})
                if _is_permanent:
                    vars(kernel)[TRACKED] = dict(_without_holds(notes.values()))


def _without_holds(notes: Iterable[Setting]) -> Iterator[tuple[int, Setting]]:
    """A hold would put off the program's release() for as long as the kernel lives."""
    for index, declared, value in notes:
        yield index, (index, declared, value.owner if isinstance(value, Operand) else value)


def _note(kernel: cl.Kernel, settings: Iterable[Setting]) -> None:
    watcher = _watchers.get(threading.get_ident()) if _watchers else None
    if watcher is None and not _is_permanent:
        vars(kernel).pop(TRACKED, None)  # set by a thread that we leave alone
        return
    notes = vars(kernel).setdefault(TRACKED, {})
    for setting in settings:
        index, declared, value = setting
        if not isinstance(value, _UNCHANGING):
            setting = index, declared, np.array(value)[()] if declared else bytes(memoryview(value))
        elif watcher is not None:
            setting = index, declared, _as_operand(value, watcher[0])
        notes[index] = setting
    if watcher is not None:
        watcher[1][id(kernel)] = kernel


def _as_operand(value: Any, device: Device) -> Any:
    """A capture tells temporaries by their reference count, which a note must not raise."""
    with suppress(Error):  # released: that is refused if a launch uses it
        if isinstance(value, cl.MemoryObjectHolder):
            return Memory.hold(value, device)
        if isinstance(value, optional.SVMPointer):
            return SharedMemory.hold(value, device)
    return value


def _noting(read: Callable[..., Iterable[Setting]], original: Native) -> Native:
    def setter(kernel: cl.Kernel, *args: Any, **keywords: Any) -> None:
        try:
            original(kernel, *args, **keywords)
        except BaseException:
            vars(kernel).pop(TRACKED, None)  # there is no telling how many were set
            raise
        _note(kernel, read(*args, **keywords))

    return setter


def _wrappers() -> Iterator[tuple[Any, Wrapper]]:
    for function, read in argument_setters():
        yield function, partial(_noting, read)


_setters = Diversion(_wrappers)
