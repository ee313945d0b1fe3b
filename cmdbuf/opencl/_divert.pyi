from collections.abc import Callable
from typing import Any

trampoline: int
handlers: dict[object, Callable[..., Any]]

def bypass(function: object, vectorcall: int, /) -> Callable[..., Any]:
    """A callable that runs `function` through the given entry point."""
