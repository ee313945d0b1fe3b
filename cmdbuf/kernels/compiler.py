"""This module wraps libclang, with the few calls that its Python binding leaves out."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import clang
from clang import cindex

from cmdbuf.kernels import Unproved
from cmdbuf.kernels.environment import temporarily_set

HEADER = Path(clang.__file__).parent / "native/resource/include/opencl-c-base.h"
MAIN = "/<program>/main.cl"  # in a folder that holds no header
_FLAGS = ["-x", "cl", "-nostdinc", "-cl-no-stdinc", "-ferror-limit=0", "-Wno-everything"]
_INTEGER, _FLOAT = 1, 2  # CXEval_Int and CXEval_Float
_NO_HANDLERS = "LIBCLANG_DISABLE_CRASH_RECOVERY"

Result = TypeVar("Result")
_lock = threading.Lock()
_library = cindex.conf.lib
_library.clang_Cursor_Evaluate.restype = ctypes.c_void_p
_library.clang_EvalResult_getAsLongLong.restype = ctypes.c_longlong
_library.clang_EvalResult_getAsDouble.restype = ctypes.c_double


def isolated(read: Callable[[], Result]) -> Result:
    """Call a function that uses libclang on a new thread, and return its result.

    libclang calls back into Python, where a RecursionError or a Ctrl-C would be lost, and a part of
    the tree with it. A new thread has neither. An executor would refuse once the main thread ends.
    """
    outcome = Future[Result]()

    def run() -> None:
        try:
            with _lock:
                outcome.set_result(read())
        except BaseException as error:
            outcome.set_exception(error)

    if sys.is_finalizing():
        raise Unproved("Python is shutting down")
    try:
        threading.Thread(target=run, name="cmdbuf reader").start()
    except RuntimeError as error:
        raise Unproved(f"it cannot be read: {error}") from None
    return outcome.result()


def parse(text: str, flags: Sequence[str], files: Mapping[str, str] = {}) -> Any:
    """Parse OpenCL C into a translation unit. `files` stand in for their namesakes on disk."""
    return cindex.TranslationUnit.from_source(
        MAIN, [*_FLAGS, *flags], [(MAIN, text), *files.items()], index=_index()
    )


@cache
def _index() -> Any:
    """Create the index that all parses share, without libclang's signal handlers.

    They would replace the program's, and the one by which PoCL survives a division by zero. To put
    those back afterwards would be too late for a kernel that is running meanwhile.
    """
    if _NO_HANDLERS in os.environ:
        return cindex.Index.create()
    with temporarily_set(_NO_HANDLERS, "1"):
        return cindex.Index.create()


def errors(unit: Any) -> list[Any]:
    return [each for each in unit.diagnostics if each.severity >= cindex.Diagnostic.Error]


def offset(location: Any) -> int:
    """Return the offset in the text at which a location is written.

    The binding would put a macro's argument at the macro's name.
    """
    answer = ctypes.c_uint()
    _library.clang_getFileLocation(location, None, None, None, ctypes.byref(answer))
    return answer.value


def span(cursor: Any) -> slice:
    return slice(offset(cursor.extent.start), offset(cursor.extent.end))


def integer_value(cursor: Any) -> int | None:
    """Return an expression's value if it is a constant integer, or else None."""
    value = number_value(cursor)
    return value if isinstance(value, int) else None


def number_value(cursor: Any) -> float | None:
    """Return an expression's value if it is a constant integer or float, or else None."""
    if not (result := ctypes.c_void_p(_library.clang_Cursor_Evaluate(cursor))):
        return None
    getter = {
        _INTEGER: _library.clang_EvalResult_getAsLongLong,
        _FLOAT: _library.clang_EvalResult_getAsDouble,
    }.get(_library.clang_EvalResult_getKind(result))
    value = getter(result) if getter else None
    _library.clang_EvalResult_dispose(result)
    return value
