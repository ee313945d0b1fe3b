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
        """Return JSON for a trace viewer, with a track for each queue.

        Commands that overlap on a queue get tracks of their own.
        """
        queues: dict[int, list[list[Span]]] = {}  # the tracks of each
        for span in sorted(self.commands, key=lambda span: (span.queue, span.start)):
            tracks = queues.setdefault(span.queue, [])
            if free := next((each for each in tracks if each[-1].end <= span.start), None):
                free.append(span)
            else:
                tracks.append([span])
        named = {
            f"queue {queue}, track {number}" if len(tracks) > 1 else f"queue {queue}": track
            for queue, tracks in queues.items()
            for number, track in enumerate(tracks, 1)
        }
        events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "command buffer"}}]
        for thread, (name, track) in enumerate(named.items(), 1):
            where = {"pid": 1, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **where})
            events += [_slice(span) | where for span in track]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

    def __str__(self) -> str:
        counts = Counter(span.name for span in self.commands)
        rows = (
            f"{total / 1e3:12,.1f} us {counts[name]:8,} x  {printable(name)}"
            for name, total in self.by_kernel.items()
        )
        return "\n".join(rows)


def _slice(span: Span) -> dict[str, object]:
    """Return a span as a trace event. Its name has the label, as a viewer shows no more."""
    details = {"sync point": span.id, "label": span.label, "source": span.source}
    return {
        "ph": "X",
        "name": printable(f"{span.label} ({span.name})" if span.label else span.name),
        "cat": span.name,
        "ts": span.start / 1e3,
        "dur": (span.end - span.start) / 1e3,
        "args": {key: value for key, value in details.items() if value is not None},
    }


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
