"""Moving the arithmetic on scalars that a step reads out of Python, where that gives the same bits.

A variable is *late* if it depends on a read, in this step or an earlier one. Each operation on late
variables becomes instructions on doubles. A float32 is computed as a double and then rounded, which
gives the same for these operations. The loop is left wherever a guard fails, or Python or numpy
might raise, warn or wrap around: at any value that is not finite, or does not fit its type.
"""

import math
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from cmdbuf.ir.scalars import Instruction, Operation
from cmdbuf.jit.data import NUMBERS, TYPES_IGNORE_VALUES, bytes_of, contiguous_bytes
from cmdbuf.jit.ir import Const, Effect, Expr, Op, Opcode, Var
from cmdbuf.jit.passes.carried import Aged
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.joining import Joined

_FLOAT32, _FLOAT64, _BOOL = map(np.dtype, "fd?")
_LARGEST_INT = 2**53 - 1  # that a double tells from its neighbours
_ARITHMETIC = {
    **dict.fromkeys(["+", np.add], Operation.ADD),
    **dict.fromkeys(["-", np.subtract], Operation.SUBTRACT),
    **dict.fromkeys(["*", np.multiply], Operation.MULTIPLY),
    **dict.fromkeys(["/", np.true_divide], Operation.DIVIDE),
}
_UNARY = {
    **dict.fromkeys(["+", np.positive], Operation.MOVE),
    **dict.fromkeys(["-", np.negative], Operation.NEGATE),
    **dict.fromkeys([abs, np.absolute, np.fabs, math.fabs], Operation.ABSOLUTE),
    **dict.fromkeys([np.sqrt, math.sqrt], Operation.ROOT),
}
_ANSWERS_IF_FINITE = {
    **dict.fromkeys([math.isfinite, np.isfinite], True),
    **dict.fromkeys([math.isnan, math.isinf, np.isnan, np.isinf], False),
}
_ON_ARRAYS = bool, abs, np.ndarray.item  # with the ufuncs, these take an array that has an axis


class Number(NamedTuple):
    """A register with a number that is finite, and is exactly what Python would have."""

    register: int
    kind: Any  # a dtype, or else bool, int or float


@attrs.define
class Section:
    """The instructions for the guarded part of one fragment."""

    inputs: dict[Var, int] = attrs.Factory(dict)  # early variables, each with its register
    instructions: list[Instruction] = attrs.Factory(list)
    outputs: dict[Var, tuple[int, np.dtype[Any]]] = attrs.Factory(dict)  # bytes for a command


def late_variables(step: Joined, sources: Mapping[Var, Aged]) -> set[Var]:
    """Return those that depend on a read. An object that only refers to one is not among them.

    `sources` has the loads that find what an earlier step has computed.
    """
    late, count = set(step.reads), 0
    while count < len(late):
        count = len(late)
        for op in step.block.guarded:
            source = op.results and sources.get(op.results[0])
            is_late = not late.isdisjoint(op.uses) or (source and source.operand in late)
            if is_late and op.effect is not Effect.NEW_OBJECT:
                late.update(op.results)
    return late


def reports_underflow() -> bool:
    """Return whether numpy has been asked to report what no instruction leaves the loop for."""
    return np.geterr()["under"] != "ignore"


def kind_of(operand: Var | Const) -> Any:
    """Return the kind of number that an operand is, or raise Irregular if it is none."""
    kind = operand.type
    if isinstance(operand, Var) and operand.item:
        kind = operand.item.dtype
    elif kind in NUMBERS and issubclass(kind, np.generic):
        kind = np.dtype(kind)
    if isinstance(kind, np.dtype):
        is_known = kind.isnative and (kind.kind in "biu" or kind in (_FLOAT32, _FLOAT64))
    else:
        is_known = kind in (bool, int, float)
    if not is_known:
        raise Irregular(f"it computes with what it has read and a {operand.type.__name__}")
    return kind


def _common_dtype(*operands: Any) -> np.dtype[Any]:
    """Return the dtype in which numpy computes, or raise Irregular if that depends on a value."""
    if not all(isinstance(each, Var | Const) for each in operands):
        raise _inexact(operands)
    kinds = [kind_of(each) for each in operands]
    if TYPES_IGNORE_VALUES:
        return np.result_type(*(each if isinstance(each, np.dtype) else each() for each in kinds))
    # Beside an array that has an axis, numpy 1 takes a scalar for the least type that holds it.
    axes = [kind_of(each) for each in operands if _has_axis(each)]
    if not axes or _FLOAT64 in axes:
        return np.result_type(*kinds)
    if any(isinstance(each, Var) and np.dtype(kind_of(each)) not in axes for each in operands):
        raise Irregular("on numpy 1, a result's dtype depends on a number that it computes with")
    return np.result_type(*(e.value if isinstance(e, Const) else kind_of(e) for e in operands))


def _has_axis(operand: Any) -> bool:
    return isinstance(operand, Var) and bool(operand.item and operand.item.shape)


class ScalarProgram:
    """The instructions for one step. Making one raises Irregular if any would not be exact."""

    def __init__(self, step: Joined, sources: Mapping[Var, Aged], late: set[Var]) -> None:
        self._late, self._numbers = late, dict[Var, Number]()
        self.size = 0  # in registers. The carried ones come first
        self.carried = {v: self._new() for v in sources if v in late}
        self.reads = {each: self._new() for each in step.reads if kind_of(each) is not None}
        self.sections: list[Section] = []  # one for each fragment, and one that ends the step
        self._registers = self.carried | self.reads  # with those that have yet to be checked
        ends = [each.position for each in step.boundaries]
        for start, stop in zip([0, *ends], [*ends, None], strict=True):
            self.sections.append(Section())
            for op in step.block.guarded[start:stop]:
                if not late.isdisjoint(op.uses):
                    self._lower(op)
        self.sections.append(Section())
        self._carry(sources)

    def _carry(self, sources: Mapping[Var, Aged]) -> None:
        """Move each value into the register of the load that finds it in the next step."""
        moves = []
        for load, register in self.carried.items():
            source, age = sources[load]
            is_alike = (source.type, source.item) == (load.type, load.item)
            if not (age == 1 and is_alike and kind_of(load) is not None):
                raise Irregular("a number that it has read changes its type, or is kept long")
            moves.append((register, self._emit(Operation.MOVE, self._registers[source])))
        self.sections[-1].instructions += (Instruction(Operation.MOVE, *each) for each in moves)

    def _lower(self, op: Op) -> None:
        shown = op.args[0] if op.opcode is Opcode.VALUE else op.expr
        is_display = isinstance(shown, Expr) and shown.opcode in (Opcode.TUPLE, Opcode.LIST)
        if op.effect is Effect.GUARD:
            self._emit(Operation.REQUIRE, self._condition(op.expr))
        elif is_display or op.effect in (Effect.NEW_OBJECT, Effect.INITIALIZE):
            pass  # the host makes it afterwards, which cannot fail
        elif not op.results or op.effect is Effect.READ:
            raise _inexact(op.expr)
        elif (result := op.results[0]).type is bytes:
            self.sections[-1].outputs[result] = self._packed(op.expr)
        else:
            self._numbers[result] = number = self._computed(op.expr, result)
            self._registers[result] = number.register

    # Instructions.

    def _new(self) -> int:
        self.size += 1
        return self.size - 1

    def _emit(self, operation: Operation, *operands: int) -> int:
        self.sections[-1].instructions.append(Instruction(operation, self._new(), *operands))
        return self.size - 1

    def _constant(self, value: float) -> int:
        return self._emit(Operation.CONSTANT, *struct.unpack("Q", struct.pack("d", value)))

    def _not(self, register: int) -> int:
        return self._emit(Operation.EQUAL, register, self._constant(0))

    def _require_at_most(self, left: int, right: int) -> None:
        self._emit(Operation.REQUIRE, self._emit(Operation.AT_MOST, left, right))

    def _fitted(self, register: int, kind: Any) -> Number:
        """Round a double to a kind of number, and leave the loop unless it fits."""
        if (dtype := np.dtype(kind)).kind == "b":
            return Number(self._not(self._not(register)), kind)
        if dtype.kind in "iu":
            register, limits = self._emit(Operation.TRUNCATE, register), np.iinfo(dtype)
            self._require_at_most(self._constant(max(limits.min, -_LARGEST_INT)), register)
            self._require_at_most(register, self._constant(min(limits.max, _LARGEST_INT)))
            return Number(register, kind)
        size = self._emit(Operation.ABSOLUTE, register)
        self._require_at_most(size, self._constant(float(np.finfo(dtype).max)))
        if dtype == _FLOAT64:
            return Number(register, kind)
        is_normal = self._emit(Operation.AT_MOST, self._constant(float(np.finfo(dtype).tiny)), size)
        self._emit(Operation.REQUIRE, self._emit(Operation.ADD, is_normal, self._not(size)))
        return Number(self._emit(Operation.TO_FLOAT32, register), kind)

    # Operands.

    def _number(self, operand: Any) -> Number:
        if not isinstance(operand, Var | Const):
            raise _inexact(operand)
        kind = kind_of(operand)
        if isinstance(operand, Const):
            if (
                isinstance(operand.value, int | np.integer)
                and abs(int(operand.value)) > _LARGEST_INT
            ):
                raise _inexact(operand)
            return Number(self._constant(operand.value), kind)
        if operand not in self._numbers:
            if operand not in self._late:
                if _has_axis(operand):
                    raise _inexact(operand)
                self._registers[operand] = self.sections[-1].inputs[operand] = self._new()
            self._numbers[operand] = self._fitted(self._registers[operand], kind)
        return self._numbers[operand]

    def _cast(self, operand: Any, kind: Any) -> int:
        """Return the register of an operand, as numpy converts it for an operation."""
        number, dtype = self._number(operand), np.dtype(kind)
        is_exact = np.dtype(number.kind) == dtype or dtype == _FLOAT64
        return number.register if is_exact else self._fitted(number.register, kind).register

    def _compared(self, left: Any, right: Any) -> tuple[int, int]:
        """Return the registers of two operands, as they are converted to be compared."""
        kind = _FLOAT32 if _common_dtype(left, right) == _FLOAT32 else _FLOAT64
        return self._cast(left, kind), self._cast(right, kind)

    # Expressions.

    def _condition(self, operand: Any) -> int:
        """Return a register that is zero if an operand is false."""
        if not isinstance(operand, Expr):
            return self._number(operand).register
        match operand.opcode, operand.args:
            case Opcode.NOT, (inner,):
                return self._not(self._condition(inner))
            case Opcode.BOOL, (inner,):
                return self._condition(inner)
            # The operands settle these, but for a choice by `min` or `max`, which sees to its own.
            case Opcode.HAS_TYPE, _:
                return self._constant(1)
            case Opcode.GET_ATTR, (_, "hasobject"):
                return self._constant(0)
            case Opcode.BINARY, (Expr(Opcode.CALL, (Const() as function, _)), "==", Const()):
                if function.value is contiguous_bytes:
                    return self._constant(1)
        raise _inexact(operand)

    def _computed(self, expr: Expr, result: Var) -> Number:
        """Return the result of an expression, whose kind is that of a variable."""
        kind = kind_of(result)
        match expr.opcode, expr.args:
            case Opcode.BINARY, (left, sign, right):
                function, args = sign, [left, right]
            case Opcode.UNARY, (sign, operand):
                function, args = sign, [operand]
            case Opcode.CALL, (Const() as callee, *args):
                function = callee.value
                takes_axes = isinstance(function, np.ufunc) or any(
                    function is e for e in _ON_ARRAYS
                )
                if not takes_axes and any(map(_has_axis, args)):
                    raise _inexact(expr)
            case Opcode.GET_ITEM, (Var() as array, Const()):
                return Number(self._number(array).register, kind)
            case Opcode.GET_ATTR, (operand, "real"):
                return self._number(operand)
            case _:
                raise _inexact(expr)
        if (register := self._applied(function, args, result)) is None:
            raise _inexact(expr)
        return Number(register, kind)

    def _applied(self, function: Any, args: list[Any], result: Var) -> int | None:
        kind = kind_of(result)
        is_truth = np.dtype(kind) == _BOOL
        table = _UNARY if len(args) == 1 else _ARITHMETIC if len(args) == 2 else {}
        if function in table and not is_truth:
            _common_dtype(*args)  # which raises if the result's kind may change
            operands = [self._cast(each, kind) for each in args]
            return self._fitted(self._emit(table[function], *operands), kind).register
        if len(args) == 1 and function in (*NUMBERS, np.ndarray.item, np.generic.item):
            return self._fitted(self._number(args[0]).register, kind).register
        if len(args) == 1 and function in _ANSWERS_IF_FINITE and isinstance(args[0], Var):
            self._number(args[0])
            return self._constant(_ANSWERS_IF_FINITE[function])
        if len(args) == 2 and function in (min, max):
            return self._chosen(args, result, is_least=function is min)
        if len(args) == 2 and function in _COMPARISONS:
            return _COMPARISONS[function](self, *self._compared(*args))
        return None

    def _chosen(self, args: list[Any], result: Var, *, is_least: bool) -> int | None:
        """Return the result of `min` or `max`, which is one of its operands."""
        first, second = self._compared(*args)
        is_second = self._emit(Operation.LESS, *((second, first) if is_least else (first, second)))
        fitting = [each for each in args if each.type is result.type]
        if len(fitting) == 1:  # a guard on its type follows
            is_first = fitting[0] is args[0]
            self._emit(Operation.REQUIRE, self._not(is_second) if is_first else is_second)
            return self._number(fitting[0]).register
        chosen = self._emit(Operation.MOVE, first)
        self.sections[-1].instructions.append(
            Instruction(Operation.MOVE_IF, chosen, second, is_second)
        )
        return None if result.item else chosen

    def _packed(self, expr: Expr) -> tuple[int, np.dtype[Any]]:
        """Return the register and the type of the bytes for a command's scalar."""
        match expr.opcode, expr.args:
            case Opcode.CALL, (Const() as function, Expr(Opcode.TUPLE, (Var() as number,))):
                if function.value is bytes_of:
                    return self._number(number).register, np.dtype(kind_of(number))
            case Opcode.CALL, (Const() as function, Const() as layout, Var() as number):
                if function.value is struct.pack and layout.value in tuple("bBhHiIlLqQfd"):
                    dtype = np.dtype(layout.value)
                    return self._cast(number, dtype), dtype
        raise _inexact(expr)


def _comparison(
    operation: Operation, is_swapped: bool, is_negated: bool, program: ScalarProgram, *both: int
) -> int:
    answer = program._emit(operation, *(reversed(both) if is_swapped else both))
    return program._not(answer) if is_negated else answer


_COMPARISONS: dict[Any, Callable[..., int]] = {
    "<": partial(_comparison, Operation.LESS, False, False),
    ">": partial(_comparison, Operation.LESS, True, False),
    "<=": partial(_comparison, Operation.AT_MOST, False, False),
    ">=": partial(_comparison, Operation.AT_MOST, True, False),
    "==": partial(_comparison, Operation.EQUAL, False, False),
    "!=": partial(_comparison, Operation.EQUAL, False, True),
}


def _inexact(operand: Any) -> Irregular:
    if isinstance(operand, Expr) and operand.opcode in (Opcode.CALL, Opcode.BINARY):
        operand = operand.args[operand.opcode is Opcode.BINARY]
    name = operand.opcode.name.lower() if isinstance(operand, Expr) else repr(operand)
    return Irregular(f"only Python can do `{name}` on a number that it has read")
