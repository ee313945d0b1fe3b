"""scan and while_loop: Python's loops, with the step jitted and many steps submitted at once."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.jit.dispatcher import Options
from cmdbuf.jit.function import (
    AnyJitted,
    Jitted,
    cache_of,
    options_of,
    step_of,
)
from cmdbuf.jit.loops import stacks
from cmdbuf.jit.loops.driver import LoopDriver
from cmdbuf.jit.loops.steps import Body, pair_from, scan_step, while_step
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.sharing import LoopKey, code_of
from cmdbuf.validation import flag, natural, shown

S = TypeVar("S")

_QUIET_SECONDS = 0.5  # a shorter loop shows no bar


def scan(
    body: Callable[[S, Any], tuple[S, Any]], state: S, xs: Any = None, length: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> tuple[S, Any]:  # fmt: skip
    """Run `for x in xs: state, y = body(state, x)`. Return the last state, and the ys stacked."""
    _require_function(body, "body", "the state and an item of xs", 2)
    step, length = _step(scan_step, [body], Options.of(optimize, strict)), _length(xs, length)
    progress = flag(progress, "progress")
    if not length:
        return state, None
    state, first = pair_from(_plain(body)(state, None if xs is None else xs[0]))
    stacks.put(stack := stacks.stack_for(first, length), 0, first)
    with _running(step, length, progress, first=1) as driver:
        while driver.done < length:
            _require_length(xs, length)
            (state,) = driver.advance(state, (body, xs, stack), length)
    _require_length(xs, length)
    return state, stacks.stacked(stack, first)


def while_loop(
    cond: Callable[[S], Any], body: Callable[[S], S], state: S, max_steps: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> S:  # fmt: skip
    """Run `while cond(state): state = body(state)`, up to `max_steps` times. Return the state."""
    _require_function(cond, "cond", "the state", 1)
    _require_function(body, "body", "the state", 1)
    progress = flag(progress, "progress")
    step = _step(while_step, [body, cond], Options.of(optimize, strict))
    limit = sys.maxsize if max_steps is None else natural(max_steps, "max_steps")
    answer = _plain(cond)(state)
    with _running(step, max_steps, progress, first=0) as driver:
        while _is_true(answer) and driver.done < limit:
            flag_type = answer.dtype if isinstance(answer, Array) else None
            state, answer = driver.advance(state, (cond, body), limit, flag_type)
    return state


def _is_true(answer: Any) -> bool:
    if isinstance(answer, Array | np.ndarray) and answer.size != 1:
        raise Error(
            Code.INVALID_VALUE,
            f"cond gave an array of shape {answer.shape}. Reduce it to one value",
        )
    return bool(answer.get() if isinstance(answer, Array) else answer)


def _require_function(function: Any, name: str, takes: str, count: int) -> None:
    if not callable(function):
        raise Error(Code.INVALID_VALUE, f"a loop takes functions, but {name} is {shown(function)}")
    try:
        inspect.signature(_plain(function), follow_wrapped=False).bind(*[None] * count)
    except ValueError:  # it is native, and does not say
        pass
    except TypeError as error:
        raise Error(Code.INVALID_VALUE, f"{name} has to take {takes}: {error}") from None


def _require_length(xs: Any, length: int) -> None:
    if xs is not None and len(xs) != length:
        raise Error(
            Code.INVALID_VALUE,
            f"xs had {length} items when scan began, and now has {len(xs)}. Use while_loop for "
            "a list that the body changes",
        )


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
    if isinstance(xs, range) and xs[sys.maxsize :]:
        raise Error(Code.INVALID_VALUE, f"xs has more than {sys.maxsize} items")
    if length is not None and natural(length, "length") != len(xs):
        raise Error(Code.INVALID_VALUE, f"length is {length}, but xs has {len(xs)} items")
    return len(xs)


def _step(template: Body, functions: list[Body], options: Options) -> AnyJitted:
    body = functions[0]
    if isinstance(body, Jitted):
        options = options.or_else(options_of(body))
    key = LoopKey([template, options, *map(code_of, functions)])

    def make() -> AnyJitted:
        step: AnyJitted = Jitted(template, options, key, named_as=body)
        for parameter in "body", "cond", "step":
            cache_of(step).profile.expect_change(parameter)
        return step

    return step_of(body, key, make) if isinstance(body, Jitted) else make()


@contextmanager
def _running(
    step: AnyJitted, total: int | None, progress: bool, first: int
) -> Iterator[LoopDriver]:
    with DeferredSignals() as signals, _bar(total) if progress else nullcontext() as bar:
        yield LoopDriver(step, first, signals, bar)


def _bar(total: int | None) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=total, unit="step", delay=_QUIET_SECONDS)
