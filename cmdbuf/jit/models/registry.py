"""What stands for a native function in a trace.

A model returns None for a case that it does not cover, and then has changed nothing.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cmdbuf.jit.models.context import Context
from cmdbuf.jit.trace.values import (
    Keywords,
    Value,
)

Model = Callable[..., Value | None]


class Models(dict[int, Model]):
    """By the id of the function that each stands for."""

    def of(self, *functions: Any) -> Callable[[Model], Model]:
        def register(model: Model) -> Model:
            self.update(dict.fromkeys(map(id, functions), model))
            return model

        return register

    def call(
        self, ctx: Context, function: Any, args: Sequence[Value], keywords: Keywords
    ) -> Value | None:
        if (model := self.get(id(function))) is None:
            return None
        if not _takes(model, len(args), *keywords):
            return None
        return model(ctx, *args, **keywords)


@cache
def _takes(model: Model, positional: int, *keywords: str) -> bool:
    try:
        inspect.signature(model).bind(None, *[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
