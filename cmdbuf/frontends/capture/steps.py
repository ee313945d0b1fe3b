"""`cmdbuf.capture_step`: a capture that is seen to repeat."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.errors import Code, Error
from cmdbuf.frontends.capture import hooks, selftest
from cmdbuf.frontends.capture.block import HostArrays, permissions_of, released_on_failure
from cmdbuf.frontends.capture.comparison import Step, compare
from cmdbuf.frontends.capture.findings import Findings
from cmdbuf.frontends.capture.session import Session
from cmdbuf.frontends.capture.tracking import Tracking
from cmdbuf.opencl.queues import queues_of
from cmdbuf.validation import listed, natural, shown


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
        raise Error(Code.INVALID_VALUE, f"step must be a function to call, not {shown(step)}")
    varying = (
        [varying] if isinstance(varying, str) else listed(varying, "varying", Code.INVALID_VALUE)
    )
    permissions = permissions_of(live, allow_reads, allow_queue_handle)
    options["mutable"] = options.get("mutable") or bool(varying)
    selftest.require(queues_of(queue)[0].device)
    result, findings, earlier = CommandBuffer(queue, **options), Findings(), Step()
    changing: set[tuple[int, int]] = set()
    wrappers: dict[int, object] = {}  # kept, or a library's pool would serve only some steps
    with released_on_failure(result), Tracking():
        for number in range(1, steps + 1):
            # Only the buffer that is returned may draw on the caller's pool.
            buffer, current = result if number == steps else CommandBuffer(result.queues), Step()
            own_findings = Findings() if number == 1 else findings
            session = Session(buffer, permissions, own_findings, sys._getframe(), current.note)
            session.lasting_findings, session.pools.books.are_watched = findings, buffer is result
            with hooks.listening(session):
                step()
            session.doubt_live_reads()  # the next step's commands follow them
            session.doubt_shared_memory()
            wrappers |= session.pools.kept
            if number > 2 and not session.recorder.overflow:
                changing |= compare(earlier, current, varying, wrappers, findings)
            if number > 2 and findings.refusals:  # no sooner, or some causes would go untold
                break
            if buffer is not result:
                buffer.release()
                session.pools.return_spares()
            earlier = current
        varied = set() if findings.refusals else {current.entries[at].name for at, _ in changing}
        for name in (name for name in varying if name not in varied):
            findings.doubt(
                f"varying names {name!r}, but no scalar of such a kernel changed in {steps} steps, "
                "so cb.varying lacks it. If one changes later, update it through cb.find()"
            )
        findings.conclude(f"{number} steps ran, each to its end")
    escort, recorder = session.finalize(optimize), session.recorder
    for position, argument in sorted(changing):
        entry = current.entries[position]
        point = recorder.issuer.point(entry.index_in_buffer)
        recorder.varying[point] = (*recorder.varying.get(point, ()), argument)
        escort.stale[int(point), argument] = f"argument {argument} of {entry.name}"
    return result
