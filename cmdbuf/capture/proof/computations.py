"""What a pure computation may do otherwise at a later step, if its operands change."""

from typing import Any

import numpy as np

from cmdbuf.capture.proof.dataflow import Typing
from cmdbuf.jit.data import NUMBERS, bytes_of
from cmdbuf.jit.ir import Expr, Opcode, leaves
from cmdbuf.jit.trace.values import Constant

_DIVISIONS = "/", "//", "%"


def callee_of(expr: Expr) -> Any:
    """Return the function that an expression calls, or None if it is not such a call."""
    is_call = expr.opcode is Opcode.CALL and isinstance(expr.args[0], Constant)
    return expr.args[0].example if is_call else None


def may_fail(expr: Expr, result: Any, *, is_typed: bool) -> bool:
    """Return whether a computation may raise for other values of its operands."""
    divides = expr.opcode is Opcode.BINARY and expr.args[1] in _DIVISIONS
    is_call = callee_of(expr) not in (None, bytes_of)  # even float() may overflow
    is_total = (is_typed and not is_call) or type(result) is str
    return divides or expr.opcode is Opcode.GET_ITEM or not is_total


def typing_of(expr: Expr) -> Typing:
    """Return what decides the type of a computation's result."""
    function, values = callee_of(expr), leaves(expr)
    types = [each.type for each in values]
    if any(function is each for each in NUMBERS):
        return Typing.FIXED
    if function is max or function is min:
        is_one_type = len(types) > 2 and len({*types[1:]}) == 1
        return Typing.BY_TYPES if is_one_type or types[1] is np.ndarray else Typing.BY_VALUES
    if function is pow or (expr.opcode is Opcode.BINARY and expr.args[1] == "**"):
        # 2 ** -1 is a float, and (-1) ** 0.5 is complex.
        is_whole = types[-1] is int and (types[-2] is not int or isinstance(values[-1], Constant))
        if {*types[-2:]} <= {int, float} and not is_whole:
            return Typing.BY_VALUES
    return Typing.BY_TYPES
