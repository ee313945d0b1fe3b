"""The report says what the optimizer merged, and why it merged no more."""

from collections import defaultdict

import attrs


@attrs.frozen
class Merged:
    """A run of commands that became one launch."""

    first: int  # sync-point ids
    last: int
    commands: int
    kind: str  # "element-wise", "phases", or "resident" for a persistent kernel
    ended_because: str | None = None


@attrs.frozen
class Unmerged:
    """A command that runs as recorded, with the reason."""

    id: int
    name: str
    source: str | None
    reason: str


@attrs.frozen
class Report:
    """The result of optimizing a command buffer. Print it for a summary."""

    merged: tuple[Merged, ...]
    unmerged: tuple[Unmerged, ...]

    @property
    def commands(self) -> int:
        """The number of commands that were recorded, barriers aside."""
        return sum(run.commands for run in self.merged) + len(self.unmerged)

    @property
    def launches(self) -> int:
        """The number of commands that a replay enqueues for them."""
        return len(self.merged) + len(self.unmerged)

    def __str__(self) -> str:
        lines = [f"{self.commands} commands run as {self.launches}."]
        for run in self.merged[:_SHOWN]:
            ending = (
                f"; the next command could not join: {run.ended_because}"
                if run.ended_because
                else ""
            )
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
