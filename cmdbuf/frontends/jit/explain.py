"""What `explain()` says of a jitted function."""

from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from cmdbuf.frontends.jit.segment import Segment
from cmdbuf.frontends.jit.stretch import Remark, Stretch


@attrs.define(eq=False)
class Trace:
    """One run of the tracer, from the start of a call or from a guard that failed within it."""

    number: int
    cause: Remark | None  # the guard
    stretches: list[Stretch] = attrs.Factory(list)
    abandoned: Remark | None = None

    def discard(self) -> None:
        for first in self.stretches[:1]:
            assert first.before is not None
            first.before.next = [each for each in first.before.next if each is not first]


def explanation(head: str, traces: Sequence[Trace], fallback: Remark | None) -> str:
    lines = [head, *[f"It runs as plain Python: {fallback}"] * bool(fallback)]
    for trace in traces:
        cause = f", since this no longer held: {trace.cause}" if trace.cause else ""
        lines += "", f"Trace {trace.number}{cause}"
        lines += (f"  {line}" for stretch in trace.stretches for line in _described(stretch))
        lines += [f"  The rest was not traced: {trace.abandoned}"] * bool(trace.abandoned)
    return "\n".join(lines)


def _described(stretch: Stretch) -> Iterator[str]:
    by_line: dict[object, dict[str, None]] = {}
    for text, line in stretch.guards:
        by_line.setdefault(line, {})[text] = None
    for place, texts in by_line.items():
        yield f"Guards{f' at {place}' if place else ''}: {'; '.join(texts)}"
    if stretch.segment:
        yield _launches(stretch.segment)
    if stretch.stores:
        yield f"Does {stretch.stores} store(s)"
    if stretch.call:
        yield f"Calls Python for {stretch.call}"


def _launches(segment: Segment) -> str:
    nodes = segment.recorder.graph.nodes
    counts = Counter(node.command.name for node in nodes)
    optimized = segment.runner and segment.runner.merging.optimized
    merged = f", merged to {len(optimized.graph.nodes)}" if optimized else ""
    listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
    return f"Launches {len(nodes)} command(s){merged}: {listed}"
