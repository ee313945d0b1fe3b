"""Launches whose arguments were set on the kernel beforehand."""

import pyopencl as cl

from cmdbuf.arguments import Missing
from cmdbuf.errors import Code, Error
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.internals import Setting

# The attribute of a Kernel in which capture/tracking.py notes what is set, by argument index.
TRACKED = "_cmdbuf_settings"


def preset_settings(
    kernel: cl.Kernel, function: Function, device: Device, *, may_defer: bool
) -> tuple[list[Setting], PrivateKernel | None]:
    """The arguments that the kernel has now, and a clone to carry those that we did not see."""
    tracked: dict[int, Setting] = dict(getattr(kernel, TRACKED, ()))
    unseen = [index for index in range(function.argument_count) if index not in tracked]
    filler = Missing.UNSET
    clone = None
    if unseen and _lacks_arguments(kernel, device):
        if not may_defer:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"kernel {function.name} has arguments that are not set. Pass them after "
                "local_size, or defer them in a buffer made with mutable=True",
            )
    elif unseen:
        if not device.quirks.clones_soundly:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"arguments {unseen} of kernel {function.name} were set where cmdbuf could not "
                "see them, and this driver cannot copy a kernel safely. "
                "Call cmdbuf.track_arguments() before they are set",
            )
        filler, clone = Missing.CLONED, PrivateKernel.clone(kernel.int_ptr)
    indices = range(function.argument_count)
    return [tracked.get(index, (index, None, filler)) for index in indices], clone


def _lacks_arguments(kernel: cl.Kernel, device: Device) -> bool:
    """A launch of no work-items runs nothing, but the driver still checks the arguments."""
    try:
        cl.enqueue_nd_range_kernel(device.side_queue, kernel, (0,), None).wait()
    except cl.Error as error:
        return bool(error.code == Code.INVALID_KERNEL_ARGS)
    return False
