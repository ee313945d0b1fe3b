"""cmdbuf.jit, and the function that it returns."""

import copy
from collections.abc import Callable, Hashable
from functools import partial, update_wrapper
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from cmdbuf.errors import Code, Error
from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.debugging import DISABLING_VARIABLE
from cmdbuf.jit.dispatcher import Dispatcher, StepDispatcher
from cmdbuf.jit.explain import Explanation, Row, Subject, explanation
from cmdbuf.jit.options import Options
from cmdbuf.jit.pickling import STAND_IN, reduced, stand_in_for
from cmdbuf.jit.profile import Wrapper
from cmdbuf.jit.sharing import key_of
from cmdbuf.validation import shown

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R")
AnyJitted: TypeAlias = "Jitted[..., Any]"


@overload
def jit(
    function: Callable[P, R], /, *, optimize: bool | None = None, strict: bool = False
) -> "Jitted[P, R]": ...
@overload
def jit(
    *, optimize: bool | None = None, strict: bool = False
) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(function: Any = None, /, *, optimize: bool | None = None, strict: bool = False) -> Any:
    """Make a function do what it does, with its host work and its device work replayed.

    `optimize=None` merges launches once that repays. With `strict`, a function that cannot be
    traced raises, where it would otherwise warn and run as plain Python.
    """
    options = Options.of(optimize, strict)
    if function is None:
        return partial(jit, optimize=optimize, strict=strict)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(jit(function.__func__, optimize=optimize, strict=strict))
    if not callable(function):
        raise Error(Code.INVALID_VALUE, f"jit takes a function, not {shown(function)}")
    return Jitted(function, options)


class Jitted(Wrapper, Generic[P, R]):
    """A jitted function. It is called like the plain one, and has `stats` and `explain()`."""

    __qualname__: str

    def __init__(
        self, function: Callable[..., Any], options: Options, key: Hashable = None
    ) -> None:
        """Functions with the same `key` may share traces. By default that is their code."""
        update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        key = key or (key_of(function), options)
        # The state is kept apart, since a class with `__getattr__` is slow to give any attribute.
        self._dispatcher = Dispatcher(function, options, key, *names_of(function))
        self._loops: dict[object, StepDispatcher] = {}  # the steps that it is the body of

    @property
    def stats(self) -> Stats:
        return self._dispatcher.stats

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Bound], R]", instance: object, owner: Any = None
    ) -> "Jitted[Bound, R]": ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name == STAND_IN:
            return stand_in_for(self)
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduced(self, partial(jit, **options_of(self)._asdict()), self._attributes())

    def __copy__(self) -> Any:
        return self._around(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        function = copy.deepcopy(self.__wrapped__, memo)
        return memo.get(id(self)) or self._around(function)  # it may lead back to this

    def _around(self, function: Callable[..., Any]) -> "AnyJitted":
        if function is self.__wrapped__:
            return self
        twin: AnyJitted = Jitted(function, options_of(self), key=object())
        vars(twin).update(self._attributes())
        return twin

    def _attributes(self) -> dict[str, Any]:
        """Return those that the program has given it."""
        own = vars(Jitted(self.__wrapped__, options_of(self)))
        return {k: v for k, v in vars(self).items() if k not in own and k != STAND_IN}

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        dispatcher = self._dispatcher
        dispatcher.stats.calls += 1
        policy = dispatcher.policy
        policy.countdown -= 1
        if policy.countdown < 0:
            return dispatcher.call_by_policy(args, keywords)
        if policy.is_aside:
            return dispatcher.function(*args, **keywords)
        return dispatcher.call(args, keywords)

    def explain(self, verbose: bool = False) -> str:
        """Say what a call takes, plain and jitted, which lines cost most, and what to do.

        `verbose` adds every trace, with its guards, its launches and its IR.
        """
        own = self._dispatcher
        if own.is_disabled:
            return Explanation.of(
                [Row("", f"{own.name} is plain Python: {DISABLING_VARIABLE} is set")]
            )
        subjects = [
            Subject(
                each.name, "call" if each is own else "step", own.stats, each.cache, each.policy
            )
            for each in [own, *list(self._loops.values())]
        ]
        is_only_a_body = len(subjects) > 1 and not (own.cache.kept or own.cache.fallback)
        return explanation(subjects[is_only_a_body:], verbose=bool(verbose))


def options_of(function: AnyJitted) -> Options:
    return function._dispatcher.options


def names_of(function: Any) -> tuple[str, str]:
    """Return the name of a callable, and that of its module."""
    name = getattr(function, "__qualname__", None) or type(function).__name__
    return name, str(getattr(function, "__module__", ""))


def step_of(body: AnyJitted, key: object, make: Callable[[], StepDispatcher]) -> StepDispatcher:
    """Return the step of a loop over a jitted body. It shows in its `stats` and `explain()`."""
    if (step := body._loops.get(key)) is None:
        step = body._loops[key] = make()
        step.stats = body.stats
    return step


def cache_of(function: AnyJitted) -> TraceCache:
    return function._dispatcher.cache
