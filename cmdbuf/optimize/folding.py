"""This analysis finds arithmetic that a compiler may constant-fold in only one form of a kernel.

A compiler fuses `a * b + c` and rounds once. But if it comes to know both factors, it rounds their
product first. What it knows differs between a kernel and its merged form: PoCL builds a kernel for
each local size, so ids become constants, and any driver may unroll a loop in one form only.

That is harmless if the product is exact, or if it reaches no sum.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

from cmdbuf.kernels import Unproved, builtins
from cmdbuf.kernels.exactness import exact_products
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space, Type

_ZERO = re.compile(r"[0.]+[fFhH]?|NAN")  # whose products are exact
_INTEGERS = re.compile(r"\bu?(char|short|int|long)\d+\b")
_KEEP_ZERO = ("*", "/", "%", "<<", ">>", "&")
_CONTROL = (AstKind.CHOICE, AstKind.FOR, AstKind.LOOP, AstKind.SWITCH)
_MAX_PASSES, _MAX_NODES = 32, 100_000


class Known(IntEnum):
    """How far a compiler knows a value, or for a pointer the values behind it."""

    NEVER = 0  # it comes from an argument or a buffer
    IF_ZERO = 1  # the same, or else it is zero
    ALWAYS = 2
    MAYBE = 3
    PRODUCT = 4  # the same, and it may be an inexact product, which a sum would fuse


_Frame = defaultdict[int | str | None, Known]


class ConstantFolding:
    """An analysis of which of a kernel's values a compiler may know.

    A variable is as known as the value that was surely put in it last. Where that is not clear, it
    counts as the most known of all that is ever put in it within one call.
    """

    def __init__(self, kernel: Kernel, *, hides_ids: bool) -> None:
        """Prepare the analysis. With `hides_ids`, the compiler knows no id and no size."""
        self._kernel, self._hides_ids = kernel, hides_ids
        self.may_fold_quotient = False  # which matters where a division is not correctly rounded
        self._exact = exact_products(kernel)
        self._assigned: dict[AstNode, frozenset[int | None]] = {}  # the variables, within each node
        self._switches: list[AstNode] = []  # around the node that is being visited
        # By call: each variable by its number, and the result by the function's name.
        self._frames: defaultdict[AstNode | str, _Frame] = defaultdict(
            lambda: defaultdict(lambda: Known.NEVER)
        )
        self._calls = [node for node in kernel.nodes() if node.kind is AstKind.CALL]
        sizes = {name: sum(1 for _ in each.body.walk()) for name, each in kernel.functions.items()}
        self._tells_calls_apart = sum(sizes[each.name] for each in self._calls) <= _MAX_NODES

    def check(self) -> None:
        """Raise Unproved if a summed product or a math function may be folded in only one form."""
        calls: Iterable[AstNode | str] = reversed(self._kernel.functions)
        if self._tells_calls_apart:
            calls = self._kernel.name, *reversed(self._calls)
        calls = list(calls)
        for _ in range(_MAX_PASSES):
            self._is_settled = True
            for call in calls:
                self._function = call if isinstance(call, str) else call.name
                self._known, self._latest = self._frames[call], dict[int | None, Known]()
                self._value(self._kernel.functions[self._function].body)
            if self._is_settled:
                return
        raise Unproved("its constants pass through too many variables to follow")

    def _call(self, node: AstNode, parts: list[Known]) -> Known:
        caller, callee = self._known, self._frames[node if self._tells_calls_apart else node.name]
        parameters = self._kernel.functions[node.name].parameters
        for parameter, given, part in zip(parameters, node.children, parts, strict=True):
            self._known = callee
            is_kept = (
                parameter.type.is_signed is not None
                and parameter.number not in self._kernel.changing_variables
            )
            self._put(parameter.number, part if is_kept else _one_of([part]))
            self._known = caller
            if parameter.type.target:  # what is stored through it is behind the caller's too
                self._store(given, callee[parameter.number])
        return callee[node.name]

    def _value(self, node: AstNode) -> Known:
        parts = self._parts(node)
        match node.kind:
            case AstKind.CONSTANT:
                is_zero = _ZERO.fullmatch(self._kernel.text[node.span])
                return Known.IF_ZERO if is_zero else Known.ALWAYS
            case AstKind.VARIABLE:
                if node.type.space is Space.CONSTANT:
                    return Known.ALWAYS
                return self._latest.get(node.number, self._known[node.number])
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

    def _parts(self, node: AstNode) -> list[Known]:
        """Visit a node's children. Where paths meet, forget the last values that they assigned."""
        if node.kind is AstKind.CASE:
            self._forget(self._switches[-1])
        if node.kind not in _CONTROL:
            return list(map(self._value, node.children))
        if node.kind is AstKind.FOR and self._has_last_pass(node):
            start, condition, increment, body = node.children
            self._value(start)
            self._forget(node)
            return list(map(self._value, (condition, body, increment)))
        parts = []
        self._switches += [node] * (node.kind is AstKind.SWITCH)
        if node.kind is not AstKind.CHOICE:
            self._forget(node)
        for child in node.children:
            parts.append(self._value(child))
            self._forget(child)
        if node.kind is AstKind.SWITCH:
            self._switches.pop()
        return parts

    def _has_last_pass(self, loop: AstNode) -> bool:
        """Say whether a `for` loop surely ends with a whole pass of its body."""
        counted = self._kernel.effects.loops.get(loop)
        is_entered = counted is not None and bool(counted.passes({}))
        return is_entered and not any(each.kind is AstKind.JUMP for each in loop.walk())

    def _forget(self, node: AstNode) -> None:
        for variable in self._assigned_within(node):
            self._latest.pop(variable, None)

    def _assigned_within(self, node: AstNode) -> frozenset[int | None]:
        if node not in self._assigned:
            target = node.children[0] if node.kind is AstKind.ASSIGN else node
            own = [target.variable()] * (node.kind in (AstKind.ASSIGN, AstKind.DECLARE))
            self._assigned[node] = frozenset(own).union(*map(self._assigned_within, node.children))
        return self._assigned[node]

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
        if operator in ("+", "-") and len(parts) == 2 and Known.PRODUCT in parts:
            raise self._unproved(node)
        result = Known.NEVER if Known.NEVER in parts else _result_of(parts)
        if operator == "/" and parts[1] is not Known.IF_ZERO:
            self.may_fold_quotient |= max(result, parts[1]) >= Known.MAYBE
        is_rounded = operator == "*" and result is Known.MAYBE and node not in self._exact
        return Known.PRODUCT if is_rounded else result

    def _builtin(self, node: AstNode, parts: list[Known]) -> Known:
        if node.name in builtins.WORK_ITEM_FUNCTIONS:
            return Known.NEVER if self._hides_ids else Known.MAYBE
        if node.name.startswith("vload"):
            return _one_of(parts[-1:])
        if node.name.startswith("read_image") and not is_floating(node.children[-1].type):
            return Known.NEVER  # with integer coordinates, it only loads
        most = max(parts, default=Known.NEVER)
        if most >= Known.MAYBE and builtins.LIBRARY.fullmatch(node.name):
            raise self._unproved(node)
        if most is Known.PRODUCT and node.name == "fma":  # which is a sum if a factor is 1
            raise self._unproved(node)
        result = parts[0] if node.name.startswith("vstore") else _result_of(parts)
        for pointer in (each for each in node.children if each.type.target):
            self._store(pointer, _one_of([result]))
        return result

    def _assign(self, target: AstNode, source: AstNode, value: Known) -> None:
        self._store(
            target, _one_of([value]) if target.number in self._kernel.changing_variables else value
        )
        kind, is_whole = target.type, target.kind in (AstKind.VARIABLE, AstKind.DECLARE)
        is_number = kind.space is Space.PRIVATE and not (
            kind.target or kind.is_array or kind.is_record
        )
        if is_whole and is_number and target.number not in self._kernel.variables_in_memory:
            self._latest[target.number] = value
        else:
            self._latest.pop(target.variable(), None)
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
            f"the compiler may work out a part of `{text[:60]}` ahead of time, and so round it "
            "differently once merged. Pass its constants as arguments"
        )


def _one_of(values: list[Known]) -> Known:
    """Combine values of which one is chosen. The compiler may or may not know which."""
    most = max(values, default=Known.NEVER)
    return Known.MAYBE if most is Known.ALWAYS else most


def _result_of(operands: list[Known]) -> Known:
    """Combine the operands of an operation. One may settle it, as in `n & get_local_id(0)`."""
    if Known.NEVER in operands and max(operands) < Known.MAYBE:
        return Known.NEVER
    return Known.ALWAYS if set(operands) == {Known.ALWAYS} else max([Known.MAYBE, *operands])


def is_floating(kind: Type) -> bool:
    return kind.is_signed is None and not (kind.target or _INTEGERS.search(kind.text))
