"""Record and replay command buffers (cl_khr_command_buffer) on every OpenCL driver."""

from cmdbuf.buffer import CommandBuffer, Flags
from cmdbuf.capture.block import capture
from cmdbuf.capture.native.tracking import track_native_calls
from cmdbuf.capture.steps import capture_step
from cmdbuf.capture.tracking import track_arguments
from cmdbuf.chain import CommandChain
from cmdbuf.errors import CapacityError, CaptureError, Error, SyncPointOverflowError
from cmdbuf.inspect.timeline import timeline
from cmdbuf.ir.arguments import Missing as _Missing
from cmdbuf.ir.launch import ExecInfo, Field
from cmdbuf.jit.function import jit
from cmdbuf.jit.scan.api import scan, while_loop
from cmdbuf.loading import load
from cmdbuf.record.arguments import Series
from cmdbuf.record.capacity import CommandPool, command_bytes, limits
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import State
from cmdbuf.replay.submission import Submission

__version__ = "0.2.0"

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
    "jit",
    "limits",
    "load",
    "scan",
    "timeline",
    "track_arguments",
    "track_native_calls",
    "while_loop",
]
