"""Loop fusion: element-wise tasks are put off until something needs their results in memory.

Until then they are *pending*. A later task that reads a pending result computes it for itself, at
whichever element it needs. So a stencil of slices becomes one loop, a reduction needs no loop
before it, and a temporary that dies while it is pending never reaches memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, count, product
from typing import Any

from cmdbuf.ir.regions import Access, Element
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.optimize.coverage import stores_each_once
from cmdbuf.optimize.formulas import Call, Epilogue, Formula, Loop, Place, Step
from cmdbuf.optimize.stages import Stage
from cmdbuf.optimize.tasks import BufferUse, Task

# A temporary of up to this many bytes gets scratch memory of its own. In a shared block, the next
# reduction would overwrite the result that a pending task still needs.
_SMALL_TEMPORARY = 16 << 10
_MOST_LOOPS = 12  # for one group of pending tasks, since each pair of them is compared
_SPARE_STEPS = 96  # in all, beyond two for each task. Each takes time to compile
_MOST_EXTRA_WORK = 48  # operations for each item, spent on computing results a second time
_OPERATIONS_PER_BYTE = 8  # that a GPU does in the time that it takes to move one
_MANY_WORK_ITEMS = 2**14  # fewer would leave most of a GPU idle while they compute
_FEW_READS, _FEW_ITEMS = 16, 2**20  # for each work-item, and in all: then a barrier costs more


class _Boundary(Exception):
    """The items before this one have another formula than the rest."""

    def __init__(self, item: int) -> None:
        self.item = item


class _Unfusable(Exception):
    """The pending tasks cannot run as loops that need no barrier, or it would cost too much."""


class Fusion:
    """The stages that do the work of some tasks."""

    def __init__(
        self,
        tasks: Sequence[Task],
        last_uses: Mapping[Slot[Any], int],
        breaks: Iterable[int],
        *,
        has_epilogues: bool,
    ) -> None:
        """Plan the stages. None has tasks from both sides of any of the `breaks`.

        `last_uses` has the temporaries that only these tasks see, each with its last task.
        """
        slots = [each.slot for task in tasks for each in task.arguments if type(each) is Pointer]
        self._slots = {slot.value.handle: slot for slot in slots if slot not in last_uses}
        self._last_uses, self._has_epilogues = last_uses, has_epilogues
        self._pending: list[Task] = []
        self._spare_steps = _SPARE_STEPS
        self._stored: set[Slot[Any]] = set()  # the buffers that a stage so far has written
        self.scratch: dict[Slot[Any], int] = {}  # the temporaries that are moved, and their sizes
        self.stages: list[Loop | Call] = []
        self.positions: list[int] = []  # for each, the first task that it comes before
        self._breaks = set(breaks)
        for number, task in enumerate(tasks):
            if number in self._breaks:
                self._flush(number)
            (self._put_off if task.promoted else self._call)(task, number)
        self._flush(len(tasks))
        # A block that no stage touches need not be an argument of the launch.
        touched = {use.extent.space for each in self.stages for use in each.stage.uses}
        unused = (each for each in last_uses if touched.isdisjoint((each, each.value.space)))
        self.scratch |= dict.fromkeys(unused, 1)

    def _put_off(self, task: Task, number: int) -> None:
        if any(self._pending_bytes(task, *each) for each in task.gathers):
            self._flush(number)
        self._pending.append(task)
        try:
            self._loops(number + 1)
        except _Unfusable:
            self._pending.pop()
            self._flush(number)
            self._pending.append(task)

    def _call(self, task: Task, number: int) -> None:
        """Add a task's own stage, ahead of the pending tasks if their order does not matter."""
        try:
            needed = {at for at, access in task.footprints if self._pending_bytes(task, at, access)}
            call = self._as_call(task, {at: self._recomputed(task, at, number) for at in needed})
            later = [use for loop in self._loops(number + 1) for use in loop.stage.uses]
            later += (use for each in call.computed.values() for use in self._reads(each))
            if _conflict([use for use in call.stage.uses if use.access.writes], later):
                raise _Unfusable
        except (_Unfusable, _Boundary):
            self._flush(number)
            call = self._as_call(task, {})
        self._stored.update(self._buffer(task, at) for at, each in task.footprints if each.writes)
        self._add(number + 1, call)

    def _flush(self, number: int) -> None:
        """Add the loops that store what is pending, and still needed from that task on."""
        loops = self._loops(number)
        self._spare_steps -= max(self._extra_steps(each.formula for each in loops), 0)
        self._pending = []
        self._stored.update(place.buffer for loop in loops for place in loop.formula.results)
        if self._has_epilogues and self.stages:
            loops = self._without_epilogue(loops, number)
        for loop in loops:
            self._add(number, loop)

    def _without_epilogue(self, loops: list[Loop], number: int) -> list[Loop]:
        """Add to the last stage the one loop that reads what it stores. Return the other loops."""
        end, call = self.positions[-1], self.stages[-1]
        if (
            isinstance(call, Loop)
            or call.epilogue
            or any(end <= at < number for at in self._breaks)
        ):
            return loops
        task, written = call.task, [use for use in call.stage.uses if use.access.writes]
        parameter = next((at for at, access in task.footprints if access.writes), None)
        readers = [each for each in loops if _conflict(written, list(each.stage.uses))]
        if parameter is None or len(readers) != 1:
            return loops
        buffer, ((formula, stage),) = self._buffer(task, parameter), readers
        size = task.routine.kernel.parameters[parameter].type.target.size  # type: ignore[union-attr]
        stored = Place(buffer, 0, size, size)
        own = [use for use in call.stage.uses if not use.access.writes]
        rest = list(stage.uses - {self._use_of(stored, formula.items, writes=False)})
        if (
            self._last_uses.get(buffer, number) >= number
            or stored not in formula.loads
            or formula.items.start
            or task.arguments[parameter].offset
            or formula.gathers
            or _conflict(call.stage.uses, rest)
            or not stores_each_once(task, parameter, len(formula.items))
        ):
            return loops
        stage = call.stage._replace(uses=frozenset([*own, *map(_by_any_item, rest)]))
        del self.stages[-1], self.positions[-1]
        self._add(end, call._replace(stage=stage, epilogue=Epilogue(parameter, formula, stored)))
        return [each for each in loops if each not in readers]

    def _add(self, number: int, part: Loop | Call) -> None:
        self.stages.append(part)
        self.positions.append(number)
        for _, _, extent in part.stage.uses:
            if isinstance(extent.space, Slot):
                self.scratch[extent.space] = extent.stop - extent.start

    def _as_call(self, task: Task, computed: dict[int, Formula]) -> Call:
        own = (each for each in task.footprints if each.parameter not in computed)
        uses = [self._use(self._buffer(task, at), access) for at, access in own]
        # The task may ask for any item.
        uses += (_by_any_item(use) for each in computed.values() for use in self._reads(each))
        return Call(task, computed, Stage.of(task)._replace(uses=frozenset(uses)))

    def _recomputed(self, task: Task, parameter: int, number: int) -> Formula:
        """Return the formula for what a task reads behind a parameter, if that beats storing it."""
        buffer, size = self._buffer(task, parameter), task.routine.loaded_sizes.get(parameter)
        outputs = [each for each in self._outputs(number) if each[0].buffer is buffer]
        if task.arguments[parameter].offset:  # a copy's, which an accessor knows nothing of
            raise _Unfusable
        if len(outputs) != 1 or outputs[0][0].size != size or outputs[0][0].offset % size:
            raise _Unfusable
        ((place, items),) = outputs
        start, written = buffer.value.start, place.bytes_of(items)
        # The rest of a new temporary holds nothing that a program may rely on.
        if buffer not in self._last_uses or buffer in self._stored:
            for at, access in task.footprints:
                is_within = access.start - start in written and access.stop - start - 1 in written
                if at == parameter and not is_within:
                    raise _Unfusable
        formula = self._formula([place], items)
        if any(step.task.routine.takes_images for step in formula.steps):
            raise _Unfusable
        # Work-groups that loop for an unknown time mostly share out one pass, as a scan's do.
        is_one_pass = task.routine.is_cooperative and not task.is_counted
        reads = len(items) if is_one_pass else task.reads[parameter]
        is_needed_later = self._last_uses.get(buffer, number + 1) > number
        times = reads / len(items) + is_needed_later
        cost = max(formula.loaded_bytes, formula.work / _OPERATIONS_PER_BYTE)
        is_few = reads <= min(_FEW_READS * task.geometry.items, _FEW_ITEMS)
        is_regular = all(access.element for _, access in formula.gathers)
        is_cheaper = is_regular and times * cost <= cost + (1 + times) * size
        if not (is_few or (is_cheaper and task.geometry.items >= _MANY_WORK_ITEMS)):
            raise _Unfusable
        return formula

    def _outputs(self, number: int) -> Iterator[tuple[Place, range]]:
        """Yield the pending results that are needed from a task on. Those that overlap are one."""
        written = defaultdict[tuple[Slot[Any], int], list[range]](list)
        for task in self._pending:
            place = self._place(task, task.routine.written)
            if self._last_uses.get(place.buffer, number) >= number:
                written[place.buffer, place.size].append(place.bytes_of(_items(task)))
        for (buffer, size), spans in written.items():
            for span in _joined(spans):
                yield Place(buffer, span.start, size, size), range(len(span) // size)

    def _loops(self, number: int) -> list[Loop]:
        """Return loops that store those results, and may run in any order. Or raise _Unfusable."""
        by_length = defaultdict[range, list[Place]](list)
        for place, items in self._outputs(number):
            by_length[items].append(place)
        formulas, left = list[Formula](), list(by_length.items())
        while left:
            if len(formulas) + len(left) > _MOST_LOOPS:
                raise _Unfusable
            items, places = left.pop(0)
            try:
                formulas.append(self._formula(places, items))
            except _Boundary as boundary:
                halves = range(items.start, boundary.item), range(boundary.item, items.stop)
                left[:0] = ((each, places) for each in halves)
            if self._extra_steps(formulas) > self._spare_steps:
                raise _Unfusable
        extra = sum(each.work * len(each.items) for each in formulas)
        extra -= sum(each.routine.arithmetic * each.geometry.items for each in self._pending)
        if extra > _MOST_EXTRA_WORK * max(map(len, by_length), default=0):
            raise _Unfusable
        loops = [self._as_loop(each) for each in formulas]
        for at, loop in enumerate(loops):
            if _conflict(loop.stage.uses, [use for each in loops[:at] for use in each.stage.uses]):
                raise _Unfusable
        return loops

    def _extra_steps(self, formulas: Iterable[Formula]) -> int:
        return sum(len(each.steps) for each in formulas) - 2 * len(self._pending)

    def _as_loop(self, formula: Formula) -> Loop:
        items = formula.items
        stores = [self._use_of(place, items, writes=True) for place in formula.results]
        reads = list(self._reads(formula))
        # Each item loads before it stores, so only what another item stores can be a hazard.
        crosses = any(a.access.crosses(b.access) for a, b in product(stores, reads))
        overwrites = any(a.access.overlaps(b.access) for a, b in combinations(stores, 2))
        if overwrites or (crosses and len(items) > 1):
            raise _Unfusable
        return Loop(formula, Stage(frozenset([*stores, *reads]), items.stop))

    def _formula(self, places: Sequence[Place], items: range) -> Formula:
        """Go back through the pending tasks, and take the steps that lead to these elements."""
        numbers = count()
        results = {place: next(numbers) for place in places}
        wanted, steps = dict(results), list[Step]()
        for task in reversed(self._pending):
            written = self._place(task, task.routine.written)
            found = [
                (place, shift, wanted.pop(place))
                for place in list(wanted)
                if (shift := _shift(place, items, written, _items(task))) is not None
            ]
            for place, shift, result in found:
                scale, operands = int(place.stride > 0), {}
                for at in (each for each in task.promoted if each in task.routine.reads):
                    buffer, offset, stride, size = self._place(task, at)
                    moved = Place(buffer, offset + shift * stride, scale * stride, size)
                    operands[at] = wanted.setdefault(moved, next(numbers))
                steps.append(Step(task, scale, shift, operands, result))
        return Formula(items, wanted, steps[::-1], results)

    def _reads(self, formula: Formula) -> Iterator[BufferUse]:
        """Yield a formula's loads, and what its steps read for themselves."""
        yield from (self._use_of(place, formula.items, writes=False) for place in formula.loads)
        for task, scale, shift, *_ in formula.steps:
            for at, access in task.gathers:
                use = self._use(self._buffer(task, at), access)
                yield use if (scale, shift) == (1, 0) else _by_any_item(use)

    def _pending_bytes(self, task: Task, parameter: int, access: Access) -> bool:
        """Say whether a task's access is to any bytes that a pending task writes."""
        buffer = self._buffer(task, parameter)
        return any(
            theirs.writes and self._buffer(other, at) is buffer and theirs.overlaps(access)
            for other in self._pending
            for at, theirs in other.footprints
        )

    def _buffer(self, task: Task, parameter: int) -> Slot[Any]:
        """Return the one slot that stands for a buffer. Temporaries that share a block differ."""
        pointer = task.arguments[parameter]
        assert type(pointer) is Pointer
        is_temporary = pointer.slot in self._last_uses
        return pointer.slot if is_temporary else self._slots[pointer.slot.value.handle]

    def _place(self, task: Task, parameter: int) -> Place:
        element = task.promoted[parameter]
        return Place(self._buffer(task, parameter), element.offset, element.stride, element.size)

    def _use(self, buffer: Slot[Any], access: Access) -> BufferUse:
        extent = Access.anywhere_in(buffer.value, writes=access.writes)
        if buffer in self._last_uses and buffer.value.size <= _SMALL_TEMPORARY:
            access, extent = (each._replace(space=buffer) for each in (access, extent))
        return BufferUse(access, buffer.value.handle, extent)

    def _use_of(self, place: Place, items: range, *, writes: bool) -> BufferUse:
        space, start = place.buffer.value.space, place.buffer.value.start
        span, element = place.bytes_of(items), Element(start + place.offset, *place[2:])
        ends = start + span.start, start + span.stop
        return self._use(
            place.buffer, Access(space, *ends, writes, True, element if place.stride else None)
        )


def _shift(place: Place, items: range, written: Place, own_items: range) -> int | None:
    """Return which of a task's items writes item 0's element, or None if it writes no item's."""
    wanted, given = place.bytes_of(items), written.bytes_of(own_items)
    if (
        place.buffer is not written.buffer
        or wanted.stop <= given.start
        or given.stop <= wanted.start
    ):
        return None
    shift, rest = divmod(place.offset - written.offset, place.size)
    if rest or place.size != written.size:
        raise _Unfusable
    for item in (-shift, len(own_items) - shift) if place.stride else ():
        if items.start < item < items.stop:
            raise _Boundary(item)
    return shift


def _items(task: Task) -> range:
    return range(task.geometry.items)


def _joined(spans: Iterable[range]) -> list[range]:
    joined = list[range]()
    for span in sorted(spans, key=lambda each: each.start):
        if joined and span.start < joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return joined


def _conflict(some: Iterable[BufferUse], others: Sequence[BufferUse]) -> bool:
    return any(a.access.conflicts(b.access) for a in some for b in others)


def _by_any_item(use: BufferUse) -> BufferUse:
    return use._replace(access=use.access._replace(element=None))
