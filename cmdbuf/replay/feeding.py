"""Feeding a merged launch: it takes many of a feed's rows at once, and tests the flag itself."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyopencl as cl

from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.optimize.check import FedCheck, Slots
from cmdbuf.optimize.merged import outcome_of, straight_launch, uploaded
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.straight import Diet
from cmdbuf.replay.menus import Menu, MenuMaker
from cmdbuf.replay.pending import status_of
from cmdbuf.replay.rows import words
from cmdbuf.replay.stream import ArgumentStream
from cmdbuf.replay.submission import Submission
from cmdbuf.replay.table import Table

_FEWEST_STEPS = 8  # that are worth an upload of their rows
_TASKS = 16384  # in one launch
_MOST_DIETS = 4  # since each is compiled

Play = Callable[..., Submission]  # Player.play, given only a table, a repeat and any options


class _FedLaunch:
    def __init__(self, run: Run, diet: Diet, device: Device) -> None:
        width = len(diet.buffers + diet.scalars)
        self.rows = uploaded(bytes(8 + 8 * width * _TASKS // len(run.tasks)), device)
        self.pool = [diet.buffers[0].snapshot() for _ in range(diet.pool)]
        fed = [Pointer(slot) for slot in (self.rows, *self.pool) if width]
        self.launch = straight_launch(run, device, diet, fed)
        self.outcome = np.zeros(2, np.uint32)
        reading = [outcome_of(self.launch, self.outcome)] if diet.flag else []
        self.table = Table.of([self.launch, *reading], batch=0)  # the most that has been checked
        self.check: FedCheck | None = None  # that has yet to give its verdict

    def lay(
        self, menu: Menu, stream: ArgumentStream, steps: int, queue: cl.CommandQueue
    ) -> cl.Event | None:
        """Give it the rows of the next steps. The upload has to be kept until it has ended."""
        for at, slot in enumerate(self.pool):
            handle, like = menu.pool[at] if at < len(menu.pool) else (0, slot)
            slot.value, slot.cell.raw = like.value, words(handle)
        if not (rows := menu.next_rows(stream, steps)):
            return None
        return cl.enqueue_copy(queue, self.rows.value.hold.owner, rows, is_blocking=False)

    def bindings(self, menu: Menu, stream: ArgumentStream, steps: int) -> list[Slots]:
        """Return what the rows of the next steps put in each slot, once they have been laid."""
        row = iter(memoryview(menu.next_rows(stream, steps)).cast("Q"))
        return [
            {slot: self.pool[next(row)] for slot in menu.diet.buffers}
            | {s: Slot(next(row).to_bytes(len(s.value), sys.byteorder)) for s in menu.diet.scalars}
            for _ in range(steps)
        ]


class Feeder:
    """For a graph that is one run, on one in-order queue."""

    def __init__(self, run: Run, single: Table, device: Device, *, is_frugal: bool) -> None:
        self.has_differed, self._is_frugal = False, is_frugal
        self._run, self._single, self._device = run, single, device
        self._menus = MenuMaker(run)
        self._launches: dict[Diet, _FedLaunch | None] = {}

    @property
    def is_checking(self) -> bool:
        return any(each and each.check for each in self._launches.values())

    def serve(
        self, stream: ArgumentStream, left: int, execution: int, play: Play, queue: cl.CommandQueue
    ) -> Submission | None:
        """Some of the feed's next executions; None if they have to be taken one by one."""
        steps = min(left, self._run.batch_within(_TASKS))
        if steps < _FEWEST_STEPS or not (menu := self._menus.menu_of(stream)):
            return None
        if not (fed := self._launch_for(menu.diet)):
            return None
        play = partial(play, kept=fed.lay(menu, stream, steps, queue))
        # A loop that has a flag asks for more steps than it will take.
        due = min(steps, stream.executions) if menu.diet.flag else steps
        if due >= 2 * fed.table.batch:
            return self._check(fed, menu, stream, range(execution, execution + steps), play)
        fed.outcome[:] = (steps := min(steps, fed.table.batch)), False
        submission = play(fed.table, steps)
        if menu.diet.flag:
            submission.event.wait()
        taken, has_stopped = fed.outcome.tolist()
        stream.executions += taken
        if has_stopped:  # a signal handler may set it too
            stream.has_stopped = True
        return submission

    def _check(
        self, fed: _FedLaunch, menu: Menu, stream: ArgumentStream, executions: range, play: Play
    ) -> Submission | None:
        commands = (node.command for node in self._single.graph.nodes)
        single = next(each for each in commands if type(each) is Launch and each.geometry.items)
        rows = fed.bindings(menu, stream, 1 if menu.diet.flag else 2)  # a flag may end the loop
        pool, start = fed.pool[: len(menu.pool)], executions.start
        try:
            check = FedCheck(
                self._run, fed.launch, single, rows, pool, start, self._device,
                is_frugal=self._is_frugal,
            )  # fmt: skip
        except (Unproved, cl.Error):
            self._launches[menu.diet] = None
            return None
        before = stream.executions
        play(Table.of(check.before), 1, is_counted=False)
        play(self._single, len(executions), stream=stream)
        has_stopped = stream.flag_says_stop if menu.diet.flag else None
        check.follow(executions[: stream.executions - before], has_stopped)
        submission = play(Table.of(check.after), 1, is_counted=False)
        check.note_enqueued(submission.event)
        fed.check = check
        return submission

    def _launch_for(self, diet: Diet) -> _FedLaunch | None:
        """None while it awaits a verdict, or if there can be none."""
        if diet not in self._launches and len(self._launches) < _MOST_DIETS:
            self._launches[diet] = None
            with suppress(Unproved, cl.Error):
                self._launches[diet] = _FedLaunch(self._run, diet, self._device)
        fed = self._launches.get(diet)
        if fed and fed.check and status_of(fed.check.end, self._device.quirks) <= 0:
            self.has_differed |= fed.check.found_difference()
            if fed.check.has_passed():
                fed.table.batch = max(fed.table.batch, fed.check.executions)
            fed.check = None
        return None if self.has_differed or not fed or fed.check else fed
