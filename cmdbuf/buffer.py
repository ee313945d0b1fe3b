"""Define CommandBuffer: its states, and what may be done in each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntFlag
from functools import partial
from types import MappingProxyType
from typing import Any, Self, TypeAlias

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.archive import autosave
from cmdbuf.archive.container import FilePath, checked_path
from cmdbuf.archive.memory_table import Names
from cmdbuf.archive.writer import save
from cmdbuf.errors import Code, Error
from cmdbuf.inspect.listing import listing
from cmdbuf.inspect.queries import Queries
from cmdbuf.ir.command import COMMAND_BYTES
from cmdbuf.ir.launch import ExecInfo
from cmdbuf.opencl.queues import queues_of, substitutes
from cmdbuf.record import copying, updates
from cmdbuf.record.calls import BufferLike, OptionalQueue, RecordCalls, Sizes
from cmdbuf.record.capacity import Budget, Capacity, CommandPool
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import Recorder, State, WaitFor
from cmdbuf.replay.executable import Change, Executable
from cmdbuf.replay.pending import ErrorState, in_flight, pending_submissions_of
from cmdbuf.replay.player import Player, QueueSet, gates_of, listed_events
from cmdbuf.replay.submission import Submission
from cmdbuf.validation import natural, shown

Queues: TypeAlias = cl.CommandQueue | Sequence[cl.CommandQueue]
Events = Iterable[cl.Event | Submission] | None
Changes: TypeAlias = Mapping[SyncPoint, Mapping[str, Any]]

# While any capture is open, it is offered each enqueue, and returns None to leave it alone.
interceptors: list[Callable[..., Submission | None]] = []


class Flags(IntFlag):
    """List the options that `CommandBuffer.flags` reports."""

    SIMULTANEOUS_USE = 1
    MUTABLE = 2


class CommandBuffer(RecordCalls, Queries):
    """Record commands once, finalize them, and then enqueue them any number of times."""

    def __init__(
        self,
        queue: Queues,
        max_commands: int | None = None,
        max_bytes: int | None = None,
        sync_point_bits: int = 32,
        pool: CommandPool | None = None,
        mutable: bool = False,
        simultaneous_use: bool = False,
    ) -> None:
        queues = queues_of(queue)
        budget = Budget(max_commands, max_bytes, sync_point_bits, pool)
        super().__init__(Recorder(queues, budget, mutable=bool(mutable)))
        self._simultaneous_use = bool(simultaneous_use)
        self._executable: Executable | None = None
        self._error_state = ErrorState()
        self._revision = 0
        self._memory: dict[str, Any] = {}
        self._is_to_be_saved = bool(autosave.FOLDER)

    @property
    def state(self) -> State:
        """Return whether the buffer is recording, can be enqueued, has failed, or is released."""
        return self._recorder.state

    @property
    def queues(self) -> tuple[cl.CommandQueue, ...]:
        """Return the queues that the buffer was made for."""
        return tuple(queue.cl for queue in self._recorder.queues)

    @property
    def context(self) -> cl.Context:
        """Return the context of the buffer's queues."""
        return self._recorder.queues[0].device.context

    @property
    def flags(self) -> Flags:
        """Return the options that the buffer was made with, as the extension numbers them."""
        return Flags(Flags.MUTABLE * self._recorder.mutable | self._simultaneous_use)

    @property
    def capacity(self) -> Capacity:
        """Return how much of its limits the buffer has used, and how much is left."""
        return self._recorder.budget.capacity()

    @property
    def varying(self) -> dict[SyncPoint, tuple[int, ...]]:
        """Return the launches whose scalars change from step to step, with the argument numbers."""
        return dict(self._recorder.varying)

    @property
    def memory(self) -> Mapping[str, Any]:
        """Return the memory that a loaded buffer's file has names for."""
        return MappingProxyType(self._memory)

    def can_record(self, commands: int = 1, bytes: int = 0) -> bool:
        """Return whether that many more commands and bytes would fit.

        No command takes less than `command_bytes()`.
        """
        request, recorder = _request(commands, bytes), self._recorder
        is_open = recorder.state is State.RECORDING and not recorder.overflow
        return is_open and not recorder.budget.shortfall(*request)

    def reserve(self, commands: int = 0, bytes: int = 0) -> AbstractContextManager[object]:
        """Set room aside for this thread until the `with` block ends, or raise CapacityError."""
        with self._recorder.lock:
            self._recorder.require("record", State.RECORDING)
            self._recorder.raise_overflow()
            return self._recorder.budget.reserve(*_request(commands, bytes))

    def command_buffer(
        self,
        inner: "CommandBuffer",
        *,
        wait_for: WaitFor = None,
        queue: OptionalQueue = None,
        label: str | None = None,
    ) -> SyncPoint:
        """Record a copy of an executable buffer's commands. This goes beyond the specification."""
        if not isinstance(inner, CommandBuffer):
            raise Error(
                Code.INVALID_COMMAND_BUFFER_KHR, f"expected a CommandBuffer, not {shown(inner)}"
            )
        is_spread = len(inner.queues) > 1 and len(self.queues) > 1 and queue is None
        queues = inner.queues if is_spread else [queue]
        return copying.nest(inner._recorder, self._recorder, queues, wait_for, label)

    def finalize(self, optimize: bool = False) -> None:
        """End the recording. An overflow of capacity or sync points is raised here."""
        recorder = self._recorder
        with recorder.lock:
            if recorder.state is not State.FAILED:
                recorder.require("finalize", State.RECORDING)
            recorder.budget.end_reservations()
            if recorder.overflow:
                recorder.state = State.FAILED
                recorder.raise_overflow()
            player = Player(
                self._error_state, recorder.preceding, simultaneous_use=self._simultaneous_use
            )
            self._executable = Executable(recorder, player, optimize)

    def enqueue(
        self,
        queue: Queues | None = None,
        wait_for: Events = None,
        repeat: int = 1,
        *,
        events: bool = False,
        until: BufferLike | None = None,
        update: Changes | None = None,
    ) -> Submission:
        """Run the buffer `repeat` times in a row, on its own queues or on substitutes.

        It stops after the first execution that leaves `until` non-zero. An `update` is made first,
        with no other thread's call between the two, and is undone if the enqueue is refused.
        """
        if update is None:
            submission, blocks = self._submit(queue, wait_for, repeat, events, until)
        else:
            with self._recorder.lock, self._updated_unless_refused(update):
                submission, blocks = self._submit(queue, wait_for, repeat, events, until)
        if blocks:
            submission.wait()
        return submission

    def _submit(
        self, queue: Any, wait_for: Any, repeat: int, events: bool, until: Any
    ) -> tuple[Submission, bool]:
        """Enqueue the buffer, and return whether to wait for it, as the captured code did."""
        for hook in interceptors:
            if captured := hook(self, queue, wait_for, repeat, events, until):
                return captured, False
        if isinstance(until, Array) and until.events:
            wait_for = [*listed_events(wait_for), *until.events]
        with self._recorder.lock:
            if self._executable is None or self._recorder.state is State.FINALIZED:
                raise self._recorder.wrong_state("enqueue")
            if self._is_to_be_saved:
                return self._save_and_submit(queue, listed_events(wait_for), repeat, events, until)
            if (enqueue_hooks := self._recorder.enqueue_hooks) is None:
                return self._executable.enqueue(queue, wait_for, repeat, events, until), False
            wait_for = enqueue_hooks.before(queue, wait_for)
            submission = self._executable.enqueue(queue, wait_for, repeat, events, until)
            return submission, enqueue_hooks.after(
                submission, is_moved=queue is not None, may_overlap=self._simultaneous_use
            )

    def _save_and_submit(
        self, queue: Any, wait_for: list[Any], *rest: Any
    ) -> tuple[Submission, bool]:
        """Save the buffer as its first execution will find it, for `run --save`."""
        recorder, player = self._recorder, executable_of(self, "save").player
        queues = recorder.queues if queue is None else substitutes(queue, recorder.queues)
        gates, names = (
            gates_of(wait_for, QueueSet(queues)),
            Names({}, self._memory, covers_all=True),
        )
        try:
            self._is_to_be_saved = False
            with autosave.saved_unless_refused(
                partial(save, recorder, player, names, gates, queues)
            ):
                return self._submit(queue, wait_for, *rest)
        except cl.Error:
            self._is_to_be_saved = True
            raise

    @property
    def in_flight(self) -> list[Submission]:
        """Return the submissions that have not ended, oldest first."""
        pairs = list(in_flight.items())
        return [
            each
            for pending, each in pairs
            if pending.error_state is self._error_state and not pending.poll()
        ]

    def finish(self) -> None:
        """Wait for every submission, and raise the first failure that has not been reported."""
        for pending in pending_submissions_of(self._error_state):
            pending.poll()
            pending.settle()
        failure, self._error_state.unreported = self._error_state.unreported, None
        if failure is not None:
            raise Error(*failure.args)

    def update(
        self,
        command: SyncPoint | Iterable[SyncPoint] | Changes,
        args: Mapping[int, Any] | None = None,
        global_size: Sizes | None = None,
        local_size: Sizes | None = None,
        global_offset: Sizes | None = None,
        exec_info: Mapping[ExecInfo, Any] | None = None,
        **transfer: Any,
    ) -> None:
        """Change commands for all later submissions: all of them, or on an error none.

        `command` is a sync point, several that get the same change, or a dict from sync points
        to dicts of keywords. A fill or a copy takes those of its record call, such as `offset`.
        """
        changes = {
            "args": args,
            "global_size": global_size,
            "local_size": local_size,
            "global_offset": global_offset,
            "exec_info": exec_info,
            **transfer,
        }
        with self._recorder.lock:
            self._update(command, changes)

    def _update(self, command: Any, changes: Mapping[str, Any]) -> Change:
        """Make an update, and return the change that undoes it."""
        executable = updatable(self, "update")
        undo = executable.update(pairs := updates.paired(command, changes))
        self._revision += 1
        if enqueue_hooks := self._recorder.enqueue_hooks:
            enqueue_hooks.note_update(pairs)
        return undo

    @contextmanager
    def _updated_unless_refused(self, changes: Changes) -> Iterator[None]:
        """Make an update, and undo it if the block raises an OpenCL error before any execution."""
        if not isinstance(changes, Mapping):
            raise Error(
                Code.INVALID_VALUE,
                f"update must map sync points to dicts of keywords, not {shown(changes)}",
            )
        recorder, revision = self._recorder, self._revision
        # An update changes what a captured buffer's hooks expect, so they are copied too.
        hooks = recorder.enqueue_hooks and recorder.enqueue_hooks.copied_to(
            None, recorder.queues, 0
        )
        undo, executable = self._update(changes, {}), executable_of(self, "update")
        executions = executable.player.executions
        try:
            yield
        except cl.Error:
            if executable.player.executions == executions:
                executable.undo(undo)
                recorder.enqueue_hooks, self._revision = hooks, revision
            raise

    def rebind(self, old_mem: Any, new_mem: Any) -> None:
        """Put `new_mem` wherever `old_mem` is used. Two lists are swapped pair by pair, at once."""
        with self._recorder.lock:
            updatable(self, "rebind").rebind(old_mem, new_mem)
            self._revision += 1
            if enqueue_hooks := self._recorder.enqueue_hooks:
                enqueue_hooks.note_rebind(old_mem, new_mem)

    def remap(self, queues: Queues, automatic: bool = False) -> "CommandBuffer":
        """Return an independent copy for other queues of the same context.

        This buffer's sync points are valid for the copy too.
        """
        recorder, budget = self._recorder, self._recorder.budget
        with recorder.lock:
            recorder.require("remap", State.RECORDING, State.EXECUTABLE, State.FINALIZED)
            recorder.raise_overflow()
            copy = CommandBuffer(
                copying.remapped_queues(recorder, queues, automatic),
                *(budget.max_commands, budget.max_bytes, budget.sync_point_bits, budget.pool),
                *(recorder.mutable, self._simultaneous_use),
            )
            copying.remap(recorder, copy._recorder)
            copy._memory = dict(self._memory)
            if self._executable is not None:
                copy.finalize(self._executable.merging.optimizer is not None)
                executable_of(copy, "remap").player.executions = self._executable.player.executions
            return copy

    def save(self, path: FilePath, memory: Mapping[str, Any] | None = None) -> None:
        """Write a finalized buffer, its kernels and its memory to a file, for `cmdbuf.load`.

        This waits for the work on the buffer's queues. `memory` gives names to some of what the
        commands use. If the save fails, a file that was there stays as it was.
        """
        path, names = checked_path(path), checked_names(memory)
        events = [e for each in names.values() if isinstance(each, Array) for e in each.events]
        with self._recorder.lock:
            player, inherited = (
                executable_of(self, "save").player,
                self._memory if memory is None else {},
            )
            save(self._recorder, player, Names(names, inherited), events, (), path)

    def release(self) -> None:
        """Drop the operands, and give the buffer's capacity back to its pool.

        A submission that has not ended keeps its own operands alive.
        """
        with self._recorder.lock:
            self._executable, self._memory = None, {}
            self._recorder.release()
        for pending in pending_submissions_of(self._error_state):
            if pending.has_ended():
                pending.settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __str__(self) -> str:
        with self._recorder.lock:
            return listing(self._recorder.graph, self.state.name.lower(), self.capacity)

    def __repr__(self) -> str:
        return f"<CommandBuffer {self.state.name}, {len(self._recorder.graph.nodes)} commands>"


def executable_of(buffer: CommandBuffer, action: str) -> Executable:
    """Return a buffer's executable form, or raise that `action` needs a finalized buffer."""
    if buffer._executable is None:
        raise buffer._recorder.wrong_state(action)
    return buffer._executable


def revision_of(buffer: CommandBuffer) -> int:
    """Return how often a buffer has been updated or rebound."""
    return buffer._revision


def updatable(buffer: CommandBuffer, action: str) -> Executable:
    """Return a buffer's executable form, or raise that `action` needs a mutable buffer."""
    executable = executable_of(buffer, action)
    if not buffer._recorder.mutable:
        raise Error(Code.INVALID_OPERATION, f"cannot {action}: make the buffer mutable=True")
    return executable


def checked_names(memory: Any) -> Mapping[str, Any]:
    """Return the `memory` argument of a save or a load, once it is seen to be a dict by name."""
    if memory is None:
        return {}
    if not isinstance(memory, Mapping) or not all(isinstance(name, str) for name in memory):
        raise Error(Code.INVALID_VALUE, f"memory must map names to memory, not {shown(memory)}")
    return memory


def _request(commands: Any, size: Any) -> tuple[int, int]:
    """Return a checked count of commands, and the bytes that they need at least."""
    commands = natural(commands, "commands")
    return commands, max(natural(size, "bytes"), commands * COMMAND_BYTES)
