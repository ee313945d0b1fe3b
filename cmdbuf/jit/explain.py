"""What `explain()` says of a jitted function."""

from collections import Counter
from collections.abc import Iterator

from cmdbuf.jit.cache import Stats, Traces
from cmdbuf.jit.runtime.fragment import OWN_OBJECT, Stretch
from cmdbuf.jit.runtime.segment import Segment


def explanation(name: str, stats: Stats, all_traces: list[Traces]) -> str:
    lines = [f"{name}: {stats.calls} calls, {stats.replays} replays, {stats.traces} traces"]
    lines += (f"It runs as plain Python: {each.fallback}" for each in all_traces if each.fallback)
    if left := sorted({name for each in all_traces for name in each.profile.left_packages}):
        lines.append(f"It calls {', '.join(left)}, which earlier traces followed to no gain")
    for trace in (trace for traces in all_traces for trace in traces.kept):
        cause = f", since this no longer held: {trace.cause}" if trace.cause else ""
        lines += "", f"Trace {trace.number}{cause}"
        lines += (f"  {line}" for stretch in trace.stretches for line in _described(stretch))
        lines += [f"  The rest was not traced: {trace.abandoned}"] * bool(trace.abandoned)
    return "\n".join(lines)


def _described(stretch: Stretch) -> Iterator[str]:
    by_line: dict[object, dict[str, None]] = {}
    for text, line in stretch.guards:
        if OWN_OBJECT not in text:
            by_line.setdefault(line, {})[text] = None
    for place, texts in by_line.items():
        yield f"Guards{f' at {place}' if place else ''}: {'; '.join(texts)}"
    if stretch.segment:
        yield from _launches(stretch.segment)
    if stretch.stores:
        yield f"Does {stretch.stores} store(s)"
    if stretch.goes_back_to:
        yield "Goes back to the head of its loop"
    if stretch.call:
        yield f"Calls Python for {stretch.call}"


def _launches(segment: Segment) -> Iterator[str]:
    nodes = segment.recorder.graph.nodes
    counts = Counter(node.command.name for node in nodes)
    listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
    optimized = segment.runner and segment.runner.merging.optimized
    merged = f", merged to {len(optimized.graph.nodes)}" if optimized else ""
    yield f"Launches {len(nodes)} command(s){merged}: {listed}"
    if fault := segment.runner and segment.runner.merging.compiler_fault:
        yield f"  Not merged: {fault}"
    if optimized and len(optimized.graph.nodes) > 1:
        yield from (f"  {line}" for line in str(optimized.report).splitlines()[1:])
