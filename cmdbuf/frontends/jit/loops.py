"""scan and while_loop: Python's loops, with the step jitted and many steps submitted at once."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.frontends.jit import stacks
from cmdbuf.frontends.jit.ahead import Ahead
from cmdbuf.frontends.jit.function import (
    AnyJitted,
    Jitted,
    Options,
    count_as_part_of,
    options_of,
    traces_of,
)
from cmdbuf.frontends.jit.interrupts import Postponed
from cmdbuf.frontends.jit.steps import Body, scan_step, while_step
from cmdbuf.validation import natural, shown

S = TypeVar("S")

_QUIET_SECONDS = 0.5  # a shorter loop shows no bar


def scan(
    body: Callable[[S, Any], tuple[S, Any]], state: S, xs: Any = None, length: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> tuple[S, Any]:  # fmt: skip
    """`for x in xs: state, y = body(state, x)`. Returns the last state, and the ys stacked."""
    step, length = _step(scan_step, [body], Options.of(optimize, strict)), _length(xs, length)
    if not length:
        return state, None
    state, first = _plain(body)(state, None if xs is None else xs[0])  # to see what it gives
    stacks.put(stack := stacks.stack_for(first, length), 0, first)
    with _running(step, length, progress, first=1) as ahead:
        while ahead.done < length:
            (state,) = ahead.advance(state, (body, xs, stack), length)
    if xs is not None and len(xs) != length:
        raise Error(
            Code.INVALID_VALUE,
            f"xs had {length} items when scan began, and now has {len(xs)}. Use while_loop for "
            "a list that the body changes",
        )
    return state, stacks.stacked(stack, first)


def while_loop(
    cond: Callable[[S], Any], body: Callable[[S], S], state: S, max_steps: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> S:  # fmt: skip
    """`while cond(state): state = body(state)`, for `max_steps` at most. Returns the last state."""
    step = _step(while_step, [body, cond], Options.of(optimize, strict))
    limit = sys.maxsize if max_steps is None else natural(max_steps, "max_steps")
    answer = _plain(cond)(state)
    with _running(step, max_steps, progress, first=0) as ahead:
        while _is_true(answer) and ahead.done < limit:
            flag_type = answer.dtype if isinstance(answer, Array) else None
            state, answer = ahead.advance(state, (cond, body), limit, flag_type)
    return state


def _is_true(answer: Any) -> bool:
    if isinstance(answer, Array) and answer.size != 1:
        raise Error(
            Code.INVALID_VALUE,
            f"cond gave a device array of shape {answer.shape}. Reduce it to one value",
        )
    return bool(answer.get() if isinstance(answer, Array) else answer)


def _plain(function: Body) -> Body:
    return function.__wrapped__ if isinstance(function, Jitted) else function


def _length(xs: Any, length: Any) -> int:
    if xs is None and length is None:
        raise Error(Code.INVALID_VALUE, "scan needs xs or a length")
    if xs is None:
        return natural(length, "length")
    if not isinstance(xs, Array | np.ndarray | range | list) or not getattr(xs, "ndim", 1):
        raise Error(
            Code.INVALID_VALUE,
            f"xs must be a device array, a numpy array, a range or a list, not {shown(xs)}",
        )
    if length is not None and natural(length, "length") != len(xs):
        raise Error(Code.INVALID_VALUE, f"length is {length}, but xs has {len(xs)} items")
    return len(xs)


def _step(template: Body, functions: list[Body], options: Options) -> AnyJitted:
    for each in functions:
        if not callable(each):
            raise Error(Code.INVALID_VALUE, f"a loop takes functions, not {shown(each)}")
    body = functions[0]
    if isinstance(body, Jitted):
        options = options.or_else(options_of(body))
    name = getattr(body, "__qualname__", type(body).__name__)
    module = getattr(body, "__module__", "")
    step = _jitted(template, options, name, module, *map(_identity, functions))
    if isinstance(body, Jitted):
        count_as_part_of(body, step)
    return step


def _identity(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, Jitted):
        return function
    return getattr(function, "__code__", type(function))


@lru_cache(maxsize=16)
def _jitted(template: Body, options: Options, name: str, module: str, *codes: object) -> AnyJitted:
    """By code, so that a lambda that is made anew for each loop is traced only once."""
    step: AnyJitted = Jitted(template, options)
    for parameter in "body", "cond", "step":
        traces_of(step).habits.expect_change(parameter)
    step.__qualname__, step.__module__ = name, module
    return step


@contextmanager
def _running(step: AnyJitted, total: int | None, progress: bool, first: int) -> Iterator[Ahead]:
    with Postponed() as interrupts, _bar(total) if progress else nullcontext() as bar:
        yield Ahead(step, first, interrupts, bar)


def _bar(total: int | None) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=total, unit="step", delay=_QUIET_SECONDS)
