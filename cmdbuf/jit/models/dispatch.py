"""Finding the model for a call."""

from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.models.pyopencl import library
from cmdbuf.jit.models.python import builtins, iterables, pure
from cmdbuf.jit.trace.values import Constant, Keywords, Value


def call_model(
    ctx: DeviceContext, function: Value, args: list[Value], keywords: Keywords
) -> Value | None:
    """Return the result of a call, or None if no model covers it."""
    if result := library.allocate(ctx, function, args, keywords):
        return result
    if not isinstance(function, Constant):
        return None
    return (
        library.call(ctx, function, args, keywords)
        or builtins.call(ctx, function.example, args, keywords)
        or iterables.call(ctx, function.example, args, keywords)
        or pure.call(ctx, function, args, keywords)
    )
