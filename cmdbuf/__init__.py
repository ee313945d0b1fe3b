"""Command buffers (cl_khr_command_buffer) for every OpenCL driver."""

from cmdbuf.arguments import Missing as _Missing
from cmdbuf.arguments import Series
from cmdbuf.buffer import CommandBuffer, Flags, State
from cmdbuf.calls import command_bytes
from cmdbuf.capacity import CommandPool
from cmdbuf.capture.block import capture
from cmdbuf.capture.steps import capture_step
from cmdbuf.capture.tracking import track_arguments
from cmdbuf.chain import CommandChain
from cmdbuf.commands.launch import ExecInfo, Field
from cmdbuf.errors import CapacityError, CaptureError, Error, SyncPointOverflowError
from cmdbuf.inspect.timeline import timeline
from cmdbuf.opencl.devices import limits
from cmdbuf.recorder import SyncPoint
from cmdbuf.replay.submission import Submission

UNSET = _Missing.UNSET

__all__ = [
    "UNSET",
    "CapacityError",
    "CaptureError",
    "CommandBuffer",
    "CommandChain",
    "CommandPool",
    "Error",
    "ExecInfo",
    "Field",
    "Flags",
    "Series",
    "State",
    "Submission",
    "SyncPoint",
    "SyncPointOverflowError",
    "capture",
    "capture_step",
    "command_bytes",
    "limits",
    "timeline",
    "track_arguments",
]
