"""The Python function that does the host's work for a batch of a loop's steps.

The first few steps are peeled: they run all the guards, and make their objects. The steady steps
after them run only what changes, and make nothing. No step stores anything or reaches the device.
Each leaves a row, and the few values that it takes to end the loop there. `v1_2` is what `v1` was
two steps ago.

Once it is known how many steps were taken, the last one's objects are made and the stores are done.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from textwrap import indent
from typing import Any, NamedTuple

import attrs

from cmdbuf.jit.codegen.spelling import Globals, spelled, statement
from cmdbuf.jit.ir import Block, Effect, Op, Opcode, Var, leaves, variables
from cmdbuf.jit.passes.carried import Aged, CarriedValues
from cmdbuf.jit.passes.history import History
from cmdbuf.jit.passes.hoisting import variant_ops
from cmdbuf.jit.passes.induction import Repetition, repetition_of
from cmdbuf.jit.passes.loop_body import COUNTER, Irregular, LoopBody, loop_body_of

# Steps that the device may not take are worked out for this long at most. Each may cost twice the
# time and memory of the last.
_SECONDS_TO_SPECULATE = 0.05
_SOURCE = """
def run(args, first, count, rows, awaited, noted, rings, signature_of, is_flag, note):
    keywords, endings, log, deadline = {{}}, [], [], clock() + {seconds}
    {registers} = {events} = None
    try:
        [{rings}] = rings
        for step in range(first, first + min(count, {peeled})):
{peeled_step}
        for step in range(first + {peeled}, first + count):
{steady_step}
    except Exception:  # that step will be called, and meet it again
        pass
    taken, done = yield
    {events} = done
    for [{logged}] in log[:taken]:
{logged_stores}
    if taken <= {peeled}:
        [{live_out}] = endings[taken - 1]
    else:
        if taken <= len(endings):
            [{saved}] = endings[taken - 1]
        else:
            for step in range(first + len(endings), first + taken) if {has_inductions} else ():
{induction_step}
            inductions = [{inductions}]
            [{saved}] = endings[{lead} + (taken - 1 - {lead}) % {period}]
            [{inductions}] = inductions
        step = first + taken - 1
{remake}
{effects}
    yield [{results}]
"""


class Batch(NamedTuple):
    """`run` fills the rows, and yields. It is then sent how many were taken, and their event."""

    run: Callable[..., Generator[Any, Any, None]]
    allocations: list[Any]  # one for each ring of buffers
    lead: int  # after that many steps, the buffers come round again
    period: int  # in that many
    repeats: bool  # whether all else does too, so that those rows serve for any number of steps
    has_flag: bool  # whether each row ends with the place of cond's answer
    stores_buffers: bool
    waits: bool  # whether the host waits for each step, and so has to for the batch


def compile_batch(block: Block) -> Batch | None:
    """Return the batch for the block of a whole step, or None if its steps cannot be batched."""
    try:
        body = loop_body_of(block)
        carried = CarriedValues(body)
        return _BatchWriter(body, carried, History(body, carried)).batch()
    except Irregular:
        return None


class _BatchWriter:
    def __init__(self, body: LoopBody, carried: CarriedValues, history: History) -> None:
        self._body, self._carried, self._history = body, carried, history
        self._repetition = repetition_of(body, carried)
        self._names = Globals(clock=time.monotonic)

    def batch(self) -> Batch:
        body, carried, history = self._body, self._carried, self._history
        cycle, since, inductions = self._repetition or Repetition(1, 0, set())
        peeled = carried.settled_at + max([1, *(each.age for each in history.needed)])
        lead = max(peeled, since + max([0, *history.ages.values()]))
        period = math.lcm(cycle, *history.ring_sizes.values())
        saved = [each for each in history.needed if each.operand in carried.changing]
        (submission,) = body.block.find(Opcode.SUBMIT)
        source = _SOURCE.format(
            seconds=_SECONDS_TO_SPECULATE,
            peeled=peeled,
            lead=lead,
            period=period,
            events=" = ".join(["_", *map(self._spelled, submission.results)]),
            registers=" = ".join(["_", *map(self._spelled, self._with_history(history.ages))]),
            rings="".join(f"{each.name}_ring, " for each in history.ring_sizes),
            peeled_step=_suite(3, self._peeled_step(), self._end(history.live_out, is_peeled=True)),
            steady_step=_suite(3, self._steady_step(), self._end(saved, is_peeled=False)),
            logged=self._listed(self._logged()),
            logged_stores=_suite(2, map(self._statement, body.logged_stores)),
            live_out=self._listed(history.live_out),
            saved=self._listed(saved),
            has_inductions=bool(inductions),
            induction_step=_suite(4, self._changes(inductions)),
            inductions=self._listed(self._with_history(inductions)),
            remake=_suite(2, self._remake()),
            effects=_suite(1, map(self._statement, history.effects)),
            results=self._listed(body.results),
        )
        return Batch(
            run=self._names.compiled(source, "<cmdbuf.jit batch>"),
            allocations=[leaves(op.expr)[0].value for op in body.block.find(Opcode.ALLOCATE)],
            lead=lead,
            period=period,
            repeats=self._repetition is not None,
            has_flag=body.has_flag,
            stores_buffers=any(op.args[-1] in carried.made for op in body.final_stores.values()),
            waits=bool(body.block.find(Opcode.WAIT)),
        )

    def _peeled_step(self) -> Iterator[str]:
        yield from self._shifts(self._history.ages)
        stored = self._body.stored
        registers = {location: f"stored_{at}" for at, location in enumerate(stored)}
        for op in self._body.ops:
            if op.location in registers:
                load = f"{registers[op.location]} if step > first else {self._spelled(op.expr)}"
                yield f"{op.results[0].name} = {load}"
            elif op.opcode is Opcode.ALLOCATE:
                (buffer,) = op.results
                yield f"{buffer.name}_ring.maker = {self._spelled(op.args[1])}"
                yield f"{buffer.name}, {buffer.name}_handle = {self._ring(Aged(buffer, 0))}"
            else:
                yield self._statement(op)
        yield from (f"{registers[at]} = {self._spelled(each)}" for at, each in stored.items())

    def _steady_step(self) -> Iterator[str]:
        yield from self._changes(self._carried.changing)
        for each in variables(self._body.row):
            if made := self._carried.made.get(each):
                yield f"{each.name}_handle = {self._ring(made)}[1]"

    def _changes(self, changing: set[Var]) -> Iterator[str]:
        """Yield the statements that bring these variables one step further."""
        yield from self._shifts(each for each in self._history.ages if each in changing)
        for op in variant_ops(self._body, self._carried, changing):
            is_load = op.effect is Effect.READ and op.results
            if is_load and (source := self._carried.sources.get(op.results[0])):
                op = attrs.evolve(op, opcode=Opcode.VALUE, args=(source,))  # type: ignore[arg-type]
            yield self._statement(op)

    def _end(self, ending: Iterable[Any], *, is_peeled: bool) -> Iterator[str]:
        """Yield the statements that end a step."""
        body = self._body
        yield f"rows.append({self._spelled(body.row)})"
        noted = [
            *(op.args[2] for op in body.block.find(Opcode.NOTE_EVENT)),
            *body.block.event_lists,
        ]
        for name, lists in ("awaited", body.awaited), ("noted", noted):
            for each in lists:
                if is_peeled or not self._carried.changing.isdisjoint(variables(each)):
                    yield f"{name}.append({self._spelled(each)})"
        if body.logged_stores:
            yield f"log.append(({self._listed(self._logged())}))"
        yield f"endings.append(({self._listed(ending)}))"
        if body.has_flag and not self._repetition:
            yield "if clock() > deadline: raise TimeoutError"

    def _remake(self) -> Iterator[str]:
        """Yield the statements that make the objects of the last steps, after a steady one."""
        for made, op in self._history.remaking():
            if op.opcode is Opcode.ALLOCATE:
                yield f"{self._spelled(made)} = {self._ring(made)}[0]"
            else:
                yield f"{self._spelled(made)} = " * len(op.results) + self._spelled(op.expr)
            if made.operand in self._body.block.event_lists:
                yield f"note(done, {self._spelled(made)})"
        live_out = self._history.live_out
        yield f"[{self._listed(live_out)}] = [{self._listed(live_out.values())}]"

    def _logged(self) -> list[Var]:
        return variables(*(op.expr for op in self._body.logged_stores))

    def _ring(self, made: Aged) -> str:
        step = f"(step - {made.age})" if made.age else "step"
        return f"{made.operand.name}_ring[{step} % {self._history.ring_sizes[made.operand]}]"

    def _shifts(self, remembered: Iterable[Var]) -> Iterator[str]:
        for each in remembered:
            for age in range(self._history.ages[each], 0, -1):
                yield f"{self._spelled(Aged(each, age))} = {self._spelled(Aged(each, age - 1))}"

    def _with_history(self, remembered: Iterable[Var]) -> list[Aged]:
        ages = self._history.ages
        return [Aged(each, age) for each in remembered for age in range(ages.get(each, 0) + 1)]

    def _statement(self, op: Op) -> str:
        if op.location == COUNTER:
            return f"{op.results[0].name} = step"
        return statement(op, self._leaf, "raise LookupError")

    def _leaf(self, leaf: Any) -> str:
        if type(leaf) is not Aged:
            return self._names(leaf)
        is_old = leaf.age and type(leaf.operand) is Var
        return f"{leaf.operand.name}_{leaf.age}" if is_old else self._names(leaf.operand)

    def _spelled(self, operand: Any) -> str:
        return spelled(operand, self._leaf)

    def _listed(self, operands: Iterable[Any]) -> str:
        return "".join(f"{self._spelled(each)}, " for each in operands)


def _suite(depth: int, *parts: Iterable[str]) -> str:
    return indent("\n".join(line for part in parts for line in part) or "pass", "    " * depth)
