"""This module finds operations to which OpenCL gives no particular result for some operands.

A CPU's result then depends on the instructions that the compiler chose. A float that is too large
for a short saturates in a vector and wraps in a scalar, and `(float)(int)x` may become `trunc(x)`.
"""

import re
from typing import NamedTuple

from cmdbuf.kernels.tree import FLOATS, AstKind, AstNode

_BITS = {"char": 8, "short": 16, "int": 32, "long": 64}
_WRAPPING_CONVERSION = re.compile(r"convert_[a-z]+\d*(_rt.)?")
_LITERAL = re.compile(r"(-?\d+\.?\d*)[fFuUlL]*")
_EXACT_IN_A_FLOAT = 2**24


class Operation(NamedTuple):
    """A conversion or a division whose result may be unspecified."""

    text: str
    fault: str  # finishes "the result is unspecified if ..."
    may_trap: bool = False
    is_narrow: bool = False  # it converts to fewer than 32 bits


def operation_at(node: AstNode, text: str) -> Operation | None:
    """Return the operation that a node is, unless its result is always specified."""
    if not node.children or node.type.target or node.type.scalars & {*FLOATS, "bool", "void"}:
        return None
    operand, is_assignment = node.children[-1], node.kind is AstKind.ASSIGN
    converts = (
        (node.kind is AstKind.CAST and node.name != "as")
        or (node.kind is AstKind.BUILTIN and _WRAPPING_CONVERSION.fullmatch(node.name))
        or is_assignment  # `i *= 0.5f` has no cast
    )
    spelling = " ".join(text[node.span.start : node.span.stop][:80].split())[:60]
    if operand.type.scalars & FLOATS:
        if not converts:
            return None
        name = min(node.type.scalars)
        bits, is_signed = _BITS.get(name.removeprefix("u"), 8), not name.startswith("u")
        least, most = -(2 ** (bits - 1)) * is_signed, 2 ** (bits - is_signed) - 1
        if not is_assignment and _is_clamped(operand, least, most, text):
            return None
        fault = "the value is out of range. Use convert_int_sat or its like"
        return Operation(spelling, fault, is_narrow=bits < 32)
    if node.kind in (AstKind.OPERATOR, AstKind.ASSIGN) and node.name in ("/", "%", "/=", "%="):
        divisor = operand.uncast()
        if not (divisor.kind is AstKind.CONSTANT and (divisor.number or 0) > 0):
            return Operation(spelling, "the divisor is zero", may_trap=True)
    return None


def _is_clamped(node: AstNode, least: int, most: int, text: str) -> bool:
    """Say whether a node is a `clamp` between two literals of that range, which also ends a NaN."""
    call = _as_written(node)
    if call.kind is not AstKind.BUILTIN or call.name != "clamp" or not call.type.scalars <= FLOATS:
        return False
    ends = (text[_as_written(each).span].replace(" ", "") for each in call.children[1:])
    return all(
        match and max(least, -_EXACT_IN_A_FLOAT) <= float(match[1]) <= min(most, _EXACT_IN_A_FLOAT)
        for match in map(_LITERAL.fullmatch, ends)
    )


def _as_written(node: AstNode) -> AstNode:
    """Strip the conversions to floating types."""
    while node.kind is AstKind.CAST and node.name != "as" and node.type.scalars <= FLOATS:
        node = node.children[0]
    return node
