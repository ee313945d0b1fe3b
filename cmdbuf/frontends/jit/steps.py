"""The steps of scan and while_loop. They are traced, together with the functions that they call.

Each takes the state first, and returns a list that begins with the next state.
"""

from collections.abc import Callable
from typing import Any

from cmdbuf.frontends.jit.stacks import put

Body = Callable[..., Any]


def scan_step(state: Any, step: int, body: Body, xs: Any, stack: Any) -> list[Any]:
    state, output = body(state, None if xs is None else xs[step])
    put(stack, step, output)
    return [state]


def while_step(state: Any, step: int, cond: Body, body: Body) -> list[Any]:
    state = body(state)
    return [state, cond(state)]
