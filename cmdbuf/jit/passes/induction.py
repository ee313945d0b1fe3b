"""Finding that the steps of a loop give the device the same work again and again."""

from typing import NamedTuple

from cmdbuf.jit.ir import Operand, variables
from cmdbuf.jit.passes.carried import CarriedValues
from cmdbuf.jit.passes.irregular import Irregular

_LONGEST_PERIOD = 4


class Repetition(NamedTuple):
    """From a step on, some operands are as they were a period ago."""

    period: int
    since: int


def repetition_of(operands: list[Operand], carried: CarriedValues) -> Repetition | None:
    """Return the shortest repetition, if no operand depends on an induction variable."""
    for period in range(1, _LONGEST_PERIOD + 1):
        try:
            inductions, since = carried.differing(period)
        except Irregular:
            continue
        if inductions.isdisjoint(variables(*operands)):
            return Repetition(period, since)
    return None
