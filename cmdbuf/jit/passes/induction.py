"""Finding that the steps of a loop repeat, but for induction variables that nothing depends on."""

from typing import NamedTuple

from cmdbuf.jit.ir import Effect, Op, Opcode, Var, leaves, variables
from cmdbuf.jit.passes.carried import CarriedValues
from cmdbuf.jit.passes.hoisting import variant_ops
from cmdbuf.jit.passes.loop_body import COUNTER, Irregular, LoopBody

_LONGEST_PERIOD = 4


class Repetition(NamedTuple):
    """From a step on, all but the induction variables are as they were a period ago."""

    period: int
    since: int
    inductions: set[Var]  # on which no guard and no command depends


def repetition_of(body: LoopBody, carried: CarriedValues) -> Repetition | None:
    """Return the shortest repetition, if there is one."""
    for period in () if body.logged_stores else range(1, _LONGEST_PERIOD + 1):
        try:
            inductions, since = carried.differing(period)
        except Irregular:
            continue
        ops = variant_ops(body, carried, inductions)
        is_unused = inductions.isdisjoint(variables(body.row, *body.awaited))
        if is_unused and all(_only_counts(op, carried, inductions) for op in ops):
            return Repetition(period, since, inductions)
    return None


def _only_counts(op: Op, carried: CarriedValues, inductions: set[Var]) -> bool:
    """Return whether an operation only advances an induction variable, and cannot fail."""
    if op.effect is Effect.READ:
        return op.location == COUNTER or any(each in carried.sources for each in op.results)
    if op.effect is not Effect.PURE or op.opcode is not Opcode.BINARY:
        return False
    is_sum = op.args[1] in ("+", "-") and {e.type for e in leaves(*op.args)} in ({int}, {float})
    return is_sum and carried.changing.intersection(op.uses) <= inductions
