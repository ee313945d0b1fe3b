"""The table of models. A model is what stands for a native function in a trace.

It takes the context, and then the function's own parameters as values. It returns None for a case
that it does not cover, and then has changed nothing.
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
    """Maps the id of a function to its model."""

    def of(self, *functions: Any) -> Callable[[Model], Model]:
        """Return a decorator that registers a model for these functions."""

        def register(model: Model) -> Model:
            self.update(dict.fromkeys(map(id, functions), model))
            return model

        return register

    def call(
        self, ctx: Context, function: Any, args: Sequence[Value], keywords: Keywords
    ) -> Value | None:
        """Call a function's model. Returns None if it has none that takes these arguments."""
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
