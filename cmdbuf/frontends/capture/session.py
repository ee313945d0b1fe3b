"""One open capture: its buffer, and the order that the program's events and waits imply."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.buffer import CommandBuffer
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.frontends.capture.wrappers import recycling_wrappers
from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import user_line
from cmdbuf.opencl.memory import Memory, SharedMemory
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.points import SyncPoint
from cmdbuf.replay.flight import is_unset_user_event
from cmdbuf.replay.player import Route

# The `queue` and `wait_for` of a record call.
Order = dict[str, Any]

# Memory may be used before its wrapper is complete, so the search for one is repeated.
_USES_SEARCHED = 4

open_sessions: dict[int, "Session"] = {}  # by thread


@attrs.frozen
class Permissions:
    live: tuple[np.ndarray[Any, Any], ...]
    allow_reads: bool
    allow_queue_handle: bool
    is_rehearsal: bool = False  # nothing is refused, since nothing will be replayed


class Session:
    def __init__(
        self,
        buffer: CommandBuffer,
        permissions: Permissions,
        frame: FrameType | None,
        on_record: Callable[["Session", int, Node], None] | None = None,
    ) -> None:
        self.buffer = buffer
        self.permissions = permissions
        self.recorder = recorder_of(buffer)
        self.temporaries = self.recorder.temporaries
        self.uploads: dict[int, bytes] = {}  # digests, by the address of their snapshots
        self.wrappers: dict[int, list[object]] = {}  # a library's, by the id of their memory
        self.is_busy = False  # with a call of the program's, so what happens now is our own doing
        self.failure: CaptureError | None = None
        self._frame = frame
        self._on_record = on_record
        self._inspected = 0
        self._uses: Counter[Slot[Any]] = Counter()
        self._unused_live = set(map(id, permissions.live))
        self._live_contents: list[tuple[Any, bytes]] = []
        # On one in-order queue the order is the queue's, and events add nothing to it.
        self.follows_events = self.recorder.graph.in_order != (True,)
        self._points: dict[int, tuple[cl.Event, SyncPoint]] = {}
        self._awaited: dict[SyncPoint, None] = {}
        self._awaits_all = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        open_sessions[threading.get_ident()] = self
        try:
            yield
        finally:
            del open_sessions[threading.get_ident()]
            self._frame = None
            self._uses.clear()

    def note_refusal(self, reason: str, code: int = Code.INVALID_OPERATION) -> CaptureError:
        """Remembered, so that a program which swallows the exception still gets no buffer."""
        error = CaptureError(code, f"{user_line()}: {reason}")
        self.failure = self.failure or CaptureError(*error.args)
        return error

    def refuse(self, reason: str, code: int = Code.INVALID_OPERATION) -> None:
        if not self.permissions.is_rehearsal:
            raise self.note_refusal(reason, code) from None

    def captures(self, queue: Any) -> bool:
        return isinstance(queue, cl.CommandQueue) and queue in self.buffer.queues

    def is_live(self, array: Any, *, is_written: bool = False) -> bool:
        """Whether a transfer that has just been enqueued is to use the array itself."""
        named = [live for live in self.permissions.live if _overlap(array, live)]
        if not named:
            return False
        self._unused_live.difference_update(map(id, named))
        for earlier, contents in self._live_contents:
            if not is_written and _overlap(array, earlier) and earlier.tobytes() != contents:
                self.refuse(
                    "a live array has changed since its last transfer in this capture, and a "
                    "replay would not repeat the change. Use an array for each transfer"
                )
        others = [each for each in self._live_contents if not _overlap(array, each[0])]
        self._live_contents = [*others, (array, array.tobytes())]
        return True

    def record(
        self,
        translate: Callable[[Order], SyncPoint | None],
        queue: cl.CommandQueue,
        wait_for: Iterable[cl.Event],
        event: cl.Event | None,
    ) -> None:
        """Record what the program has just enqueued, with `event` standing for it."""
        if any(is_unset_user_event(each) for each in wait_for):
            self.refuse(
                "this waits for a user event, which a replay cannot set. "
                "Give it to enqueue(wait_for=...) instead"
            )
        try:
            self._record_host_waits(queue)
            point = translate({"queue": queue, "wait_for": self._points_of(wait_for)})
        except CaptureError:
            raise
        except Error as error:
            self.refuse(f"this cannot be replayed: {error.what}", error.code)
            return
        if self.follows_events and point is not None and event is not None:
            # A copy, since holding the program's own would put off the wait in its destructor.
            self._points[event.int_ptr] = cl.Event.from_int_ptr(event.int_ptr, True), point
        self._inspect_new_commands()

    def join(self, order: Order, *, waits_for_all: bool, holds_later: bool) -> SyncPoint | None:
        if not self.follows_events:
            return None
        barrier = Barrier(waits_for_all, holds_later)
        return self.recorder.add(barrier, **order)

    def note_wait(self, events: Iterable[cl.Event] | None) -> None:
        """The host has waited for these events, or for all, so later commands come after them."""
        if events is None:
            self._awaits_all = self.follows_events
        else:
            self._awaited.update(dict.fromkeys(self._points_of(events)))

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure
        nodes = self.recorder.graph.nodes
        if not self.recorder.overflow and all(isinstance(node.command, Barrier) for node in nodes):
            self.refuse(
                "the capture recorded nothing. Check that the work is enqueued by this thread, "
                "on the captured queue, and through PyOpenCL"
            )
        if self._unused_live:
            self.refuse(
                "an array in live= is never transferred, so changing it would have no effect. "
                "The program may upload a copy or a conversion of it: name that array"
            )

    def finalize(self, optimize: bool) -> None:
        self.recorder.settled_graph()  # first, since an allocator may enqueue work of its own
        self.recorder.preceding += map(Route(self.recorder.queues).mark, self.buffer.queues)
        self.buffer.finalize(optimize)

    def _points_of(self, events: Iterable[cl.Event]) -> list[SyncPoint]:
        known = (self._points.get(event.int_ptr) for event in events)
        return [entry[1] for entry in known if entry]

    def _record_host_waits(self, queue: cl.CommandQueue) -> None:
        if self._awaits_all or self._awaited:
            self.buffer.barrier(None if self._awaits_all else list(self._awaited), queue=queue)
            self._awaits_all, self._awaited = False, {}

    def _inspect_new_commands(self) -> None:
        nodes = self.recorder.graph.nodes
        for index, node in enumerate(nodes[self._inspected :], self._inspected):
            if type(node.command) is Launch and node.command.clone:
                self.temporaries.pin_all()  # any of them may be an argument that we did not see
            for slot in node.command.slots():
                self._uses[slot] += 1
                if self._uses[slot] <= _USES_SEARCHED and type(slot.value) in (
                    Memory,
                    SharedMemory,
                ):
                    self._keep_wrappers(slot)
            if self._on_record is not None:
                self._on_record(self, index, node)
        self._inspected = len(nodes)

    def _keep_wrappers(self, slot: Slot[Any]) -> None:
        temporary = None if slot.value.hold else self.temporaries.behind(slot.value)
        owner = temporary.owner() if temporary else slot.value.hold and slot.value.hold.owner
        wrappers = [] if owner is None else recycling_wrappers(owner, self._frame)
        if wrappers and (temporary is None or self.temporaries.pin(temporary)):
            slot.value.hold.keepers += wrappers
            self.wrappers[id(owner)] = wrappers
            self._uses[slot] = _USES_SEARCHED


def _overlap(array: Any, other: np.ndarray[Any, Any]) -> bool:
    return isinstance(array, np.ndarray) and np.may_share_memory(array, other)
