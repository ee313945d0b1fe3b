"""Frames that stand at the program's own lines, though the tracer or a replay is what runs."""

import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NoReturn

from cmdbuf.ir.sourceline import SourceLine, is_own

_WAITER = eval("lambda: (yield)").__code__
_OURS = "<cmdbuf.jit>"


def moved_to(line: SourceLine, namespace: dict[str, Any], code: CodeType) -> Callable[..., Any]:
    """Return a function for code that uses no globals, whose warnings come from that line."""
    return FunctionType(placed(code, line, _OURS), namespace)


def is_ours(code: CodeType) -> bool:
    return code.co_name == _OURS or is_own(code.co_filename)


def own_depth() -> int:
    """Return how many frames of ours lie between the program and here, with the caller's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return len(list(takewhile(lambda frame: is_ours(frame.f_code), frames)))


@lru_cache(maxsize=4096)
def placed(code: CodeType, line: SourceLine, name: str) -> CodeType:
    """Return a copy of one-line code that says it is from that line of that function."""
    table = _line_table([line.number] * (1 + len(code.co_code) // 2))
    return code.replace(
        co_filename=line.file, co_firstlineno=line.number, co_name=name, co_linetable=table
    )


def _line_table(numbers: list[int]) -> bytes:
    """Encode a function's first line and each instruction's, as CPython's locations.md has it."""
    table = bytearray()
    for before, number in pairwise(numbers):
        table.append(0xE8)  # one instruction, with no columns
        step = abs(number - before) << 1 | (number < before)
        while step >= 64:
            table.append(64 | step & 63)
            step >>= 6
        table.append(step)
    return bytes(table)


class CaughtErrors:
    """The errors that a trace has met, and our frames that they came through.

    These refer to each other, and would keep the call's values alive until the next collection.
    """

    def __init__(self) -> None:
        self._errors: dict[int, BaseException] = {}
        self._frames: list[FrameType] = []
        self.clean_ups: list[Callable[[], None]] = []

    def drop_own_frames(self, error: BaseException) -> None:
        """Take our frames out of an error's traceback."""
        self._errors[id(error)] = error
        kept, entry = [], error.__traceback__
        while entry:
            if is_ours(entry.tb_frame.f_code):
                self._frames.append(entry.tb_frame)
            else:
                kept.append(entry)
            entry = entry.tb_next
        for earlier in reversed(kept):
            earlier.tb_next, entry = entry, earlier
        error.__traceback__ = entry

    def clear(self) -> None:
        """Free the errors, the frames and the variables that they have kept."""
        for error in list(self._errors.values()):
            self.drop_own_frames(error)
        self._errors.clear()
        while self.clean_ups:
            self.clean_ups.pop(0)()
        while self._frames:
            with suppress(RuntimeError):  # it is still running
                self._frames.pop().clear()


def raise_again(error: BaseException) -> NoReturn:
    """Raise an error that has been raised before, and leave its `__context__` as it is."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context  # or this frame and the traceback would keep each other alive


def put_at(error: BaseException, code: CodeType, number: int, namespace: dict[str, Any]) -> None:
    """Begin its traceback at that line of a function."""
    first, line = error.__traceback__, SourceLine(code.co_filename, number)
    if not first or (first.tb_frame.f_code.co_filename, first.tb_lineno) != line:
        error.__traceback__ = _entry(first, code, number, number, namespace, ())


def leave_at(
    error: BaseException, code: CodeType, last: int, names: Collection[str]
) -> FrameType | None:
    """Move the frame that `put_at` made to the last line that its function has run, and return it.

    Its `f_locals` can then be given the variables of these names.
    """
    if is_ours(code):  # as a loop's step is, whose frames are not shown
        return None
    before, entry = None, error.__traceback__
    while entry and is_ours(entry.tb_frame.f_code):
        before, entry = entry, entry.tb_next
    if not entry or entry.tb_frame.f_code.co_code != _WAITER.co_code:
        return None
    moved = _entry(entry.tb_next, code, entry.tb_lineno, last, entry.tb_frame.f_globals, names)
    if before:
        before.tb_next = moved
    else:
        error.__traceback__ = moved
    return moved.tb_frame


def _entry(
    rest: TracebackType | None, code: CodeType, number: int, last: int, namespace: dict[str, Any],
    bound: Collection[str],
) -> TracebackType:  # fmt: skip
    """Return an entry at line `number` of a function, whose frame has gone on to line `last`."""
    final = len(_WAITER.co_code) - 2  # the instruction that the entry points at
    unbound = tuple(name for name in code.co_varnames if name not in bound)
    waiter = _WAITER.replace(
        co_filename=code.co_filename,
        co_name=code.co_name,
        co_varnames=unbound,
        co_nlocals=len(unbound),
        co_firstlineno=code.co_firstlineno,
        co_linetable=_line_table([code.co_firstlineno, *[last] * (final // 2), number]),
    )
    # A generator's frame leads back to none of ours, which would keep the call's values alive.
    return TracebackType(rest, FunctionType(waiter, namespace)().gi_frame, final, number)
