"""How a device runs a merged kernel, and when that is faster than separate launches."""

import math

import attrs
import pyopencl as cl

from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.optimize.tasks import Task

# What one CPU core, or one GPU work-group, gets through in the time of a launch.
_SMALL_WORK_ON_A_CPU = 20_000
_SMALL_WORK_ON_A_GPU, _SMALL_ITEMS_ON_A_GPU, _SMALL_GROUPS = 200_000, 8192, 4
_FEW_ITEMS, _LARGEST_TILE = 128, 2048
_LIGHT_ITEM = 24  # operations; with more, memory is no longer what a CPU waits for


@attrs.frozen
class Machine:
    """A GPU spreads the items over a work-group's lanes. A CPU has one lane, which loops."""

    max_lanes: int
    compute_units: int
    max_buffers: int
    has_one_math_library: bool
    max_loop_passes: float

    @classmethod
    def of(cls, device: Device) -> "Machine":
        is_gpu = device.cl.type & cl.device_type.GPU
        widest = min(device.cl.max_work_group_size, device.cl.max_work_item_sizes[0], 1024)
        return cls(
            widest if is_gpu else 1,
            device.cl.max_compute_units,
            min(64, device.cl.max_parameter_size // 16),
            bool(is_gpu) or device.quirks.has_one_math_library,
            math.inf if is_gpu else device.quirks.max_loop_passes,
        )

    def admit(self, task: Task) -> None:
        routine = task.routine
        if routine.library_calls and not self.has_one_math_library:
            raise Unproved(
                f"it calls {routine.library_calls[0]}, which this driver may round differently "
                "once merged"
            )
        if self.max_loop_passes < math.inf and (routine.has_loops or routine.library_calls):
            raise Unproved(
                "it has a loop, or calls a math function that may, and this driver would cut a "
                "merged kernel's loops short"
            )
        if self.max_lanes > 1 and routine.ambiguous_sum:
            raise Unproved(
                f"the compiler may round `{routine.ambiguous_sum}` differently once merged, since "
                "it adds a product of scalar arguments. Pass that product as one argument"
            )
        if routine.is_cooperative and self.max_lanes == 1:
            raise Unproved("it uses barriers or local memory, which merge only on a GPU")
        if not self.is_small(task) and (obstacle := self._obstacle_to_tiling(task)):
            raise Unproved(f"{_size_of(task)} for one work-group, and {obstacle}")

    def is_small(self, task: Task) -> bool:
        """Whether one work-group does it in less time than a launch takes."""
        geometry = task.geometry
        if self.max_lanes == 1:
            return geometry.items == 1 or task.work <= _SMALL_WORK_ON_A_CPU
        if task.routine.is_cooperative:
            fits = geometry.items // geometry.groups <= self.max_lanes
            is_light = geometry.groups <= _SMALL_GROUPS and task.work <= 4 * _SMALL_WORK_ON_A_GPU
            return fits and (geometry.groups == 1 or is_light)
        is_light = geometry.items <= _SMALL_ITEMS_ON_A_GPU and task.work <= _SMALL_WORK_ON_A_GPU
        return is_light or geometry.items <= _FEW_ITEMS

    def loop_passes(self, task: Task, cases: int) -> int:
        """At most, of one lane, where the driver has a limit and so `admit` lets no loop in.

        Such a driver runs all code under a mask. So a loop makes one more pass to find that it has
        ended, and one even in a case that is not taken. A case is at most two loops deep.
        """
        items = task.geometry.items if self.is_small(task) else _LARGEST_TILE
        idle = 2 + 2 * cases
        return 3 * items + 2 * idle  # for its own step, and for the one after the last

    def streams(self, task: Task) -> bool:
        """Whether it can be cut into tiles that run on their own."""
        return task.is_elementwise and not task.routine.is_cooperative

    def _obstacle_to_tiling(self, task: Task) -> str | None:
        if task.routine.is_cooperative:
            return "it has barriers or local memory"
        if not task.is_elementwise:
            return "its work-items are not seen to keep to elements of their own, in order"
        if self.max_lanes > 1:
            return None
        # A CPU driver vectorizes across work-items, which our loop matches only for plain code.
        if task.geometry.local_size:
            return "on a CPU it would be slower for its use of group ids. Use get_global_id(0)"
        if task.routine.has_loops or task.work > _LIGHT_ITEM * task.geometry.items:
            return "it computes too much for each element to gain on a CPU"
        return None

    def lanes(self, items: int, *, in_phases: bool) -> int:
        return min(self.max_lanes, 1024 if in_phases and items > 256 else 256)

    def tile(self, items: int, lanes: int) -> int:
        """Items for each work-group: few enough to cache, and to fill the device with groups."""
        if lanes == 1:
            return max(256, min(_LARGEST_TILE, items // self.compute_units // 64 * 64))
        return lanes * max(1, min(4, items // (lanes * self.compute_units * 8)))


def _size_of(task: Task) -> str:
    if task.work == math.inf:
        return "it has a loop that cannot be counted, so it may be too slow"
    return f"{task.geometry.items:,} work-items with {task.work:,.0f} operations are too many"
