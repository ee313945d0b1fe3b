"""Show where the time of a profiled submission went."""

import json
from collections import Counter

import attrs

from cmdbuf.errors import Code, Error
from cmdbuf.inspect import printable
from cmdbuf.ir.command import Barrier
from cmdbuf.replay.submission import Submission, command_events
from cmdbuf.validation import shown


@attrs.frozen
class Span:
    """Time one command or merged launch, in nanoseconds from the submission's start."""

    id: int
    name: str
    label: str | None
    source: str | None
    queue: int
    start: int
    end: int


@attrs.frozen
class Timeline:
    """Hold the spans of a submission's commands."""

    commands: tuple[Span, ...]

    @property
    def by_kernel(self) -> dict[str, int]:
        """Return the nanoseconds by kernel, or by kind of command, the most first."""
        totals: Counter[str] = Counter()
        for span in self.commands:
            totals[span.name] += span.end - span.start
        return dict(totals.most_common())

    def to_chrome_trace(self) -> str:
        """Return JSON for Perfetto. Commands that overlap on a queue get tracks of their own."""
        events: list[dict[str, object]] = []
        tracks: dict[int, list[int]] = {}  # by queue, when each of its tracks is free
        for span in sorted(self.commands, key=lambda span: span.start):
            free_at = tracks.setdefault(span.queue, [])
            track = next((n for n, end in enumerate(free_at) if end <= span.start), len(free_at))
            free_at[track : track + 1] = [span.end]
            details = {"sync point": span.id, "label": span.label, "source": span.source}
            events.append(
                {"ph": "X", "name": span.name, "pid": span.queue + 1, "tid": track + 1}
                | {"ts": span.start / 1e3, "dur": (span.end - span.start) / 1e3, "args": details}
            )
        events += [
            {
                "ph": "M",
                "name": "process_name",
                "pid": queue + 1,
                "args": {"name": f"queue {queue}"},
            }
            for queue in tracks
        ]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

    def __str__(self) -> str:
        counts = Counter(span.name for span in self.commands)
        rows = (
            f"{total / 1e3:12,.1f} us {counts[name]:8,} x  {printable(name)}"
            for name, total in self.by_kernel.items()
        )
        return "\n".join(rows)


def timeline(submission: Submission) -> Timeline:
    """Wait for a submission, and return when each of its commands ran.

    It must have been enqueued with `events=True`, on profiling queues.
    """
    if not isinstance(submission, Submission):
        raise Error(
            Code.INVALID_VALUE,
            f"submission must be what enqueue() returns, not {shown(submission)}",
        )
    commands = command_events(submission)
    submission.wait()
    zero = submission.profile.start
    ids = {node: index + 1 for index, node in reversed(list(enumerate(commands.node_of)))}
    spans = []
    for number, (node, event) in enumerate(zip(commands.graph.nodes, commands.events, strict=True)):
        if not isinstance(node.command, Barrier):
            source = str(node.line) if node.line else None
            times = event.profile.start - zero, event.profile.end - zero
            spans.append(
                Span(ids[number], node.command.name, node.label, source, node.queue, *times)
            )
    return Timeline(tuple(spans))
