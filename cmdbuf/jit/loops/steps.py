"""The steps of loops and captures. They are traced, together with the functions that they call.

A loop's takes the state first, and returns a list that begins with the next state.
"""

from collections.abc import Callable
from typing import Any

from cmdbuf.errors import Code, Error
from cmdbuf.jit.loops.stacks import put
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


def scan_step(state: Any, step: int, body: Body, xs: Any, stack: Any) -> list[Any]:
    state, output = pair_from(body(state, None if xs is None else xs[step]))
    put(stack, step, output)
    return [state]


def while_step(state: Any, step: int, cond: Body, body: Body) -> list[Any]:
    state = body(state)
    return [state, cond(state)]
