"""This analysis finds sums of two products, whose FMA contraction may change in a merge.

A GPU's compiler contracts one of the products with the sum, and chooses by where their factors come
from. A product of scalar arguments comes first in the kernel alone, but in the merged one those are
loaded too. Within one expression, the order of the text decides, so only a product that has a name
counts. Nor does a product with zero, as of a sum that starts at 0: it leaves the other as it is.
"""

from collections import defaultdict
from enum import Flag, auto
from functools import reduce
from operator import or_

from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode


class ValueKind(Flag):
    """The kinds of value that an expression may have."""

    UNIFORM = auto()  # made of scalar arguments and constants
    NONZERO = auto()  # the same, and other than 0
    PRODUCT = auto()
    UNIFORM_PRODUCT = auto()
    NAMED = auto()  # such a product, from a variable or a call


_NOTHING, _ANY_UNIFORM = ValueKind(0), ValueKind.UNIFORM | ValueKind.NONZERO
_MAX_PASSES = 16


class FmaContraction:
    """An analysis of where a kernel computes with its scalar arguments alone."""

    def __init__(self, kernel: Kernel) -> None:
        self.ambiguous: str | None = None  # the text of such a sum
        self.has_uniform_arithmetic = False  # which a compiler may lift out of a loop around it
        self._kernel = kernel
        # By a variable's number, or by a function's name for its result.
        self._may: defaultdict[int | str | None, ValueKind] = defaultdict(lambda: _NOTHING)
        self._may.update({p.number: _ANY_UNIFORM for p in kernel.parameters if not p.type.target})
        for _ in range(_MAX_PASSES):
            before = dict(self._may)
            for function in reversed(kernel.functions.values()):
                self._function = function.name
                self._value(function.body)
            if self._may == before:
                break

    def _value(self, node: AstNode) -> ValueKind:
        parts = list(map(self._value, node.children))
        match node.kind:
            case AstKind.CONSTANT:
                is_zero = node.number == 0 or node.values == {0}
                return ValueKind.UNIFORM if is_zero else _ANY_UNIFORM
            case AstKind.VARIABLE:
                return self._named(node.number)
            case AstKind.CAST | AstKind.MEMBER | AstKind.COMPONENT:
                return parts[0]
            case AstKind.OPERATOR:
                return self._operate(node, parts)
            case AstKind.DECLARE if parts:
                self._may[node.number] |= parts[0]
            case AstKind.ASSIGN:
                value = parts[-1] if node.name == "=" else self._operate(node, parts)
                self._may[node.children[0].variable()] |= value
                return value
            case AstKind.CALL:
                parameters = self._kernel.functions[node.name].parameters
                for parameter, part in zip(parameters, parts, strict=True):
                    self._may[parameter.number] |= part
                return self._named(node.name)
            case AstKind.JUMP if parts:
                self._may[self._function] |= parts[0]
            case AstKind.BUILTIN if node.type.is_signed is None:
                self.has_uniform_arithmetic |= all(ValueKind.UNIFORM in part for part in parts)
            case AstKind.CHOICE:
                return reduce(or_, parts[1:], _NOTHING)
        return _NOTHING

    def _named(self, holder: int | str | None) -> ValueKind:
        may = self._may[holder]
        return may | ValueKind.NAMED if ValueKind.UNIFORM_PRODUCT in may else may

    def _operate(self, node: AstNode, parts: list[ValueKind]) -> ValueKind:
        operator = node.name.removesuffix("=")
        if len(parts) == 1:
            is_sign = operator in ("+", "-") or ValueKind.UNIFORM not in parts[0]
            return parts[0] if is_sign else parts[0] | ValueKind.NONZERO
        first, second = parts
        nonzero = {"*": first & second, "/": first, "+": first | second, "-": first | second}
        uniform = _NOTHING
        if ValueKind.UNIFORM in first & second:
            uniform = ValueKind.UNIFORM | nonzero.get(operator, _ANY_UNIFORM) & ValueKind.NONZERO
        if node.type.is_signed is not None or node.type.target:
            return uniform
        self.has_uniform_arithmetic |= bool(uniform)
        if operator == "*" and any(e.uncast().kind is not AstKind.CONSTANT for e in node.children):
            is_uniform = ValueKind.NONZERO in uniform
            return (
                ValueKind.PRODUCT
                | uniform
                | (ValueKind.UNIFORM_PRODUCT if is_uniform else _NOTHING)
            )
        if (
            operator in ("+", "-")
            and ValueKind.PRODUCT in first & second
            and ValueKind.NAMED in first | second
        ):
            self.ambiguous = " ".join(self._kernel.text[node.span].split())[:60]
        return uniform
