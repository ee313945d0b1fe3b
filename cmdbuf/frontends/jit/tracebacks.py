"""Frames that stand at the program's own lines, though the tracer or a replay is what runs."""

import sys
from collections.abc import Callable
from types import FunctionType, TracebackType
from typing import Any

from cmdbuf.ir.sourceline import SourceLine, is_own

_CALLER = eval("lambda function, /, *args, **keywords: function(*args, **keywords)").__code__


def caller_at(line: SourceLine, name: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """`caller(function, *args)` calls it from that line."""
    no_columns = b"\xe8\x00" * (len(_CALLER.co_code) // 2)  # see Objects/locations.md in CPython
    code = _CALLER.replace(
        co_filename=line.file, co_firstlineno=line.number, co_name=name, co_linetable=no_columns
    )
    return FunctionType(code, namespace)


def put_at(error: BaseException, line: SourceLine, name: str, namespace: dict[str, Any]) -> None:
    """Put that line in the place of the tracer's frames in the traceback."""
    kept, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if not is_own(code.co_filename):
            kept.append((entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    if not kept or (kept[0][0].f_code.co_filename, kept[0][2]) != line:
        frame = caller_at(line, name, namespace)(sys._getframe)
        kept.insert(0, (frame, 0, line.number))
    for place in reversed(kept):
        entry = TracebackType(entry, *place)
    error.__traceback__ = entry
