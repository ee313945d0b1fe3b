"""Capture a block of code: `with cmdbuf.capture(queue) as cb:`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.capture import hooks, selftest
from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.capture.live import HostArray, as_array
from cmdbuf.capture.rebinding import Rebinding
from cmdbuf.capture.scope import Scope
from cmdbuf.capture.session import Permissions, Session
from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Node
from cmdbuf.ir.transfers import Copy
from cmdbuf.opencl.living import living
from cmdbuf.validation import listed, shown

HostArrays = Iterable[HostArray | memoryview | bytearray]


def capture(
    queue: Queues,
    *,
    live: HostArrays = (),
    allow_reads: bool = False,
    allow_queue_handle: bool = False,
    optimize: bool = False,
    **options: Any,
) -> AbstractContextManager[CommandBuffer]:
    """Run the block as usual, and record it too. `options` are those of CommandBuffer."""
    permissions, frame = permissions_of(live, allow_reads, allow_queue_handle), sys._getframe(1)
    return _BlockCapture(CommandBuffer(queue, **options), permissions, frame, optimize)


def permissions_of(live: Any, allow_reads: bool, allow_queue_handle: bool) -> Permissions:
    """Return the checked form of the options that `capture` and `capture_step` share."""
    is_single = isinstance(live, np.ndarray | memoryview | bytearray)
    given = [live] if is_single else listed(live, "live", Code.INVALID_VALUE)
    try:
        arrays = tuple(map(as_array, given))
    except (TypeError, ValueError):
        message = f"live takes numpy arrays or memoryviews, not {shown(live)}"
        raise Error(Code.INVALID_VALUE, message) from None
    return Permissions(arrays, allow_reads, allow_queue_handle)


@contextmanager
def released_on_failure(buffer: CommandBuffer) -> Iterator[None]:
    """Release the buffer if the block raises, so that half a recording can never run."""
    try:
        yield
    except BaseException:
        buffer.release()
        raise


class _BlockCapture(Scope[CommandBuffer]):
    """Open a session for a `with` block, and finalize its buffer if nothing is refused."""

    def __init__(
        self, buffer: CommandBuffer, permissions: Permissions, frame: FrameType, optimize: bool
    ) -> None:
        self._rebinding, self._optimize = Rebinding(frame), optimize
        on_record = partial(_note_command, self._rebinding)
        self._session = Session(buffer, permissions, Diagnostics(), frame, on_record)
        self._listening = hooks.Listening(self._session)
        self._is_accepted = False

    def begin(self) -> CommandBuffer:
        selftest.require(self._session.recorder.queues[0].device)
        self._rebinding.note_names()
        self._session.pools.watch_among(living(self._session.pools.is_wanted))
        self._session.sample_pool_variables()
        self._listening.begin()
        return self._session.buffer

    def end(self) -> None:
        self._listening.end()
        self._rebinding.check(self._session)
        self._session.diagnostics.conclude("The block ran to its end")
        self._is_accepted = True
        self._session.finalize(self._optimize)

    def abandon(self) -> None:
        self._listening.abandon()
        if not self._is_accepted:  # so that no half of it can ever run
            self._session.buffer.release()


def _note_command(rebinding: Rebinding, session: Session, index: int, node: Node) -> None:
    rebinding.note_use(session, node)
    # The reads so far are refused, unless this command only adds to them.
    command = node.command
    is_read = isinstance(command, Copy) and session.live.covers(command.dest.value)
    if not is_read and not isinstance(command, Barrier):
        session.refuse_live_reads()
