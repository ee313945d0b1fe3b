"""Memoizing what a step computes from a remainder alone, such as the slices of its minibatch."""

from collections.abc import Iterator
from typing import NamedTuple

from cmdbuf.jit.ir import Effect, Op, Opcode, Var

_FEWEST_OPS = 4  # that cost more than a look-up


class Memoized(NamedTuple):
    """Operations that have to run only once for each value of an integer."""

    key: Var
    ops: list[Op]


def memoized(ops: list[Op], changing: set[Var]) -> Iterator[Op | Memoized]:
    """Yield the operations, with those that depend only on a remainder grouped right after it."""
    moved = set[Op]()
    for at, op in enumerate(ops):
        if op in moved:
            continue
        yield op
        if op.opcode is Opcode.BINARY and op.args[1] == "%" and op.results[0].type is int:
            dependents = list(_dependents(op.results[0], ops[at + 1 :], changing))
            if len(dependents) >= _FEWEST_OPS:
                moved.update(dependents)
                yield Memoized(op.results[0], dependents)


def _dependents(key: Var, ops: list[Op], changing: set[Var]) -> Iterator[Op]:
    known = {key}
    for op in ops:
        inputs = changing.intersection(op.uses)
        # A shape is made by a read, so that the tracer can specialize on it.
        is_shape = op.effect is Effect.READ and op.opcode is Opcode.VALUE
        is_shape = is_shape and op.results[0].type is tuple
        if (op.effect in (Effect.PURE, Effect.GUARD) or is_shape) and inputs and inputs <= known:
            known.update(op.results)
            yield op
