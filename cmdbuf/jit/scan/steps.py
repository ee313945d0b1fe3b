"""The steps of loops and captures. They are traced, together with the functions that they call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.jit.scan.stacks import put
from cmdbuf.validation import shown

Body = Callable[..., Any]


def call_step(step: Callable[[], object]) -> None:
    """Take a step of a capture."""
    step()


def pair_from(result: Any) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise Error(
            Code.INVALID_VALUE,
            f"scan's body gave {shown(result)}, but has to return a pair: the next state, and an "
            "output or None",
        )
    return result


def item_of(xs: Any, at: int) -> Any:
    """Return an item of `xs`, or of each sequence within its tuples and dicts."""
    if isinstance(xs, dict):
        return {key: item_of(xs[key], at) for key in xs}
    if isinstance(xs, tuple):
        parts = [item_of(each, at) for each in xs]
        return tuple(parts) if type(xs) is tuple else type(xs)(*parts)
    return None if xs is None else xs[at]


def scan_step(body: Body, state: Any, xs: Any, stack: Any) -> Body:
    """Return the step of a scan. While there is no stack, it ends the loop at any output."""

    def step(at: int) -> tuple[int, Any] | None:
        nonlocal state
        state, output = pair_from(body(state, item_of(xs, at)))
        if stack is None:
            return None if output is None else (at, output)
        put(stack, at, output)
        return None

    return step


def is_true(answer: Any) -> bool:
    """Return the truth of what a `cond` has given."""
    if isinstance(answer, (Array, np.ndarray)) and answer.size != 1:
        raise Error(
            Code.INVALID_VALUE,
            f"cond gave an array of shape {answer.shape}. Reduce it to one value",
        )
    return True if (answer.get() if isinstance(answer, Array) else answer) else False  # noqa: SIM210


def while_step(cond: Body, body: Body, state: Any) -> Body:
    """Return the step of a while_loop."""

    def step(_: int) -> tuple[()] | None:
        nonlocal state
        if not is_true(cond(state)):
            return ()
        state = body(state)
        return None

    return step
