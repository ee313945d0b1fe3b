"""Show a C library an environment variable for a moment, while a driver's threads are running."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile

_copies: list[object] = []  # never freed, since another thread's getenv may still be within one


@contextmanager
def temporarily_set(name: str, value: str) -> Iterator[None]:
    """Add a variable to the C environment within a block.

    On Linux, putenv may free the array that another thread's getenv is reading, and PoCL's threads
    crash of that. So `environ` is pointed at a copy, and the array itself is left alone.
    """
    if sys.platform != "linux":
        os.putenv(name, value)
        try:
            yield
        finally:
            os.unsetenv(name)
        return
    environ = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ")
    original = environ.value
    old = ctypes.cast(original or 0, ctypes.POINTER(ctypes.c_char_p))
    entries = takewhile(lambda each: each is not None, map(old.__getitem__, count())) if old else ()
    strings = [*entries, f"{name}={value}".encode(), None]
    _copies.append(copy := (ctypes.c_char_p * len(strings))(*strings))
    environ.value = ctypes.addressof(copy)
    try:
        yield
    finally:
        if environ.value == ctypes.addressof(copy):  # or else another thread has added to it
            environ.value = original
