"""Define a session: one open capture, with the order that the program's events and waits imply."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import attrs
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.buffer import CommandBuffer
from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.capture.enqueue_hooks import ArrayEvents, CapturedEnqueueHooks
from cmdbuf.capture.live import HostArray, LiveArrays
from cmdbuf.capture.other_threads import OtherThreads
from cmdbuf.capture.pools import PoolGuard
from cmdbuf.errors import Error
from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl import driver
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.holds import held
from cmdbuf.opencl.internals import WeakObject
from cmdbuf.opencl.living import living
from cmdbuf.opencl.memory import HOST_SPACE, Memory, Storage
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.points import SyncPoint
from cmdbuf.replay.pending import PendingSubmission, in_flight, is_unset_user_event
from cmdbuf.replay.player import QueueSet

# The `queue` and `wait_for` of a record call.
Order = dict[str, Any]

_FINE_GRAINED = 0b110  # buffers or the system, among a device's SVM capabilities

open_sessions: dict[int, "Session"] = {}  # by thread


@attrs.frozen
class Permissions:
    """Hold the options by which the user lets a capture accept more."""

    live: tuple[HostArray, ...] = ()
    allow_reads: bool = False
    allow_queue_handle: bool = False
    is_proved: bool = False  # the code is traced, so nothing need be guessed about its Python


class Session:
    """Record one block, or one call of a step, into a buffer, and collect what is refused."""

    def __init__(
        self,
        buffer: CommandBuffer,
        permissions: Permissions,
        diagnostics: Diagnostics,
        frame: FrameType | None,
        on_record: Callable[["Session", int, Node], None] | None = None,
    ) -> None:
        self.buffer = buffer
        self.permissions = permissions
        self.diagnostics = diagnostics
        self.lasting_diagnostics = diagnostics  # for what matters even in a step that only sets up
        self.recorder = recorder_of(buffer)
        self.temporaries = self.recorder.temporaries
        self.live = LiveArrays((), diagnostics)
        self.pools = PoolGuard(self.temporaries, diagnostics)
        self.other_threads = OtherThreads(self.temporaries, diagnostics)
        self.uploads: dict[int, bytes] = {}  # digests, by the address of their snapshots
        self.originals: dict[PrivateKernel, cl.Kernel] = {}  # of the clones that carry arguments
        self.tracks_native_calls = False
        self.queue_exposed_at: list[SourceLine | None] = []  # where the program took its handle
        self.exposed: dict[int, WeakObject] = {}  # memory that native code may name, by handle
        self.is_busy = False  # handling a call of the program's, so any further call is our own
        self._frame, self._thread = frame, 0
        self._outer: Session | None = None
        self._on_record = on_record
        self._inspected = 0
        self._events: set[int] = set()  # the handles of all that stand for recorded commands
        self._has_waited = self._has_resumed = False  # the latter: with commands after a wait
        # On one in-order queue the order is the queue's, and events add nothing to it.
        self.follows_events = self.recorder.graph.in_order != (True,)
        self._points: dict[int, tuple[cl.Event, SyncPoint]] = {}
        self._awaited: dict[SyncPoint, None] = {}
        self._awaits_all = False
        self._submissions: list[PendingSubmission] = []

    def open(self) -> None:
        """Become this thread's session."""
        self._thread = threading.get_ident()
        self._outer = open_sessions.get(self._thread)
        if self._outer:
            self._outer.diagnostics.refuse(
                "captures cannot be nested. Capture the inner part first, and enqueue it here"
            )
        self.live = LiveArrays(self.permissions.live, self.diagnostics)
        open_sessions[self._thread] = self
        if not self.permissions.is_proved:
            self.pools.watch()

    def close(self) -> None:
        """Stop being this thread's session. This may be called twice, or after half of open()."""
        self.pools.stop_watching()
        if open_sessions.get(self._thread) is self:
            if self._outer:
                open_sessions[self._thread] = self._outer
            else:
                del open_sessions[self._thread]
        self._frame = None

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Mark the calls within a `with` block as cmdbuf's own, so that they are not recorded."""
        self.is_busy = True
        try:
            self.pools.pause()
            yield
        finally:
            self.is_busy = False
            self.pools.resume()

    def sample_pool_variables(self) -> None:
        self.pools.sample_stack(self._frame)

    def captures(self, queue: Any) -> bool:
        return isinstance(queue, cl.CommandQueue) and queue in self.buffer.queues

    def record(
        self,
        translate: Callable[[Order], SyncPoint | None],
        queue: cl.CommandQueue,
        wait_for: Iterable[cl.Event],
        event: cl.Event | None,
    ) -> None:
        """Record what the program has just enqueued, with `event` standing for it."""
        if any(is_unset_user_event(each) for each in wait_for):
            self.diagnostics.refuse(
                "this waits for a user event, which a replay cannot set. "
                "Give it to enqueue(wait_for=...) instead"
            )
        point, self._has_resumed = None, self._has_waited
        try:
            self._record_host_waits(queue)
            point = translate({"queue": queue, "wait_for": self._points_of(wait_for)})
        except Error as error:
            self.diagnostics.refuse(f"this cannot be replayed: {error.what}", error.code)
        self.live.note_event(event)
        if event is not None:
            self._events.add(event.int_ptr)
            if self.follows_events and point is not None:
                # A copy, since holding the program's own would put off the wait in its destructor.
                self._points[event.int_ptr] = cl.Event.from_int_ptr(event.int_ptr, True), point
        self._inspect_new_commands()

    def join(self, order: Order, *, waits_for_all: bool, holds_later: bool) -> SyncPoint | None:
        """Record a marker or a barrier, unless the queue's own order makes it needless."""
        if not self.follows_events:
            return None
        barrier = Barrier(waits_for_all, holds_later)
        return self.recorder.add(barrier, **order)

    def note_order(self, events: Iterable[cl.Event] | None) -> None:
        """Order later commands after these events or, with None, after all earlier commands."""
        if events is None:
            self._awaits_all = self.follows_events
        else:
            self._awaited.update(dict.fromkeys(self._points_of(events)))

    def note_wait(self, events: Iterable[cl.Event] | None) -> None:
        """Note that the host has waited for these events, or for all, and may use their results."""
        self.note_order(events)
        self._has_waited = True
        self.live.note_wait()

    def note_submission(self, pending: PendingSubmission) -> None:
        """Note the enqueue of a buffer, and order later commands after any that have ended.

        An enqueue may settle earlier submissions, and a wait for those then makes no call that we
        see.
        """
        if self.follows_events:
            self._submissions.append(pending)
            self.note_order(each.last for each in self._submissions if each not in in_flight)
            self._submissions = [each for each in self._submissions if each in in_flight]

    def refuse_live_reads(self) -> None:
        """Refuse any read into a live array so far, since commands follow it.

        There is no seeing what Python does with the values.
        """
        if self.live.first_read and not self.permissions.allow_reads:
            self.diagnostics.refuse(
                "a replay repeats this read, but not what the program does with the values. Pass "
                "allow_reads=True if no captured command, scalar or branch depends on them",
                line=self.live.first_read,
            )

    def refuse_shared_memory(self) -> None:
        """Refuse memory that the host shares, since commands follow a wait.

        The host may have worked in that memory during the wait.
        """
        may_work_there = self._has_waited and not self.permissions.allow_reads
        for memory in memory_of(self.recorder.graph) if may_work_there else ():
            if self._is_open_to_host(memory):
                self.diagnostics.refuse(
                    f"the captured code waits for the device, which shares {memory.size} bytes "
                    "with a host array. A replay will not repeat what the host reads or writes "
                    "there. Pass allow_reads=True if the captured code does neither"
                )

    def finalize(self, optimize: bool) -> CapturedEnqueueHooks:
        """Finalize the buffer, and return the hooks that run around each of its enqueues."""
        recorder = self.recorder
        recorder.settled_graph()  # first, since an allocator may enqueue work of its own
        recorder.preceding += map(QueueSet(recorder.queues).mark, self.buffer.queues)
        objects = living(lambda kind: issubclass(kind, Array) or self.pools.is_wanted(kind))
        self.pools.keep_among(objects)
        enqueue_hooks = CapturedEnqueueHooks(recorder.queues)
        enqueue_hooks.checks += self.pools.pool_variables
        enqueue_hooks.blocks = self.live.is_awaited()
        self._follow(enqueue_hooks, (each for each in objects if issubclass(type(each), Array)))
        if recorder.enqueue_hooks:  # from the buffers that were enqueued inside
            recorder.enqueue_hooks.copied_to(enqueue_hooks, recorder.queues, 0)
        recorder.enqueue_hooks = enqueue_hooks
        self.buffer.finalize(optimize)
        return enqueue_hooks

    def _follow(self, enqueue_hooks: CapturedEnqueueHooks, arrays: Iterable[Array]) -> None:
        """Have the hooks keep the events of the Arrays on recorded memory.

        An array counts as written if eager code could rely on reading it afterwards.
        """
        recorded = memory_of(self.recorder.graph)
        for array in arrays:
            memory, events = vars(array).get("base_data"), vars(array).get("events", [])
            has_our_event = any(each.int_ptr in self._events for each in events if each)
            if has_our_event or held(memory) in recorded:
                enqueue_hooks.follow(
                    id(memory), [ArrayEvents(events, has_our_event or self._has_waited)]
                )

    def check(self) -> None:
        """Make the refusals that can be decided only once the captured code has ended."""
        permissions = self.permissions
        self.pools.check(
            self.recorder, trusts_c=permissions.allow_queue_handle or permissions.is_proved
        )
        is_empty = all(isinstance(node.command, Barrier) for node in self.recorder.graph.nodes)
        if is_empty and not self.recorder.overflow and not self.diagnostics.refusals:
            self.diagnostics.refuse(
                "the capture recorded nothing. Check that the work is enqueued by this thread, "
                "on the captured queue, and through PyOpenCL or after cmdbuf.track_native_calls()"
            )
        for memory in () if self.permissions.allow_reads else memory_of(self.recorder.graph):
            if type(memory) is Memory and memory.hold and _is_mapped(memory):
                self.diagnostics.refuse(
                    f"recorded memory of {memory.size} bytes is mapped, and a replay will not "
                    "repeat what the host reads or writes there. Release the map first"
                )
        self.live.check()
        self.other_threads.check(memory_of(self.recorder.graph))
        if not permissions.is_proved:
            self.other_threads.refuse_all()
            if self._has_resumed:
                self.refuse_shared_memory()
            if not permissions.allow_reads:
                self.live.refuse_snapshots()

    def _is_open_to_host(self, memory: Storage) -> bool:
        """Return whether the host can use this memory with no call that we would see."""
        if memory.root in self.uploads or self.live.covers(memory) or not memory.hold:
            return False
        if type(memory) is Memory:
            return memory.space == HOST_SPACE
        is_fine = self.recorder.queues[0].device.svm_capabilities & _FINE_GRAINED
        return bool(is_fine) and isinstance(getattr(memory.hold.owner, "mem", None), np.ndarray)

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
                self.pools.note_use(slot)
            if not self.permissions.is_proved:
                self.sample_pool_variables()
                self.pools.look_for_wrappers(node.command.slots(), self._frame)
            if self._on_record is not None:
                self._on_record(self, index, node)
        self._inspected = len(nodes)


def memory_of(graph: Graph) -> set[Storage]:
    """Return all the memory that a graph's commands use."""
    values = (slot.value for node in graph.nodes for slot in node.command.slots())
    return {value for value in values if isinstance(value, Storage)}


def _is_mapped(memory: Memory) -> bool:
    return bool(driver.query_number(driver.get_mem_info, memory.handle, cl.mem_info.MAP_COUNT))


def own_session() -> Session | None:
    """Return this thread's session, or None if it has none or the call is cmdbuf's own."""
    session = open_sessions.get(threading.get_ident())
    return None if session is None or session.is_busy else session


def other_sessions() -> list[Session]:
    """Return the open sessions of all other threads."""
    return [each for thread, each in list(open_sessions.items()) if thread != threading.get_ident()]
