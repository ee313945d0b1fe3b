"""A command as a call of a routine: the bytes that each work-item touches, and the cost."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.ir.arguments import Local, SeriesValues
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Pointer, Slot, current
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.effects import ANY
from cmdbuf.kernels.footprints import MAX_INDEX, Footprint, Instance
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize.routines import Routine, routine_of, transfer_routine

SLOT_SIZES = (4, 8)  # of the scalars that a merged kernel takes as arguments of its own


class Use(NamedTuple):
    access: Access
    handle: int
    extent: Access  # all of the buffer

    def aliases(self, other: "Use") -> bool:
        """Whether it takes two overlapping memory objects, which one kernel must not."""
        return self.handle != other.handle and self.extent.conflicts(other.extent)


class Task(NamedTuple):
    routine: Routine
    geometry: Geometry
    uses: frozenset[Use]
    work: float  # of all work-items, in simple operations; infinite if unknown
    is_elementwise: bool  # no work-item touches what another writes
    arguments: tuple[Any, ...] = ()


class TaskMaker:
    """It reads only the layout of the slots, so its proofs hold while that does."""

    def __init__(self) -> None:
        self._known: dict[object, Task] = {}
        self._element_sizes: dict[int, int] = {}  # by space: how best to cut a fill or a copy

    def task_of(self, command: Command, device: Device) -> Task:
        if type(command) is Launch:
            routine = routine_of(command.function, device)
            geometry, arguments = command.geometry, command.arguments
            _check_arguments(command)
        elif isinstance(command, Fill | Copy) and command.name.endswith(
            ("fill_buffer", "copy_buffer")
        ):
            routine, geometry, arguments = _transfer(command, self._element_sizes)
        else:
            raise Unproved("only kernels, buffer fills and buffer copies are merged")
        if any(type(each) is Slot and len(each.value) not in SLOT_SIZES for each in arguments):
            raise Unproved("it has a changing scalar of neither 4 nor 8 bytes")
        read = routine.kernel.effects.symbols
        telling = (
            a for i, a in enumerate(arguments) if type(a) is Pointer or f"argument {i}" in read
        )
        key = (routine, geometry, *telling, *map(type, arguments))
        if key not in self._known:
            task = self._known[key] = _task(routine, geometry, arguments)
            for access, *_ in task.uses:
                if access.element:
                    self._element_sizes.setdefault(access.space, access.element.stride)
        return self._known[key]._replace(arguments=arguments)


def _check_arguments(launch: Launch) -> None:
    for each in launch.arguments:
        kind = type(each.slot.value if type(each) is Pointer else each)
        if launch.exec_info or kind not in (Memory, bytes, Slot, SeriesValues, Local, type(None)):
            raise Unproved(
                "it has an argument that is SVM or unset, or that cmdbuf did not see set"
            )


def _transfer(
    command: Fill | Copy, element_sizes: Mapping[int, int]
) -> tuple[Routine, Geometry, tuple[Any, ...]]:
    dest, source, least = command.dest, None, 1
    sizes = [element_sizes.get(dest.value.space, 4), 4, 8, 16, 2, 1]
    if isinstance(command, Fill):
        places, least = [(dest, command.offset)], len(current(command.pattern))
        sizes = [least] if type(command.pattern) is Slot else sizes
    else:
        places, source = (
            [(dest, command.dst_offset), (command.src, command.src_offset)],
            command.src.value,
        )
    pointers = [Pointer(slot, at) for slot, at in places if isinstance(at, int) and at < MAX_INDEX]
    if len(pointers) < len(places):
        raise Unproved("its offset changes, or passes 2**31")
    if dest.value.flags & cl.mem_flags.READ_ONLY or (
        source and source.flags & cl.mem_flags.WRITE_ONLY
    ):
        raise Unproved("the flags of its buffer forbid a kernel to do the same")
    whole = math.gcd(16, command.size, *(each.slot.value.start + each.offset for each in pointers))
    size = next((n for n in sizes if least <= n and whole % n == 0), None)
    if size is None:
        raise Unproved("its pattern is longer than 16 bytes")
    arguments: list[Any] = pointers
    if isinstance(command, Fill):
        arguments.append(
            command.pattern if size == least else current(command.pattern) * (size // least)
        )
    routine = transfer_routine("copy" if source else "fill", size)
    return routine, Geometry((command.size // size,)), tuple(arguments)


def _task(routine: Routine, geometry: Geometry, arguments: tuple[Any, ...]) -> Task:
    if not geometry.items:
        raise Unproved("it has no work-items")
    instance = Instance(routine.kernel, geometry, arguments)
    is_strided = routine.kernel.effects.stride is not None
    if is_strided or not routine.sees_groups:
        geometry = instance.geometry._replace(local_size=None)
    needs_groups = routine.is_cooperative or (routine.sees_groups and not is_strided)
    if needs_groups and (geometry.local_size is None or not geometry.is_uniform):
        raise Unproved("it uses its work-group's size. Give it a local_size that divides evenly")
    placed = [(each, _use(each, arguments)) for each in instance.footprints()]
    uses = frozenset(use for _, use in placed)
    is_elementwise = not any(a.access.crosses(b.access) for a in uses for b in uses)
    is_elementwise &= all(touch.parameter != ANY for touch in routine.kernel.effects.touches)
    for (a, first), (b, second) in combinations(placed, 2):
        if first.aliases(second):
            raise Unproved("it reaches the same bytes by two buffers")
        if geometry.items > 1 and first.access.crosses(second.access) and _may_race(routine, a, b):
            # What such a launch gives depends on the driver's order of work-items.
            raise Unproved(
                "its work-items may read or overwrite what others write in the same launch. "
                "Write to a separate buffer"
            )
    if is_strided and geometry.items > 1 and not is_elementwise:
        raise Unproved("a pass of its grid-stride loop may touch what another pass writes")
    return Task(routine, geometry, uses, instance.work(), is_elementwise)


def _use(footprint: Footprint, arguments: tuple[Any, ...]) -> Use:
    memory, access = arguments[footprint.parameter].slot.value, footprint.access
    return Use(access, memory.handle, Access.anywhere_in(memory, writes=access.writes))


def _may_race(routine: Routine, first: Footprint, second: Footprint) -> bool:
    """Within one parameter, only a read of another place than is written is taken for a race."""
    a, b = first.touch, second.touch
    if first.parameter != second.parameter:
        return True
    is_same_place = a.spelling == b.spelling or (a.offset and a.offset == b.offset)
    is_blind = ANY in (a.parameter, b.parameter) or not (a.spelling and b.spelling)
    return a.writes != b.writes and not (is_same_place or is_blind or routine.is_cooperative)
