"""scan and while_loop: Python's loops, with the step jitted and many steps submitted at once."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.frontends.jit import stacks
from cmdbuf.frontends.jit.ahead import Ahead
from cmdbuf.frontends.jit.function import Jitted, Options, traces_of
from cmdbuf.frontends.jit.interrupts import Postponed
from cmdbuf.frontends.jit.segment import flag_of
from cmdbuf.frontends.jit.steps import Body, scan_step, while_step
from cmdbuf.replay.feed import mask_for
from cmdbuf.validation import natural, shown

_QUIET_SECONDS = 0.5  # a shorter loop shows no bar


def scan(
    body: Body, state: Any, xs: Any = None, length: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> tuple[Any, Any]:  # fmt: skip
    """`for x in xs: state, y = body(state, x)`. Returns the last state, and the ys stacked."""
    step, length = _step(scan_step, [body], Options.of(optimize, strict)), _length(xs, length)
    if not length:
        return state, None
    state, first = _plain(body)(state, None if xs is None else xs[0])  # to see what it gives
    stacks.put(stack := stacks.stack_for(first, length), 0, first)
    with _running(step, length, progress) as (ahead, advance):
        done = 1
        while done < length:
            stop = min(done + ahead.stride, length)
            for at in range(done, stop):
                state = ahead.step((body, state, xs, stack, at))
            ahead.pace()
            advance(done := stop)
    return state, stacks.stacked(stack, first)


def while_loop(
    cond: Body, body: Body, state: Any, max_steps: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> Any:  # fmt: skip
    """`while cond(state): state = body(state)`, for `max_steps` at most. Returns the last state."""
    step = _step(while_step, [body, cond], Options.of(optimize, strict))
    limit = sys.maxsize if max_steps is None else natural(max_steps, "max_steps")
    goes_on, done = _is_true(_plain(cond)(state)), 0
    with _running(step, max_steps, progress) as (ahead, advance):
        while goes_on and done < limit:
            stop = min(done + ahead.stride, limit)
            while goes_on and done < stop:
                state, goes_on, taken = _some_steps(ahead, cond, body, state, stop - done)
                done += taken
            ahead.pace()
            advance(done)
    return state


def _some_steps(
    ahead: Ahead, cond: Body, body: Body, state: Any, most: int
) -> tuple[Any, bool, int]:
    """The state, whether the loop goes on, and how many steps were taken.

    Where the device has the answer, the host guesses that it is yes. The C loop reads each answer
    and stops at the first no, and the state of that step is the one that counts.
    """
    state, answer = latest = ahead.step((cond, body, state))
    if isinstance(answer, bool | np.bool_):
        return state, bool(answer), 1
    if not isinstance(answer, Array) or len(ahead.rows) != 1 or not flag_of(answer):
        ahead.submit()
        return state, _is_true(answer), 1
    guesses = []
    loud: Any = {kind: "raise" for kind, action in np.geterr().items() if action != "ignore"}
    try:
        with np.errstate(**loud):  # a guess must not warn, so it fails, and is taken in earnest
            while latest:
                guesses.append(latest[0])
                ahead.rows[-1] += flag_of(latest[1])
                latest = len(guesses) < most and ahead.guess((cond, body, latest[0]))
    except BaseException:
        del ahead.rows[len(guesses) - 1 :]  # which may lack their flags
        raise
    finally:
        stopped_at = ahead.submit(mask_for(answer.dtype))
    taken = len(guesses) if stopped_at is None else stopped_at + 1
    return guesses[taken - 1], stopped_at is None, taken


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


def _step(template: Body, functions: list[Body], options: Options) -> Jitted:
    for each in functions:
        if not callable(each):
            raise Error(Code.INVALID_VALUE, f"a loop takes functions, not {shown(each)}")
    body = functions[0]
    name = getattr(body, "__qualname__", type(body).__name__)
    module = getattr(body, "__module__", "")
    step = _jitted(template, options, name, module, *map(_identity, functions))
    step.stats = body.stats if isinstance(body, Jitted) else step.stats
    return step


def _identity(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, Jitted):
        return function
    return getattr(function, "__code__", type(function))


@lru_cache(maxsize=16)
def _jitted(template: Body, options: Options, name: str, module: str, *codes: object) -> Jitted:
    """By code, so that a lambda that is made anew for each loop is traced only once."""
    step = Jitted(template, options)
    for parameter in "body", "cond", "step":
        traces_of(step).habits.expect_change(parameter)
    step.__qualname__, step.__module__ = name, module
    return step


@contextmanager
def _running(
    step: Jitted, total: int | None, progress: bool
) -> Iterator[tuple[Ahead, Callable[[int], object]]]:
    """Also a function to tell how many steps are done, which is where Ctrl-C lands."""
    ahead = Ahead(step)
    with Postponed() as interrupts, ExitStack() as stack:
        bar = stack.enter_context(_bar(total)) if progress else None
        stack.callback(ahead.submit)

        def advance(done: int) -> None:
            if bar is not None:
                bar.update(done - bar.n)
            interrupts.deliver()

        yield ahead, advance


def _bar(total: int | None) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=total, unit="step", delay=_QUIET_SECONDS)
