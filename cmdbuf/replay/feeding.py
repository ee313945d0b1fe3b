"""Feeding a merged launch: it takes many of a feed's rows at once, and tests the flag itself."""

import ctypes
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import stands_alone
from cmdbuf.optimize.check import FedCheck
from cmdbuf.optimize.merged import outcome_of, straight_launch, uploaded
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.straight import Diet, Flag
from cmdbuf.replay.feed import Feed
from cmdbuf.replay.rows import words
from cmdbuf.replay.submission import Submission
from cmdbuf.replay.table import Table

_FEWEST_STEPS = 8  # that are worth an upload of their rows
_TASKS = 16384  # in one launch
_TURNS, _LARGEST_POOL = 4, 80  # buffers for each slot that changes, and in all
_LONGEST_FLAG = 16
_MOST_DIETS = 4  # since each is compiled

# Enqueues that many executions of a table, which count as the buffer's or do not.
Play = Callable[..., Submission]


class _Fed:
    """The launch for one diet."""

    def __init__(self, run: Run, diet: Diet, device: Device) -> None:
        width = len(diet.buffers + diet.scalars)
        self.diet, self.rows = (
            diet,
            uploaded(bytes(8 + 8 * width * _TASKS // len(run.tasks)), device),
        )
        self.pool = [diet.buffers[0].snapshot() for _ in range(diet.pool)]
        fed = [self.rows, *self.pool] if diet.buffers or diet.scalars else []
        self.launch: Launch = straight_launch(run, device, diet, list(map(Pointer, fed)))
        self.laid = b""  # the rows that it has
        self.outcome = np.zeros(2, np.uint32)
        commands = [self.launch, *[outcome_of(self.launch, self.outcome)] * bool(diet.flag)]
        self.table = Table.of(commands, batch=0)  # the largest that has passed the check
        self.check: FedCheck | None = None  # that has yet to give its verdict


class _Meal(NamedTuple):
    fed: _Fed
    steps: int
    rows: bytes
    pool: dict[int, Slot[Any]]  # by handle, a slot that holds it at some step


class Feeder:
    """For a graph that is one run, on one in-order queue."""

    def __init__(self, run: Run, single: Table, device: Device) -> None:
        self.has_differed = False
        self._run, self._single, self._device = run, single, device
        self._launches: dict[Diet, _Fed | None] = {}
        self._rotating: set[Slot[Any]] = set()

    def serve(
        self, feed: Feed, most: int, execution: int, play: Play, queue: cl.CommandQueue
    ) -> Submission | None:
        """Some of the feed's next executions; None if they have to be taken one by one."""
        most = min(most, self._run.batch_within(_TASKS))
        if most < _FEWEST_STEPS or not (meal := self._meal(feed, most)):
            return None
        fed, checked, upload = meal.fed, meal.fed.table.batch, self._lay(meal, queue)
        play = partial(play, kept=upload)
        # A loop that has a flag asks for more steps than it will take.
        due = min(meal.steps, feed.executions) if fed.diet.flag else meal.steps
        if not checked or due >= 2 * checked:
            return self._check(feed, meal, execution, play)
        steps = min(meal.steps, checked)
        fed.outcome[:] = steps, False
        submission = play(fed.table, steps)
        try:
            if fed.diet.flag:
                submission.event.wait()
        finally:
            taken, has_stopped = fed.outcome.tolist()
            feed.executions += taken
            if has_stopped:  # a signal handler may set it too
                feed.has_stopped = True
        return submission

    def _lay(self, meal: _Meal, queue: cl.CommandQueue) -> object:
        """Returns what has to live until the launch has ended."""
        fed = meal.fed
        for slot, handle in zip(fed.pool, [*meal.pool, *[0] * len(fed.pool)], strict=False):
            slot.cell.raw = words(handle)
        if fed.laid.startswith(meal.rows):
            return None
        fed.laid = b""
        upload = cl.enqueue_copy(queue, fed.rows.value.hold.owner, meal.rows, is_blocking=False)
        fed.laid = meal.rows
        return upload

    def _check(self, feed: Feed, meal: _Meal, execution: int, play: Play) -> Submission | None:
        fed, start = meal.fed, feed.executions
        steady = [
            p.slot for p in self._run.buffers.values() if p and p.slot not in fed.diet.buffers
        ]
        for slot, like in zip(fed.pool, meal.pool.values(), strict=False):
            slot.value = like.value
        try:
            check = FedCheck(self._run, [*steady, *fed.pool[: len(meal.pool)]], self._device)
        except (Unproved, cl.Error):
            self._launches[fed.diet] = None
            return None
        play(Table.of(check.before), 1, is_counted=False)
        play(self._single, meal.steps, feed=feed)
        taken = feed.executions - start
        check.follow(fed.launch, execution, taken, feed.flag_says_stop if fed.diet.flag else None)
        submission = play(Table.of(check.after), 1, is_counted=False)
        check.end, fed.check = submission.event, check
        return submission

    @property
    def is_checking(self) -> bool:
        return any(each and each.check for each in self._launches.values())

    def _meal(self, feed: Feed, steps: int) -> _Meal | None:
        table = feed.table
        ctypes.memmove(
            feed.block, table[feed.executions % feed.period].ctypes.data, feed.block_size
        )

        def column(slot: Slot[Any]) -> np.ndarray[Any, Any]:
            start = slot.address - feed.block
            return table[:, start : start + len(slot.cell)].view(f"u{len(slot.cell)}")[:, 0]

        slots = [s for s in self._run.slots if 0 <= s.address - feed.block < feed.block_size]
        columns = {slot: column(slot) for slot in slots}
        self._rotating.update(
            s for s in slots if type(s.value) is not bytes and (columns[s] != columns[s][0]).any()
        )
        rotating = tuple(slot for slot in slots if slot in self._rotating)
        scalars = tuple(slot for slot in slots if type(slot.value) is bytes)
        flag = self._flag(feed, table, columns) if feed.flag_size else None
        if (feed.flag_size and not flag) or not self._rotating <= self._run.handles.keys():
            return None
        pool_size = min(aligned(_TURNS * len(rotating), 4), _LARGEST_POOL)
        if not (fed := self._fed(Diet(rotating, scalars, pool_size, flag))):
            return None
        if not (rotating or scalars):
            return _Meal(fed, steps, b"", {})
        order = (feed.executions + np.arange(min(steps, feed.period))) % feed.period
        rows = np.array([columns[slot] for slot in rotating + scalars], np.uint64).T[order]
        handles, firsts, places = np.unique(rows[:, : len(rotating)], True, True)
        if len(handles) > pool_size or not all(map(stands_alone, handles.tolist())):
            return None
        rows[:, : len(rotating)] = places.reshape(len(rows), -1)
        pool = {
            h: rotating[at % len(rotating)] for h, at in zip(handles.tolist(), firsts, strict=True)
        }
        return _Meal(fed, steps, np.resize(rows, (steps, rows.shape[1])).tobytes(), pool)

    def _flag(
        self, feed: Feed, table: np.ndarray[Any, Any], columns: dict[Slot[Any], Any]
    ) -> Flag | None:
        """It has to be at the same place of the same slot at every step."""
        handles, offsets = table[:, feed.block_size :].view(np.uint64).T
        if feed.flag_size <= _LONGEST_FLAG and (offsets == offsets[0]).all():
            for slot in self._run.handles:
                if (handles == columns.get(slot, struct.unpack("N", slot.cell.raw)[0])).all():
                    mask = feed.kept[1].raw[: feed.flag_size]
                    return Flag(Pointer(slot, int(offsets[0])), mask, bool(feed.goes_on_if))
        return None

    def _fed(self, diet: Diet) -> _Fed | None:
        if diet not in self._launches and len(self._launches) < _MOST_DIETS:
            self._launches[diet] = None
            with suppress(Unproved, cl.Error):
                self._launches[diet] = _Fed(self._run, diet, self._device)
        fed = self._launches.get(diet)
        if fed and fed.check and fed.check.has_ended():
            self.has_differed |= fed.check.found_difference()
            if fed.check.has_passed():
                fed.table.batch = max(fed.table.batch, fed.check.executions)
            fed.check = None
        return None if self.has_differed or not fed or fed.check else fed
