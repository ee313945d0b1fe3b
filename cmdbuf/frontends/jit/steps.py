"""The steps of scan and while_loop. They are traced, together with the functions that they call."""

from collections.abc import Callable
from typing import Any

from cmdbuf.frontends.jit.stacks import put

Body = Callable[..., Any]


def scan_step(body: Body, state: Any, xs: Any, stack: Any, step: int) -> Any:
    state, output = body(state, None if xs is None else xs[step])
    put(stack, step, output)
    return state


def while_step(cond: Body, body: Body, state: Any) -> tuple[Any, Any]:
    state = body(state)
    return state, cond(state)
