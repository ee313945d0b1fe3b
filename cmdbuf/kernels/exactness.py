"""This analysis finds floating-point products that are exact, whatever the data.

Such a product gives the same sum whether it is rounded first or fused with the addition. The usual
case is a table of a lattice's directions, which are 0, 1 and -1.
"""

import math
from collections.abc import Iterable
from enum import Flag, auto
from functools import reduce
from operator import and_

from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import FLOATS, AstKind, AstNode, Type

_MAX_EXPONENT = 32  # so that a product neither overflows nor underflows
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "!", "&&", "||")


class Facts(Flag):
    """What holds of every value that an expression can have, and of each part of it."""

    UNIT = auto()  # 0, 1 or -1
    POWER = auto()  # 0 or a moderate power of two, of either sign
    WHOLE = auto()  # an integer of up to 64 bits, which a conversion may have rounded


_NONE, _ALL = Facts(0), ~Facts(0)


def exact_products(kernel: Kernel) -> set[AstNode]:
    """Return the multiplications of a kernel that never round."""
    return _Exactness(kernel).products


class _Exactness:
    """One pass over a kernel, callers first. It follows only variables that never change."""

    def __init__(self, kernel: Kernel) -> None:
        self.products: set[AstNode] = set()
        self._kernel = kernel
        self._facts: dict[int | None, Facts] = {}  # by variable
        for function in reversed(kernel.functions.values()):
            self._visit(function.body)

    def _visit(self, node: AstNode) -> Facts:
        facts = self._derive(node, list(map(self._visit, node.children)))
        return facts | Facts.WHOLE if node.type.is_signed is not None else facts

    def _derive(self, node: AstNode, parts: list[Facts]) -> Facts:
        match node.kind:
            case AstKind.CONSTANT if node.number is not None:
                return _of_numbers([node.number], node.type)
            case AstKind.CONSTANT | AstKind.VARIABLE if node.values:
                return _of_numbers(node.values, node.type)
            case AstKind.VARIABLE if node.number not in self._kernel.changing_variables:
                return self._facts.get(node.number, _NONE)
            case AstKind.DECLARE if parts and not node.type.target:
                self._facts[node.number] = parts[0]
            case AstKind.CALL:
                parameters = self._kernel.functions[node.name].parameters
                for parameter, part in zip(parameters, parts, strict=True):
                    earlier = self._facts.get(parameter.number, _ALL)
                    self._facts[parameter.number] = (
                        _NONE if parameter.type.target else earlier & part
                    )
            case AstKind.CAST if node.name != "as":
                return parts[0] if _keeps_facts(node.children[0].type, node.type) else _NONE
            case AstKind.DEREFERENCE:
                return parts[0]
            case AstKind.SEQUENCE if node.type.is_array:  # the elements that it leaves out are 0
                are_kept = all(_keeps_facts(each.type, node.type) for each in node.children)
                return reduce(and_, parts, _ALL) if are_kept else _NONE
            case AstKind.OPERATOR | AstKind.CHOICE if node.name in _COMPARISONS:
                return _ALL
            case AstKind.CHOICE:
                return reduce(and_, parts[1:], _ALL)
            case AstKind.OPERATOR if node.type.target and node.children[0].type.target:
                return parts[0] if node.name == "+" else _NONE
            case AstKind.OPERATOR if node.name == "-" and len(parts) == 1:
                return parts[0] if _is_signed(node.type) else _NONE
            case AstKind.OPERATOR | AstKind.ASSIGN if node.name in ("*", "*="):
                first, second = parts
                has_range = "half" not in node.type.scalars
                if _scales(first, second, has_range) or _scales(second, first, has_range):
                    self.products.add(node)
        return _NONE


def _scales(factor: Facts, other: Facts, has_range: bool) -> bool:
    """Say whether a factor changes no more than the other's sign and exponent, or makes it 0."""
    return Facts.UNIT in factor or (has_range and Facts.POWER in factor and bool(other))


def _of_numbers(numbers: Iterable[float], kind: Type) -> Facts:
    facts = _ALL
    for number in numbers:
        fraction, exponent = math.frexp(abs(number))
        if number not in (0, 1, -1):
            facts &= ~Facts.UNIT
        if number and (fraction != 0.5 or abs(exponent) > _MAX_EXPONENT):
            facts &= ~Facts.POWER
        if number % 1 or not abs(number) < 2**64:
            facts &= ~Facts.WHOLE
        if number < 0 and not _is_signed(kind):
            return _NONE
    return facts


def _keeps_facts(source: Type, target: Type) -> bool:
    """Say whether a conversion leaves what holds of a value, or of the elements of an array."""
    if source.target or target.target:
        element = target.target
        return source.is_array and element is not None and element.scalars == source.scalars
    if source.scalars & FLOATS and not target.scalars <= FLOATS:  # it may be out of range
        return False
    return "half" not in target.scalars and (_is_signed(target) or not _is_signed(source))


def _is_signed(kind: Type) -> bool:
    return kind.scalars <= {"char", "short", "int", "long", *FLOATS}
