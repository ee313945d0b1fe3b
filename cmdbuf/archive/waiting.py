"""Wait until a program's memory can be saved."""

import time
from collections.abc import Iterable, Sequence

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import user_events
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay.pending import is_unset_user_event, status_of
from cmdbuf.replay.player import QueueSet

_PATIENCE, _SLEEP = 5.0, 0.001  # seconds


def wait_for_earlier_work(queues: Sequence[Queue], events: Iterable[cl.Event]) -> None:
    """Wait for some events, and for all that is on some queues.

    Raise if that may never end, since only the caller could set a user event.
    """
    queue_set, events = QueueSet(tuple(queues)), list(events)
    may_be_gated = user_events.may_the_program_set_any()
    if any(map(is_unset_user_event, events)) or (may_be_gated and not queue_set.can_defer):
        raise _gated()
    for event in events if queue_set.can_defer else ():
        queue_set.flush_queue_of(event)
    events += [queue_set.mark(queue.cl) for queue in queues]
    deadline = time.monotonic() + _PATIENCE
    for event in events:
        while may_be_gated and status_of(event, queue_set.quirks) > 0:
            if time.monotonic() > deadline:
                raise _gated()
            time.sleep(_SLEEP)
        if event.command_execution_status >= 0:
            event.wait()
    for queue in () if queue_set.can_defer else queues:  # Oclgrind's marker can overtake
        queue.cl.finish()


def _gated() -> Error:
    return Error(
        Code.INVALID_OPERATION,
        "earlier work has not ended, and may be waiting for a user event. Set that first",
    )
