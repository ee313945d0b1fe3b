"""What `explain()` says of a jitted function."""

from collections import Counter
from collections.abc import Iterator

from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.ir import Effect, Opcode
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.trace.objects import OWN_OBJECT


def explanation(name: str, stats: Stats, caches: list[TraceCache], verdict: str) -> str:
    """Return the text for a function's own cache, and for those of its loops."""
    lines = [f"{name}: {stats.calls} calls, {stats.replays} replays, {stats.traces} traces"]
    if stats.speedup:
        lines.append(f"A replay measured {stats.speedup:.2f} times as fast as a plain call")
    lines += filter(None, [verdict])
    lines += (f"It runs as plain Python: {each.fallback}" for each in caches if each.fallback)
    if left := sorted({name for each in caches for name in each.profile.not_inlined}):
        lines.append(f"It calls {', '.join(left)}, which earlier traces followed to no gain")
    for trace in (trace for cache in caches for trace in cache.kept):
        cause = f", since this no longer held: {trace.cause}" if trace.cause else ""
        lines += "", f"Trace {trace.number}{cause}"
        lines += (f"  {line}" for fragment in trace.fragments for line in _described(fragment))
        lines += [f"  The rest was not traced: {trace.aborted}"] * bool(trace.aborted)
    return "\n".join(lines)


def _described(fragment: Fragment) -> Iterator[str]:
    by_line: dict[object, dict[str, None]] = {}
    for text, line in fragment.guards:
        if OWN_OBJECT not in text:
            by_line.setdefault(line, {})[text] = None
    for place, texts in by_line.items():
        yield f"Guards{f' at {place}' if place else ''}: {'; '.join(texts)}"
    segments = iter(fragment.segments)
    for op in fragment.block.committed:
        if op.opcode is Opcode.SUBMIT:
            yield from _launches(next(segments))
        elif op.opcode is Opcode.TRANSFER:
            function, *_, blocks = (getattr(each, "value", None) for each in op.args)
            verb = "Reads from" if "read" in getattr(function, "__name__", "") else "Uploads to"
            yield f"{verb} the device{', and waits' if blocks else ''}"
        elif op.opcode is Opcode.WAIT:
            yield "Waits for the device"
    if stores := sum(op.effect is Effect.WRITE for op in fragment.block.committed):
        yield f"Does {stores} store(s)"
    if fragment.goes_back_to:
        yield "Goes back to the head of its loop"
    if fragment.call:
        yield f"Calls Python for {fragment.call}"


def _launches(segment: Segment) -> Iterator[str]:
    nodes = segment.recorder.graph.nodes
    counts = Counter(node.command.name for node in nodes)
    listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
    optimized = segment.runner and segment.runner.merging.optimized
    merged = f", merged to {len(optimized.graph.nodes)}" if optimized else ""
    yield f"Launches {len(nodes)} command(s){merged}: {listed}"
    if fault := segment.merge_fault:
        yield f"  Not merged: {fault}"
    if optimized and len(optimized.graph.nodes) > 1:
        yield from (f"  {line}" for line in str(optimized.report).splitlines()[1:])
