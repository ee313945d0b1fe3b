"""Write the listing that `str(cb)` returns."""

from collections.abc import Hashable, Iterator, Sequence

from cmdbuf.inspect import printable, short_place
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.record.capacity import Capacity

_LONGEST_PERIOD = 32
_HEAD, _TAIL = 40, 10
_WAITS_SHOWN = 6


def listing(graph: Graph, state: str, capacity: Capacity) -> str:
    """Return a line for each command, with repetition folded and a long middle left out."""
    queues = ", ".join("in-order" if each else "out-of-order" for each in graph.in_order)
    lines = [
        f"CommandBuffer, {state} ({queues}): {capacity.used_commands:,} of "
        f"{capacity.max_commands:,} commands, "
        f"{capacity.used_bytes:,} of {capacity.max_bytes:,} bytes"
    ]
    pieces = list(_folded([_signature(index, node) for index, node in enumerate(graph.nodes)]))
    if len(pieces) > _HEAD + _TAIL + 1:
        hidden = pieces[_HEAD:-_TAIL]
        pieces[_HEAD:-_TAIL] = [(hidden[0][0], hidden[-1][1], "not shown")]
    rows = {start: _cells(graph, start) for start, _, note in pieces if not note}
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    for start, stop, note in pieces:
        cells = (c.ljust(w) for c, w in zip(rows.get(start, ()), widths, strict=False) if w)
        text = f"... to {stop}: {note}" if note else "  ".join(cells)
        lines.append(f"{start + 1:>{len(str(len(graph.nodes))) + 2}}  {text}".rstrip())
    return "\n".join(lines)


def _signature(index: int, node: Node) -> Hashable:
    waits = tuple(index - wait for wait in node.waits)
    return str(node.command), node.queue, node.label, node.line, waits


def _folded(signatures: Sequence[Hashable]) -> Iterator[tuple[int, int, str]]:
    """Yield ranges of commands, each with a note if it only repeats what is above it."""
    at = 0
    while at < len(signatures):
        for period in range(1, min(at, _LONGEST_PERIOD) + 1):
            end = at
            while end < len(signatures) and signatures[end] == signatures[end - period]:
                end += 1
            if (times := (end - at) // period) >= 2:
                what = "command" if period == 1 else f"{period} commands"
                yield at, at + times * period, f"the {what} above, {times:,} more times"
                at += times * period
                break
        else:
            yield at, at + 1, ""
            at += 1


def _cells(graph: Graph, index: int) -> list[str]:
    node = graph.nodes[index]
    waits = [str(wait + 1) for wait in node.waits[:_WAITS_SHOWN]]
    waits += [f"{len(node.waits) - _WAITS_SHOWN} more"] * (len(node.waits) > _WAITS_SHOWN)
    cells = [
        f"q{node.queue}" if len(graph.in_order) > 1 else "",
        node.command.name,
        node.command.sizes,
        f"after {', '.join(waits)}" if waits else "",
        "" if node.label is None else f'"{node.label}"',
        short_place(node.line) if node.line else "",
    ]
    return list(map(printable, cells))
