"""Stages are the loops of a merged kernel. This module finds the barriers between them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from cmdbuf.ir.regions import Access
from cmdbuf.optimize.grids import BarrierScope, Grid
from cmdbuf.optimize.tasks import BufferUse, Task


class Stage(NamedTuple):
    """One loop over work-items, described by the memory that it touches."""

    uses: frozenset[BufferUse]
    items: float  # that are spread over the lanes in order; infinite if any lane may take part
    is_in_order: bool = True  # item v runs on the lane that runs item v of every other such stage

    @classmethod
    def of(cls, tasks: Iterable[Task]) -> "Stage":
        first, *rest = tasks
        uses = first.uses.union(*(each.uses for each in rest))
        if not first.routine.is_cooperative:
            return cls(uses, first.geometry.items)
        return cls(uses, first.group_size if first.geometry.groups == 1 else float("inf"), False)

    def barrier_after(self, earlier: "Stage", grid: Grid) -> BarrierScope:
        """Return the barrier that this stage needs after an earlier one."""
        items = max(self.items, earlier.items)
        clash = Access.crosses if self.is_in_order and earlier.is_in_order else Access.conflicts
        if items == 1 or not any(
            clash(a.access, b.access) for a in self.uses for b in earlier.uses
        ):
            return BarrierScope.NONE
        return (
            BarrierScope.GROUP if grid.is_persistent and items <= grid.lanes else BarrierScope.GRID
        )

    def with_any_of(self, handles: Collection[int]) -> "Stage":
        """Return the stage as if all of these buffers that have the same size were one."""
        return self._replace(
            uses=frozenset(_from_start(use) if use.handle in handles else use for use in self.uses)
        )


def _from_start(use: BufferUse) -> BufferUse:
    access, (_, start, stop, *_) = use.access, use.extent
    element = access.element and access.element._replace(base=access.element.base - start)
    moved = {"start": access.start - start, "stop": access.stop - start, "element": element}
    return use._replace(access=access._replace(space=("any of", stop - start), **moved))


def fused(tasks: Sequence[Task], breaks: Collection[int] = ()) -> Iterator[range]:
    """Yield the tasks of each loop, within which all data passes in promoted elements.

    A new loop begins at each of the `breaks`.
    """
    start = 0
    for at, task in enumerate(tasks):
        if at and (at in breaks or not all(_may_share_a_loop(task, e) for e in tasks[start:at])):
            yield range(start, at)
            start = at
    yield range(start, len(tasks))


def _may_share_a_loop(a: Task, b: Task) -> bool:
    is_alike = a.promoted and b.promoted and a.geometry.global_size == b.geometry.global_size
    return bool(is_alike) and not any(x.clashes(y) for x in a.uses for y in b.uses)


def barriers_for(
    stages: Sequence[Stage], grid: Grid, rotating: Collection[int] = ()
) -> list[BarrierScope]:
    """Return the barrier that goes before each stage, where the stages repeat in a loop.

    From one pass to the next, `rotating` buffers change places.
    """
    needed, open_stages = list[BarrierScope](), _OpenStages()
    for stage in stages:
        needed.append(open_stages.cross(stage, grid, BarrierScope.NONE))
        open_stages[stage] = BarrierScope.NONE
    carried = _OpenStages()
    for stage, scope in open_stages.items():
        alike = stage.with_any_of(rotating)
        carried[alike] = min(scope, carried.get(alike, scope))
    pairs = zip(stages, needed, strict=True)
    return [carried.cross(stage.with_any_of(rotating), grid, scope) for stage, scope in pairs]


class _OpenStages(dict[Stage, BarrierScope]):
    """The stages that some lane may still be in, each with the strongest barrier since."""

    def cross(self, stage: Stage, grid: Grid, least: BarrierScope) -> BarrierScope:
        """Pass the barrier that `stage` needs, and return it."""
        wants = ((stage.barrier_after(earlier, grid), passed) for earlier, passed in self.items())
        scope = max([least, *(wanted for wanted, passed in wants if wanted > passed)])
        self.update({earlier: max(passed, scope) for earlier, passed in self.items()})
        if scope is BarrierScope.GRID:
            self.clear()
        return scope
