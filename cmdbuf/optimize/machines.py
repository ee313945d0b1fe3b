"""A model of how a device runs a merged kernel, and of when that beats separate launches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from cmdbuf.ir.arguments import Local
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.footprints import MAX_INDEX
from cmdbuf.opencl.devices import CompilerQuirks, Device
from cmdbuf.optimize.grids import WARP, Grid
from cmdbuf.optimize.tasks import Task

# What one CPU core, or one GPU work-group, gets through in the time of a launch.
_SMALL_WORK_ON_A_CPU, _TIMED_WORK_ON_A_CPU = 20_000, 400_000  # the second, with luck
_SMALL_WORK_ON_A_GPU, _SMALL_ITEMS_ON_A_GPU, _SMALL_GROUPS = 200_000, 8192, 4
_SCALAR_MATH_WORK = 5000  # the same for a CPU, if its math functions are not vectorized
_GRID_BARRIER = 1.0  # microseconds
_FEW_ITEMS, _LARGEST_TILE = 128, 2048
_LIGHT_ITEM = 24  # operations; with more, memory is no longer what a CPU waits for
_PERSISTENT_ITEMS = 2**22  # with more, a launch costs nothing beside the work
_SURE_MICROSECONDS = 2.5  # a phase of a persistent kernel this short is faster than a launch
_NARROWEST = 256
_BYTES_FOR_A_LANE = 64  # of a tile: enough to keep the memory busy


class LaunchConfig(NamedTuple):
    """The shape of a merged launch: its kind of grid, and the number of work-groups in it."""

    grid: Grid
    groups: int
    tile: int  # the most items for each

    def microseconds(self, task: Task) -> float:
        """Estimate the time of a task as one phase, from measurements on an H100."""
        rounds = -(-task.geometry.items // (self.grid.lanes * self.groups))
        return 0.2 * rounds + task.work / self.groups / 300_000 + _GRID_BARRIER * (self.groups > 1)


@attrs.frozen
class Machine:
    """A device as the optimizer sees it.

    A GPU spreads the items over a work-group's lanes. A CPU has one lane, which loops.
    """

    max_lanes: int
    compute_units: int
    max_buffers: int
    compiler: CompilerQuirks
    is_nvidia: bool  # and new enough for the instructions in grids.py
    may_persist: bool

    @classmethod
    def of(cls, device: Device, *, may_overlap: bool) -> "Machine":
        """Describe a device.

        Launches that `may_overlap` with themselves cannot be persistent, since they would share the
        counters of the grid's barrier.
        """
        widest = min(device.cl.max_work_group_size, device.cl.max_work_item_sizes[0], 1024)
        is_nvidia = device.cl.platform.name == "NVIDIA CUDA" and device.cl.address_bits == 64
        is_nvidia = is_nvidia and device.cl.compute_capability_major_nv >= 7
        return cls(
            widest if device.is_gpu else 1,
            device.cl.max_compute_units,
            min(64, device.cl.max_parameter_size // 16),
            device.compiler,
            is_nvidia,
            is_nvidia and not may_overlap,
        )

    @property
    def takes_straight_code(self) -> bool:
        """Say whether straight-line code may be used.

        Where a driver cuts loops short, only the interpreter's passes have been counted.
        """
        return self.compiler.max_loop_passes == math.inf

    def needs_straight_code(self, task: Task) -> bool:
        """Say whether the interpreter cannot run a task.

        No table can hold an image, and a CPU's compiler cannot cope with barriers in a switch.
        """
        return task.routine.takes_images or (task.routine.is_cooperative and self.max_lanes == 1)

    def promotes_elements(self, task: Task) -> bool:
        """Say whether a task's elements may be kept in variables from one task to the next.

        That is safe only where it is known which of two products the compiler then contracts.
        """
        # A load within a branch may keep a CPU from vectorizing the whole loop.
        is_fragile = self.compiler.crashes_on_calls_after_branching or task.gathers
        return self.is_nvidia or (
            self.max_lanes == 1 and not (task.routine.has_branches and is_fragile)
        )

    def admit(self, task: Task) -> None:
        """Raise Unproved if a task cannot be merged on this device, whatever its neighbours."""
        routine, compiler = task.routine, self.compiler
        if compiler.max_loop_passes < math.inf and (routine.has_loops or routine.library_calls):
            raise Unproved(
                "it has a loop, or calls a math function that may, and this driver may cut a "
                "merged kernel's loops short"
            )
        if compiler.fuses_either_product and routine.contraction.ambiguous:
            raise Unproved(
                f"the compiler may round `{routine.contraction.ambiguous}` differently once "
                "merged, since it adds a product of scalar arguments. Pass that product as one "
                "argument"
            )
        for operation, sources in routine.dataflow.operands:
            is_steady = compiler.specifies_wide_results and not operation.is_narrow
            if not is_steady and any(may_be_unsafe(task.arguments[at]) for at in sources):
                raise Unproved(
                    f"`{operation.text}` may give another result once merged, if {operation.fault}"
                )
        if routine.is_cooperative and not compiler.merges_barriers:
            raise Unproved("it uses barriers or local memory, which this driver cannot merge")
        is_alike = task.group_size and task.group_size % 64 == 0  # as vectors in both forms
        if compiler.reorders_sums and routine.accumulates and not is_alike:
            raise Unproved("it sums floats in a loop, which this driver may reorder once merged")
        if not self.takes_as_phase(task) and (obstacle := self._obstacle_to_tiling(task)):
            size = f"{task.geometry.items:,} work-items with {task.work:,.0f} operations"
            raise Unproved(f"{size} are too many to run in one work-group, and {obstacle}")

    def takes_as_phase(self, task: Task) -> bool:
        """Say whether a task can run between barriers, whatever it touches."""
        if self.max_lanes == 1 and self.takes_straight_code and task.work <= _TIMED_WORK_ON_A_CPU:
            return True
        return self.is_small(task) or (
            self.may_persist and task.geometry.items <= _PERSISTENT_ITEMS
        )

    def is_small(self, task: Task) -> bool:
        """Say whether one work-group does a task in less time than a launch takes."""
        geometry = task.geometry
        if self.max_lanes == 1:
            is_light = geometry.items == 1 or task.work <= _SMALL_WORK_ON_A_CPU
            return is_light and not task.routine.is_cooperative
        if task.routine.is_cooperative:
            is_few = geometry.groups <= _SMALL_GROUPS or geometry.items <= self.max_lanes
            is_light = is_few and task.work <= 4 * _SMALL_WORK_ON_A_GPU
            return task.group_size <= self.max_lanes and (geometry.groups == 1 or is_light)
        is_light = geometry.items <= _SMALL_ITEMS_ON_A_GPU and task.work <= _SMALL_WORK_ON_A_GPU
        return is_light or geometry.items <= _FEW_ITEMS

    def is_sure_to_gain(self, task: Task, config: LaunchConfig) -> bool:
        """Say whether counting alone shows that a task is faster merged."""
        has_variants = task.routine.library_calls and self.compiler.has_math_by_width
        if has_variants and task.work > _SCALAR_MATH_WORK:  # the merged kernel's may be the slowest
            return False
        is_short = self.may_persist and config.microseconds(task) <= _SURE_MICROSECONDS
        may_crash = self.compiler.crashes_on_calls_after_branching
        is_scalar = may_crash and task.routine.calls_after_branching
        is_heavy = self.max_lanes == 1 and task.work > _LIGHT_ITEM * task.geometry.items
        is_tile = config.grid.is_tiled and not (
            self._obstacle_to_tiling(task) or is_scalar or is_heavy
        )
        return task.is_counted and (is_tile or self.is_small(task) or is_short)

    def loop_passes(self, task: Task, cases: int) -> int:
        """Return the most loop passes that one lane makes for a task.

        This matters only where the driver has a limit, and so `admit` lets no loop in. Such a
        driver runs all code under a mask. So a loop makes one more pass to find that it has ended,
        and one even in a case that is not taken. A case is at most two loops deep.
        """
        items = task.geometry.items if self.is_small(task) else _LARGEST_TILE
        items = -(-items // min(self.max_lanes, _NARROWEST))
        idle = 2 + 2 * cases
        return 3 * items + 2 * idle  # for its own entry, and for the one after the last

    def can_tile(self, task: Task) -> bool:
        """Say whether a task can be cut into tiles that run on their own."""
        return task.is_elementwise and not task.routine.is_cooperative

    def _obstacle_to_tiling(self, task: Task) -> str | None:
        if task.routine.is_cooperative:
            return "it has barriers or local memory"
        if not task.is_elementwise:
            return "cmdbuf cannot prove that work-item i touches only element i"
        if self.max_lanes > 1:
            return None
        # A CPU driver vectorizes across work-items, which our loop matches only for plain code.
        if task.geometry.local_size:
            return "on a CPU it would be slower for its use of group ids. Use get_global_id(0)"
        return "on a CPU it would be slower for its loops" if task.routine.has_loops else None

    def tiles(self, items: int, item_bytes: float) -> LaunchConfig:
        """Cut items into tiles that are small enough to cache, and to fill the device with."""
        lanes = min(self.max_lanes, 256)
        if lanes == 1:
            tile = max(256, min(_LARGEST_TILE, items // self.compute_units // 64 * 64))
        else:
            for_a_lane = min(max(_BYTES_FOR_A_LANE // item_bytes, 2), _LARGEST_TILE // lanes)
            for_a_lane = min(for_a_lane, max(items // (lanes * self.compute_units * 4), 1))
            tile = lanes << (int(for_a_lane).bit_length() - 1)
        return LaunchConfig(Grid(lanes, True, False, self.is_nvidia), -(-items // tile), tile)

    def fits_virtual_group(self, group_size: int) -> bool:
        """Say whether a work-group of this size can have its own barriers within a larger one."""
        return self.is_nvidia and (group_size <= WARP or group_size % WARP == 0)

    def phases(self, tasks: Sequence[Task]) -> LaunchConfig:
        """Choose the faster way to run tasks in turn: one work-group, or a persistent grid."""
        items = max(task.geometry.items for task in tasks)
        group_size = max(task.group_size for task in tasks)
        has_virtual_groups = self.fits_virtual_group(group_size)

        def configured(lanes: int, most_groups: int) -> LaunchConfig:
            lanes = (
                min(lanes, self.max_lanes) if has_virtual_groups or not group_size else group_size
            )
            groups = min(-(-items // lanes), most_groups)
            grid = Grid(lanes, False, groups > 1, self.is_nvidia, has_virtual_groups)
            return LaunchConfig(grid, groups, MAX_INDEX)

        alone = configured(1024 if items > _NARROWEST else _NARROWEST, 1)
        if not self.may_persist:
            return alone
        share = 1 << (items // self.compute_units).bit_length()
        together = configured(max(share, _NARROWEST, group_size), self.compute_units)
        return min(alone, together, key=lambda each: sum(map(each.microseconds, tasks)))


def may_be_unsafe(argument: object) -> bool:
    """Say whether an argument is memory, a scalar that changes, 0 or -1.

    What is made of other constants and of ids is the same in every execution, so the check sees it.
    """
    if type(argument) is bytes:
        return set(argument) in ({0}, {255})
    return type(argument) is not Local
