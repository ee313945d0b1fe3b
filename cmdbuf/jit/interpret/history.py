"""The source of a function that was typed at a prompt, or under one of IPython's cell magics."""

import linecache
import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType

_MOST_GUESSES = 16
_LINES_OF_BRACKETS = 4  # that may follow a function's last instruction


def possible_sources(code: CodeType) -> Iterator[list[str]]:
    """Yield texts that some code may have been compiled from, the latest first.

    Each starts so that the function is at its own line. The caller compiles it to make sure.
    """
    if hasattr(linecache, "_getlines_from_code") and (known := linecache._getlines_from_code(code)):
        yield known  # from Python 3.13 on, for its own prompt and for -c
    if not code.co_filename.startswith(("<stdin", "<console", "<timed")):
        return
    lines = _typed_lines()
    head = re.compile(
        r"\blambda\b" if code.co_name == "<lambda>" else rf"\bdef\s+{re.escape(code.co_name)}\b"
    )
    length = max(last or 0 for _, last, _, _ in code.co_positions()) - code.co_firstlineno + 1
    heads = (at for at in reversed(range(len(lines))) if head.search(lines[at]))
    for first in islice(heads, _MOST_GUESSES):
        while first and lines[first - 1].lstrip().startswith("@"):
            first -= 1
        if (start := first - code.co_firstlineno + 1) >= 0:
            for extra in range(_LINES_OF_BRACKETS):
                yield [
                    "\n" if e.startswith("%%") else f"{e}\n"
                    for e in lines[start : first + length + extra]
                ]


def _typed_lines() -> list[str]:
    """Return the lines of this session's history. Neither module is imported for that."""
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        return [line for cell in shell.history_manager.input_hist_raw for line in cell.splitlines()]
    if (readline := sys.modules.get("readline")) is None:
        return []
    count = readline.get_current_history_length()
    items = (readline.get_history_item(at) or "" for at in range(1, count + 1))
    return [line for each in items for line in each.splitlines()]
