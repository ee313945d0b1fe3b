"""Carrying recorded commands into another buffer: nesting and remapping."""

from collections.abc import Sequence

import attrs

from cmdbuf.commands.base import JOIN, Barrier
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph, Node
from cmdbuf.opencl.lanes import Lane


def moved(graph: Graph, lanes: tuple[Lane, ...], queue_map: Sequence[int]) -> list[Node]:
    """The nodes on other queues, checked again, with every edge spelt out so that it holds."""
    nodes = []
    for node, waits in zip(graph.nodes, graph.dependencies(), strict=True):
        queue = queue_map[node.queue]
        node.command.check(lanes[queue].device)
        nodes.append(attrs.evolve(node, queue=queue, waits=tuple(sorted(waits))))
    return nodes


def remapped(
    graph: Graph, old: tuple[Lane, ...], new: tuple[Lane, ...], automatic: bool
) -> list[Node]:
    old[0].device.require_context(new[0].device.context_handle, "the new queue")
    if len(new) != len(old) and not automatic:
        raise Error(
            Code.INVALID_VALUE,
            f"the buffer has {len(old)} queue(s), but {len(new)} were given. "
            "Pass automatic=True to let cmdbuf place the commands",
        )
    return moved(graph, new, [queue % len(new) for queue in range(len(old))])


def nested(nodes: list[Node], base: int, call: Node) -> list[Node]:
    """Moved nodes, to be recorded from index `base` on in place of `call`.

    The last of them follows all the others, and their barriers reach no further than they did.
    """
    unawaited = set(range(len(nodes))).difference(*(node.waits for node in nodes))
    inlined = [
        attrs.evolve(
            node,
            command=JOIN if type(node.command) is Barrier else node.command,
            waits=tuple(base + wait for wait in node.waits) or call.waits,
            label=node.label or call.label,
        )
        for node in nodes
    ]
    if len(unawaited) == 1 and nodes[-1].queue == call.queue:
        return inlined
    waits = tuple(base + wait for wait in sorted(unawaited)) or call.waits
    return [*inlined, attrs.evolve(call, waits=waits)]
