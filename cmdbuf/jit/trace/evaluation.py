"""Expressions on the tracer's values: making them, running them at once, and lowering them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cmdbuf.jit.codegen.spelling import as_function, spelled
from cmdbuf.jit.data import has_nan
from cmdbuf.jit.ir import Const, Expr, Opcode, Operand, Symbol, Var
from cmdbuf.jit.trace.values import (
    MAKERS,
    AllEvents,
    Constant,
    Keywords,
    Value,
    Variable,
    Virtual,
    concrete,
    path_of,
)


def call_of(function: Value, args: Sequence[Value], keywords: Keywords | None = None) -> Expr:
    """Return the expression that calls a value."""
    mapping = [Opcode.DOUBLE_STAR(Virtual(dict, keywords))] if keywords else []
    return Opcode.CALL(function, *args, *mapping)


def applied(function: Callable[..., Any], *args: Value | Expr) -> Expr:
    """Return the expression that calls a known function."""
    return Opcode.CALL(Constant(function), *args)


def evaluated(expr: Expr) -> Any:
    """Run an expression or a store on this trace's objects, and return its result."""
    opcode, args = expr
    if opcode is Opcode.GET_ATTR and type(args[0]) is Constant:  # as two in three are
        return getattr(args[0].example, str(args[1]))
    function, given = as_function(expr)
    return function(*map(concrete, given))


def can_fold(expr: Expr) -> bool:
    """Return whether one result of a computation on constants can serve every call.

    It cannot if numpy flags it, since `np.errstate` decides anew each time whether that raises or
    warns. Nor can a NaN, which containers find by its identity alone.
    """
    try:
        with np.errstate(all="raise"):
            result = evaluated(expr)
    except FloatingPointError:
        return False
    return not has_nan(result)


def described(expr: Expr) -> str:
    """Return an expression as the program would write it."""
    text = spelled(expr, path_of)
    return text[1:-1] if expr.opcode in (Opcode.IS, Opcode.CONTAINS) else text


def lowered(value: Any, use: Callable[[Variable], Var]) -> Operand:
    """Return the IR's operand for a value or an expression. `use` is called for each variable."""
    kind = type(value)
    if kind is Variable:
        return use(value)
    if kind is Constant:
        return Const(value.example)
    if kind is Expr:
        return Expr(value.opcode, tuple([lowered(each, use) for each in value.args]))
    if kind is AllEvents:
        return Opcode.STAR(use(value.events))
    if kind is Virtual:
        return value.materialized.var if value.materialized else lowered(_display(value), use)
    assert kind in (Var, Const, Symbol)
    return value


def _display(virtual: Virtual) -> Expr:
    """Return the expression that makes a virtual container."""
    kind, parts = virtual.type, virtual.parts
    if kind is dict:
        return Opcode.DICT(*(one for key, each in parts.items() for one in (Const(key), each)))
    if kind in MAKERS or kind is slice:
        return applied(MAKERS.get(kind, slice), *parts)
    if kind is list or kind is tuple:
        return (Opcode.LIST if kind is list else Opcode.TUPLE)(*parts)
    return applied(tuple.__new__, Constant(kind), Opcode.TUPLE(*parts))
