"""The resume log, by which the tracer gets back to the middle of a call that has been replayed.

The tracer is a pure function of the answers of its logged methods. So when a guard fails after a
part of a call has run, the tracer starts from the top, is served the old answers, and reaches that
place with nothing done twice.
"""

import weakref
from collections import deque
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

from cmdbuf.jit.ir import Expr, Var
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.trace.values import Variable

_Method = TypeVar("_Method", bound=Callable[..., Any])


class StopTracing(BaseException):
    """Ends a trace, and runs none of the program's `except`, `finally` and `with` blocks."""


class Diverged(StopTracing):
    """The tracer has asked another question than the one that the log has an answer for."""


class _LoggedVariable(NamedTuple):
    """A Variable among the answers, which must not keep its object alive."""

    var: Var
    path: str
    is_plain: bool


class ResumeLog:
    """The answers up to the end of a fragment. It is true for as long as some are left."""

    def __init__(self, after: Fragment, outputs: list[Any]) -> None:
        self.live: weakref.WeakValueDictionary[Var, Variable] = weakref.WeakValueDictionary()
        self._examples = dict(zip(after.outputs, outputs, strict=True))
        self._entries: deque[tuple[object, Any]] = deque()
        earlier: Fragment | None = after
        while earlier:
            self._entries.extendleft(reversed(earlier.answers))
            earlier = earlier.before

    def __len__(self) -> int:
        return len(self._entries)

    def answer(self, question: object) -> Any:
        """Return the next answer. Raises Diverged if it was given to another question."""
        asked, answer = self._entries[0]
        if asked != question:
            raise Diverged(f"the log has an answer for {asked}, and none for {question}")
        self._entries.popleft()
        answer = self.variable(*answer) if type(answer) is _LoggedVariable else answer
        if not self._entries:
            self._examples.clear()
        return answer

    def variable(self, var: Var, path: str, is_plain: bool) -> Variable:
        """Return a variable from before the place of resumption, with its value if it has one."""
        return self.live.setdefault(var, Variable(var, path, is_plain, self._examples.get(var)))


def entry_for(question: object, answer: Any) -> tuple[object, Any]:
    """Return what a fragment keeps of an answer."""
    if type(answer) is Variable:
        answer = _LoggedVariable(answer.var, answer.path, answer.is_plain)
    return question, answer


def logged(method: _Method) -> _Method:
    """Mark a method that looks at the world or changes it, and whose answer the tracer steers by.

    Its object needs a `recorder`. On the way to a place of resumption it is not called, and the log
    answers. A logged method that another one calls leaves no entry.
    """
    name = method.__name__

    @wraps(method)
    def answered(self: Any, *args: Any, **keywords: Any) -> Any:
        first = args[0] if args else None
        about = first.opcode if type(first) is Expr else None
        question = name, first.__code__ if type(first) is FunctionType else about
        recorder = self.recorder
        if recorder.log:
            return recorder.log.answer(question)
        return recorder.ask(question, method, (self, *args), keywords)

    return cast(_Method, answered)


def skipped_on_resume(method: _Method) -> _Method:
    """Mark a method with no result, which is not called on the way to a place of resumption."""

    @wraps(method)
    def unless_resuming(self: Any, *args: Any, **keywords: Any) -> None:
        if not self.recorder.log:
            method(self, *args, **keywords)

    return cast(_Method, unless_resuming)
