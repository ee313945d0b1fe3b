"""Repeat at each enqueue of a captured buffer what the captured code did around its commands."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Protocol, Self

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import CaptureError, Code
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.updates import LAUNCH_KEYWORDS
from cmdbuf.replay.pending import is_unset_user_event, status_of
from cmdbuf.replay.player import QueueSet, gates_of, listed_events
from cmdbuf.replay.submission import Submission, pending_of

Events = list[cl.Event]  # the very list that an Array and its views have
_SAVED_EVENTS = "_cmdbuf_events"


class ArrayEvents(NamedTuple):
    """Hold an Array's list of events, and whether a replay counts as writing the Array."""

    events: Events
    is_written: bool


class HostCondition(Protocol):
    """Watch something on the host that has to stay as it is for a replay to be right."""

    def violation(self) -> str | None:
        """Return what has changed, as a reason to refuse the enqueue, or None."""

    def accept(self, *, only_varying: bool = False) -> None:
        """Take the present state as right. With `only_varying`, only what varying scalars read."""

    def copy(self) -> Self:
        """Return an independent condition, for a copy of the buffer."""


class CapturedEnqueueHooks:
    """Keep `Array.events` true, wait where the captured code waited, and refuse a stale replay."""

    def __init__(self, queues: tuple[Queue, ...]) -> None:
        self.blocks = False  # the code waited for a transfer of a live array
        self._varying: set[tuple[int, int]] = set()  # scalars, by sync point and number
        self._stale: dict[tuple[int, int], str] = {}  # those that have had no update, with names
        self.checks: list[HostCondition] = []
        self._operands: dict[object, list[ArrayEvents]] = {}
        self._inputs: list[Events] = []
        self._outputs: list[Events] = []
        self._is_sorted = True  # whether those two are up to date
        self._latest: Events = []  # what the outputs were left with
        self._queues = queues
        self._ordered = queues[0].cl if len(queues) == 1 and queues[0].in_order else None
        self._queue_set = QueueSet(queues)

    def follow(self, key: object, operands: Iterable[ArrayEvents]) -> None:
        """Keep these Arrays' events true from now on.

        `key` is the id of their memory, or the sync point and the number of an argument.
        """
        known = {id(each.events): each for each in self._operands.get(key, ())}
        for operand in operands:
            if operand.is_written or id(operand.events) not in known:
                known[id(operand.events)] = operand
        self._operands[key] = list(known.values())
        self._is_sorted = False

    def vary(self, point: int, number: int, kernel: str) -> None:
        """Refuse each enqueue until this scalar has been updated."""
        self._varying.add((point, number))
        self._stale[point, number] = f"argument {number} of {kernel}"

    def array_events(self) -> Events:
        """Return the events in the lists of all the Arrays."""
        return [e for group in self._operands.values() for each in group for e in each.events]

    def stale_arguments(self) -> Collection[tuple[int, int]]:
        """Return the varying scalars that have had no update."""
        return self._stale.keys()

    def copied_to(
        self, other: Any, queues: tuple[Queue, ...], shift: int
    ) -> "CapturedEnqueueHooks":
        """Add these hooks to `other`, or to new ones, for a buffer that has our commands."""
        copy: CapturedEnqueueHooks = other or CapturedEnqueueHooks(queues)
        copy.blocks |= self.blocks
        copy.checks += (each.copy() for each in self.checks)
        copy._varying |= {(at + shift, number) for at, number in self._varying}
        copy._stale |= {(at + shift, number): name for (at, number), name in self._stale.items()}
        # On another queue, only events order the replay and an array's own queue.
        is_moved = copy._queues != self._queues
        for key, group in self._operands.items():
            moved_key = (key[0] + shift, key[1]) if isinstance(key, tuple) else key
            copy.follow(moved_key, (ArrayEvents(e.events, e.is_written or is_moved) for e in group))
        return copy

    def note_update(self, changes: Iterable[tuple[Any, Any]]) -> None:
        """Follow the Arrays that an update gives, and accept the host's present state."""
        # A loop gives its varying scalars, or moves a copy, at every step. That says nothing about
        # other changes.
        only_varying, has_arguments = True, False
        for point, change in changes:
            only_varying &= all(change.get(key) is None for key in LAUNCH_KEYWORDS if key != "args")
            for number, value in (change.get("args") or {}).items():
                place = int(point), int(number)
                only_varying, has_arguments = only_varying and place in self._varying, True
                self._stale.pop(place, None)
                if isinstance(value, Array):
                    self._operands.pop(place, None)
                    self.follow(place, [ArrayEvents(value.events, True)])
        for each in self.checks if has_arguments or not only_varying else ():
            each.accept(only_varying=only_varying)

    def note_rebind(self, old: Any, new: Any) -> None:
        """Follow the new Arrays instead of the old, and accept the host's present state."""
        for check in self.checks:
            check.accept()
        olds, news = (each if isinstance(each, list | tuple) else [each] for each in (old, new))
        for memory in map(_memory_of, olds):  # it may come back without its Array
            vars(memory)[_SAVED_EVENTS] = [
                each.events for each in self._operands.pop(id(memory), ())
            ]
        for each in news:
            lists = vars(_memory_of(each)).pop(_SAVED_EVENTS, [])
            lists += [each.events] if isinstance(each, Array) else []
            self.follow(id(_memory_of(each)), [ArrayEvents(events, True) for events in lists])

    def before(self, queue: Any, wait_for: Any) -> Any:
        """Return the wait list for an enqueue, or refuse one that would not do as the code did."""
        if self._stale:
            raise _refusal(
                f"{', '.join(dict.fromkeys(self._stale.values()))} changes from step to step, but "
                "a replay would have the last step's value. Give each argument in cb.varying "
                "its values with update()"
            )
        for each in self.checks:
            if violation := each.violation():
                raise _refusal(violation)
        wait_for = self._with_pending(queue, wait_for)
        if self.blocks and wait_for is not None:
            wait_for = listed_events(wait_for)
            if any(map(is_unset_user_event, gates_of(wait_for, self._queue_set))):
                raise _refusal(
                    "the captured code waited for its live arrays, but this enqueue cannot, since "
                    "it is behind a user event. Set the event first, or capture a transfer that "
                    "does not block"
                )
        return wait_for

    def _with_pending(self, queue: Any, wait_for: Any) -> Any:
        """Return the wait list, with the events of other work on the Arrays added."""
        if not self._is_sorted:
            self._sort()
        if self._outputs.count(self._latest) == len(self._outputs) and not any(self._inputs):
            return wait_for
        if pending := self._pending(self._ordered if queue is None else None):
            return [*listed_events(wait_for), *pending]
        return wait_for

    def after(self, submission: Submission, *, is_moved: bool, may_overlap: bool) -> bool:
        """Leave the submission's event in the written Arrays, and return whether to wait for it."""
        latest = [submission.event]
        for events in self._outputs:
            events[:] = latest
        for events in self._inputs if is_moved else ():
            events[:] = latest
        self._latest = [] if may_overlap else latest  # else the player orders the next one
        own = pending_of(submission)
        if own.gates and (kept := own.kept) is not None:
            own.kept = kept, _FailedEventRemover(submission.event, own.gates, self._outputs)
        return self.blocks

    def _sort(self) -> None:
        operands = [each for group in self._operands.values() for each in group]
        outputs = {id(events): events for events, is_written in operands if is_written}
        inputs = {id(events): events for events, _ in operands if id(events) not in outputs}
        self._inputs, self._outputs = list(inputs.values()), list(outputs.values())
        self._is_sorted = True

    def _pending(self, ordered: cl.CommandQueue | None) -> Events:
        """Return the Arrays' events that nothing else makes the replay wait for."""
        own = self._latest[0] if self._latest else None
        pending = {}
        for events in self._inputs + self._outputs:
            if events and events != self._latest:
                events[:] = [each for each in events if status_of(each, self._queue_set.quirks)]
                pending.update({id(each): each for each in events if each is not own})
        gates = []
        for event in pending.values():
            queue = event.command_queue
            # Dropping a NannyEvent would block, so the submission has to keep it.
            if queue is None or ordered is None or queue != ordered or type(event) is not cl.Event:
                gates.append(event)
                if queue is not None:
                    self._queue_set.flush(queue)
        return gates


class _FailedEventRemover:
    """Take a failed submission's event out of the Arrays' lists, since PoCL hangs on one.

    It does so as it dies, which is when the submission lets go of its operands.
    """

    def __init__(self, event: cl.Event, gates: Iterable[cl.Event], lists: list[Events]) -> None:
        self._event, self._gates, self._lists = event, gates, lists

    def __del__(self) -> None:
        if any(each.command_execution_status < 0 for each in (self._event, *self._gates)):
            for events in self._lists:
                events[:] = [each for each in events if each is not self._event]


def _refusal(reason: str) -> CaptureError:
    return CaptureError(Code.INVALID_OPERATION, f"{reason}. Nothing was enqueued")


def _memory_of(operand: Any) -> Any:
    return operand.base_data if isinstance(operand, Array) else operand
