"""Keep an upload behind the download that fills its array, on a driver that would not.

NVIDIA's driver takes the bytes of a small upload ahead of the commands before it. No event or
barrier prevents that, so the host has to wait for the download before it enqueues the upload.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from cmdbuf.ir.graph import Graph
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.opencl.memory import Memory
from cmdbuf.replay.pending import PendingSubmission

Ranges = frozenset[tuple[int, int]]


class HostTransfers:
    """The memory outside buffers that one graph's copies and fills read and write."""

    def __init__(self, graph: Graph) -> None:
        commands = [node.command for node in graph.nodes if type(node.command) in (Copy, Fill)]
        self._sources = _outside_buffers(each.src for each in commands if type(each) is Copy)
        self._targets = _outside_buffers(each.dest for each in commands)  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return bool(self._sources or self._targets)

    def uploads_a_download(self) -> bool:
        """Return whether it uploads memory that it, or a pending submission, downloads into."""
        if not self._sources:
            return False
        pending = (each for each, latest in list(_downloading.items()) if not latest.has_ended())
        return _overlap(_ranges(self._sources), _ranges(self._targets).union(*pending))

    def note_submission(self, pending: PendingSubmission) -> None:
        """Note where a submission downloads to, since later uploads may have to follow it."""
        if targets := _ranges(self._targets):
            _downloading[targets] = pending


_downloading = weakref.WeakValueDictionary[Ranges, PendingSubmission]()  # the latest for each


def _outside_buffers(slots: Iterable[Slot[Any]]) -> set[Slot[Any]]:
    return {slot for slot in slots if type(slot.value) is not Memory}


def _ranges(slots: Iterable[Slot[Any]]) -> Ranges:
    """Return the addresses of the host's own memory that is in some slots now."""
    ordinary = (slot.value for slot in slots if slot.value.may_be_ordinary)
    return frozenset((each.start, each.start + each.size) for each in ordinary)


def _overlap(sources: Ranges, targets: Ranges) -> bool:
    ranges = sorted([*((*each, False) for each in sources), *((*each, True) for each in targets)])
    reach = [0, 0]  # of the sources so far, and of the targets
    for start, stop, is_target in ranges:
        if start < reach[not is_target]:
            return True
        reach[is_target] = max(reach[is_target], stop)
    return False
