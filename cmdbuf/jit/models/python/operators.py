"""Python's rules for operators and truth, on the tracer's values."""

import ast
import operator
import re
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.ir import Role
from cmdbuf.jit.models.python.containers import Containers, behind, is_sequence, viewed
from cmdbuf.jit.trace.evaluation import path_of
from cmdbuf.jit.trace.values import (
    DICTS,
    MISSING,
    NUMBERS,
    Built,
    Constant,
    Method,
    Value,
    current,
    is_plain,
    module_of,
    tuple_of,
)


class Operator(NamedTuple):
    symbol: str
    name: str
    reflected: str = ""

    @property
    def compares(self) -> bool:
        return self.reflected != f"r{self.name}"


BINARY: dict[type, Operator] = {
    kind: Operator(symbol, name, reflected or f"r{name}")
    for kind, symbol, name, reflected in (
        *((ast.Add, "+", "add", ""), (ast.Sub, "-", "sub", ""), (ast.Mult, "*", "mul", "")),
        *((ast.Div, "/", "truediv", ""), (ast.FloorDiv, "//", "floordiv", "")),
        *((ast.Mod, "%", "mod", ""), (ast.Pow, "**", "pow", ""), (ast.MatMult, "@", "matmul", "")),
        *((ast.LShift, "<<", "lshift", ""), (ast.RShift, ">>", "rshift", "")),
        *((ast.BitAnd, "&", "and", ""), (ast.BitOr, "|", "or", ""), (ast.BitXor, "^", "xor", "")),
        *((ast.Eq, "==", "eq", "eq"), (ast.NotEq, "!=", "ne", "ne"), (ast.Lt, "<", "lt", "gt")),
        *((ast.LtE, "<=", "le", "ge"), (ast.Gt, ">", "gt", "lt"), (ast.GtE, ">=", "ge", "le")),
    )
}
UNARY = {
    ast.USub: Operator("-", "neg"),
    ast.UAdd: Operator("+", "pos"),
    ast.Invert: Operator("~", "invert"),
}
_EXACT = {bool, int, str}  # whose operators neither warn nor give a NaN
_SETS = {set, frozenset}  # which only a call that is handed over can change
# On numpy 1, a result's type can depend on a scalar's value.
TYPES_IGNORE_VALUES = int(np.__version__.partition(".")[0]) >= 2


class Operators(Containers):
    def binary(self, op: Operator, left: Value, right: Value) -> Value:
        tape, template = self.tape, f"({{}} {op.symbol} {{}})"
        left, right = current(left), current(right)
        if isinstance(left, Constant) and isinstance(right, Constant):
            if {left.kind, right.kind} <= _EXACT:
                return Constant(getattr(operator, f"__{op.name}__")(left.now, right.now))
            if self.in_library and np.ndarray in (left.kind, right.kind):
                return tape.fold(template, left, right)
        else:
            if op.name == "add" and left.kind is right.kind and left.kind in (list, tuple):
                return self.sequence(left.kind, self.contents(left) + self.contents(right))
            if op.name == "mul" and left.kind in (list, tuple) and right.kind is int:
                return self.sequence(left.kind, list(self.items(left)) * tape.pin(right).now)
        left, right = self.unpacked(left), self.unpacked(right)
        if is_plain(left) and is_plain(right):
            kinds = {left.kind, right.kind}
            is_typed = op.name != "pow" and kinds <= set(NUMBERS)
            is_typed &= kinds <= {bool, int, float} or (TYPES_IGNORE_VALUES and int not in kinds)
            is_typed |= op.compares and TYPES_IGNORE_VALUES and kinds <= set(NUMBERS)
            is_tally = op.name in ("add", "sub") and kinds in ({int}, {float})
            role = Role.TALLY if is_tally else Role.COMPUTE
            return tape.compute(template, left, right, is_typed=is_typed, role=role)
        if op.compares and all(self._compares_natively(op, each) for each in (left, right)):
            return Constant(tape.decide(template, left, right))
        if op.name in ("eq", "ne") and (answer := self._equality(op, template, left, right)):
            return answer
        return self._dispatch(op, template, left, right)

    def _dispatch(self, op: Operator, template: str, left: Value, right: Value) -> Value:
        """Ask each operand's special method in Python's order, and none of them twice."""
        attempts = [(left, op.name, right), (right, op.reflected, left)]
        is_subclass = right.kind is not left.kind and issubclass(right.kind, left.kind)
        if _gives_way(left, right):
            del attempts[0]
        elif left.kind is right.kind and not op.compares:
            del attempts[1]
        if is_subclass and self.of_class(right.kind, f"__{op.reflected}__") is not MISSING:
            inherited = self.of_class(left.kind, f"__{op.reflected}__")
            if op.compares or self.of_class(right.kind, f"__{op.reflected}__") is not inherited:
                attempts.reverse()  # the subclass goes first
        what, has_declined = template.format(path_of(left), path_of(right)), False
        for owner, name, other in attempts:
            if method := self.special_method(owner, f"__{name}__"):
                result = self.call(method, [owner, other])
            elif (found := self.of_class(owner.kind, f"__{name}__")) is MISSING:
                continue
            elif has_declined:
                given = Constant(_call_special), Constant(found), owner, other
                result = self.hand_over(what, "{}({}, {}, {})", *given)
            else:
                break
            if result.kind is not type(NotImplemented):
                return result
            has_declined = True
        if not has_declined:
            return self.hand_over(what, template, left, right)
        if op.name in ("eq", "ne"):
            return Constant(self.is_same(left, right) == (op.name == "eq"))
        raise _unsupported(op, left.kind, right.kind)

    def _compares_natively(self, op: Operator, value: Value) -> bool:
        """A set, or a subclass of int or str that leaves comparisons to those."""
        base = next((each for each in (int, str) if issubclass(value.kind, each)), None)
        if base is None:
            return value.kind in _SETS
        names = f"__{op.name}__", f"__{op.reflected}__"
        return all(self.of_class(value.kind, name) is vars(base)[name] for name in names)

    def _equality(self, op: Operator, template: str, left: Value, right: Value) -> Value | None:
        """Of functions, classes and PyOpenCL's handles, which is by identity."""
        if isinstance(left, Constant) and isinstance(right, Constant):
            hooks = (
                self.special_method(each, f"__{n}__")
                for each in (left, right)
                for n in ("eq", "ne")
            )
            if self.in_library or not (any(hooks) or {left.kind, right.kind} & {list, dict}):
                return self.tape.fold(template, left, right)
        elif all(_is_handle(each.kind) for each in (left, right)):
            return self.tape.compute(template, left, right)
        return None

    def in_place(self, op: Operator, left: Value, right: Value) -> Value:
        left, name = current(left), f"__i{op.name}__"
        if left.kind is list and op.name == "add" and is_sequence(right):
            self.call(Constant(list.extend), [left, right])
            return left
        if method := self.special_method(left, name):
            if (result := self.call(method, [left, right])).kind is not type(NotImplemented):
                return result
        elif self.of_class(left.kind, name) is not MISSING:
            function, what = Constant(getattr(operator, name)), f"{path_of(left)} {op.symbol}= ..."
            return self.hand_over(what, "{}({}, {})", function, left, right)
        try:
            return self.binary(op, left, right)
        except TypeError as error:
            _name_augmented(error, op, left.kind, right.kind)
            raise

    def unary(self, op: Operator, operand: Value) -> Value:
        template = f"({op.symbol}{{}})"
        if is_plain(operand):
            return self.tape.compute(template, current(operand), is_typed=operand.kind in NUMBERS)
        if method := self.special_method(operand, f"__{op.name}__"):
            return self.call(method, [operand])
        return self.hand_over(template.format(path_of(operand)), template, operand)

    @staticmethod
    def sequence(kind: type, parts: list[Value]) -> Value:
        return Built(list, parts) if kind is list else tuple_of(parts)

    def is_same(self, left: Value, right: Value) -> bool:
        left, right = (
            each.made[0] if isinstance(each, Method) and each.made else current(each)
            for each in (left, right)
        )
        if left.kind is not right.kind or isinstance(left, Method) or isinstance(right, Method):
            return left is right
        if isinstance(left, Constant) and isinstance(right, Constant):
            return left.now is right.now
        if left is right or any(isinstance(e, Built) and not e.escaped for e in (left, right)):
            return left is right
        if issubclass(left.kind, cl.Event):  # which a replay has only once it has submitted
            return self.truth(self.hand_over("a comparison of events", "{} is {}", left, right))
        return self.tape.decide(
            "id({}) == id({})" if left.kind in NUMBERS else "{} is {}", left, right
        )

    def contains(self, whole: Value, part: Value) -> bool:
        owner, view = viewed(whole) or (whole, "")
        whole, part = self.unpacked(behind(owner if view == "keys" else whole)), self.unpacked(part)
        if is_plain(whole) and is_plain(part):
            return self.truth(self.tape.compute("({} in {})", part, whole))
        if isinstance(whole, Constant) and isinstance(part, Constant) and self.in_library:
            return self.tape.fold("{} in {}", part, whole).now
        if whole.kind in _SETS and is_plain(part):
            return bool(self.tape.decide("{} in {}", part, whole))
        if whole.kind in DICTS and (answer := self.has_key(whole, part)) is not None:
            return answer
        if is_sequence(whole) and isinstance(self.size(whole), Constant):
            return any(
                self.is_same(each, part) or self.truth(self.binary(BINARY[ast.Eq], each, part))
                for each in self.items(whole)
            )
        return self.truth(self.hand_over(f"in {path_of(whole)}", "{} in {}", part, whole))

    def truth(self, value: Value) -> bool:
        if not self.in_library and self.is_due_an_event(value := current(value)):
            return True
        value = self.counted(value)
        if isinstance(value, Built) and (is_sequence(value) or value.kind in DICTS):
            return bool(value.parts)
        if value.kind is type(NotImplemented):  # which warns, or raises
            return self.truth(self.hand_over("bool(NotImplemented)", "bool({})", value))
        if isinstance(value, Constant) and (is_plain(value) or value.kind is tuple):
            return bool(value.now)
        if is_plain(value) or is_sequence(value) or value.kind in (*DICTS, *_SETS):
            self.before_sizing(value)
            return self.tape.decide("bool({})", value)
        for name in "__bool__", "__len__":
            if method := self.special_method(value, name):
                return self.truth(self.call(method, [value]))
            if self.of_class(value.kind, name) is not MISSING:
                return self.truth(self.hand_over(f"bool({path_of(value)})", "bool({})", value))
        return True


def _call_special(method: Any, owner: Any, other: Any) -> Any:
    """Call an attribute of the owner's class, bound as an operator would bind it."""
    bind = getattr(type(method), "__get__", None)
    return (bind(method, owner, type(owner)) if bind else method)(other)


def _unsupported(op: Operator, left: type, right: type) -> TypeError:
    """Return the error that Python raises when both operands decline."""
    kinds = f"{left.__name__!r} and {right.__name__!r}"
    if op.compares:
        return TypeError(f"{op.symbol!r} not supported between instances of {kinds}")
    symbol = "** or pow()" if op.name == "pow" else op.symbol
    return TypeError(f"unsupported operand type(s) for {symbol}: {kinds}")


def _name_augmented(error: TypeError, op: Operator, left: type, right: type) -> None:
    """Put `+=` for `+` in the error, if it is Python's complaint about these very operands."""
    kinds = " and ".join(rf"'(?:[\w.]+\.)?{re.escape(each.__name__)}'" for each in (left, right))
    pattern = rf"(unsupported operand type\(s\) for )[^:]+(: {kinds})"
    if error.args and (found := re.fullmatch(pattern, str(error.args[0]))):
        error.args = (f"{found[1]}{op.symbol}={found[2]}",)


def _is_handle(kind: type) -> bool:
    return module_of(kind) == "pyopencl._cl" and not issubclass(kind, cl.Event)


def _gives_way(left: Value, right: Value) -> bool:
    """Whether the left operand's own method is known to leave it to the right one's."""
    if left.kind in (bool, int, float, complex):
        return not issubclass(right.kind, int | float | complex)
    return is_plain(left) and left.kind in (*NUMBERS, np.ndarray) and issubclass(right.kind, Array)
