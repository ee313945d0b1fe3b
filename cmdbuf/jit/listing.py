"""The traces of a jitted function in full, for `explain(verbose=True)`."""

from collections import Counter
from collections.abc import Iterator

import attrs

from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.scalars import ScalarCommand
from cmdbuf.jit.cache import TraceCache
from cmdbuf.jit.ir import Effect, Opcode
from cmdbuf.jit.loops.batches import Batch
from cmdbuf.jit.loops.calls import JoinedCall
from cmdbuf.jit.profile import LOOP_PREFIX
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.timing import PYTHON, READ, Part
from cmdbuf.jit.trace.objects import OWN_OBJECT


def listing(cache: TraceCache) -> Iterator[str]:
    """Yield the lines for a function's traces, and for those of its loops."""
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
        lines = () if is_plain else listing(loop.cache)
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
            part, act, _ = fragment.cost_of(op) or PYTHON
            verb = "Reads from" if act == READ else "Uploads to"
            yield f"{verb} the device{', and waits' if part is Part.WAITING else ''}"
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
    yield from (f"  | {line}" for line in str(fragment.block).splitlines())


def _of_the_driver(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not isinstance(node.command, ScalarCommand)]


def launch_counts(segment: Segment) -> tuple[int, int]:
    """Return how many commands a segment has, and how many the driver is given for them."""
    count, merging = (
        len(_of_the_driver(segment.recorder.graph)),
        segment.runner and segment.runner.merging,
    )
    if merging and merging.has_streamed:
        return count, 1
    return count, len(
        _of_the_driver(merging.optimized.graph)
    ) if merging and merging.optimized else count


def _launches(segment: Segment) -> Iterator[str]:
    nodes = _of_the_driver(segment.recorder.graph)
    counts = Counter(node.command.name for node in nodes)
    listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
    optimized, left = segment.runner and segment.runner.merging.optimized, launch_counts(segment)[1]
    merged = f", merged to {left}" if left < len(nodes) or (optimized and left == 1) else ""
    yield f"Launches {len(nodes)} command(s){merged}: {listed}"
    if fault := segment.merge_fault:
        yield f"  Not merged: {fault}"
    if optimized and left != 1:
        yield from (f"  {line}" for line in str(optimized.report).splitlines()[1:])
