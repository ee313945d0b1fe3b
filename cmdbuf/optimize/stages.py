"""Stages are the loops of a merged kernel. This module finds the barriers between them."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cmdbuf.optimize.grids import BarrierScope, Grid
from cmdbuf.optimize.tasks import BufferUse, Task


class Stage(NamedTuple):
    """One loop over work-items, described by the memory that it touches."""

    uses: frozenset[BufferUse]
    items: float  # that are spread over the lanes in order; infinite if any lane may take part
    is_in_order: bool = True  # item v runs on the lane that runs item v of every other such stage
    first_lane: int = 0  # which has item 0
    is_cooperative: bool = False  # it uses the group's local memory and named barriers
    is_replicated: bool = False  # every group does all of it, and stores the same
    steers_the_grid: bool = False  # so all groups must see one value, even that of a race

    @classmethod
    def of(cls, task: Task) -> "Stage":
        if not task.routine.is_cooperative:
            return cls(task.uses, task.geometry.items)
        items = task.group_size if task.geometry.groups == 1 else math.inf
        return cls(task.uses, items, is_in_order=False, is_cooperative=True)

    def depends_on(self, earlier: "Stage") -> bool:
        return any(a.access.conflicts(b.access) for a in self.uses for b in earlier.uses)

    def barrier_after(self, earlier: "Stage", grid: Grid) -> BarrierScope:
        """Return the barrier that this stage needs after an earlier one."""
        items, is_aligned = max(self.items, earlier.items), self.first_lane == earlier.first_lane
        if (items == 1 and is_aligned) or not self.depends_on(earlier):
            share_the_arena = self.is_cooperative and earlier.is_cooperative
            return BarrierScope.GROUP if share_the_arena else BarrierScope.NONE
        pairs = [(a.access, b.access) for a in self.uses for b in earlier.uses]
        if earlier.is_replicated and not any(a.writes and a.overlaps(b) for a, b in pairs):
            return BarrierScope.GRID if self.steers_the_grid else BarrierScope.GROUP
        keeps_to_items = not any(a.crosses(b) for a, b in pairs)
        if keeps_to_items and is_aligned and self.is_in_order and earlier.is_in_order:
            return BarrierScope.NONE
        is_small = grid.is_persistent and items <= grid.lanes
        is_one_group = keeps_to_items if grid.is_tiled else is_small
        return BarrierScope.GROUP if is_one_group else BarrierScope.GRID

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
