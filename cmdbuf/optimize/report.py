"""What optimization did, and why it did no more."""

from collections import defaultdict

import attrs


@attrs.frozen
class Merged:
    first: int  # sync-point ids
    last: int
    commands: int
    kind: str  # "element-wise", "phases" or "resident"
    ended_because: str | None = None


@attrs.frozen
class Unmerged:
    id: int
    name: str
    source: str | None
    reason: str


@attrs.frozen
class Report:
    merged: tuple[Merged, ...]
    unmerged: tuple[Unmerged, ...]

    @property
    def commands(self) -> int:
        """As recorded, barriers aside."""
        return sum(run.commands for run in self.merged) + len(self.unmerged)

    @property
    def launches(self) -> int:
        """What a replay enqueues for them."""
        return len(self.merged) + len(self.unmerged)

    def __str__(self) -> str:
        lines = [f"{self.commands} commands run as {self.launches}."]
        for run in self.merged[:_SHOWN]:
            ending = f"; the next stands apart: {run.ended_because}" if run.ended_because else ""
            lines.append(f"Merged {run.first}-{run.last} ({run.kind}){ending}")
        if len(self.merged) > _SHOWN:
            lines.append(f"Merged {len(self.merged) - _SHOWN} more runs")
        alike = defaultdict(list)
        for each in self.unmerged:
            alike[each.name, each.source, each.reason].append(each.id)
        for (name, source, reason), ids in alike.items():
            others = f" and {len(ids) - 1} more" if ids[1:] else ""
            lines.append(f"Not merged: {ids[0]}{others}, {name} at {source}: {reason}")
        return "\n".join(lines)


_SHOWN = 12
