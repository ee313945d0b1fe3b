"""Streamed launches for a loop that reads scalars, so that those never leave the device.

Without one, the C loop waits for each read and does the arithmetic. That is also what such a launch
is checked against, and it has to be the faster of the two.
"""

import math
import struct
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyopencl as cl

from cmdbuf.optimize.scalars import OUTCOME_WORDS
from cmdbuf.replay.packing import PackedStream
from cmdbuf.replay.player import NO_FIRST_EVENT, NO_LAST_EVENT
from cmdbuf.replay.stream import ArgumentStream
from cmdbuf.replay.streaming import MOST_TASKS, Play, StreamedLaunch, StreamLauncher
from cmdbuf.replay.submission import Submission
from cmdbuf.replay.table import Table

_FEWEST_EXECUTIONS = 4
_TIMED_EXECUTIONS, _TIMED_SECONDS = 32, 0.005  # less says more of a launch's overhead
_SLOW_LAUNCHES = 4  # with no faster one, after which the C loop takes over again


class ReadingLauncher(StreamLauncher):
    """A launcher for a graph that has scalar commands. It waits for each launch."""

    _longest = 0  # the most executions that a stream has taken
    _seconds_singly = math.inf  # for an execution
    _slow_launches, _has_been_faster = 0, False

    @property
    def is_of_use(self) -> bool:
        """Whether it has a launch that has not proved slow, or may come to have one."""
        has_failed = self._launches and not (self._jobs or any(self._launches.values()))
        return not has_failed and (self._has_been_faster or self._slow_launches < _SLOW_LAUNCHES)

    def launch_next(
        self, stream: ArgumentStream, left: int, execution: int, play: Play, queue: cl.CommandQueue
    ) -> Submission | None:
        passes = min(left, self._run.streamed_batch(MOST_TASKS))
        is_few = left < _FEWEST_EXECUTIONS and stream.block_size  # which need an upload of rows
        if is_few or not self.is_of_use:
            return None
        packed = self._packer.pack(stream)
        if not (packed and (streamed := self._launch_for(packed.signature))):
            return None
        self._longest = max(self._longest, stream.executions)
        is_due_a_check = min(passes, self._longest) >= 2 * streamed.table.batch
        passes = passes if is_due_a_check else min(passes, streamed.table.batch)
        play = partial(play, kept=streamed.upload_rows(packed, stream, passes, queue))
        assert streamed.ports is not None
        for slot, value in zip(streamed.ports.carried, stream.state.values, strict=False):
            slot.bind(struct.pack("d", value))
        if is_due_a_check:
            executions = range(execution, execution + passes)
            return self._check_against_host(streamed, packed, stream, executions, play, queue)
        start = time.perf_counter()
        submission, self.has_launched = play(streamed.table, passes), True
        taken, stream.exit, carried, log = _results(streamed, stream, passes, queue)
        self._note_time(taken, passes, time.perf_counter() - start)
        stream.state.values[: len(carried)] = carried
        stream.logged[stream.executions :][: len(log)] = log
        stream.executions += taken
        self._longest = max(self._longest, stream.executions)
        if stream.exit:  # a signal handler may set it too
            stream.has_stopped = True
        return submission

    def launch_one(
        self, stream: ArgumentStream, enqueue: Callable[..., object], queue: cl.CommandQueue
    ) -> cl.Event | None:
        """Run one execution of a stream that binds no slot, or return None if a check is due."""
        packed = self._packer.pack(stream)
        streamed = packed and self._launch_for(packed.signature)
        if not (streamed and streamed.ports and streamed.table.batch):
            return None
        enqueue(streamed.table, waits=b"", flags=NO_FIRST_EVENT | NO_LAST_EVENT)
        words = np.empty(OUTCOME_WORDS + stream.columns, np.uint64)
        done = cl.enqueue_copy(queue, words, streamed.ports.results.value.hold.owner)
        done.wait()  # so that it lets go of the array
        stream.exit, stream.logged[0], self.has_launched = int(words[1]), words[2:], True
        return done

    def _note_time(self, executions: int, asked: int, seconds: float) -> None:
        """Keep the next launch short enough, and count one that the C loop would have beaten."""
        is_telling = executions >= _TIMED_EXECUTIONS or seconds > _TIMED_SECONDS
        if is_telling or (executions == asked and self._run.streamed_batch(MOST_TASKS) == asked):
            self._run.seconds = seconds / max(executions, 1)
        if is_telling:
            is_faster = seconds / max(executions, 1) < self._seconds_singly
            self._has_been_faster |= is_faster
            self._slow_launches += not is_faster

    def _check_against_host(
        self, streamed: StreamedLaunch, packed: PackedStream, stream: ArgumentStream,
        executions: range, play: Play, queue: cl.CommandQueue,
    ) -> Submission | None:  # fmt: skip
        """Have the C loop take some executions, and the launch take them too, on copies."""
        assert streamed.ports is not None
        singles = [node.command for node in self._single.graph.nodes]
        rows = streamed.bindings(packed, stream, 1)
        if not (check := self._new_check(streamed, packed, singles, rows, executions.start)):
            return None
        play(Table.of(check.before), 1, is_counted=False).event.wait()
        first, start = stream.executions, time.perf_counter()
        play(self._single, len(executions), stream=stream).event.wait()
        taken = stream.executions - first
        self._longest = max(self._longest, stream.executions)
        self._seconds_singly = (time.perf_counter() - start) / max(taken, 1)
        self._run.seconds = self._run.seconds or self._seconds_singly
        begun = executions[: taken + bool(stream.exit)]
        play(Table.of(check.on_real_data(begun)), 1, is_counted=False)
        passes, exit_taken, carried, log = _results(streamed, stream, len(begun), queue)
        submission = play(Table.of(check.rehearsed(taken)), 1, is_counted=False)
        check.note_enqueued(submission.event)
        wanted = stream.state.values[: len(carried)], stream.logged[first : first + taken]
        self.has_differed |= not (
            (passes, exit_taken) == (taken, stream.exit)
            and (exit_taken or np.array_equal(carried, wanted[0], equal_nan=True))
            and stream.state.are_alike(log[:taken], wanted[1])
        )
        streamed.check = check
        return submission


def _results(
    streamed: StreamedLaunch, stream: ArgumentStream, passes: int, queue: cl.CommandQueue
) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Wait for a launch. Return its whole passes, its exit, its carried registers and its log."""
    assert streamed.ports is not None
    head = streamed.ports.log_start
    words = np.empty(head + passes * stream.columns, np.uint64)
    cl.enqueue_copy(queue, words, streamed.ports.results.value.hold.owner)
    taken, exit_taken = words[:OUTCOME_WORDS].tolist()
    log = words[head:].reshape(passes, -1)[: taken + bool(exit_taken)]
    return taken, exit_taken, words[OUTCOME_WORDS:head].view(np.float64), log
