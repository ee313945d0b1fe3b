"""Record one buffer's commands in another, to nest or to remap it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import JOIN, Barrier, EndRepeat, Repeat
from cmdbuf.ir.graph import Node
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.memory import Storage
from cmdbuf.opencl.queues import queues_of
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import Recorder, State, WaitFor


def own_slot(recorder: Recorder, slot: Slot[Any]) -> Any:
    """Return what stands in `recorder` for another recording's slot.

    A later binding of that slot must not reach this recording.
    """
    return recorder.slot_holding(slot.value) if isinstance(slot.value, Storage) else slot.value


def remapped_queues(source: Recorder, given: Any, automatic: bool) -> list[Any]:
    """Return the PyOpenCL queues for a remapped copy, or raise if they will not do."""
    old, new = source.queues, queues_of(given)
    old[0].device.require_context(new[0].device.context_handle, "the new queue")
    if len(new) != len(old) and not automatic:
        raise Error(
            Code.INVALID_VALUE,
            f"the buffer has {len(old)} queue(s), but {len(new)} were given. "
            "Pass automatic=True to let cmdbuf place the commands",
        )
    return [queue.cl for queue in new]


def remap(source: Recorder, target: Recorder) -> None:
    """Record all of `source` in an empty `target`, for which its sync points then hold too."""
    queue_map = [queue % len(target.queues) for queue in range(len(source.queues))]
    target.store(_moved(source, target, queue_map))
    target.raise_overflow()
    target.preceding += source.preceding
    target.sync_points.inherit(source.sync_points)
    target.varying = {target.sync_points.point(int(at) - 1): n for at, n in source.varying.items()}
    target.enqueue_hooks = source.enqueue_hooks and source.enqueue_hooks.copied_to(
        None, target.queues, 0
    )


def nest(
    inner: Recorder,
    outer: Recorder,
    queues: Sequence[Any],
    wait_for: WaitFor = None,
    label: Any = None,
    repeat: int | Slot[int] = 1,
) -> SyncPoint:
    """Record `inner` on `queues`: one of `outer`'s for each of its own, or one for all."""
    queue_map = [outer.queue_index(queue) for queue in queues] * len(inner.queues)
    outer.queues[0].device.require_context(
        inner.queues[0].device.context_handle, "the inner buffer"
    )
    call = outer.node(JOIN, queue_map[0], wait_for, label)
    with inner.lock:
        inner.require("nest", State.EXECUTABLE)
        body = _moved(inner, outer, queue_map)
    if any(node.command.series() for node in body):
        raise Error(
            Code.INVALID_OPERATION,
            "a buffer with a Series cannot be nested, since the Series counts that "
            "buffer's own executions. Record that command in the outer buffer",
        )
    with outer.lock:
        base = outer.sync_points.count + (repeat != 1)
        nodes = _inlined(body, base, call)
        if repeat != 1:
            start, end = (
                attrs.evolve(call, command=c) for c in (Repeat(count=repeat), EndRepeat())
            )
            nodes = [start, *nodes, end]
        point = outer.store(nodes)
        if enqueue_hooks := inner.enqueue_hooks:
            outer.enqueue_hooks = enqueue_hooks.copied_to(outer.enqueue_hooks, outer.queues, base)
        outer.preceding += _pending_only_in(inner, outer)
        return point


def _pending_only_in(inner: Recorder, outer: Recorder) -> list[cl.Event]:
    pending = (each for each in inner.preceding if each.command_execution_status > 0)
    return [each for each in pending if each not in outer.preceding]


def _moved(source: Recorder, target: Recorder, queue_map: Sequence[int]) -> list[Node]:
    """Return the nodes on other queues, checked again, with every edge in their wait lists."""
    graph, nodes = source.settled_graph(), []
    for node, waits in zip(graph.nodes, graph.dependencies(), strict=True):
        queue = queue_map[node.queue]
        node.command.check(target.queues[queue].device)
        command = node.command.with_slots(partial(own_slot, target))
        nodes.append(Node(command, queue, tuple(sorted(waits)), node.label, node.line))
    return nodes


def _inlined(nodes: list[Node], base: int, call: Node) -> list[Node]:
    """Return moved nodes as they are to be recorded from index `base` on, in place of `call`.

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
