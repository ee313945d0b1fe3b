"""A batch: generated Python that does the host's work for many steps of a loop, from one script.

The first few steps are *whole*: they run all the script's guards, and make its objects. The rest
are *bare*: they run only the lines that change, and make nothing. No step stores anything or
reaches the device. Each leaves a row, and the few values that it takes to end the loop there.

Once it is known how many were taken, the last one's objects are made, and the stores are done.
"""

import math
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from textwrap import indent
from typing import Any, NamedTuple

from cmdbuf.frontends.jit.flow import MAX_AGE, Aged, Flow, Irregular
from cmdbuf.frontends.jit.script import GUARDS, VARIABLE, Key, Line, Role, Script, Spot, variables
from cmdbuf.frontends.jit.values import NUMBERS

_STATE, _COUNTER = (Spot("args", at, False, "args", tuple) for at in range(2))
_LONGEST_SWAP = 4
_SOURCE = """
def run(args, first, count, rows, awaited, noted, rings, card_of, is_flag):
    keywords, endings, log = {{}}, [], []
    {registers} = {done} = None
    try:
        [{ring_names}] = rings
        for step in range(first, first + min(count, {whole})):
{whole_step}
        for step in range(first + {whole}, first + count):
{bare_step}
    except Exception:  # that step will be called, and meet it again
        pass
    taken, {done} = yield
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
        return _Writer(script, result).batch()
    except Irregular:
        return None


class _Writer:
    def __init__(self, script: Script, result: str) -> None:
        if script.submit is None or script.gives_event:
            raise Irregular
        self._script, self._submit = script, script.submit
        self._results = list(script.parts[result].values())
        stores = [each for each in script.committed if each.role is Role.STORE]
        # The next step is given these, and only the last step's are done.
        self._kept = {e.spot: e for e in stores if e.spot and not isinstance(e.spot.key, Key)}
        self._logged = [each for each in stores if each.spot not in self._kept]
        self._stored = {spot: each.target for spot, each in self._kept.items()}
        self._stored[_STATE] = self._results[0]
        makes = (e for e in script.committed if e.role in _MAKES and e.target != result)
        self._lines = [*script.guarded, *self._store_guards(stores), *makes]
        self._has_flag = self._add_answer()
        self._trim_counter(stores)
        self._flow = flow = Flow(self._lines, script.parts, self._stored, _COUNTER)
        if not all(flow.is_fixed(spot.owner) for spot in self._kept):
            raise Irregular
        if any(name in flow.made for name in variables(each.code for each in self._logged)):
            raise Irregular
        self._needed: dict[Aged, None] = {}  # to end the loop after a bare step

    def _trim_counter(self, stores: list[Line]) -> None:
        """The step's number needs no guard. If nothing uses it, the steps may all be alike."""
        counter = next(each.target for each in self._lines if each.spot == _COUNTER)
        lines = [e for e in self._lines if e.target != counter or e.role is Role.LOAD]
        is_used = counter in variables([*self._results, *(e.code for e in lines + stores)])
        self._lines = [each for each in lines if is_used or each.target != counter]

    def _store_guards(self, stores: list[Line]) -> Iterator[Line]:
        """The stores wait, so no step may read them but by the very spot that they were made to."""
        spots = [each.spot for each in stores if each.spot]
        conditions: dict[str, None] = {}
        for store in spots:
            is_kept = store in self._kept
            if is_kept and store.kind is not list:  # and it does not add a key
                test = "{1!r} in {0}" if store.kind is dict else "hasattr({0}, {1!r})"
                if type(store.key) not in (str, int):
                    raise Irregular
                conditions[test.format(store.holder, store.key)] = None
            for other in [*self._script.reads, *self._kept]:
                is_near = not is_kept or other.key is Key.ANY or other.key == store.key
                if other.kind is store.kind and is_near and not (is_kept and other == store):
                    conditions[f"{other.holder} is not {store.holder}"] = None
        return (Line(Role.GUARD, each) for each in conditions)

    def _add_answer(self) -> bool:
        """That of a `cond`: a guard if the host has it, and else the end of the row."""
        if len(self._results) == 1:
            return False
        answer = self._results[1]
        kind = self._script.kinds.get(answer, bool)
        if kind in NUMBERS:
            self._lines.append(Line(Role.PIN, answer))
            return False
        memory, offset, events = "v01", "v02", "v03"  # which no script has
        self._lines.append(Line(Role.GUARD, f"is_flag({answer})"))
        for name, key in (memory, "base_data"), (offset, "offset"), (events, "events"):
            self._lines.append(Line(Role.LOAD, f"{answer}.{key}", name, Spot(answer, key, True)))
        self._lines.append(Line(Role.CARD, memory))
        row, awaited = self._submit.row, self._submit.awaited
        row = f"{row} + pack_flag({memory}_handle, {offset})"
        self._submit = self._submit._replace(row=row, awaited=[*awaited, events])
        return True

    def batch(self) -> Batch:
        script, flow = self._script, self._flow
        for code in self._stored.values():
            self._recalled(code, 0)
        # A buffer is free again once neither the last state nor the next has it.
        allocations = {each.target: each.code for each in self._lines if each.role is Role.ALLOCATE}
        self._ring_sizes = {
            name: max((age + 2 for code, age in self._needed if code == name), default=1)
            for name in allocations
        }
        effects = [each.code for each in script.committed if each.role is Role.SET_ARGUMENTS]
        effects += [each.code for each in self._kept.values()]
        ending = variables([*effects, *self._results])
        remake = self._remake(ending)
        saved = _registers(each for each in self._needed if each.code in flow.changing)
        self._ages = dict[str, int]()
        for code, age in [
            *self._needed,
            *(flow.carried[n] for n in flow.changing & {*flow.carried}),
        ]:
            if code in flow.changing:
                self._ages[code] = max(age, self._ages.get(code, 0))
        whole = flow.settled_at + max([1, *(each.age for each in self._needed)])
        swap, since, tallies = self._repetition()
        lead = max(whole, since + max([0, *self._ages.values()]))
        period = math.lcm(swap or 1, *self._ring_sizes.values())
        source = _SOURCE.format(
            registers=" = ".join(["_", *self._with_registers(self._ages)]),
            done=self._submit.done,
            ring_names=", ".join(f"{name}_ring" for name in allocations),
            whole=whole,
            whole_step=_block(3, self._whole_step(), self._end_of_step(ending, is_whole=True)),
            bare_step=_block(3, self._bare_step(), self._end_of_step(saved, is_whole=False)),
            logged=", ".join(variables(each.code for each in self._logged)),
            logged_stores=_block(2, (each.code for each in self._logged)),
            whole_ending=", ".join(ending),
            bare_ending=", ".join(saved),
            has_tallies=bool(tallies),
            tally_step=_block(4, self._changes(tallies)),
            tallies=", ".join(self._with_registers(sorted(tallies))),
            lead=lead,
            period=period,
            remake=_block(2, remake),
            effects=_block(1, effects),
            results=", ".join(self._results),
        )
        names: dict[str, Any] = script.names | {"pack_flag": struct.Struct("NN").pack}
        exec(compile(source, "<cmdbuf.jit batch>", "exec"), names)
        made = [names[code] for code in allocations.values()]
        stores_buffers = any(each.target in flow.made for each in self._kept.values())
        return Batch(
            names.pop("run"), made, lead, period, bool(swap), self._has_flag, stores_buffers
        )

    # The steps.

    def _whole_step(self) -> Iterator[str]:
        yield from self._shifts(self._ages)
        places = {spot: f"stored_{at}" for at, spot in enumerate(self._stored)}
        for line in self._lines:
            if line.role is Role.LOAD and line.spot in places:
                yield f"{line.target} = {places[line.spot]} if step > first else {line.code}"
            elif line.role is Role.ALLOCATE:
                yield f"{line.target}, {line.target}_handle = {self._ring(Aged(line.target, 0))}"
            else:
                yield _statement(line)
        yield from (f"{places[spot]} = {code}" for spot, code in self._stored.items())

    def _bare_step(self) -> Iterator[str]:
        yield from self._changes(self._flow.changing)
        for name in variables([self._submit.row]):
            if name in self._flow.made:
                yield f"{name}_handle = {self._ring(self._flow.made[name])}[1]"

    def _changes(self, changing: set[str]) -> Iterator[str]:
        yield from self._shifts(name for name in self._ages if name in changing)
        for line in self._lines_of(changing):
            source = self._flow.carried.get(line.target) if line.role is Role.LOAD else None
            yield f"{line.target} = {_aged(source)}" if source else _statement(line)

    def _lines_of(self, changing: set[str]) -> Iterator[Line]:
        for line in self._lines:
            is_idle = line.role in (Role.MAKE, Role.FILL) or self._is_implied(line)
            if not is_idle and changing.intersection([line.target, *self._flow.uses[line.code]]):
                yield line

    def _is_implied(self, line: Line) -> bool:
        """Whether it guards the type of a number that a step has had to guard or compute."""
        kinds, source = self._script.kinds, self._flow.carried.get(line.target)
        if line.role is not Role.KIND or kinds[line.target] not in NUMBERS:
            return False
        return source is not None and kinds.get(source.code) is kinds[line.target]

    def _end_of_step(self, ending: list[str], *, is_whole: bool) -> Iterator[str]:
        submit, changing = self._submit, self._flow.changing
        yield f"rows.append({submit.row})"
        noted = [*submit.noted, *self._script.event_lists]
        for name, lists in ("awaited", submit.awaited), ("noted", noted):
            for code in lists:
                if is_whole or changing.intersection(variables([code])):
                    yield f"{name}.append({code})"
        if self._logged:
            yield f"log.append(({_listed(variables(each.code for each in self._logged))}))"
        yield f"endings.append(({_listed(ending)}))"

    def _ring(self, made: Aged) -> str:
        step = f"(step - {made.age})" if made.age else "step"
        return f"{made.code}_ring[{step} % {self._ring_sizes[made.code]}]"

    def _shifts(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            for age in range(self._ages[name], 0, -1):
                yield f"{_aged(Aged(name, age))} = {_aged(Aged(name, age - 1))}"

    def _with_registers(self, names: Iterable[str]) -> list[str]:
        return _registers(Aged(n, age) for n in names for age in range(self._ages.get(n, 0) + 1))

    # Ending after a bare step.

    def _recalled(self, code: str, age: int) -> str:
        """The name for what a variable was that many steps ago."""
        made = self._flow.made.get(code)
        if not made and code not in self._flow.changing:
            return code
        wanted = Aged(made.code, made.age + age) if made else Aged(code, age)
        if wanted.age > MAX_AGE:
            raise Irregular
        if wanted not in self._needed:
            self._needed[wanted] = None
            for line in self._lines if made else ():
                if line.target == wanted.code and line.role in _MAKES:
                    self._recalled_in(line.code, wanted.age)
        return _aged(wanted)

    def _recalled_in(self, code: str, age: int) -> str:
        return VARIABLE.sub(lambda found: self._recalled(found[0], age), code)

    def _remake(self, ending: list[str]) -> list[str]:
        recalled = [self._recalled(name, 0) for name in ending]
        lines = []
        for age in range(MAX_AGE, -1, -1):
            for line in self._lines:
                if (made := Aged(line.target, age)) not in self._needed:
                    continue
                if line.role is Role.ALLOCATE:
                    lines.append(f"{_aged(made)} = {self._ring(made)}[0]")
                elif line.role is Role.MAKE or line.role is Role.FILL:
                    lines.append(self._recalled_in(line.statement, age))
                if line.target in self._script.event_lists:
                    lines.append(f"note({self._submit.done}, {_aged(made)})")
        return [*lines, f"[{', '.join(ending)}] = [{', '.join(recalled)}]"]

    def _repetition(self) -> tuple[int, int, set[str]]:
        """After how many steps all but some tallies are as they were, since when, and the tallies.

        No guard and no row may depend on those. If there is no such number, it is 0.
        """
        flow = self._flow
        for period in range(1, 1 if self._logged else _LONGEST_SWAP + 1):
            try:
                tallies, since = flow.differing(period)
            except Irregular:
                continue
            others = flow.changing - tallies
            if tallies.isdisjoint(variables([self._submit.row, *self._submit.awaited])) and all(
                (line.role is Role.TALLY and others.isdisjoint(flow.uses[line.code]))
                or (line.role is Role.LOAD and line.target in flow.carried)
                or line.spot == _COUNTER
                for line in self._lines_of(tallies)
            ):
                return period, since, tallies
        return 0, 0, set()


_MAKES = Role.MAKE, Role.FILL, Role.COMPUTE, Role.FRESH


def _statement(line: Line) -> str:
    if line.role in GUARDS:
        return f"if not ({line.code}): raise LookupError"
    return f"{line.target} = step" if line.spot == _COUNTER else line.statement


def _aged(value: Aged) -> str:
    return f"{value.code}_{value.age}" if value.age else value.code


def _registers(values: Iterable[Aged]) -> list[str]:
    return list(map(_aged, values))


def _listed(names: list[str]) -> str:
    return "".join(f"{name}, " for name in names)


def _block(depth: int, *parts: Iterable[str]) -> str:
    return indent("\n".join(line for part in parts for line in part) or "pass", "    " * depth)
