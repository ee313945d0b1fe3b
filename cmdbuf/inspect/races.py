"""Find commands that touch the same bytes with no path between them, for `cb.find_races()`."""

from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

import attrs
import numpy as np

from cmdbuf.ir.graph import Graph
from cmdbuf.ir.regions import Access
from cmdbuf.kernels import access_finder
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import Recorder

Bits = np.ndarray[Any, np.dtype[np.uint8]]


@attrs.frozen
class Race:
    """Describe two unordered commands that conflict. To mend it, let `second` wait for `first`."""

    first: SyncPoint
    second: SyncPoint
    first_source: str | None
    second_source: str | None
    certain: bool  # False where a kernel may or may not write the bytes
    description: str

    def __str__(self) -> str:
        return self.description


def find_races(recorder: Recorder, limit: int) -> list[Race]:
    """Return the first `limit` races of a recording."""
    graph, devices = recorder.settled_graph(), [queue.device for queue in recorder.queues]
    if graph.in_order == (True,):
        return []
    accesses_of = access_finder()
    accesses = [
        [each for each in accesses_of(node.command, devices[node.queue]) if each.start < each.stop]
        for node in graph.nodes
    ]
    races = []
    for first, a, second, b in islice(_unordered_conflicts(graph, accesses), limit):
        earlier, later = graph.nodes[first], graph.nodes[second]
        certain = _surely_writes(a) or _surely_writes(b)
        description = (
            f"{'Race' if certain else 'Possible race'}: {earlier.describe(first)} {_verb(a)} "
            f"{min(a.stop, b.stop) - max(a.start, b.start)} bytes that {later.describe(second)} "
            f"{_verb(b)}. Add sync point {first + 1} to the wait_for of command {second + 1}"
        )
        sources = [str(node.line) if node.line else None for node in (earlier, later)]
        points = recorder.sync_points.point(first), recorder.sync_points.point(second)
        races.append(Race(*points, sources[0], sources[1], certain, description))
    return races


def _surely_writes(access: Access) -> bool:
    return access.writes and access.is_certain


def _verb(access: Access) -> str:
    return "writes" if _surely_writes(access) else "may write" if access.writes else "reads"


def _unordered_conflicts(
    graph: Graph, accesses: list[list[Access]]
) -> Iterator[tuple[int, Access, int, Access]]:
    """Yield each pair of nodes that conflict and are not ordered, with an access of each.

    Accesses are numbered in record order, and each is tested against all earlier ones at once.
    """
    flat = [access for each in accesses for access in each]
    firsts = [0, *accumulate(map(len, accesses))]
    owners = np.repeat(np.arange(len(accesses)), np.diff(firsts))
    edges = sorted({(each.space, edge) for each in flat for edge in (each.start, each.stop)})
    ranks = {edge: rank for rank, edge in enumerate(edges)}
    starts = np.array([ranks[each.space, each.start] for each in flat], np.int32)
    stops = np.array([ranks[each.space, each.stop] for each in flat], np.int32)
    write_stops = stops * np.array([each.writes for each in flat], np.int32)  # a read has no bytes

    for node, ordered in enumerate(_ancestors(graph, firsts)):
        end = firsts[node]
        if not accesses[node] or not end:
            continue
        skipped = int(np.argmin(ordered == 0xFF))  # whole bytes of ancestors need no test
        window = slice(8 * skipped, end)
        found: dict[int, tuple[Access, Access]] = {}
        for number, access in enumerate(accesses[node], end):
            ends = stops if access.writes else write_stops
            earlier_accesses = Access(0, starts[window], ends[window], True)
            ranked = Access(0, starts[number], stops[number], True)
            conflicts = np.packbits(earlier_accesses.overlaps(ranked), bitorder="little")
            conflicts &= ~ordered[skipped : skipped + len(conflicts)]
            if not conflicts.any():
                continue
            for other in np.flatnonzero(np.unpackbits(conflicts, bitorder="little")) + window.start:
                pair, owner = (flat[other], access), int(owners[other])
                if owner not in found or any(map(_surely_writes, pair)):
                    found[owner] = pair
        for earlier in sorted(found):
            yield earlier, found[earlier][0], node, found[earlier][1]


def _ancestors(graph: Graph, firsts: list[int]) -> Iterator[Bits]:
    """Yield for each node a bit for each access, set if that is ordered before the node."""
    dependencies = list(graph.dependencies())
    last_needed = {wait: node for node, waits in enumerate(dependencies) for wait in waits}
    known: dict[int, Bits] = {}
    for node, waits in enumerate(dependencies):
        bits = np.zeros(firsts[node] // 8 + 1, np.uint8)
        for wait in waits:
            earlier = known.pop(wait) if last_needed[wait] == node else known[wait]
            bits[: len(earlier)] |= earlier
            for number in range(firsts[wait], firsts[wait + 1]):
                bits[number >> 3] |= 1 << (number & 7)
        if node in last_needed:
            known[node] = bits if waits else bits[:0].copy()
        yield bits
