"""Finding that the steps of a loop repeat, but for its induction variables."""

from contextlib import suppress
from typing import NamedTuple

from cmdbuf.jit.ir import Effect, Op, Opcode, Var
from cmdbuf.jit.passes.carried import CarriedValues
from cmdbuf.jit.passes.irregular import Irregular

_LONGEST_PERIOD = 4


class Repetition(NamedTuple):
    """From a step on, all but the induction variables are as they were a period ago."""

    inductions: set[Var]
    since: int
    period: int


def repetition_of(carried: CarriedValues) -> Repetition:
    """Return the shortest repetition of those that have the fewest induction variables."""
    found = []
    for period in range(1, _LONGEST_PERIOD + 1):
        with suppress(Irregular):  # never for the first, which the analysis itself has used
            found.append(Repetition(*carried.differing(period), period))
    return min(found, key=lambda each: len(each.inductions))


def unrepeated_ops(
    ops: list[Op], carried: CarriedValues, inductions: set[Var], wanted: set[Var],
    buffers: set[Var],
) -> list[Op]:  # fmt: skip
    """Return those that a step needs once a period has passed, to compute the `wanted` variables.

    What has no induction variable has passed its guards before, and cannot fail. The wanted
    `buffers` have to be described too.
    """
    needed, kept, count = set(wanted), set[Op](), -1
    while count < len(kept):
        count = len(kept)
        for op in reversed(ops):
            is_new = not inductions.isdisjoint([*op.results, *op.uses])
            if is_new or not needed.isdisjoint(op.results):
                kept.add(op)
                sources = (carried.sources.get(each) for each in op.results)
                needed.update(op.uses, (each.operand for each in sources if each))
    described = buffers.union(*(op.uses for op in kept if op.effect is Effect.GUARD))
    return [
        op for op in ops if op in kept or (op.opcode is Opcode.DESCRIBE and op.uses[0] in described)
    ]
