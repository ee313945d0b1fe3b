"""A batch: generated Python that does the host's work for many steps of a loop, from one script.

The first few steps are *whole*: they run all the script's guards, and make its objects. The rest
are *bare*: they run only the lines that change, and make nothing. No step stores anything or
reaches the device. Each leaves a row, and the few values that it takes to end the loop there.
`v1_2` is what `v1` was two steps ago.

Once it is known how many were taken, the last one's objects are made, and the stores are done.
"""

import math
import struct
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from textwrap import indent
from typing import Any, NamedTuple

from cmdbuf.jit.ir import GUARDS, VARIABLE, Line, Role, Script, variables
from cmdbuf.jit.passes.carried import MAX_AGE, Aged, Irregular
from cmdbuf.jit.passes.loop_body import COUNTER, LoopStep, Repetition

_HELPERS: dict[str, Any] = {"pack_flag": struct.Struct("NN").pack, "clock": time.monotonic}
# Steps that the device may not take are worked out for this long at most. Each may cost twice the
# time and memory of the last.
_SECONDS_TO_GUESS = 0.05
_SOURCE = """
def run(args, first, count, rows, awaited, noted, rings, signature_of, is_flag):
    keywords, endings, log, deadline = {{}}, [], [], clock() + {seconds}
    {registers} = {events} = None
    try:
        [{ring_names}] = rings
        for step in range(first, first + min(count, {whole})):
{whole_step}
        for step in range(first + {whole}, first + count):
{bare_step}
    except Exception:  # that step will be called, and meet it again
        pass
    taken, done = yield
    {events} = done
    for [{logged}] in log[:taken]:
{logged_stores}
    if taken <= {whole}:
        [{whole_ending}] = endings[taken - 1]
    else:
        if taken <= len(endings):
            [{bare_ending}] = endings[taken - 1]
        else:
            for step in range(first + len(endings), first + taken) if {has_tallies} else ():
{tally_step}
            tallies = [{tallies}]
            [{bare_ending}] = endings[{lead} + (taken - 1 - {lead}) % {period}]
            [{tallies}] = tallies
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


def batch_of(script: Script, result: str) -> Batch | None:
    try:
        return _Writer(LoopStep(script, result)).batch()
    except Irregular:
        return None


class _Writer:
    def __init__(self, step: LoopStep) -> None:
        self._step, self._flow, self._repetition = step, step.flow, step.repetition()
        self._needed: dict[Aged, None] = {}  # to end the loop after a bare step
        for code in step.stored.values():
            self._recalled(code, 0)
        # A buffer is free again once neither the last state nor the next has it.
        self._allocations = {
            e.target: e.allocation[0] for e in step.lines if e.role is Role.ALLOCATE
        }
        self._ring_sizes = {
            name: max((age + 2 for code, age in self._needed if code == name), default=1)
            for name in self._allocations
        }
        settings = (each for each in step.script.committed if each.role is Role.SET_ARGUMENTS)
        self._effects = [each.code for each in (*settings, *step.replaced.values())]
        self._ending = variables([*self._effects, *step.results])
        self._recalled_ending = [self._recalled(name, 0) for name in self._ending]
        self._ages: dict[str, int] = {}  # how far back each changing variable is remembered
        carried = (each for name, each in step.flow.carried.items() if name in step.flow.changing)
        for code, age in *self._needed, *carried:
            if code in step.flow.changing:
                self._ages[code] = max(age, self._ages.get(code, 0))

    def batch(self) -> Batch:
        step, flow = self._step, self._flow
        swap, since, tallies = self._repetition or Repetition(1, 0, set())
        whole = flow.settled_at + max([1, *(each.age for each in self._needed)])
        lead = max(whole, since + max([0, *self._ages.values()]))
        period = math.lcm(swap, *self._ring_sizes.values())
        saved = [_aged(each) for each in self._needed if each.code in flow.changing]
        source = _SOURCE.format(
            seconds=_SECONDS_TO_GUESS,
            whole=whole,
            lead=lead,
            period=period,
            events=" = ".join(step.submit.done),
            registers=" = ".join(["_", *self._with_history(self._ages)]),
            ring_names=_listed(f"{name}_ring" for name in self._allocations),
            whole_step=_block(3, self._whole_step(), self._end(self._ending, is_whole=True)),
            bare_step=_block(3, self._bare_step(), self._end(saved, is_whole=False)),
            logged=_listed(variables(each.code for each in step.logged)),
            logged_stores=_block(2, (each.code for each in step.logged)),
            whole_ending=_listed(self._ending),
            bare_ending=_listed(saved),
            has_tallies=bool(tallies),
            tally_step=_block(4, self._changes(tallies)),
            tallies=_listed(self._with_history(sorted(tallies))),
            remake=_block(2, self._remake()),
            effects=_block(1, self._effects),
            results=_listed(step.results),
        )
        names = step.script.names | _HELPERS
        exec(compile(source, "<cmdbuf.jit batch>", "exec"), names)
        return Batch(
            run=names.pop("run"),
            allocations=[names[code] for code in self._allocations.values()],
            lead=lead,
            period=period,
            repeats=self._repetition is not None,
            has_flag=step.has_flag,
            stores_buffers=any(each.target in flow.made for each in step.replaced.values()),
        )

    # The steps.

    def _whole_step(self) -> Iterator[str]:
        yield from self._shifts(self._ages)
        places = {spot: f"stored_{at}" for at, spot in enumerate(self._step.stored)}
        for line in self._step.lines:
            if line.role is Role.LOAD and line.spot in places:
                yield f"{line.target} = {places[line.spot]} if step > first else {line.code}"
            elif line.role is Role.ALLOCATE:
                yield f"{line.target}_ring.maker = {line.allocation[1]}"
                yield f"{line.target}, {line.target}_handle = {self._ring(Aged(line.target, 0))}"
            else:
                yield _statement(line)
        yield from (f"{places[spot]} = {code}" for spot, code in self._step.stored.items())

    def _bare_step(self) -> Iterator[str]:
        yield from self._changes(self._flow.changing)
        for name in variables([self._step.submit.row]):
            if name in self._flow.made:
                yield f"{name}_handle = {self._ring(self._flow.made[name])}[1]"

    def _changes(self, changing: set[str]) -> Iterator[str]:
        yield from self._shifts(name for name in self._ages if name in changing)
        for line in self._step.lines_for(changing):
            source = self._flow.carried.get(line.target) if line.role is Role.LOAD else None
            yield f"{line.target} = {_aged(source)}" if source else _statement(line)

    def _end(self, ending: list[str], *, is_whole: bool) -> Iterator[str]:
        step = self._step
        yield f"rows.append({step.submit.row})"
        noted = [*step.submit.noted, *step.script.event_lists]
        for name, lists in ("awaited", step.submit.awaited), ("noted", noted):
            for code in lists:
                if is_whole or self._flow.changing.intersection(variables([code])):
                    yield f"{name}.append({code})"
        if step.logged:
            yield f"log.append(({_listed(variables(each.code for each in step.logged))}))"
        yield f"endings.append(({_listed(ending)}))"
        if step.has_flag and not self._repetition:
            yield "if clock() > deadline: raise TimeoutError"

    def _ring(self, made: Aged) -> str:
        step = f"(step - {made.age})" if made.age else "step"
        return f"{made.code}_ring[{step} % {self._ring_sizes[made.code]}]"

    def _shifts(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            for age in range(self._ages[name], 0, -1):
                yield f"{_aged(Aged(name, age))} = {_aged(Aged(name, age - 1))}"

    def _with_history(self, names: Iterable[str]) -> list[str]:
        return [_aged(Aged(n, age)) for n in names for age in range(self._ages.get(n, 0) + 1)]

    # Ending after a bare step.

    def _recalled(self, code: str, age: int) -> str:
        """The name for what a variable was that many steps ago, which is then needed."""
        made = self._flow.made.get(code)
        if not made and code not in self._flow.changing:
            return code
        wanted = Aged(made.code, made.age + age) if made else Aged(code, age)
        if wanted.age > MAX_AGE:
            raise Irregular
        if wanted not in self._needed:
            self._needed[wanted] = None
            for line in self._step.lines if made else ():
                if line.target == wanted.code and line.role in (Role.MAKE, Role.FILL):
                    self._recalled_in(line.code, wanted.age)
        return _aged(wanted)

    def _recalled_in(self, code: str, age: int) -> str:
        return VARIABLE.sub(lambda found: self._recalled(found[0], age), code)

    def _remake(self) -> Iterator[str]:
        step = self._step
        for age in range(MAX_AGE, -1, -1):
            for line in step.lines:
                if (made := Aged(line.target, age)) not in self._needed:
                    continue
                if line.role is Role.ALLOCATE:
                    yield f"{_aged(made)} = {self._ring(made)}[0]"
                elif line.role in (Role.MAKE, Role.FILL):
                    yield self._recalled_in(line.statement, age)
                if line.target in step.script.event_lists:
                    yield f"note(done, {_aged(made)})"
        yield f"[{_listed(self._ending)}] = [{_listed(self._recalled_ending)}]"


def _statement(line: Line) -> str:
    if line.role in GUARDS:
        return f"if not ({line.code}): raise LookupError"
    return f"{line.target} = step" if line.spot == COUNTER else line.statement


def _aged(value: Aged) -> str:
    return f"{value.code}_{value.age}" if value.age else value.code


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


def _block(depth: int, *parts: Iterable[str]) -> str:
    return indent("\n".join(line for part in parts for line in part) or "pass", "    " * depth)
