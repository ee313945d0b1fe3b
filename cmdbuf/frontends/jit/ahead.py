"""Running a loop's host work ahead of the device, so that many steps go in one submission.

That is sound for a quiet trace: one stretch, which stores nothing but plain data. No other code
can then see an array between two steps, so a buffer that the loop has dropped is used again.
"""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

import pyopencl as cl

from cmdbuf import buffer
from cmdbuf.frontends.jit.function import Jitted, traces_of
from cmdbuf.frontends.jit.segment import Allocation, Card, Events, allocate, card_of
from cmdbuf.frontends.jit.stretch import Stretch
from cmdbuf.replay.player import Route

_MAX_COMMANDS = 8192  # in one submission
_MAX_STEPS = 512
_SECONDS_AHEAD = 0.02  # about how long Ctrl-C has to wait for what has been submitted
_MAX_GUESSES, _GUESSED_BYTES = 64, 2**26
_NOT_YET: Any = object()  # in an array's events, until its step is submitted
_UNUSED = sys.getrefcount(deque([object()])[0]) + 1  # with the deque still there


class Ahead:
    def __init__(self, step: Jitted) -> None:
        self.stride = 1  # how many steps to take between two calls of `pace`
        self.rows: list[bytes] = []  # of the steps that have run on the host alone
        self._step, self._traces = step, traces_of(step)
        self._stretch = self._traces.root  # that made the rows
        self._run = self._stretch.run
        self._taken = 0  # since they were last counted
        self._runs: dict[Stretch, Callable[..., Any]] = {}
        self._awaited: list[Events] = []
        self._noted: list[Events] = []
        self._borrowed: dict[int, cl.MemoryObjectHolder] = {}  # a row has only their handles
        self._own: set[int] = set()
        self._buffers: defaultdict[int, deque[cl.MemoryObjectHolder]] = defaultdict(deque)
        self._marks: list[cl.Event] = []
        self._paced_at = time.monotonic()

    def step(self, args: tuple[Any, ...]) -> Any:
        if self.rows:
            if type(result := self._run([args, {}])) is list:
                self._taken += 1
                return result[0]
            self.submit()
        for stretch in [] if buffer.enqueue_hook else filter(_is_quiet, self._traces.root.next):
            if stretch not in self._runs:
                self._runs[stretch] = self._run_of(stretch)
            self._stretch, self._run = stretch, self._runs[stretch]
            if type(result := self._run([args, {}])) is list:
                self._taken += 1
                return result[0]
        self.submit()
        self._own.clear()  # a step of any other kind may hand them to anyone
        self._buffers.clear()
        return self._step(*args)

    def guess(self, args: tuple[Any, ...]) -> Any:
        """One more step like those that are waiting, which the loop may not take; or None."""
        if self._stretch.stores or len(self.rows) >= _most_guesses(self._stretch):
            return None
        if type(result := self._run([args, {}])) is not list:
            return None
        self._taken += 1
        return result[0]

    def submit(self, mask: bytes = b"") -> int | None:
        """With a mask, each row ends with a flag. Returns which step first left its flag clear."""
        rows, awaited, noted = self.rows[:], self._awaited[:], self._noted[:]
        self.rows.clear()
        self._awaited.clear()
        self._noted.clear()
        self._count(self._taken)
        self._taken = 0
        if not rows or (segment := self._stretch.segment) is None:
            return None
        lists = {id(events): events for events in noted}
        for events in lists.values():
            events[:] = [each for each in events if each is not _NOT_YET]
        distinct = {id(events): events for events in awaited if events}
        done, stopped_at = segment.submit_many(rows, distinct.values(), mask, _MAX_COMMANDS)
        for events in lists.values():
            segment.note(done, events)
        self._borrowed.clear()
        if stopped_at is not None:
            self._count(stopped_at + 1 - len(rows))
        return stopped_at

    def pace(self) -> None:
        """Submit, and wait for the steps of the time before."""
        self.submit()
        earlier, self._marks = self._marks, []
        stretches = (each for trace in self._traces.kept for each in trace.stretches)
        queues = {each.segment.queue for each in stretches if each.segment}
        for queue in queues:
            self._marks.append(cl.enqueue_marker(queue.cl))
            queue.cl.flush()
        for mark in earlier:
            mark.wait()
        for queue in queues:
            Route((queue,)).let_finish_wait(queue.cl)
        start, self._paced_at = self._paced_at, time.monotonic()
        is_quick = self._paced_at - start < _SECONDS_AHEAD
        self.stride = min(2 * self.stride, _MAX_STEPS) if is_quick else max(self.stride // 2, 1)

    def _count(self, replays: int) -> None:
        stats = self._step.stats
        stats.calls += replays
        stats.replays += replays

    def _run_of(self, stretch: Stretch) -> Callable[..., Any]:
        """The stretch's own code, with these in the place of what it calls to reach the device."""
        rows, awaited, noted = self.rows, self._awaited, self._noted
        own, borrowed, buffers = self._own, self._borrowed, self._buffers

        def submit(row: bytes, *events: Events) -> object:
            rows.append(row)
            awaited.extend(events)
            return _NOT_YET

        def note(done: object, events: Events) -> None:
            noted.append(events)

        def new_events(events: Events) -> Events:
            noted.append(events)
            return events

        def card(memory: cl.MemoryObjectHolder) -> Card:
            if id(memory) not in own:
                borrowed[id(memory)] = memory
            return card_of(memory)

        def reuse(allocation: Allocation) -> cl.MemoryObjectHolder:
            oldest_first = buffers[id(allocation)]
            if oldest_first and sys.getrefcount(oldest_first[0]) == _UNUSED:
                oldest_first.rotate(-1)
            else:
                oldest_first.append(allocate(allocation))
                own.add(id(oldest_first[-1]))
            return oldest_first[-1]

        ours = {"submit": submit, "note": note, "new_events": new_events}
        ours |= {"card_of": card, "allocate": reuse}
        return FunctionType(stretch.run.__code__, stretch.run.__globals__ | ours)


def _is_quiet(stretch: Stretch) -> bool:
    return stretch.is_last and not stretch.shares_objects


def _most_guesses(stretch: Stretch) -> int:
    """The state after each is kept, since any of them may be the last."""
    assert stretch.segment is not None
    return min(_MAX_GUESSES, _GUESSED_BYTES // max(stretch.segment.allocated_bytes, 1))
