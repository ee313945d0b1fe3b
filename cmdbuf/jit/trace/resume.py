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
    """The answers up to the end of a fragment. A resumption lasts until none is left."""

    def __init__(self, after: Fragment, outputs: list[Any], on_arrival: Callable[[], None]) -> None:
        self._on_arrival = on_arrival
        self.live: weakref.WeakValueDictionary[Var, Variable] = weakref.WeakValueDictionary()
        self._examples = dict(zip(after.outputs, outputs, strict=True))
        self.entries: deque[tuple[object, Any]] = deque()  # questions, with their answers
        earlier: Fragment | None = after
        while earlier:
            entries = list(zip(earlier.questions, earlier.answers, strict=True))
            self.entries.extendleft(reversed(entries))
            earlier = earlier.before

    def answer(self, question: object) -> Any:
        """Return the next answer. Raises Diverged if it was given to another question."""
        asked, answer = self.entries[0]
        if asked != question:
            raise Diverged(f"the log has an answer for {asked}, and none for {question}")
        self.entries.popleft()
        answer = self.variable(*answer) if type(answer) is _LoggedVariable else answer
        if not self.entries:
            self._examples.clear()
            self._on_arrival()
        return answer

    def variable(self, var: Var, path: str, is_plain: bool) -> Variable:
        """Return a variable from before the place of resumption, with its value if it has one."""
        return self.live.setdefault(var, Variable(var, path, is_plain, self._examples.get(var)))


def as_logged(answer: Any) -> Any:
    """Return what a fragment keeps of an answer."""
    is_variable = type(answer) is Variable
    return _LoggedVariable(answer.var, answer.path, answer.is_plain) if is_variable else answer


def logged(method: _Method) -> _Method:
    """Mark a method that looks at the world or changes it, and whose answer the tracer steers by.

    Its object needs a `recorder`. On the way to a place of resumption it is not called, and the log
    answers. A logged method that another one calls leaves no entry.
    """
    questions: dict[object, object] = {}  # one object for each, since a log has many entries

    @wraps(method)
    def answered(self: Any, *args: Any, **keywords: Any) -> Any:
        first = args[0] if args else None
        name = first.__qualname__ if type(first) is FunctionType else None
        about = first.opcode if type(first) is Expr else name
        question = questions.get(about) or questions.setdefault(about, (method.__name__, about))
        recorder = self.recorder
        if recorder.log.entries:
            return recorder.log.answer(question)
        return recorder.ask(question, method, (self, *args), keywords)

    return cast(_Method, answered)


def skipped_on_resume(method: _Method) -> _Method:
    """Mark a method with no result, which is not called on the way to a place of resumption."""

    @wraps(method)
    def unless_resuming(self: Any, *args: Any, **keywords: Any) -> None:
        if not self.recorder.log.entries:
            method(self, *args, **keywords)

    return cast(_Method, unless_resuming)
