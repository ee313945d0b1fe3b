"""scan and while_loop: Python's loops, with the step jitted and many steps submitted at once."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.jit.data import DEEPEST
from cmdbuf.jit.dispatcher import StepDispatcher
from cmdbuf.jit.function import Jitted, names_of, options_of, step_of
from cmdbuf.jit.loops.driver import LoopDriver
from cmdbuf.jit.options import Options
from cmdbuf.jit.scan import stacks
from cmdbuf.jit.scan.steps import Body, is_true, scan_step, while_step
from cmdbuf.jit.sharing import LoopKey, key_of, offered
from cmdbuf.validation import flag, natural, shown

S = TypeVar("S")

_QUIET_SECONDS = 0.5  # a shorter loop shows no bar


def scan(
    body: Callable[[S, Any], tuple[S, Any]], state: S, xs: Any = None, length: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> tuple[S, Any]:  # fmt: skip
    """Run `for x in xs: state, y = body(state, x)`. Return the last state, and the ys stacked."""
    _require_function(body, "body", "the state and an item of xs", 2)
    options, length = Options.of(optimize, strict), _length(xs, length)
    progress = flag(progress, "progress")
    if not length:
        return state, None
    loop = _Loop(scan_step(_plain(body), state, xs, None), [body], options)
    del state
    with _counted(length, length, progress) as numbers:
        # The first output says what to stack. One that takes a trace of its own has to be repeated.
        first = loop.run(islice(numbers, 1), is_plain=loop.is_new)
        if first:
            stacks.put(stack := stacks.stack_for(first[1], length), 0, first[1])
            loop.cells["stack"].cell_contents = stack
        try:
            late = loop.run(numbers, length=length - 1)
        except IndexError:
            _require_length(xs, length)
            raise
    if late:
        stacks.put(None, *late)
    _require_length(xs, length)
    return loop.cells["state"].cell_contents, stacks.stacked(stack, first[1]) if first else None


def while_loop(
    cond: Callable[[S], Any], body: Callable[[S], S], state: S, max_steps: int | None = None,
    *, optimize: bool | None = None, strict: bool = False, progress: bool = False,
) -> S:  # fmt: skip
    """Run `while cond(state): state = body(state)`, up to `max_steps` times. Return the state."""
    _require_function(cond, "cond", "the state", 1)
    _require_function(body, "body", "the state", 1)
    progress = flag(progress, "progress")
    options = Options.of(optimize, strict)
    limit = None if max_steps is None else natural(max_steps, "max_steps")
    loop = _Loop(while_step(_plain(cond), _plain(body), state), [body, cond], options)
    del state
    with _counted(sys.maxsize if limit is None else limit, limit, progress) as numbers:
        if loop.run(numbers) is None:
            is_true(_plain(cond)(loop.cells["state"].cell_contents))
        else:  # the last call has only asked `cond`
            loop.stats.calls -= 1
            loop.stats.replays = min(loop.stats.replays, loop.stats.calls)
    return loop.cells["state"].cell_contents


class _Loop:
    """A step that has its state in a cell, with its dispatcher."""

    def __init__(self, step: Any, functions: list[Body], options: Options) -> None:
        self.cells = dict(zip(step.__code__.co_freevars, step.__closure__, strict=True))
        if isinstance(body := functions[0], Jitted):
            options = options.or_else(options_of(body))
        key = LoopKey([step.__code__, options, *map(key_of, functions)])

        def make() -> StepDispatcher:
            made = StepDispatcher(options, key, *names_of(body))
            for name in "body", "cond", "xs", "at":
                made.cache.profile.expect_change(name)
            return made

        owner = step_of(body, key, make) if isinstance(body, Jitted) else make()
        self._step, self.stats = owner.for_function(step), owner.stats
        self.is_new = not (owner.cache.kept or offered(key))

    def run(self, items: Iterator[int], *, is_plain: bool = False, length: int = 0) -> Any:
        """Take a step for each item, and return the outcome of one that ends the loop.

        It is expected to take `length` steps at least.
        """
        if is_plain:
            return self._step.function(next(items))
        private = [self.cells["state"]]
        outcome = LoopDriver(self._step, items, private, is_explicit=True, length=length).run()
        return outcome if isinstance(outcome, tuple) else None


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
    for each in _sequences_in(xs):
        if len(each) != length:
            raise Error(
                Code.INVALID_VALUE,
                f"xs had {length} items when scan began, and now has {len(each)}. Use while_loop "
                "for a list that the body changes",
            )


def _sequences_in(xs: Any, levels: int = DEEPEST) -> list[Any]:
    if levels and (type(xs) in (tuple, dict) or (isinstance(xs, tuple) and hasattr(xs, "_fields"))):
        parts = xs.values() if isinstance(xs, dict) else xs
        return [each for part in parts for each in _sequences_in(part, levels - 1)]
    return [] if xs is None else [xs]


def _plain(function: Body) -> Body:
    return function.__wrapped__ if isinstance(function, Jitted) else function


def _length(xs: Any, length: Any) -> int:
    length = None if length is None else natural(length, "length")
    for each in _sequences_in(xs):
        if not isinstance(each, Array | np.ndarray | range | list) or not getattr(each, "ndim", 1):
            raise Error(
                Code.INVALID_VALUE,
                "xs must be a device array, a numpy array, a range or a list, or have those in "
                f"tuples and dicts, not {shown(each)}",
            )
        if isinstance(each, range) and each[sys.maxsize :]:
            raise Error(Code.INVALID_VALUE, f"xs has more than {sys.maxsize} items")
        if length not in (None, len(each)):
            raise Error(Code.INVALID_VALUE, f"length is {length}, but xs has {len(each)} items")
        length = len(each)
    if length is None:
        raise Error(Code.INVALID_VALUE, "scan needs xs or a length")
    return length


@contextmanager
def _counted(limit: int, total: int | None, progress: bool) -> Iterator[Iterator[int]]:
    """Give an iterator over the steps' numbers, with a bar if one is asked for."""
    if not progress:
        yield iter(range(limit))
        return
    from tqdm.auto import tqdm

    with tqdm(range(limit), total=total or math.inf, unit="step", delay=_QUIET_SECONDS) as bar:
        yield iter(bar)
