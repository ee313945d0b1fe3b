"""`with cmdbuf.capture(queue) as cb:`"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.errors import Code, Error
from cmdbuf.frontends.capture import hooks
from cmdbuf.frontends.capture.session import Permissions, Session, open_sessions
from cmdbuf.frontends.capture.tracking import tracking
from cmdbuf.validation import listed

HostArrays = Iterable[np.ndarray[Any, Any]]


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
    permissions = permissions_of(live, allow_reads, allow_queue_handle)
    session = Session(CommandBuffer(queue, **options), permissions, sys._getframe(1))
    return _finalizing(session, optimize)


def permissions_of(live: Any, allow_reads: bool, allow_queue_handle: bool) -> Permissions:
    arrays = [live] if isinstance(live, np.ndarray) else listed(live, "live", Code.INVALID_VALUE)
    if not all(isinstance(array, np.ndarray) for array in arrays):
        raise Error(Code.INVALID_VALUE, f"live takes numpy arrays, not {live!r}")
    return Permissions(tuple(arrays), allow_reads, allow_queue_handle)


@contextmanager
def recording(session: Session) -> Iterator[None]:
    """The buffer is released if the block fails, so that no half of it can ever run."""
    try:
        if outer := open_sessions.get(threading.get_ident()):
            raise outer.note_refusal(
                "captures cannot be nested. Capture the inner part first, and enqueue it here"
            )
        with hooks.installed(), tracking(), session.opened():
            yield
        session.check()
    except BaseException:
        session.buffer.release()
        raise


@contextmanager
def _finalizing(session: Session, optimize: bool) -> Iterator[CommandBuffer]:
    with recording(session):
        yield session.buffer
    session.finalize(optimize)
