"""This analysis finds arithmetic that a compiler may constant-fold in only one form of a kernel.

A compiler fuses `a * b + c` and rounds once. But if it comes to know both factors, it rounds their
product first. What it knows differs between a kernel and its merged form: PoCL builds a kernel for
each local size, so ids become constants, and any driver may unroll a loop in one form only.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

from cmdbuf.kernels import Unproved, builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space, Type

_ZERO = re.compile(r"[0.]+[fFhH]?|NAN")  # whose products are exact
_INTEGERS = re.compile(r"\bu?(char|short|int|long)\d+\b")
_KEEP_ZERO = ("*", "/", "%", "<<", ">>", "&")
_MAX_PASSES, _MAX_NODES = 32, 100_000


class Known(IntEnum):
    """How far a compiler knows a value, or for a pointer the values behind it."""

    NEVER = 0  # it comes from an argument or a buffer
    IF_ZERO = 1  # the same, or else it is zero
    ALWAYS = 2
    MAYBE = 3


_Frame = defaultdict[int | str | None, Known]


class ConstantFolding:
    """An analysis of which of a kernel's values a compiler may know.

    Within one call, a variable counts as the most known of all that is ever put in it.
    """

    def __init__(self, kernel: Kernel, *, hides_ids: bool) -> None:
        """Prepare the analysis. With `hides_ids`, the compiler knows no id and no size."""
        self._kernel, self._hides_ids = kernel, hides_ids
        # By call: each variable by its number, and the result by the function's name.
        self._frames: defaultdict[AstNode | str, _Frame] = defaultdict(
            lambda: defaultdict(lambda: Known.NEVER)
        )
        self._calls = [node for node in kernel.nodes() if node.kind is AstKind.CALL]
        sizes = {name: sum(1 for _ in each.body.walk()) for name, each in kernel.functions.items()}
        self._tells_calls_apart = sum(sizes[each.name] for each in self._calls) <= _MAX_NODES

    def check(self) -> None:
        """Raise Unproved if a product or a math function may be folded in only one form."""
        calls: Iterable[AstNode | str] = reversed(self._kernel.functions)
        if self._tells_calls_apart:
            calls = self._kernel.name, *reversed(self._calls)
        calls = list(calls)
        for _ in range(_MAX_PASSES):
            self._is_settled = True
            for call in calls:
                self._function = call if isinstance(call, str) else call.name
                self._known = self._frames[call]
                self._value(self._kernel.functions[self._function].body)
            if self._is_settled:
                return
        raise Unproved("its constants pass through too many variables to follow")

    def _call(self, node: AstNode, parts: list[Known]) -> Known:
        caller, callee = self._known, self._frames[node if self._tells_calls_apart else node.name]
        parameters = self._kernel.functions[node.name].parameters
        for parameter, given, part in zip(parameters, node.children, parts, strict=True):
            self._known = callee
            self._put(
                parameter.number, part if parameter.type.is_signed is not None else _one_of([part])
            )
            self._known = caller
            if parameter.type.target:  # what is stored through it is behind the caller's too
                self._store(given, callee[parameter.number])
        return callee[node.name]

    def _value(self, node: AstNode) -> Known:
        parts = list(map(self._value, node.children))
        match node.kind:
            case AstKind.CONSTANT:
                is_zero = _ZERO.fullmatch(self._kernel.text[node.span])
                return Known.IF_ZERO if is_zero else Known.ALWAYS
            case AstKind.VARIABLE:
                is_constant = node.type.space is Space.CONSTANT
                return Known.ALWAYS if is_constant else self._known[node.number]
            case AstKind.CAST | AstKind.ADDRESS | AstKind.MEMBER:
                return parts[0]
            case AstKind.DEREFERENCE | AstKind.COMPONENT:
                return _one_of(parts[:1])
            case AstKind.OPERATOR:
                return self._operate(node, parts)
            case AstKind.DECLARE if parts:
                self._assign(node, node.children[0], parts[0])
            case AstKind.ASSIGN:
                value = _one_of(parts[1:] if node.name == "=" else [self._operate(node, parts)])
                self._assign(node.children[0], node.children[1], value)
                return value
            case AstKind.CALL:
                return self._call(node, parts)
            case AstKind.JUMP:
                self._put(self._function, _one_of(parts))
            case AstKind.BUILTIN:
                return self._builtin(node, parts)
            case AstKind.CHOICE:
                return _one_of(parts if node.name else parts[1:])
            case AstKind.SEQUENCE:
                return _one_of(parts) if min(parts, default=0) < Known.ALWAYS else max(parts)
        return Known.NEVER

    def _operate(self, node: AstNode, parts: list[Known]) -> Known:
        operator = node.name.removesuffix("=")
        if operator == ",":
            return parts[-1]
        if node.type.target:
            return parts[0 if node.children[0].type.target else -1]
        if operator in ("+", "-", "*") and max(parts) <= Known.IF_ZERO:
            return min(parts)
        if not any(is_floating(each.type) for each in node.children):
            if operator in ("+", "-", "^") and Known.NEVER in parts:  # no operand settles these
                return Known.NEVER
            if operator in _KEEP_ZERO and parts == [Known.IF_ZERO, Known.ALWAYS]:
                return Known.IF_ZERO
            return _result_of(parts)
        if operator in ("*", "/") and Known.IF_ZERO in parts[: 1 + (operator == "*")]:
            return min(parts)
        result = Known.NEVER if Known.NEVER in parts else _result_of(parts)
        if operator == "*" and result is Known.MAYBE:
            raise self._unproved(node)
        return result

    def _builtin(self, node: AstNode, parts: list[Known]) -> Known:
        if node.name in builtins.WORK_ITEM_FUNCTIONS:
            return Known.NEVER if self._hides_ids else Known.MAYBE
        if node.name.startswith("vload"):
            return _one_of(parts[-1:])
        if Known.MAYBE in parts and builtins.LIBRARY.fullmatch(node.name):
            raise self._unproved(node)
        result = parts[0] if node.name.startswith("vstore") else _result_of(parts)
        for pointer in (each for each in node.children if each.type.target):
            self._store(pointer, _one_of([result]))
        return result

    def _assign(self, target: AstNode, source: AstNode, value: Known) -> None:
        self._store(target, value)
        if target.type.target:  # what is stored through the new pointer is behind the old one too
            self._store(source, self._known[target.variable()])

    def _store(self, place: AstNode, value: Known) -> None:
        if (variable := place.variable()) is not None:
            self._put(variable, value)
        elif value:
            for node in place.walk():
                if node.kind is AstKind.ADDRESS or node.type.is_array or node.type.target:
                    whole = node.children[0] if node.kind is AstKind.ADDRESS else node
                    self._put(whole.variable(), value)

    def _put(self, holder: int | str | None, value: Known) -> None:
        if holder is not None and value > self._known[holder]:
            self._known[holder], self._is_settled = value, False

    def _unproved(self, node: AstNode) -> Unproved:
        text = " ".join(self._kernel.text[node.span].split())
        return Unproved(
            f"the compiler may work out `{text[:60]}` ahead of time, and so round it differently "
            "once merged. Pass its constant as an argument"
        )


def _one_of(values: list[Known]) -> Known:
    """Combine values of which one is chosen. The compiler may or may not know which."""
    most = max(values, default=Known.NEVER)
    return Known.MAYBE if most is Known.ALWAYS else most


def _result_of(operands: list[Known]) -> Known:
    """Combine the operands of an operation. One may settle it, as in `n & get_local_id(0)`."""
    if Known.NEVER in operands and Known.MAYBE not in operands:
        return Known.NEVER
    return Known.ALWAYS if set(operands) == {Known.ALWAYS} else Known.MAYBE


def is_floating(kind: Type) -> bool:
    return kind.is_signed is None and not (kind.target or _INTEGERS.search(kind.text))
