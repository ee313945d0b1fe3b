"""What a loop has to remember of its latest steps, to make their objects once it has ended."""

from typing import Any

import attrs

from cmdbuf.jit.ir import Effect, Op, Opcode, Var, substituted, variables
from cmdbuf.jit.passes.carried import GROWING, MAX_AGE, Aged, CarriedValues
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.loop_body import LoopBody, subject


class History:
    """The result of the analysis. Making one raises Irregular if the state keeps growing."""

    def __init__(self, body: LoopBody, carried: CarriedValues) -> None:
        self._body, self._carried = body, carried
        self.needed: dict[Aged, None] = {}  # to end the loop after any step
        for each in body.stored.values():
            self._recalled(each, 0)
        # A buffer is free again once neither the last state nor the next has it.
        self.ring_sizes = {
            buffer: max((age + 2 for each, age in self.needed if each is buffer), default=1)
            for (buffer,) in (op.results for op in body.ops if op.opcode is Opcode.ALLOCATE)
        }
        self.effects = [*body.block.find(Opcode.SET_ARGUMENTS), *body.final_stores.values()]
        live_out = variables(*(op.expr for op in self.effects))
        self.live_out = {each: self._recalled(each, 0) for each in live_out}
        self.ages: dict[Var, int] = {}  # how far back each changing variable is remembered
        sources = (source for each, source in carried.sources.items() if each in carried.changing)
        for variable, age in *self.needed, *sources:
            if variable in carried.changing:
                self.ages[variable] = max(age, self.ages.get(variable, 0))

    def remaking(self) -> list[tuple[Aged, Op]]:
        """Return the operations that make the needed objects, each with its object, oldest first.

        Their operands are Aged, where those change.
        """
        return [
            (made, attrs.evolve(op, args=self._recalled_in(op, age)))
            for age in range(MAX_AGE, -1, -1)
            for op in self._body.ops
            if _makes(op) and (made := Aged(subject(op), age)) in self.needed
        ]

    def _recalled(self, operand: Any, age: int) -> Any:
        """Return what stands for an operand of so many steps ago, and note that it is needed."""
        made = self._carried.made.get(operand)
        if not made and operand not in self._carried.changing:
            return operand
        wanted = Aged(made.operand, made.age + age) if made else Aged(operand, age)
        if wanted.age > MAX_AGE:
            raise Irregular(GROWING)
        if wanted not in self.needed:
            self.needed[wanted] = None
            for op in self._body.ops if made else ():
                if _makes(op) and subject(op) is wanted.operand:
                    self._recalled_in(op, wanted.age)
        return wanted

    def _recalled_in(self, op: Op, age: int) -> tuple[Any, ...]:
        if op.opcode is Opcode.ALLOCATE:  # its buffer is in a ring
            return op.args
        return substituted(op.expr, lambda each: self._recalled(each, age)).args


def _makes(op: Op) -> bool:
    return op.effect in (Effect.NEW_OBJECT, Effect.INITIALIZE)
