"""Small stages are placed on a GPU's lanes here, so that fewer of them wait for each other."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from cmdbuf.optimize.formulas import Call, Loop
from cmdbuf.optimize.grids import WARP, BarrierScope, Grid
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.stages import Stage, barriers_for


def placed(
    parts: Sequence[Loop | Call], grid: Grid, rotating: Collection[int]
) -> list[Loop | Call]:
    """Return the stages with the lanes that run each. `rotating` is as for `barriers_for`."""
    stages = [each.stage for each in parts]
    if grid.is_persistent:
        stages = min(
            stages,
            list(map(_replicated, parts)),
            key=lambda each: barriers_for(each, grid, rotating).count(BarrierScope.GRID),
        )
    if grid.lanes > 1 and not grid.is_tiled:
        stages = list(_side_by_side(stages, grid))
    return [part._replace(stage=stage) for part, stage in zip(parts, stages, strict=True)]


def _replicated(part: Loop | Call) -> Stage:
    """Return a kernel of one work-group as a stage that every group does, if it may be repeated.

    No group then waits for another's result, as for the last stage of a reduction.
    """
    if isinstance(part, Loop) or part.task.group_size != part.task.geometry.items:
        return part.stage
    pairs = combinations((use.access for use in part.stage.uses), 2)
    if not part.task.routine.stores_once or any(a.conflicts(b) for a, b in pairs):
        return part.stage
    return part.stage._replace(items=math.inf, is_replicated=True)


def _side_by_side(stages: Sequence[Stage], grid: Grid) -> Iterator[Stage]:
    """Yield each stage on idle warps of the first group, if it needs nothing that is running."""
    running: list[Stage] = []
    for stage in stages:
        needed = [each for each in running if stage.depends_on(each)]
        taken = min(max((each.first_lane + each.items for each in running), default=0), grid.lanes)
        first_lane = needed[0].first_lane if needed else aligned(int(taken), WARP)
        moved = stage._replace(first_lane=first_lane)
        if stage.is_in_order and first_lane + stage.items <= grid.lanes:
            stage = stage if any(moved.barrier_after(each, grid) for each in running) else moved
        running = [] if any(stage.barrier_after(each, grid) for each in running) else running
        running.append(stage)
        yield stage
