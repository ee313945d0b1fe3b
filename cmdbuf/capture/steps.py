"""Define `cmdbuf.capture_step`, a capture that is proved to repeat."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import attrs

from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.capture import hooks, selftest
from cmdbuf.capture.block import HostArrays, permissions_of, released_on_failure
from cmdbuf.capture.comparison import RecordedStep, compare
from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.capture.session import Session
from cmdbuf.capture.tracking import Tracking
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.jit.dispatcher import TRACER_FAULT
from cmdbuf.opencl.queues import queues_of
from cmdbuf.validation import flag, listed, natural, shown

if not TRACER_FAULT:
    from cmdbuf.capture.proof.verdict import prove


def capture_step(
    step: Callable[[], object],
    queue: Queues,
    *,
    steps: int = 3,
    varying: Collection[str] = (),
    live: HostArrays = (),
    assume_repeats: bool = False,
    allow_reads: bool = False,
    allow_queue_handle: bool = False,
    optimize: bool = False,
    **options: Any,
) -> CommandBuffer:
    """Call `step` `steps` times, and return a buffer that does what one more call would.

    The first call may set things up. The others have to enqueue the same commands, and the last is
    followed to prove that every later one would too. `assume_repeats` leaves that proof out.

    The scalars of kernels named in `varying` may change. The buffer is then mutable, and they are
    for the caller to update.
    """
    steps = natural(steps, "steps", least=3)
    if not callable(step):
        raise Error(Code.INVALID_VALUE, f"step must be a function to call, not {shown(step)}")
    varying = (
        [varying] if isinstance(varying, str) else listed(varying, "varying", Code.INVALID_VALUE)
    )
    for name in (each for each in varying if not isinstance(each, str)):
        raise Error(Code.INVALID_VALUE, f"varying takes the names of kernels, not {shown(name)}")
    is_proved = not flag(assume_repeats, "assume_repeats")
    if is_proved and TRACER_FAULT:
        raise CaptureError(Code.INVALID_OPERATION, f"{TRACER_FAULT}. None of your code has run")
    permissions = permissions_of(live, allow_reads, allow_queue_handle)
    permissions = attrs.evolve(permissions, is_proved=is_proved)
    options["mutable"] = options.get("mutable") or bool(varying)
    selftest.require(queues_of(queue)[0].device)

    result, diagnostics, earlier = CommandBuffer(queue, **options), Diagnostics(), RecordedStep()
    changing: set[tuple[int, int]] = set()
    wrappers: dict[int, object] = {}  # kept, or a library's pool would serve only some steps
    with released_on_failure(result), Tracking():
        for number in range(1, steps + 1):
            # Only the buffer that is returned may draw on the caller's pool.
            buffer = result if number == steps else CommandBuffer(result.queues)
            current = RecordedStep()
            own_diagnostics = Diagnostics() if number == 1 else diagnostics
            session = Session(buffer, permissions, own_diagnostics, sys._getframe(), current.note)
            session.lasting_diagnostics = diagnostics
            session.pools.finder.is_enabled = buffer is result
            with hooks.Listening(session):
                if is_proved and buffer is result:
                    proof = prove(step, session, varying)
                else:
                    step()
            if not is_proved:  # the next step's commands follow this one's reads and waits
                session.refuse_live_reads()
                session.refuse_shared_memory()
            wrappers |= session.pools.kept
            if number > 2 and not session.recorder.overflow:
                changing |= compare(earlier, current, varying, wrappers, diagnostics)
            if number > 2 and diagnostics.refusals:  # no sooner, or some causes would go unreported
                break
            if buffer is not result:
                buffer.release()
                session.pools.release_older_wrappers()
            earlier = current
        launched = sorted({each.name for each in current.entries})
        for name in () if session.recorder.overflow else sorted({*varying}.difference(launched)):
            diagnostics.refuse(
                f"varying names {name!r}, but the step has only {', '.join(launched)}"
            )
        if not (is_proved or diagnostics.refusals):
            varied = {current.entries[position].name for position, _ in changing}
            for name in (name for name in varying if name not in varied):
                diagnostics.refuse(
                    f"varying names {name!r}, but no scalar of such a kernel changed in {steps} "
                    "steps. Compare more with steps=, or pass mutable=True and use cb.find()"
                )
        diagnostics.conclude(f"{number} steps ran, each to its end")

    enqueue_hooks, recorder = session.finalize(optimize), session.recorder
    scalars = {(current.entries[position].index_in_buffer, at) for position, at in changing}
    if is_proved:
        scalars.update((each.command, each.number) for each in proof.varying)
        enqueue_hooks.checks.append(proof.assumptions)
    for index, argument in sorted(scalars):
        point, kernel = recorder.sync_points.point(index), recorder.graph.nodes[index].command.name
        recorder.varying[point] = (*recorder.varying.get(point, ()), argument)
        enqueue_hooks.vary(int(point), argument, kernel)
    return result
