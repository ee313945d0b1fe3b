"""Python's rules for operators and truth, on the tracer's values."""

import ast
import operator
import re
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.data import DICTS, MISSING, NUMBERS, TYPES_IGNORE_VALUES, module_of
from cmdbuf.jit.ir import Expr, Opcode, Symbol, infix
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.classes import class_attribute, special_method
from cmdbuf.jit.models.python.containers import (
    behind,
    contents_of,
    has_key,
    is_sequence,
    iterate,
    size_of,
    unpacked,
    viewed,
)
from cmdbuf.jit.trace.evaluation import applied, call_of, described
from cmdbuf.jit.trace.values import (
    Constant,
    Method,
    Value,
    Virtual,
    current,
    is_plain,
    path_of,
    sequence_of,
)


class Operator(NamedTuple):
    """An operator's sign, and the names of its special methods. Call it for an expression."""

    symbol: str
    name: str
    reflected: str = ""

    @property
    def compares(self) -> bool:
        return self.reflected != f"r{self.name}"

    def __call__(self, left: Value, right: Value) -> Expr:
        return infix(left, self.symbol, right)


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
_SETS = {set, frozenset}  # which only a residual call can change


def binary_op(ctx: Context, op: Operator, left: Value, right: Value) -> Value:
    """Return `left op right`."""
    recorder = ctx.recorder
    left, right = current(left), current(right)
    if isinstance(left, Constant) and isinstance(right, Constant):
        if {left.type, right.type} <= _EXACT:
            return Constant(getattr(operator, f"__{op.name}__")(left.example, right.example))
        if ctx.stack.rules.trusts_constants and np.ndarray in (left.type, right.type):
            return recorder.fold(op(left, right))
    else:
        if op.name == "add" and left.type is right.type and left.type in (list, tuple):
            return sequence_of(left.type, contents_of(ctx, left) + contents_of(ctx, right))
        if op.name == "mul" and left.type in (list, tuple) and right.type is int:
            return sequence_of(
                left.type, list(iterate(ctx, left)) * recorder.specialize(right).example
            )
    left, right = unpacked(ctx, left), unpacked(ctx, right)
    if is_plain(left) and is_plain(right):
        kinds = {left.type, right.type}
        is_typed = op.name != "pow" and kinds <= set(NUMBERS)
        is_typed &= kinds <= {bool, int, float} or (TYPES_IGNORE_VALUES and int not in kinds)
        is_typed |= op.compares and TYPES_IGNORE_VALUES and kinds <= set(NUMBERS)
        return recorder.compute(op(left, right), is_typed=is_typed)
    if op.compares and all(_compares_natively(ctx, op, each) for each in (left, right)):
        return Constant(recorder.guard(op(left, right)))
    if op.name in ("eq", "ne") and (answer := _equality(ctx, op, left, right)):
        return answer
    return _dispatch(ctx, op, left, right)


def _dispatch(ctx: Context, op: Operator, left: Value, right: Value) -> Value:
    """Ask each operand's special method in Python's order, and none of them twice."""
    attempts = [(left, op.name, right), (right, op.reflected, left)]
    is_subclass = right.type is not left.type and issubclass(right.type, left.type)
    if _gives_way(left, right):
        del attempts[0]
    elif left.type is right.type and not op.compares:
        del attempts[1]
    if is_subclass and class_attribute(ctx, right.type, f"__{op.reflected}__") is not MISSING:
        inherited = class_attribute(ctx, left.type, f"__{op.reflected}__")
        if op.compares or class_attribute(ctx, right.type, f"__{op.reflected}__") is not inherited:
            attempts.reverse()  # the subclass goes first
    what, has_declined = described(op(left, right)), False
    for owner, name, other in attempts:
        if method := special_method(ctx, owner, f"__{name}__"):
            result = ctx.call(method, [owner, other])
        elif (found := class_attribute(ctx, owner.type, f"__{name}__")) is MISSING:
            continue
        elif has_declined:
            result = ctx.graph_break(what, applied(_call_special, Constant(found), owner, other))
        else:
            break
        if result.type is not type(NotImplemented):
            return result
        has_declined = True
    if not has_declined:
        return ctx.graph_break(what, op(left, right))
    if op.name in ("eq", "ne"):
        return Constant(is_same(ctx, left, right) == (op.name == "eq"))
    raise _unsupported(op, left.type, right.type)


def _compares_natively(ctx: Context, op: Operator, value: Value) -> bool:
    """Return whether a value is a set, or leaves its comparisons to int or str."""
    base = next((each for each in (int, str) if issubclass(value.type, each)), None)
    if base is None:
        return value.type in _SETS
    names = f"__{op.name}__", f"__{op.reflected}__"
    return all(class_attribute(ctx, value.type, name) is vars(base)[name] for name in names)


def _equality(ctx: Context, op: Operator, left: Value, right: Value) -> Value | None:
    """Compare functions, classes or PyOpenCL's handles, which is by identity."""
    if isinstance(left, Constant) and isinstance(right, Constant):
        hooks = (
            special_method(ctx, each, f"__{n}__") for each in (left, right) for n in ("eq", "ne")
        )
        if ctx.stack.rules.trusts_constants or not (
            any(hooks) or {left.type, right.type} & {list, dict}
        ):
            return ctx.recorder.fold(op(left, right))
    elif all(_is_handle(each.type) for each in (left, right)):
        return ctx.recorder.compute(op(left, right))
    return None


def inplace_op(ctx: Context, op: Operator, left: Value, right: Value) -> Value:
    """Return the result of `left op= right`."""
    left, name = current(left), f"__i{op.name}__"
    if left.type is list and op.name == "add" and is_sequence(right):
        ctx.call(Constant(list.extend), [left, right])
        return left
    if method := special_method(ctx, left, name):
        if (result := ctx.call(method, [left, right])).type is not type(NotImplemented):
            return result
    elif class_attribute(ctx, left.type, name) is not MISSING:
        function, what = Constant(getattr(operator, name)), f"{path_of(left)} {op.symbol}= ..."
        return ctx.graph_break(what, call_of(function, [left, right]))
    try:
        return binary_op(ctx, op, left, right)
    except TypeError as error:
        _name_augmented(error, op, left.type, right.type)
        raise


def unary_op(ctx: Context, op: Operator, operand: Value) -> Value:
    """Return `op operand`."""
    expr = Opcode.UNARY(Symbol(op.symbol), current(operand))
    if is_plain(operand):
        return ctx.recorder.compute(expr, is_typed=operand.type in NUMBERS)
    if method := special_method(ctx, operand, f"__{op.name}__"):
        return ctx.call(method, [operand])
    return ctx.graph_break(described(expr), expr)


def is_same(ctx: Context, left: Value, right: Value) -> bool:
    """Return `left is right`."""
    if type(left) is Constant and type(right) is Constant:
        return left.example is right.example
    left, right = (
        each.made[0] if isinstance(each, Method) and each.made else current(each)
        for each in (left, right)
    )
    if left.type is not right.type or isinstance(left, Method) or isinstance(right, Method):
        return left is right
    if left is right or any(isinstance(e, Virtual) and not e.materialized for e in (left, right)):
        return left is right
    if issubclass(left.type, cl.Event):  # which a replay has only once it has submitted
        return truth_of(ctx, ctx.graph_break("a comparison of events", Opcode.IS(left, right)))
    return ctx.recorder.guard(Opcode.IS(left, right))


def contains(ctx: Context, whole: Value, part: Value) -> bool:
    """Return `part in whole`."""
    owner, view = viewed(whole) or (whole, "")
    whole, part = unpacked(ctx, behind(owner if view == "keys" else whole)), unpacked(ctx, part)
    if is_plain(whole) and is_plain(part):
        return truth_of(ctx, ctx.recorder.compute(Opcode.CONTAINS(part, whole)))
    if (
        isinstance(whole, Constant)
        and isinstance(part, Constant)
        and ctx.stack.rules.trusts_constants
    ):
        return ctx.recorder.fold(Opcode.CONTAINS(part, whole)).example
    if whole.type in _SETS and is_plain(part):
        return bool(ctx.recorder.guard(Opcode.CONTAINS(part, whole)))
    if whole.type in DICTS and (answer := has_key(ctx, whole, part)) is not None:
        return answer
    if is_sequence(whole) and isinstance(size_of(ctx, whole), Constant):
        return any(
            is_same(ctx, each, part) or truth_of(ctx, binary_op(ctx, BINARY[ast.Eq], each, part))
            for each in iterate(ctx, whole)
        )
    return truth_of(ctx, ctx.graph_break(f"in {path_of(whole)}", Opcode.CONTAINS(part, whole)))


def truth_of(ctx: Context, value: Value) -> bool:
    """Return `bool(value)`, and guard that it stays the same."""
    if type(value) is Constant and value.type in (bool, NoneType):
        return bool(value.example)
    if not ctx.stack.rules.passes_events_on and ctx.events.is_due_an_event(value := current(value)):
        return True
    value = ctx.events.counted(value)
    if isinstance(value, Virtual) and (is_sequence(value) or value.type in DICTS):
        return bool(value.parts)
    if value.type is type(NotImplemented):  # which warns, or raises
        return truth_of(ctx, ctx.graph_break("bool(NotImplemented)", Opcode.BOOL(value)))
    if isinstance(value, Constant) and (is_plain(value) or value.type is tuple):
        return bool(value.example)
    if is_plain(value) or is_sequence(value) or value.type in (*DICTS, *_SETS):
        ctx.effects.before_sizing(value)
        return ctx.recorder.guard(Opcode.BOOL(value))
    for name in "__bool__", "__len__":
        if method := special_method(ctx, value, name):
            return truth_of(ctx, ctx.call(method, [value]))
        if class_attribute(ctx, value.type, name) is not MISSING:
            return truth_of(ctx, ctx.graph_break(f"bool({path_of(value)})", Opcode.BOOL(value)))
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
    """Return whether the left operand's method is known to leave it to the right one's."""
    if left.type in (bool, int, float, complex):
        return not issubclass(right.type, int | float | complex)
    return is_plain(left) and left.type in (*NUMBERS, np.ndarray) and issubclass(right.type, Array)
