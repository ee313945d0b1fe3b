"""The frame from which a residual call is made. To the callee it looks like the function's own.

It has the function's file, line and globals, for warnings and log records. Its locals are made
only if the callee looks at them, as numexpr and `np.bmat` do.
"""

import operator
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.runtime.tracebacks import is_ours, placed

Variables = dict[str, Any]
READS_LOCALS = "a function that it calls reads its local variables"
OUTLINED_PARAMETER = "_cmdbuf_item"
_CALL = "_cmdbuf_call"
# Python looks for signals after a call, but not after a subscript. So if one finds this frame
# begun, the call is under way, and its result cannot be lost.
_CODE = compile(f"{_CALL}[0]", "<cmdbuf.jit>", "eval")


def is_in_residual_call(frame: FrameType) -> bool:
    """Return whether it is the frame of a `Caller` or of an outlined loop, and is under way."""
    code = frame.f_code
    is_ours = code.co_names == _CODE.co_names or code.co_varnames[:1] == (OUTLINED_PARAMETER,)
    return is_ours and frame.f_lasti > 0


def warn_further_out(*args: Any, stacklevel: int, **keywords: Any) -> None:
    """Warn as from a `Caller`, but count only the program's frames. Level 1 is the `Caller`'s."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    levels = [level for level, (frame, _) in frames if not is_ours(frame.f_code)]
    keywords["stacklevel"] = levels[min(stacklevel, len(levels)) - 1]
    warnings.warn(*args, **keywords)


class _Locals(Variables):
    """A frame's `f_locals`, which fills itself when it is first read during the call."""

    __slots__ = ("find",)
    find: Callable[[], Variables] | None

    def fill(self) -> None:
        if find := self.find:
            self.find = None
            del self[_CALL]
            self.update(find())

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[name]


def _filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def filled(self: _Locals, *args: Any) -> Any:
        self.fill()
        return method(self, *args)

    return filled


for _name in "__contains__", "__iter__", "__len__", "copy", "get", "items", "keys", "values":
    setattr(_Locals, _name, _filling(getattr(dict, _name)))


class Caller:
    """Calls a function from a line of the program, as `caller(function, *args)`."""

    def __init__(
        self,
        line: SourceLine,
        name: str,
        namespace: Variables,
        find_locals: Callable[[], Variables],
    ) -> None:
        self._code, self._namespace = placed(_CODE, line, name), namespace
        self.find_locals = find_locals

    def __call__(self, /, *call: Any, **keywords: Any) -> Any:
        variables = _Locals(_cmdbuf_call=defaultdict(partial(operator.call, *call, **keywords)))
        variables.find = self.find_locals
        try:
            return eval(self._code, self._namespace, variables)
        finally:
            variables.find = None
            variables.clear()  # a traceback keeps the frame
