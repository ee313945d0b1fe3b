"""The Python function that does the host's work for a batch of a loop's steps.

It first *plans* the steps, which changes nothing. The first few are peeled: they run all the
guards, and make their objects. The steady steps after them run only what changes, and make nothing.
Once a period has passed, they skip what comes round again. Each leaves a memo of its values, and a
row for the device unless those repeat. Late variables are left out.

Once the device has said how many steps it took and what it read, the function *commits* those. It
computes the late variables, makes the last step's objects and does the stores. `v1_2` is what `v1`
was two steps ago.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count
from textwrap import indent
from typing import Any, NamedTuple

import attrs
import numpy as np

from cmdbuf.jit.codegen.spelling import Globals, spelled, statement
from cmdbuf.jit.ir import Const, Effect, Op, Opcode, Operand, Var, variables
from cmdbuf.jit.passes.carried import Aged, CarriedValues
from cmdbuf.jit.passes.history import History
from cmdbuf.jit.passes.hoisting import variant_ops
from cmdbuf.jit.passes.induction import repetition_of, unrepeated_ops
from cmdbuf.jit.passes.loop_body import ITEM, LoopBody, subject
from cmdbuf.jit.passes.memoizing import Memoized, memoized
from cmdbuf.jit.passes.read_targets import is_like

# The device may not take the steps, and each may cost twice the time and memory of the last.
_SECONDS_TO_PLAN = 0.003
_ITEM = Const(np.ndarray.item)
_FLOATS = float, np.float32, np.float64
_LOOK_AT_THE_CLOCK = "if clock() > deadline: raise TimeoutError"
_SOURCE = """
def run(function, items, first, plan, rings, signature_of, note):
    keywords, memos, rows, deadline = {{}}, [], plan.rows, clock() + {seconds}
    tables = defaultdict(dict)
    {undefined} = None
    try:
        [{rings}] = rings
        for step, item in zip(range(first, first + {peeled}), items):
            args = (item,)
{plan_peeled}
        for step, item in zip(range(first + {peeled}, first + {settled}), items):
{plan_steady}
        for step, item in enumerate(items, first + {settled}):
{plan_repeated}
    except TimeoutError:
        plan.has_timed_out = True
    except Exception:  # that step will be called, and meet it again
        plan.ids = {{}} if memos else {{name: id(each) for name, each in locals().items()}}
    taken, done, reads, boundary = yield len(memos)
    {events} = done
    end = first + taken
    for step in range(first, min(end, first + {peeled})):
{commit_peeled}
    if taken > {peeled} + {tail}:
{commit_middle}
    for step in range(max(first + {peeled}, end - {tail}), end):
{commit_tail}
    if taken > {peeled}:
{remake}
    if taken:
{effects}
    if boundary:
        step = end
        if taken < {peeled}:
            [{peeled_memo}] = memos[taken]
        else:
            [{steady_memo}] = memos[taken]
{commit_part}
    yield None
"""


@attrs.define
class Plan:
    """What the steps of a batch have left for the driver."""

    rows: list[bytes] = attrs.Factory(list)  # if they repeat, only up to the first period's end
    registers: list[float] = attrs.Factory(list)  # what the carried ones start with
    awaited: list[list[Any]] = attrs.Factory(list)  # lists of events
    noted: list[list[Any]] = attrs.Factory(list)  # those that get the batch's event
    keepers: list[Any] = attrs.Factory(list)  # in which a step stores an object that it has made
    changed_lists: list[Any] = attrs.Factory(list)
    has_timed_out: bool = False
    ids: dict[str, int] = attrs.Factory(dict)  # of the variables' objects, if the first step failed


class BatchCode(NamedTuple):
    """`run` fills a plan, and yields the number of its steps.

    It is then sent how many were taken whole, their event, the columns of what was read, and after
    how many fragments of one more step the loop was left. It yields the outputs of that fragment.
    """

    run: Callable[..., Generator[Any, Any, None]]
    lead: int  # after that many steps, the buffers come round again
    period: int  # in that many
    repeats: bool  # whether the rows do too


def compile_batch(
    body: LoopBody, carried: CarriedValues, row: Operand, late: set[Var], inputs: list[Var]
) -> BatchCode:
    """Return the code for a body with this row. `inputs` are the late loads. Raises Irregular."""
    return _BatchWriter(body, carried, row, late, inputs).code()


def as_double(number: Any) -> float:
    """Return a number for a register. One that no double holds is left for Python to go on with."""
    value = number.item() if hasattr(number, "item") else number
    return float(value) if abs(value) < 2**1023 else math.inf


class _BatchWriter:
    def __init__(
        self, body: LoopBody, carried: CarriedValues, row: Operand, late: set[Var],
        inputs: list[Var],
    ) -> None:  # fmt: skip
        self._body, self._carried, self._history = body, carried, History(body, carried)
        self._row, self._late, self._inputs = row, late, inputs
        self._names = Globals(
            clock=time.monotonic, is_like=is_like, as_double=as_double, defaultdict=defaultdict
        )
        self._tables = count()
        self._registers = {location: f"stored_{at}" for at, location in enumerate(body.stored)}
        redone = late | carried.made.keys()
        self._redone = [op for op in body.ops if subject(op) in redone]
        ends = (each for boundary in body.step.boundaries for each in boundary.outputs)
        done = *self._redone, *filter(_outlasts_its_step, body.block.committed)
        used = {*variables(*(op.expr for op in done), *ends)}
        self._memo = [v for op in body.ops for v in op.results if v in used and v not in redone]
        self._steady_memo = [each for each in self._memo if each in carried.changing]

    def code(self) -> BatchCode:
        body, carried, history = self._body, self._carried, self._history
        inductions, since, cycle = repetition_of(carried)
        given = {*variables(self._row, *(each for _, each in self._lists()))}
        repeats = inductions.isdisjoint(given)
        variant = [op for op in variant_ops(body, carried, carried.changing) if self._is_early(op)]
        given = set() if repeats else given
        unrepeated = unrepeated_ops(variant, carried, inductions, {*self._memo, *given}, given)
        peeled = carried.settled_at + max([1, *(each.age for each in history.needed)])
        oldest = max([0, *history.ages.values()])
        lead, period = max(peeled, since + oldest), math.lcm(cycle, *history.ring_sizes.values())
        events = [each for op in body.block.committed for each in op.results]
        tail = oldest + len(self._inputs) + 1
        source = _SOURCE.format(
            seconds=_SECONDS_TO_PLAN,
            peeled=peeled,
            tail=tail,
            undefined=self._chained([*events, *self._late, *self._with_history(history.ages)]),
            events=self._chained(events),
            rings="".join(f"{each.name}_ring, " for each in history.ring_sizes),
            plan_peeled=_suite(3, self._plan_peeled()),
            settled=lead + period,
            plan_steady=_suite(3, self._plan_steady(variant, has_row=True)),
            plan_repeated=_suite(3, self._plan_steady(unrepeated, has_row=not repeats)),
            peeled_memo=self._listed(self._memo),
            steady_memo=self._listed(self._steady_memo),
            commit_peeled=_suite(2, self._commit_peeled()),
            commit_middle=_suite(2, self._commit_middle(peeled, tail)),
            commit_tail=_suite(2, self._commit_steady(self._late, is_tail=True)),
            remake=_suite(2, self._remake()),
            effects=_suite(2, map(self._statement, history.effects)),
            commit_part=_suite(2, self._commit_part()),
        )
        run = self._names.compiled(source, "<cmdbuf.jit batch>")
        return BatchCode(run, lead, period, repeats)

    # Planning.

    def _is_early(self, op: Op) -> bool:
        is_making = op.effect in (Effect.NEW_OBJECT, Effect.INITIALIZE)
        return is_making or self._late.isdisjoint([*op.results, *op.uses])

    def _plan_peeled(self) -> Iterator[str]:
        body = self._body
        yield from self._shifts(self._history.ages)
        for op in body.ops:
            if subject(op) in self._inputs:
                (load,) = op.results
                sort = self._listed([load, Const(load.type), Const(load.item)])
                yield f"if step == first: {self._statement(op)}"
                yield f"if step == first and not is_like({sort}): raise LookupError"
            elif op.opcode is Opcode.ALLOCATE:
                (buffer,) = op.results
                yield f"{buffer.name}_ring.maker = {self._spelled(op.args[1])}"
                yield f"{buffer.name}, {buffer.name}_handle = {self._ring(Aged(buffer, 0))}"
            elif self._is_early(op):
                yield self._in_peeled_step(op)
        yield f"if step == first: plan.registers += map(as_double, [{self._listed(self._inputs)}])"
        yield from self._keep_stored()
        made = self._carried.made
        keepers = (at.owner for at, op in body.final_stores.items() if op.args[-1] in made)
        yield f"plan.keepers += [{self._listed(keepers)}]"
        yield from (f"plan.{name}.append({self._spelled(each)})" for name, each in self._lists())
        yield f"rows.append({self._spelled(self._row)})"
        yield f"memos.append(({self._listed(self._memo)}))"
        yield _LOOK_AT_THE_CLOCK

    def _plan_steady(self, ops: list[Op], *, has_row: bool) -> Iterator[str]:
        carried = self._carried
        yield from self._shifts(each for each in self._history.ages if each not in self._late)
        for op in memoized(ops, carried.changing):
            yield self._looking_up(op) if isinstance(op, Memoized) else self._in_steady_step(op)
        if has_row:
            for each in variables(self._row):
                if made := carried.made.get(each):
                    yield f"{each.name}_handle = {self._ring(made)}[1]"
            for name, operand in self._lists():
                if not carried.changing.isdisjoint(variables(operand)):
                    yield f"plan.{name}.append({self._spelled(operand)})"
            yield f"rows.append({self._spelled(self._row)})"
        yield f"memos.append(({self._listed(self._steady_memo)}))"
        yield _LOOK_AT_THE_CLOCK

    def _looking_up(self, group: Memoized) -> str:
        key, results = group.key.name, self._listed(v for op in group.ops for v in op.results)
        table = f"tables[{next(self._tables)}]"
        computing = *map(self._statement, group.ops), f"{table}[{key}] = ({results})"
        return f"if {key} in {table}: [{results}] = {table}[{key}]\nelse:\n{_suite(1, computing)}"

    def _lists(self) -> Iterator[tuple[str, Operand]]:
        """Yield each list that the plan collects, after the name of its field."""
        block = self._body.block
        yield from (("awaited", each) for each in self._body.step.awaited)
        yield from (("noted", op.args[2]) for op in block.find(Opcode.NOTE_EVENT))
        for op in block.find(Opcode.SET_ITEM):
            if op.location and op.location.holder_type is list:
                yield "changed_lists", op.args[0]

    # Committing.

    def _commit_peeled(self) -> Iterator[str]:
        yield from self._shifts(self._history.ages)
        yield f"[{self._listed(self._memo)}] = memos[step - first]"
        yield from (self._redo(op, self._in_peeled_step) for op in self._redone)
        yield from (f"note(done, {each.name})" for each in self._body.block.event_lists)
        yield from self._keep_stored()
        yield from map(self._statement, self._body.logged_stores)

    def _commit_middle(self, peeled: int, tail: int) -> Iterator[str]:
        """Yield the statements for the steps between the peeled ones and the tail.

        If only floats come of them, the log has those. An array may have other names.
        """
        are_floats = all(each.type in _FLOATS for each in self._inputs)
        if self._body.logged_stores or not are_floats:
            yield f"for step in range(first + {peeled}, end - {tail}):"
            yield _suite(1, self._commit_steady(self._late_slice(), is_tail=False))
            return
        for column, load in enumerate(self._inputs, len(self._body.step.reads)):
            source, kind = self._carried.sources[load].operand, self._spelled(Const(load.type))
            yield f"{self._spelled(source)} = {kind}(reads[{column}][taken - {tail}])"

    def _commit_steady(self, wanted: set[Var], *, is_tail: bool) -> Iterator[str]:
        """Yield the statements that compute some late variables, and do the logged stores."""
        body = self._body
        needs_arrays = is_tail or body.logged_stores or any(_ITEM in op.args for op in self._redone)
        yield from self._shifts(each for each in self._history.ages if is_tail or each in wanted)
        ops = [op for op in self._redone if subject(op) in wanted]
        if is_tail or {*self._steady_memo} & {
            *variables(*(op.expr for op in ops + body.logged_stores))
        }:
            yield f"[{self._listed(self._steady_memo)}] = memos[step - first]"
        for op in ops:
            read = op.results[0] if op.results and op.results[0] in body.step.reads else None
            if read and not needs_arrays:
                # An item is far quicker than an array of one, and the tail replaces it.
                yield f"{read.name} = reads[{body.step.reads.index(read)}][step - first]"
            else:
                yield self._redo(op, self._in_steady_step)
        yield from map(self._statement, body.logged_stores)

    def _late_slice(self) -> set[Var]:
        """Return the late variables that each step needs: for a later step, or a logged store."""
        sources = (self._carried.sources[each].operand for each in self._inputs)
        wanted = {*sources, *variables(*(op.expr for op in self._body.logged_stores))}
        for op in reversed(self._redone):
            wanted.update(op.uses if subject(op) in wanted else ())
        return wanted & self._late

    def _commit_part(self) -> Iterator[str]:
        """Yield the statements for the part of a step, with all the steps before it stored."""
        body, start = self._body, 0
        for number, (position, commits, outputs) in enumerate(body.step.boundaries, 1):
            ops = (op for op in body.ops[start:position] if op in self._redone)
            yield from (self._redo(op, self._statement) for op in ops)
            effects = (op for op in body.block.committed[:commits] if _outlasts_its_step(op))
            ending = *map(self._statement, effects), f"yield [{self._listed(outputs)}]"
            yield f"if boundary == {number}:\n{_suite(1, ending)}"
            start = position

    def _redo(self, op: Op, spell: Callable[[Op], str]) -> str:
        reads, result = self._body.step.reads, subject(op)
        if result and result in reads:
            return f"{result.name} = reads[{reads.index(result)}][step - first, ...].copy()"
        if result and op.opcode is Opcode.ALLOCATE:
            return f"{result.name} = {self._ring(Aged(result, 0))}[0]"
        return spell(op)

    def _remake(self) -> Iterator[str]:
        """Yield the statements that make the objects of the last steps, after a steady one."""
        for made, op in self._history.remaking():
            if op.opcode is Opcode.ALLOCATE:
                yield f"{self._spelled(made)} = {self._ring(made)}[0]"
            else:
                yield f"{self._spelled(made)} = " * len(op.results) + self._spelled(op.expr)
        for made, _ in self._history.remaking():
            if made.operand in self._body.block.event_lists:
                yield f"note(done, {self._spelled(made)})"
        live_out = self._history.live_out
        yield f"[{self._listed(live_out)}] = [{self._listed(live_out.values())}]"

    # Values from earlier steps.

    def _in_peeled_step(self, op: Op) -> str:
        if op.location not in self._registers:
            return self._statement(op)
        load = f"{self._registers[op.location]} if step > first else {self._spelled(op.expr)}"
        return f"{op.results[0].name} = {load}"

    def _in_steady_step(self, op: Op) -> str:
        if op.effect is Effect.READ and (source := self._carried.sources.get(subject(op))):  # type: ignore[arg-type]
            op = attrs.evolve(op, opcode=Opcode.VALUE, args=(source,))  # type: ignore[arg-type]
        return self._statement(op)

    def _keep_stored(self) -> Iterator[str]:
        for location, value in self._body.stored.items():
            yield f"{self._registers[location]} = {self._spelled(value)}"

    def _shifts(self, remembered: Iterable[Var]) -> Iterator[str]:
        for each in remembered:
            for age in range(self._history.ages[each], 0, -1):
                yield f"{self._spelled(Aged(each, age))} = {self._spelled(Aged(each, age - 1))}"

    def _with_history(self, remembered: Iterable[Var]) -> list[Aged]:
        ages = self._history.ages
        return [Aged(each, age) for each in remembered for age in range(ages.get(each, 0) + 1)]

    def _ring(self, made: Aged) -> str:
        step = f"(step - {made.age})" if made.age else "step"
        return f"{made.operand.name}_ring[{step} % {self._history.ring_sizes[made.operand]}]"

    # Spelling.

    def _statement(self, op: Op) -> str:
        if op.location == ITEM:
            return f"{op.results[0].name} = item"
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

    def _chained(self, operands: Iterable[Any]) -> str:
        return " = ".join(["_", *map(self._spelled, operands)])


def _outlasts_its_step(op: Op) -> bool:
    return op.opcode is Opcode.SET_ARGUMENTS or op.effect is Effect.WRITE


def _suite(depth: int, *parts: Iterable[str]) -> str:
    return indent("\n".join(line for part in parts for line in part) or "pass", "    " * depth)
