"""Noting the arguments that are set on kernels, which OpenCL gives no way to read back."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.frontends.capture.diversion import Diversion, Native, Wrapper
from cmdbuf.opencl import optional
from cmdbuf.opencl.internals import Assignment, argument_setters
from cmdbuf.record.arguments import TRACKED
from cmdbuf.record.temporaries import Temporaries

_UNCHANGING = (
    *(cl.MemoryObjectHolder, np.number, int, float, bytes, type(None)),
    *(cl.LocalMemory, cl.Sampler, optional.SVMPointer, cl.CommandQueue),
)
_is_permanent = False
# By capturing thread: the kernels whose notes it must wipe.
_noted: dict[int, dict[int, cl.Kernel]] = {}


def track_arguments() -> None:
    """From now on, see the kernel arguments that are set outside any capture."""
    global _is_permanent
    if not _is_permanent:
        _setters.__enter__()
        _is_permanent = True


@contextmanager
def tracking() -> Iterator[None]:
    """Track what this thread sets, until the outermost such block ends."""
    thread = threading.get_ident()
    if thread in _noted:
        yield
        return
    with _setters:
        _noted[thread] = {}
        try:
            yield
        finally:
            for kernel in _noted.pop(thread).values():
                if not _is_permanent:
                    vars(kernel).pop(TRACKED, None)


def let_go_of_temporaries(kernel: cl.Kernel, temporaries: Temporaries) -> None:
    """After its launch, so that a note does not keep a temporary for longer than the program."""
    notes = {} if _is_permanent else vars(kernel).get(TRACKED, {})
    for index, declared, value in notes.values():
        if temporary := temporaries.find(value):
            notes[index] = index, declared, temporary.owner


def _note(kernel: cl.Kernel, assignments: Iterable[Assignment]) -> None:
    noted = _noted.get(threading.get_ident()) if _noted else None
    if noted is not None:
        noted[id(kernel)] = kernel
    elif not _is_permanent:
        vars(kernel).pop(TRACKED, None)  # set by a thread that we leave alone
        return
    notes = vars(kernel).setdefault(TRACKED, {})
    for assignment in assignments:
        index, declared, value = assignment
        if not isinstance(value, _UNCHANGING):
            snapshot = np.array(value)[()] if declared else bytes(memoryview(value))
            assignment = index, declared, snapshot
        notes[index] = assignment


def _noting(read: Callable[..., Iterable[Assignment]], original: Native) -> Native:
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
