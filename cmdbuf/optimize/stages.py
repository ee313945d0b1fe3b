"""Stages: the loops of a merged kernel, and who has to wait for whom between them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from cmdbuf.ir.regions import Access
from cmdbuf.optimize.tasks import Task, Use
from cmdbuf.optimize.teams import Team, Wait


class Stage(NamedTuple):
    uses: frozenset[Use]
    items: float  # that are spread over the lanes in order; infinite if any lane may take part
    is_in_order: bool = True  # item v runs on the lane that runs item v of every other such stage

    @classmethod
    def of(cls, tasks: Iterable[Task]) -> "Stage":
        first, *rest = tasks
        uses = first.uses.union(*(each.uses for each in rest))
        if not first.routine.is_cooperative:
            return cls(uses, first.geometry.items)
        return cls(uses, first.group_size if first.geometry.groups == 1 else float("inf"), False)

    def wait_for(self, earlier: "Stage", team: Team) -> Wait:
        items = max(self.items, earlier.items)
        clash = Access.crosses if self.is_in_order and earlier.is_in_order else Access.conflicts
        if items == 1 or not any(
            clash(a.access, b.access) for a in self.uses for b in earlier.uses
        ):
            return Wait.NOBODY
        return Wait.GROUP if team.is_resident and items <= team.lanes else Wait.TEAM

    def with_any_of(self, handles: Collection[int]) -> "Stage":
        """As if all those of these buffers that have the same size were one."""
        return self._replace(
            uses=frozenset(_from_start(use) if use.handle in handles else use for use in self.uses)
        )


def _from_start(use: Use) -> Use:
    access, (_, start, stop, *_) = use.access, use.extent
    element = access.element and access.element._replace(base=access.element.base - start)
    moved = {"start": access.start - start, "stop": access.stop - start, "element": element}
    return use._replace(access=access._replace(space=("any of", stop - start), **moved))


def fused(tasks: Sequence[Task]) -> Iterator[range]:
    """The tasks of each loop. Within one, all that passes from task to task does so in cells."""
    start = 0
    for at, task in enumerate(tasks):
        if at and not all(_may_share_a_loop(task, each) for each in tasks[start:at]):
            yield range(start, at)
            start = at
    yield range(start, len(tasks))


def _may_share_a_loop(a: Task, b: Task) -> bool:
    is_alike = a.cells and b.cells and a.geometry.global_size == b.geometry.global_size
    return bool(is_alike) and not any(x.clashes(y) for x in a.uses for y in b.uses)


def waits(stages: Sequence[Stage], team: Team, rotating: Collection[int] = ()) -> list[Wait]:
    """Before each stage of a loop over them. Between passes, `rotating` buffers change places."""
    needed = [Wait.NOBODY] * len(stages)
    passed: dict[Stage, Wait] = {}  # for each earlier stage, the strongest barrier since

    def reach(at: int, stage: Stage) -> dict[Stage, Wait]:
        for earlier, since in passed.items():
            if (wait := stage.wait_for(earlier, team)) > since:
                needed[at] = max(needed[at], wait)
        if needed[at] is Wait.TEAM:
            return {}
        return {earlier: max(since, needed[at]) for earlier, since in passed.items()}

    for at, stage in enumerate(stages):
        passed = reach(at, stage) | {stage: Wait.NOBODY}
    latest_last = sorted(passed.items(), key=lambda pair: -pair[1])
    passed = {stage.with_any_of(rotating): since for stage, since in latest_last}
    for at, stage in enumerate(stages):
        passed = reach(at, stage.with_any_of(rotating))
    return needed
