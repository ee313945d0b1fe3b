"""Apply the rules by which the operands of an enqueue call become a command.

Every front end decodes its own calling convention, and then comes here: directly if it has slots
already, as jit does, or else through the record calls.
"""

from typing import Any

from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Copy
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function


def launch_geometry(
    function: Function, device: Device, global_size: Any, local_size: Any,
    global_offset: Any = None, g_times_l: bool = False,
) -> Geometry:  # fmt: skip
    """Return the sizes that the driver launches with, given those of a PyOpenCL call.

    With no local size, a kernel that has a reqd_work_group_size gets that.
    """
    geometry = Geometry.of(global_size, local_size, global_offset, g_times_l)
    return geometry.completed(function.limits(device))


def copied_bytes(byte_count: int, src_size: int, dst_size: int) -> int:
    """Return how much PyOpenCL copies: for a negative count, the size of the smaller buffer."""
    return min(src_size, dst_size) if byte_count < 0 else byte_count


def copy_command(
    src: Slot[Any], dst: Slot[Any], byte_count: int, src_offset: int, dst_offset: int
) -> Copy:
    """Return the command for PyOpenCL's copy between two buffers, whose parameters it takes."""
    size = copied_bytes(byte_count, src.value.size, dst.value.size)
    return Copy(dest=dst, src=src, size=size, src_offset=src_offset, dst_offset=dst_offset)
