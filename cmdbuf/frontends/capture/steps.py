"""`cmdbuf.capture_step`: a capture that is seen to repeat."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import attrs

from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.frontends.capture.block import HostArrays, permissions_of, recording
from cmdbuf.frontends.capture.comparison import Step, compare
from cmdbuf.frontends.capture.session import Session
from cmdbuf.frontends.capture.tracking import tracking
from cmdbuf.validation import listed, natural


def capture_step(
    step: Callable[[], object],
    queue: Queues,
    *,
    steps: int = 3,
    varying: Collection[str] = (),
    live: HostArrays = (),
    allow_reads: bool = False,
    allow_queue_handle: bool = False,
    optimize: bool = False,
    **options: Any,
) -> CommandBuffer:
    """Call `step` `steps` times, and return a buffer for one more if its commands repeat.

    The first call may set things up, and is not compared. The scalars of kernels named in
    `varying` may differ; the buffer is then mutable, and they are for the caller to update.
    """
    steps = natural(steps, "steps", least=3)
    if not callable(step):
        raise Error(Code.INVALID_VALUE, f"step must be a function to call, not {step!r}")
    varying = (
        [varying] if isinstance(varying, str) else listed(varying, "varying", Code.INVALID_VALUE)
    )
    permissions = permissions_of(live, allow_reads, allow_queue_handle)
    options["mutable"] = options.get("mutable") or bool(varying)
    earlier = Step()
    changing: set[tuple[int, int]] = set()
    wrappers = []  # kept, or a library's own pool would serve some steps and not others
    with tracking():
        for number in range(steps):
            # Only the buffer that is returned may draw on the caller's pool.
            is_last = number == steps - 1
            buffer, current = CommandBuffer(queue, **(options if is_last else {})), Step()
            allowed = attrs.evolve(permissions, is_rehearsal=number == 0)
            session = Session(buffer, allowed, sys._getframe(), current.note)
            with recording(session):
                step()
            wrappers.append(session.wrappers)
            if number > 1 and not session.recorder.overflow:
                try:
                    changing |= compare(earlier, current, varying, set().union(*wrappers))
                except CaptureError:
                    buffer.release()
                    raise
            if not is_last:
                buffer.release()
            earlier = current
    recorder = session.recorder
    for position, argument in sorted(changing):
        point = recorder.issuer.point(current.entries[position].index_in_buffer)
        recorder.varying[point] = (*recorder.varying.get(point, ()), argument)
    session.finalize(optimize)
    return buffer
