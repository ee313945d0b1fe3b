"""Run a trial capture at first use, so that an enqueue which slips past the hooks is noticed."""

import sys
from collections import Counter
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from cmdbuf.buffer import CommandBuffer
from cmdbuf.capture import hooks
from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.capture.session import Permissions, Session
from cmdbuf.errors import CaptureError, Code
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device

_SOURCE = "__kernel void trial(__global int *x, int k) { x[0] += k; }"
_ROUNDS = 12  # CPython specialises a call after eight
_has_passed = False


def require(device: Device) -> None:
    """Raise unless a trial capture records all of its commands.

    Once passed, it is not run again.
    """
    global _has_passed
    if not _has_passed and (missed := _missed(device)):
        raise CaptureError(
            Code.INVALID_OPERATION,
            f"capture failed its self-test: it does not see {', '.join(missed)} with PyOpenCL "
            f"{cl.VERSION_TEXT} on Python {sys.version.split()[0]}. None of your code has run. "
            "Remove any tool that patches PyOpenCL, or install versions that cmdbuf supports",
        )
    _has_passed = True


def _missed(device: Device) -> list[str]:
    """Run the trial, and return the kinds of command that it failed to record."""
    queue, host = cl.CommandQueue(device.context, device.cl), np.zeros(1, np.int32)
    kernel = cl.Kernel(programs.build(device, _SOURCE, ()), "trial")
    first, second = (cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 4) for _ in range(2))
    # Each under the name of the command that it must leave in the recording.
    calls: dict[str, Callable[[], object]] = {
        "write_buffer": lambda: cl.enqueue_copy(queue, first, host),
        "trial": lambda: kernel(queue, (1,), (1,), first, np.int32(0)),
        "copy_buffer": lambda: cl.enqueue_copy(queue, second, first),
        "read_buffer": lambda: cl.enqueue_copy(queue, host, second),
    }
    if device.version >= (1, 2):
        calls["fill_buffer"] = lambda: cl.enqueue_fill_buffer(queue, first, np.int32(0), 0, 4)
    with CommandBuffer(queue) as buffer:
        session = Session(buffer, Permissions((host,)), Diagnostics(), sys._getframe())
        with hooks.Listening(session):
            for call in [*calls.values()] * _ROUNDS:
                call()
        queue.finish()
        seen = Counter(node.command.name for node in session.recorder.graph.nodes)
        missed = [name for name in calls if seen[name] != _ROUNDS]
        if session.originals:
            missed.append("kernel arguments")
    return ["kernel launches" if name == "trial" else name for name in missed]
