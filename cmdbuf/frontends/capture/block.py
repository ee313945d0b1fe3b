"""`with cmdbuf.capture(queue) as cb:`"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import numpy as np

from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.errors import Code, Error
from cmdbuf.frontends.capture import hooks, selftest
from cmdbuf.frontends.capture.findings import Findings
from cmdbuf.frontends.capture.live import HostArray, as_array
from cmdbuf.frontends.capture.rebinding import check_names, named_memory
from cmdbuf.frontends.capture.session import Permissions, Session
from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Node
from cmdbuf.ir.transfers import Copy
from cmdbuf.validation import listed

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
    buffer = CommandBuffer(queue, **options)
    return _block(Session(buffer, permissions, Findings(), frame, _after_reads), frame, optimize)


def permissions_of(live: Any, allow_reads: bool, allow_queue_handle: bool) -> Permissions:
    is_single = isinstance(live, np.ndarray | memoryview | bytearray)
    given = [live] if is_single else listed(live, "live", Code.INVALID_VALUE)
    try:
        arrays = tuple(map(as_array, given))
    except (TypeError, ValueError):
        message = f"live takes numpy arrays or memoryviews, not {live!r}"
        raise Error(Code.INVALID_VALUE, message) from None
    return Permissions(arrays, allow_reads, allow_queue_handle)


@contextmanager
def released_on_failure(buffer: CommandBuffer) -> Iterator[None]:
    """So that no half of it can ever run."""
    try:
        yield
    except BaseException:
        buffer.release()
        raise


@contextmanager
def _block(session: Session, frame: FrameType, optimize: bool) -> Iterator[CommandBuffer]:
    with released_on_failure(session.buffer):
        selftest.require(session.recorder.queues[0].device)
        names = named_memory(frame)
        with hooks.listening(session):
            yield session.buffer
        check_names(session, names, frame)
        session.findings.conclude("The block ran to its end")
    session.finalize(optimize)


def _after_reads(session: Session, index: int, node: Node) -> None:
    """Doubts the reads so far, unless this command only adds to them."""
    command = node.command
    is_read = isinstance(command, Copy) and session.live.covers(command.dest.value)
    if not is_read and not isinstance(command, Barrier):
        session.doubt_live_reads()
