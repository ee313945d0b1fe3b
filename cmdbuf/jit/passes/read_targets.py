"""Giving each read of one number a variable of its own, which no later read changes.

`get()` reads into a new array, which is such a variable already. A program may instead read into an
array that it keeps. What is computed from that is then computed from the latest read's variable,
and the array is only stored to.
"""

import attrs
import numpy as np

from cmdbuf.jit.data import contiguous_bytes
from cmdbuf.jit.ir import (
    Block,
    Const,
    Effect,
    Expr,
    Location,
    Op,
    Opcode,
    Symbol,
    Var,
    leaves,
    method_call,
    substituted,
)
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.runtime.memory import transfer_fits

_BLANK_ARRAYS = Const(np.empty), Const(np.zeros)
_OF_LAYOUT = Const(transfer_fits), Const(contiguous_bytes), Symbol("dtype")


def is_like(number: object, kind: type, item: object) -> bool:
    """Return whether a number, or an array of one item, is of the sort that a variable was."""
    return type(number) is kind and (not item or (number.shape, number.dtype) == item)  # type: ignore[attr-defined]


def target_of(transfer: Op) -> Var:
    """Return the array that a transfer reads one number into, or raise Irregular."""
    function, _, _, host, offset, *_ = transfer.args
    is_read = isinstance(function, Const) and "read" in function.value.__name__
    if not (is_read and isinstance(host, Var) and host.item and isinstance(offset, Const)):
        raise Irregular("it uploads an array, or reads more than one number at once")
    return host


def is_blank(maker: Op | None) -> bool:
    """Return whether an operation makes the same new array each time."""
    return bool(maker and maker.args[0] in _BLANK_ARRAYS and not maker.uses)


def without_early_uses(block: Block, blank: list[Var]) -> list[Op]:
    """Return a block's guarded part, in which nothing uses some blank arrays that it reads into.

    Mere checks of their layouts are dropped. If anything is computed, as for an upload, that is
    done with other such arrays.
    """
    derived = block.derived_from(blank)
    looks = [op for op in block.guarded if not derived.isdisjoint(op.uses)]
    is_used = any(e in derived and e not in blank for op in block.committed for e in op.uses)
    if not is_used and all(op.effect in (Effect.GUARD, Effect.READ) for op in looks):
        return [op for op in block.guarded if op not in looks]
    if any(op.results and op.results[0].type is np.ndarray for op in looks):
        raise Irregular("it takes a view of an array that it reads into")
    twins, ops = {each: Var(f"{each.name}_before", np.ndarray) for each in blank}, []
    for op in block.guarded:
        ops.append(attrs.evolve(op, args=substituted(op.expr, lambda e: twins.get(e, e)).args))
        ops += (attrs.evolve(op, results=(twins[e],)) for e in op.results if e in twins)
    return ops


def looks_into(op: Op) -> bool:
    """Return whether an operation's outcome may depend on the items of the arrays that it uses."""
    shown = op.args[0] if op.opcode is Opcode.VALUE or op.opcode is Opcode.NOT else op.expr
    opcode = shown.opcode if isinstance(shown, Expr) else None
    if op.effect is Effect.GUARD:
        is_of_layout = any(each in _OF_LAYOUT for each in _parts(op.expr))
        return not (is_of_layout or opcode in (Opcode.HAS_TYPE, Opcode.IS))
    is_display = opcode in (Opcode.TUPLE, Opcode.LIST)
    return op.effect in (Effect.PURE, Effect.NEW_DATA) and not is_display


def _parts(operand: object) -> list[object]:
    is_compound = isinstance(operand, Expr)
    return [e for part in operand.args for e in _parts(part)] if is_compound else [operand]  # type: ignore[attr-defined]


class KeptArrays:
    """Follows the contents of the program's own arrays that a step reads into."""

    def __init__(self, targets: set[Var]) -> None:
        self._targets = targets
        self._latest: dict[Var, Var] = {}  # the variable with each one's contents
        self._others: dict[Var, None] = {}  # arrays that are looked into
        self._count = 0

    def rewritten(self, op: Op, block: Block) -> list[Op]:
        """Return an operation that looks at the latest contents, after any that load those."""
        arrays = [each for each in op.uses if issubclass(each.type, np.ndarray | np.void)]
        if not (self._targets and arrays and looks_into(op)):
            return [op]
        self._others |= dict.fromkeys(each for each in arrays if each not in self._targets)
        loads = []
        for array in self._targets.intersection(arrays):
            callee = getattr(leaves(op.expr)[0], "value", None)
            is_new = op.opcode in (Opcode.BINARY, Opcode.UNARY) or isinstance(callee, np.ufunc)
            if not is_new and any(each.type is np.ndarray for each in op.results):
                raise Irregular("it takes a view of an array that it reads into")
            if array not in self._latest:
                copy, location = self._new_contents(array), _contents_of(array)
                loads.append(
                    Op.of(Effect.READ, method_call(array, "copy"), copy, location=location)
                )
                block.reads.append(location)
        latest = substituted(op.expr, lambda leaf: self._latest.get(leaf, leaf))
        return [*loads, attrs.evolve(op, args=latest.args)]

    def read_into(self, array: Var) -> tuple[Op, Op]:
        """Return the operation that stands for a read, and the store to the program's array."""
        assert array.item is not None
        contents = self._new_contents(array)
        blank = Opcode.CALL(Const(np.empty), *map(Const, array.item))
        store = Opcode.SET_ATTR(array, Symbol("flat"), contents)
        return (
            Op.of(Effect.NEW_DATA, blank, contents),
            Op.of(Effect.WRITE, store, location=_contents_of(array)),
        )

    def guards(self, late: set[Var]) -> list[Op]:
        """Return the guards that each array is as it was traced, and has no other name."""
        conditions = []
        for array in self._targets:
            conditions.append(
                Opcode.CALL(Const(is_like), array, Const(np.ndarray), Const(array.item))
            )
            others = [*self._others, *self._targets]
            conditions += (
                Opcode.NOT(Opcode.CALL(Const(np.may_share_memory), array, each))
                for each in others
                if each is not array and each not in late
            )
        return [Op.of(Effect.GUARD, each) for each in conditions]

    def _new_contents(self, array: Var) -> Var:
        self._count += 1
        contents = self._latest[array] = Var(f"{array.name}_read{self._count}", np.ndarray)
        contents.item = array.item
        return contents


def _contents_of(array: Var) -> Location:
    return Location(array, "flat", True, array, np.ndarray)
