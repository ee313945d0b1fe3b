"""The calls that the tracer is within, and the rules that hold for the innermost."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple

from cmdbuf.jit.runtime.tracebacks import CaughtErrors


class Rules(NamedTuple):
    """Every way in which PyOpenCL's own Python is traced otherwise than the program's."""

    # Its globals, and the parts of its constants, need no guards: patches.py checks them at once.
    trusts_constants: bool
    # The program can tell its lines, its variables, its kernels, and when it drops an object.
    is_observable: bool
    # It only passes an array's events on, so one AllEvents stands for them.
    passes_events_on: bool
    # Its lists and generators are short and keep their lengths, so they are always unrolled.
    has_short_lists: bool


PROGRAM = Rules(False, True, False, False)
PYOPENCL = Rules(True, False, True, True)


class CallStack:
    """The one owner of the rules in force, and of what is known about exceptions."""

    def __init__(self) -> None:
        self.codes: list[CodeType] = []  # of the functions that are being inlined
        self.try_depth = 0  # of blocks that have handlers
        self.errors = CaughtErrors()
        self._rules = PROGRAM

    @property
    def rules(self) -> Rules:
        return self._rules

    @contextmanager
    def under(self, rules: Rules) -> Iterator[None]:
        """Put other rules in force for a while."""
        outer, self._rules = self._rules, rules
        try:
            yield
        finally:
            self._rules = outer
