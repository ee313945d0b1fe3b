"""Using a buffer again that lived through several stretches of a call, and that nobody has seen.

Memory that the program has had is never used again, since it may still be read on another queue.
But these have only been in our own commands and in blocking transfers, all on one in-order queue.
"""

from typing import NamedTuple

from cmdbuf.jit.ir import GUARDS, Line, Role, Script, variables
from cmdbuf.jit.runtime.memory import Allocation, free_list_of
from cmdbuf.jit.trace.values import is_plain_kind
from cmdbuf.opencl.queues import Queue

_HIDING = (*GUARDS, Role.CARD, Role.SET_ARGUMENTS, Role.DEVICE)


class Unseen(NamedTuple):
    allocation: Allocation
    queue: Queue
    is_set: bool = (
        False  # as an argument of one of the program's kernels, which any call may launch
    )


def unseen_after(script: Script, before: dict[str, Unseen]) -> dict[str, Unseen]:
    """By variable: those that the stretch is given or allocates, and keeps hidden."""
    allocated = {
        line.target: Unseen(script.names[line.allocation[0]], script.queues[line.target][0])
        for line in script.guarded
        if line.role is Role.ALLOCATE and line.target in script.queues
    }
    if not allocated and not before:
        return {}
    lines = *script.guarded, *script.committed
    seen = variables(line.code for line in lines if not _hides(script, line))
    left_set = variables(line.code for line in lines if line.role is Role.SET_ARGUMENTS)
    unseen = {}
    for name, (allocation, queue, is_set) in (before | allocated).items():
        is_set |= name in left_set
        is_ordered = queue.in_order and all(each is queue for each in script.queues.get(name, ()))
        if (
            allocation.is_plain
            and is_ordered
            and not (name in seen or (is_set and script.calls_out))
        ):
            unseen[name] = Unseen(allocation, queue, is_set)
            allocation.free_list = free_list_of(queue, allocation)
    return unseen


def _hides(script: Script, line: Line) -> bool:
    return line.role in _HIDING or (
        line.role is Role.LOAD and is_plain_kind(script.kinds[line.target])
    )
