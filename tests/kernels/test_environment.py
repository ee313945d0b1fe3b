"""libclang is given its variable without a change to the array that drivers' threads read."""

import ctypes
import os
import sys

import pytest

from cmdbuf.kernels import compiler
from cmdbuf.kernels.environment import temporarily_set

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only glibc's putenv has the race")


def test_c_sees_the_variable_only_within_the_block():
    libc = ctypes.CDLL(None)
    libc.getenv.restype, environ = ctypes.c_char_p, ctypes.c_void_p.in_dll(libc, "environ")
    before, path = environ.value, libc.getenv(b"PATH")
    with temporarily_set("CMDBUF_TEST", "7"):
        assert (libc.getenv(b"CMDBUF_TEST"), libc.getenv(b"PATH")) == (b"7", path)
    assert libc.getenv(b"CMDBUF_TEST") is None and environ.value == before


def test_making_an_index_calls_no_putenv(monkeypatch):
    for name in "putenv", "unsetenv":
        monkeypatch.setattr(os, name, lambda *_: pytest.fail("the environment was changed"))
    index = compiler._index.__wrapped__()
    monkeypatch.undo()
    assert index.obj
