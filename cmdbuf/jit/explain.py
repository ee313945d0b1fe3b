"""What `explain()` says of a jitted function."""

from collections import Counter
from collections.abc import Iterator

import attrs

from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.scalars import ScalarCommand
from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.ir import Effect, Opcode
from cmdbuf.jit.loops.batches import Batch
from cmdbuf.jit.loops.calls import JoinedCall
from cmdbuf.jit.profile import LOOP_PREFIX
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.trace.objects import OWN_OBJECT


def explanation(name: str, stats: Stats, caches: list[TraceCache], verdict: str) -> str:
    """Return the text for a function's own cache, and for those of its loops."""
    lines = [f"{name}: {stats.calls} calls, {stats.replays} replays, {stats.traces} traces"]
    if stats.speedup:
        lines.append(f"A replay measured {stats.speedup:.2f} times as fast as a plain call")
    lines += filter(None, [verdict])
    lines += (line for each in caches for line in _about(each))
    return "\n".join(lines)


def _about(cache: TraceCache) -> Iterator[str]:
    if cache.fallback:
        yield f"It runs as plain Python: {cache.fallback}"
    if left := sorted(e for e in cache.profile.unprofitable if not e.startswith(LOOP_PREFIX)):
        yield f"It calls {', '.join(left)}, which earlier traces followed to no gain"
    for trace in cache.kept:
        cause = f", since this no longer held: {trace.cause}" if trace.cause else ""
        yield from ("", f"Trace {trace.number}{cause}")
        yield from (f"  {line}" for fragment in trace.fragments for line in _described(fragment))
        if trace.aborted:
            yield f"  The rest was not traced: {trace.aborted}"
    for loop in list(cache.loops.values()):
        is_plain = loop.cache.has_launched is False
        steps, replays, traces, _ = attrs.astuple(loop.stats)
        counts = f": {steps:,} steps, {replays:,} replays, {traces} traces"
        yield from (
            "",
            f"The loop at line {loop.line}{' is left to Python' if is_plain else counts}",
        )
        lines = () if is_plain else (*filter(None, [loop.verdict]), *_about(loop.cache))
        yield from (line and f"  {line}" for line in lines)


def _joined(what: str, segment: Segment, reads: int) -> Iterator[str]:
    has_streamed = segment.runner and segment.runner.merging.has_streamed
    where = "on the device" if has_streamed else "without Python"
    yield what + f", and computes with {reads} read(s) {where}" * bool(reads)
    yield from (f"  {line}" for line in (_launches(segment) if reads else ()))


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
    if isinstance(batch := fragment.batch, Batch):
        yield from _joined(
            f"Has taken {batch.steps:,} steps in batches", batch.segment, len(batch.reads)
        )
    elif isinstance(batch, JoinedCall):
        yield from _joined(
            f"Has made {batch.calls:,} calls as one submission", batch.segment, batch.reads
        )
    elif batch:
        yield f"Is neither batched nor joined, since {batch}"
    if fragment.call:
        yield f"Calls Python for {fragment.call}"


def _of_the_driver(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not isinstance(node.command, ScalarCommand)]


def _launches(segment: Segment) -> Iterator[str]:
    nodes = _of_the_driver(segment.recorder.graph)
    counts = Counter(node.command.name for node in nodes)
    listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
    optimized = segment.runner and segment.runner.merging.optimized
    left = optimized and len(_of_the_driver(optimized.graph))
    if segment.runner and segment.runner.merging.has_streamed:
        left = 1
    merged = f", merged to {left}" if left else ""
    yield f"Launches {len(nodes)} command(s){merged}: {listed}"
    if fault := segment.merge_fault:
        yield f"  Not merged: {fault}"
    if optimized and left != 1:
        yield from (f"  {line}" for line in str(optimized.report).splitlines()[1:])
