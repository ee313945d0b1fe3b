"""CommandBuffer: the states, and what may be done in each."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum, IntFlag
from typing import Any, Self, TypeAlias

import pyopencl as cl

from cmdbuf import transplant, updates
from cmdbuf.calls import Queue, RecordCalls, Sizes, WaitFor
from cmdbuf.capacity import COMMAND_BYTES, Budget, Capacity, CommandPool
from cmdbuf.commands.base import JOIN, Command
from cmdbuf.commands.launch import ExecInfo
from cmdbuf.errors import CapacityError, Code, Error
from cmdbuf.executable import Executable
from cmdbuf.graph import Graph, Node
from cmdbuf.inspect.listing import listing
from cmdbuf.inspect.queries import Queries, View
from cmdbuf.opencl.lanes import lanes_of
from cmdbuf.recorder import Issuer, Recorder, SyncPoint
from cmdbuf.replay import flight
from cmdbuf.replay.player import Player
from cmdbuf.replay.submission import Ledger, Submission
from cmdbuf.sourceline import user_line
from cmdbuf.validation import natural

Queues: TypeAlias = cl.CommandQueue | Sequence[cl.CommandQueue]
Events = Iterable[cl.Event | Submission] | None

# While any capture is open, it is offered each enqueue, and returns None to leave it alone.
enqueue_hook: list[Callable[..., Submission | None]] = []


class State(IntEnum):
    RECORDING = 0
    EXECUTABLE = 1
    FINALIZED = 2  # but a kernel argument is still unset
    FAILED = 3  # it overflowed
    RELEASED = 4


class Flags(IntFlag):
    SIMULTANEOUS_USE = 1
    MUTABLE = 2


_EXPLANATIONS = {
    State.RECORDING: "is still recording. Call finalize() first",
    State.EXECUTABLE: "is finalized. Record further commands in a new one",
    State.FINALIZED: "is finalized, and has kernel arguments that update() has yet to set",
    State.FAILED: "failed to finalize, and can only be released",
    State.RELEASED: "has been released",
}
_SEALED = (State.EXECUTABLE, State.FINALIZED)
_ALIVE = (State.RECORDING, *_SEALED, State.FAILED)


class CommandBuffer(RecordCalls, Queries):
    """Commands that are recorded once, finalized, and then enqueued any number of times."""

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
        self._lanes = lanes_of(queue)
        self._mutable = bool(mutable)
        self._simultaneous_use = bool(simultaneous_use)
        self._budget = Budget(max_commands, max_bytes, sync_point_bits, pool)
        self._issuer = Issuer()
        self._recorder = self._new_recorder()
        self._executable: Executable | None = None
        self._ledger = Ledger()
        self._varying: dict[SyncPoint, tuple[int, ...]] = {}
        self._preceding: list[cl.Event] = []  # the work that a capture ran, which replays follow
        self._state = State.RECORDING
        self._lock = threading.RLock()

    @property
    def state(self) -> State:
        return self._state

    @property
    def queues(self) -> tuple[cl.CommandQueue, ...]:
        return tuple(lane.queue for lane in self._lanes)

    @property
    def context(self) -> cl.Context:
        return self._lanes[0].device.context

    @property
    def flags(self) -> Flags:
        return Flags(Flags.MUTABLE * self._mutable | self._simultaneous_use)

    @property
    def capacity(self) -> Capacity:
        return self._budget.capacity()

    @property
    def varying(self) -> dict[SyncPoint, tuple[int, ...]]:
        """The launches whose scalars capture_step saw change, with those arguments' numbers."""
        return dict(self._varying)

    def can_record(self, commands: int = 1, bytes: int = 0) -> bool:
        """Whether that much more would fit. No command takes less than `command_bytes()`."""
        request = _request(commands, bytes)
        is_open = self._state is State.RECORDING and not self._recorder.has_overflowed
        return is_open and not self._budget.shortfall(*request)

    def reserve(self, commands: int = 0, bytes: int = 0) -> AbstractContextManager[object]:
        """Set room aside for this thread until the `with` block ends, or raise CapacityError."""
        with self._lock:
            self._require_recording()
            self._recorder.raise_overflow()
            return self._budget.reserve(*_request(commands, bytes))

    def command_buffer(
        self,
        inner: "CommandBuffer",
        *,
        wait_for: WaitFor = None,
        queue: Queue = None,
        label: str | None = None,
    ) -> SyncPoint:
        """Record a copy of an executable buffer's commands. Beyond the specification."""
        return self._nest(inner, None, wait_for, queue, label)

    def finalize(self, optimize: bool = False) -> None:
        """End the recording. An overflow of capacity or sync points is raised here."""
        with self._lock:
            if self._state is State.FAILED:
                self._recorder.raise_overflow()
            self._require("finalize", State.RECORDING)
            self._budget.end_reservations()
            try:
                self._recorder.raise_overflow()
            except CapacityError:
                self._state = State.FAILED
                raise
            player = Player(self._ledger, self._preceding, simultaneous_use=self._simultaneous_use)
            self._executable = Executable(self._graph, self._lanes, self._issuer, player, optimize)
            self._note_completeness()

    def enqueue(
        self,
        queue: Queues | None = None,
        wait_for: Events = None,
        repeat: int = 1,
        *,
        events: bool = False,
    ) -> Submission:
        """Run the buffer `repeat` times in a row, on its own queues or on substitutes."""
        for hook in enqueue_hook:
            if captured := hook(self, queue, wait_for, repeat, events):
                return captured
        with self._lock:
            executable = self._executable
            if executable is None or executable.incomplete:
                raise self._wrong_state("enqueue")
            return executable.enqueue(queue, wait_for, repeat, events)

    @property
    def in_flight(self) -> list[Submission]:
        """The submissions that have not ended, oldest first."""
        return [each for each in flight.submissions(self._ledger) if not each._poll()]

    def finish(self) -> None:
        """Wait for every submission, and raise the first failure that nobody has been told of."""
        for submission in flight.submissions(self._ledger):
            submission._poll()
            submission._settle()
        failure, self._ledger.unreported = self._ledger.unreported, None
        if failure is not None:
            raise Error(*failure.args)

    def update(
        self,
        command: SyncPoint | Iterable[SyncPoint] | Mapping[SyncPoint, Mapping[str, Any]],
        args: Mapping[int, Any] | None = None,
        global_size: Sizes | None = None,
        local_size: Sizes | None = None,
        global_offset: Sizes | None = None,
        exec_info: Mapping[ExecInfo, Any] | None = None,
    ) -> None:
        """Change launches for all later submissions: all of them, or on an error none.

        `command` is a sync point, several that get the same change, or a dict from sync points
        to dicts of these keywords.
        """
        changes = {
            "args": args,
            "global_size": global_size,
            "local_size": local_size,
            "global_offset": global_offset,
            "exec_info": exec_info,
        }
        self._update(updates.paired(command, changes))

    def rebind(self, old_mem: Any, new_mem: Any) -> None:
        """Put `new_mem` wherever `old_mem` is used. Two lists are swapped pair by pair, at once."""
        with self._lock:
            executable = self._updatable("rebind")
            executable.replace(
                self._claimed(updates.rebound(self._graph, self._lanes, old_mem, new_mem))
            )

    def remap(self, queues: Queues, automatic: bool = False) -> "CommandBuffer":
        """An independent copy for other queues of the context. Our sync points hold for it too."""
        with self._lock:
            self._require("remap", State.RECORDING, *_SEALED)
            self._recorder.raise_overflow()
            lanes, budget = lanes_of(queues), self._budget
            nodes = transplant.remapped(self._graph, self._lanes, lanes, automatic)
            copy = CommandBuffer(
                [lane.queue for lane in lanes],
                *(budget.max_commands, budget.max_bytes, budget.sync_point_bits, budget.pool),
                *(self._mutable, self._simultaneous_use),
            )
            copy._preceding += self._preceding
            copy._recorder.record(nodes)
            copy._recorder.raise_overflow()
            copy._issuer.inherit(self._issuer)
            if self._executable is not None:
                copy.finalize(self._executable.tables.optimizes)
                assert copy._executable is not None
                copy._executable.player.executions = self._executable.player.executions
            return copy

    def release(self) -> None:
        """Let go of the operands and the pool's room. A submission in flight keeps its own."""
        with self._lock:
            self._state = State.RELEASED
            self._executable = None
            self._recorder = self._new_recorder()
            self._budget.close()
        for submission in flight.submissions(self._ledger):
            if submission._has_ended():
                submission._settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __str__(self) -> str:
        with self._lock:
            return listing(self._graph, self._state.name.lower(), self.capacity)

    def __repr__(self) -> str:
        return f"<CommandBuffer {self._state.name}, {len(self._graph.nodes)} commands>"

    @property
    def _graph(self) -> Graph:
        return self._recorder.graph

    def _new_recorder(self) -> Recorder:
        return Recorder(tuple(lane.in_order for lane in self._lanes), self._budget, self._issuer)

    def _wrong_state(self, action: str) -> Error:
        released = self._state is State.RELEASED
        code = Code.INVALID_COMMAND_BUFFER_KHR if released else Code.INVALID_OPERATION
        return Error(code, f"cannot {action}: the command buffer {_EXPLANATIONS[self._state]}")

    def _require(self, action: str, *states: State) -> None:
        if self._state not in states:
            raise self._wrong_state(action)

    def _require_recording(self) -> None:
        if self._state:
            raise self._wrong_state("record")

    @contextmanager
    def _viewed(self) -> Iterator[View]:
        with self._lock:
            self._require("inspect", *_ALIVE)
            tables = self._executable.tables if self._executable else None
            yield View(self._recorder, self._lanes, self._mutable, tables)

    def _node(self, command: Command, queue: int, wait_for: WaitFor, label: Any) -> Node:
        if not isinstance(label, str | None):
            raise Error(Code.INVALID_VALUE, f"a label is text, not {label!r}")
        return Node(command, queue, self._issuer.indices(wait_for), label, user_line())

    def _append(self, command: Command, queue: int, wait_for: WaitFor, label: Any) -> SyncPoint:
        node = self._node(command, queue, wait_for, label)
        if enqueue_hook:
            self._claimed({0: command})
        with self._lock:
            self._require_recording()
            return self._recorder.record((node,))

    def _claimed(self, commands: dict[int, Command]) -> dict[int, Command]:
        """An open capture must not reuse, as a temporary, memory that another buffer has."""
        for command in commands.values() if enqueue_hook else ():
            for operand in command.operands():
                operand.claimants |= {self._issuer}
        return commands

    def _nest(
        self, inner: Any, on: Queues | None, wait_for: WaitFor, queue: Queue, label: Any
    ) -> SyncPoint:
        """Record `inner`, with its queues standing for those that `on` lists, if it does."""
        if not isinstance(inner, CommandBuffer):
            raise Error(Code.INVALID_COMMAND_BUFFER_KHR, f"expected a CommandBuffer, not {inner!r}")
        is_spread = len(inner._lanes) > 1 and len(self._lanes) > 1 and queue is None
        targets = [lane.queue for lane in lanes_of(on or inner.queues)] if is_spread else [queue]
        queue_map = [self._queue_index(target) for target in targets] * len(inner._lanes)
        self._lanes[0].device.require_context(inner.context.int_ptr, "the inner buffer")
        call = self._node(JOIN, queue_map[0], wait_for, label)
        with inner._lock:
            inner._require("nest", State.EXECUTABLE)
            if inner._executable and inner._executable.has_series:
                raise Error(
                    Code.INVALID_OPERATION,
                    "a buffer with a Series cannot be nested, since the Series counts that "
                    "buffer's own executions. Record the kernel in the outer buffer",
                )
            nodes = transplant.moved(inner._graph, self._lanes, queue_map)
        with self._lock:
            self._require_recording()
            return self._recorder.record(transplant.nested(nodes, self._issuer.count, call))

    def _updatable(self, action: str) -> Executable:
        self._require(action, *_SEALED)
        if not self._mutable:
            raise Error(Code.INVALID_OPERATION, f"cannot {action}: make the buffer mutable=True")
        assert self._executable is not None
        return self._executable

    def _update(self, changes: Iterable[tuple[Any, Any]]) -> None:
        with self._lock:
            executable = self._updatable("update")
            commands: dict[int, Command] = {}
            for point, change in changes:
                index = self._issuer.index(point, Code.INVALID_MUTABLE_COMMAND_KHR)
                node = self._graph.nodes[index]
                commands[index] = updates.updated(
                    commands.get(index, node.command),
                    change,
                    self._lanes[node.queue].device,
                    executable.player.executions,
                )
            executable.replace(self._claimed(commands))
            self._note_completeness()

    def _note_completeness(self) -> None:
        assert self._executable is not None
        self._state = State.FINALIZED if self._executable.incomplete else State.EXECUTABLE


def _request(commands: Any, size: Any) -> tuple[int, int]:
    commands = natural(commands, "commands")
    return commands, max(natural(size, "bytes"), commands * COMMAND_BYTES)
