"""Streamed launches: one merged launch reads many rows of an argument stream on the device.

It also tests the stream's flag there, so the host need not wait after each execution.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pyopencl as cl

from cmdbuf.ir.command import Command
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.background import Job
from cmdbuf.opencl.devices import Device
from cmdbuf.optimize.comparison import Slots
from cmdbuf.optimize.merged import outcome_of, straight_launch, uploaded
from cmdbuf.optimize.parameters import StreamSignature
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.scalars import OUTCOME_WORDS, Ports
from cmdbuf.optimize.stream_check import StreamCheck
from cmdbuf.replay.packing import PackedStream, StreamPacker
from cmdbuf.replay.pending import status_of
from cmdbuf.replay.rows import words
from cmdbuf.replay.stream import ArgumentStream
from cmdbuf.replay.submission import Submission
from cmdbuf.replay.table import Table

_FEWEST_EXECUTIONS = 8  # that are worth an upload of their rows
MOST_TASKS = 16384  # in one launch
_MOST_SIGNATURES = 4  # since each is compiled

Play = Callable[..., Submission]  # Player.play, given only a table, a repeat and any options


class StreamedLaunch:
    """The merged launch for one stream signature, with the buffer that holds its rows."""

    def __init__(self, run: Run, signature: StreamSignature, device: Device) -> None:
        width = len(signature.buffers + signature.scalars)
        self.rows = uploaded(bytes(8 + 8 * width * MOST_TASKS // len(run.tasks)), device)
        self.pool = [signature.buffers[0].snapshot() for _ in range(signature.pool)]
        streamed = [Pointer(slot) for slot in (self.rows, *self.pool) if width]
        self.ports = _ports_for(run, signature, device) if run.scalar_commands else None
        self.launch = straight_launch(run, device, signature, streamed, self.ports)
        self.outcome = np.zeros(2, np.uint32)
        reading = [outcome_of(self.launch, self.outcome)] if signature.flag else []
        self.table = Table.of([self.launch, *reading], batch=0)  # the most that has been checked
        self.check: StreamCheck | None = None  # whose result has yet to be collected

    def upload_rows(
        self, packed: PackedStream, stream: ArgumentStream, passes: int, queue: cl.CommandQueue
    ) -> cl.Event | None:
        """Upload the rows of the next passes. Keep the returned event until it has ended."""
        for at, slot in enumerate(self.pool):
            handle, like = packed.pool[at] if at < len(packed.pool) else (0, slot)
            slot.value, slot.cell.raw = like.value, words(handle)
        if not (rows := packed.next_rows(stream, passes)):
            return None
        return cl.enqueue_copy(queue, self.rows.value.hold.owner, rows, is_blocking=False)

    def bindings(self, packed: PackedStream, stream: ArgumentStream, passes: int) -> list[Slots]:
        """Return what each of the next rows puts in each slot. Call `upload_rows` first."""
        row = iter(memoryview(packed.next_rows(stream, passes)).cast("Q"))
        buffers, scalars, *_ = packed.signature
        return [
            {slot: self.pool[next(row)] for slot in buffers}
            | {s: Slot(next(row).to_bytes(len(s.value), sys.byteorder)) for s in scalars}
            for _ in range(passes)
        ]


def _built(run: Run, signature: StreamSignature, device: Device) -> StreamedLaunch | None:
    try:
        return StreamedLaunch(run, signature, device)
    except (Unproved, cl.Error):
        return None


def _ports_for(run: Run, signature: StreamSignature, device: Device) -> Ports:
    logged = (len(run.scalar_commands) + signature.carried) * MOST_TASKS // len(run.tasks)
    results = uploaded(bytes(8 * (OUTCOME_WORDS + signature.carried + logged)), device)
    return Ports(tuple(Slot(bytes(8)) for _ in range(signature.carried)), Slot(bytes(8)), results)


class StreamLauncher:
    """A launcher builds, checks and enqueues the streamed launches of one graph.

    The graph must be one run, on one in-order queue.
    """

    def __init__(self, run: Run, single: Table, device: Device, *, limits_memory: bool) -> None:
        self.has_differed, self._limits_memory = False, limits_memory
        self.has_launched = False  # on the program's own memory
        self._run, self._single, self._device = run, single, device
        self._packer = StreamPacker(run)
        self._launches: dict[StreamSignature, StreamedLaunch | None] = {}
        self._jobs: dict[StreamSignature, Job[StreamedLaunch | None]] = {}  # that build those

    @property
    def is_checking(self) -> bool:
        return any(each and each.check for each in self._launches.values())

    def launch_next(
        self, stream: ArgumentStream, left: int, execution: int, play: Play, queue: cl.CommandQueue
    ) -> Submission | None:
        """Enqueue some of a stream's next executions, or return None if they must go singly."""
        passes = min(left, self._run.streamed_batch(MOST_TASKS))
        if passes < _FEWEST_EXECUTIONS or not (packed := self._packer.pack(stream)):
            return None
        if not (streamed := self._launch_for(packed.signature)):
            return None
        play = partial(play, kept=streamed.upload_rows(packed, stream, passes, queue))
        # A loop that has a flag asks for more executions than it will take.
        due = min(passes, stream.executions) if packed.signature.flag else passes
        if due >= 2 * streamed.table.batch:
            return self._check(streamed, packed, stream, range(execution, execution + passes), play)
        streamed.outcome[:] = (passes := min(passes, streamed.table.batch)), False
        submission, self.has_launched = play(streamed.table, passes), True
        if packed.signature.flag:
            submission.event.wait()
        taken, has_stopped = streamed.outcome.tolist()
        stream.executions += taken
        if has_stopped:  # a signal handler may set it too
            stream.has_stopped = True
        return submission

    def _check(
        self,
        streamed: StreamedLaunch,
        packed: PackedStream,
        stream: ArgumentStream,
        executions: range,
        play: Play,
    ) -> Submission | None:
        """Enqueue executions one by one, with the streamed launch beside them on copies."""
        commands = (node.command for node in self._single.graph.nodes)
        single = next(each for each in commands if type(each) is Launch and each.geometry.items)
        sure_passes = 1 if packed.signature.flag else 2  # a flag may end the loop
        rows = streamed.bindings(packed, stream, sure_passes)
        if not (check := self._new_check(streamed, packed, [single], rows, executions.start)):
            return None
        before = stream.executions
        play(Table.of(check.before), 1, is_counted=False)
        play(self._single, len(executions), stream=stream)
        has_stopped = stream.flag_says_stop if packed.signature.flag else None
        check.follow(executions[: stream.executions - before], has_stopped)
        submission = play(Table.of(check.after), 1, is_counted=False)
        check.note_enqueued(submission.event)
        streamed.check = check
        return submission

    def _new_check(
        self, streamed: StreamedLaunch, packed: PackedStream, singles: list[Command],
        rows: list[Slots], execution: int,
    ) -> StreamCheck | None:  # fmt: skip
        """Return the check of a launch, or give the launch up if it can have none."""
        pool = streamed.pool[: len(packed.pool)]
        try:
            return StreamCheck(
                self._run, streamed.launch, singles, rows, pool, execution, self._device,
                limits_memory=self._limits_memory, ports=streamed.ports,
            )  # fmt: skip
        except (Unproved, cl.Error):
            self._launches[packed.signature] = None
            return None

    def _launch_for(self, signature: StreamSignature) -> StreamedLaunch | None:
        """Return the launch for a signature, or None if it is being checked or cannot be had."""
        if signature not in self._launches and len(self._launches) < _MOST_SIGNATURES:
            self._launches[signature] = None
            build = partial(_built, self._run, signature, self._device)
            # Where nobody has asked for a merge, no step should wait for a compilation.
            if self._limits_memory and not self._device.quirks.flush_blocks:
                self._jobs[signature] = Job(build)
            else:
                self._launches[signature] = build()
        if signature in self._jobs and self._jobs[signature].has_ended:
            self._launches[signature] = self._jobs.pop(signature).result
        streamed = self._launches.get(signature)
        if streamed and streamed.check and status_of(streamed.check.end, self._device.quirks) <= 0:
            self.has_differed |= streamed.check.found_difference()
            if streamed.check.has_passed():
                streamed.table.batch = max(streamed.table.batch, streamed.check.executions)
            streamed.check = None
        return None if self.has_differed or not streamed or streamed.check else streamed
