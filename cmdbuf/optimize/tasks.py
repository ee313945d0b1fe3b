"""A task is a command as a call of a routine, with the bytes that it touches and its cost."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.ir.arguments import Local, Missing, scalar_size
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.effects import ANY
from cmdbuf.kernels.footprints import MAX_INDEX, Footprint, KernelInstance
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize.routines import WORDS, Routine, routine_of, transfer_routine

SLOT_SIZES = (4, 8)  # of the scalars that a merged kernel takes as arguments of its own
_USUAL_PASSES = 8  # of a loop that cannot be counted


class PromotedElement(NamedTuple):
    """Work-item v's element of a buffer, at `offset + v * stride`, kept in a variable."""

    offset: int
    stride: int  # its size, or 0 if all work-items read the same one
    size: int
    type: str


class BufferUse(NamedTuple):
    """One access of a task, with the buffer that it goes through."""

    access: Access
    handle: int
    extent: Access  # all of the buffer

    def aliases(self, other: "BufferUse") -> bool:
        """Say whether two uses go through overlapping memory objects, as one kernel must not."""
        return self.handle != other.handle and self.extent.conflicts(other.extent)


class Task(NamedTuple):
    """One command of a run: a routine, its work-items and arguments, and what they touch."""

    routine: Routine
    geometry: Geometry  # along its `axes`
    axes: tuple[int, ...]  # the kernel's own, from the one along which items follow each other
    footprints: tuple[Footprint, ...]
    uses: frozenset[BufferUse]
    work: float  # of all work-items, in simple operations
    is_counted: bool  # or else that is a guess
    is_elementwise: bool  # no work-item touches what another writes
    promoted: Mapping[int, PromotedElement]  # by parameter; if it has any, what it writes is one
    may_take_any_branch: bool  # with no race, and no access out of bounds
    traffic: Mapping[int, float]  # roughly the bytes that it reads and writes, by buffer's handle
    reads: Mapping[int, float]  # roughly the elements that it loads, by each of `loaded_sizes`
    passes: int  # of its longest loop over memory, or a guess
    arguments: tuple[Any, ...] = ()

    @property
    def pointers(self) -> list[Pointer | None]:
        """The arguments that are buffers, SVM or null."""
        pairs = zip(self.routine.kernel.parameters, self.arguments, strict=True)
        return [given for each, given in pairs if each.type.target and type(given) is not Local]

    @property
    def gathers(self) -> list[Footprint]:
        """The accesses that it makes for itself, since they are not to a promoted element."""
        return [each for each in self.footprints if each.parameter not in self.promoted]

    @property
    def group_size(self) -> int:
        """The size of a work-group whose work-items must run together, or else 0."""
        return self.geometry.items // self.geometry.groups if self.routine.is_cooperative else 0


class TaskMaker:
    """A maker turns commands into tasks, and analyses commands that are alike only once.

    It reads only the layout of the slots, so its proofs hold while that does.
    """

    def __init__(self) -> None:
        self._known: dict[object, Task] = {}
        self._element_sizes: dict[int, int] = {}  # by space: how best to cut a fill or a copy

    def task_of(self, command: Command, device: Device) -> Task | None:
        """Return a command's task, or None if it is empty. Raise Unproved if it cannot merge."""
        if type(command) is Launch:
            if not command.geometry.items:
                return None
            routine = routine_of(command.function, device)
            geometry, arguments = command.geometry, command.arguments
            _check_arguments(command, routine)
        elif isinstance(command, Fill | Copy) and command.name.endswith(
            ("fill_buffer", "copy_buffer")
        ):
            routine, geometry, arguments = _transfer(command, self._element_sizes)
        else:
            raise Unproved("only kernels, buffer fills and buffer copies are merged")
        if any(type(each) is Slot and len(each.value) not in SLOT_SIZES for each in arguments):
            raise Unproved("it has a scalar that changes, and such a scalar must have 4 or 8 bytes")
        read = routine.kernel.effects.symbols
        relevant = (
            a for i, a in enumerate(arguments) if type(a) is Pointer or f"argument {i}" in read
        )
        key = (routine, geometry, *relevant, *map(type, arguments))
        if key not in self._known:
            task = self._known[key] = _task(routine, geometry, arguments)
            for access, *_ in task.uses:
                if access.element:
                    self._element_sizes.setdefault(access.space, access.element.stride)
        task = self._known[key]
        return task._replace(arguments=arguments) if task.geometry.items else None


def _check_arguments(launch: Launch, routine: Routine) -> None:
    if any(type(each) is Missing for each in launch.arguments):
        raise Unproved("it has an argument that is unset, or that cmdbuf did not see set")
    storages = (each.slot.value for each in launch.arguments if type(each) is Pointer)
    sizes = [each.size for each in storages if type(each) is not Memory]
    has_unknown_pointer = any(touch.parameter == ANY for touch in routine.kernel.effects.touches)
    if launch.exec_info or (sizes and (has_unknown_pointer or not all(sizes))):
        raise Unproved("it may reach SVM that is not among its arguments, or of unknown size")
    if any(type(each) is Pointer and each.offset for each in launch.arguments):
        raise Unproved(
            "it takes a pointer into the middle of SVM, which the merge's check cannot copy"
        )


def _transfer(
    command: Fill | Copy, element_sizes: Mapping[int, int]
) -> tuple[Routine, Geometry, tuple[Any, ...]]:
    """Return the routine, the work-items and the arguments that do a fill or a copy."""
    dest, source, least = command.dest, None, 1
    spaces = [dest.value.space, *([command.src.value.space] if isinstance(command, Copy) else [])]
    sizes = [*(element_sizes[each] for each in spaces if each in element_sizes), 4, 8, 16, 2, 1]
    sizes = [each for each in sizes if each in WORDS]
    if isinstance(command, Fill):
        places, least = [(dest, command.offset)], scalar_size(command.pattern)
        sizes = sizes if type(command.pattern) is bytes else [least]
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
        raise Unproved("its buffer's READ_ONLY or WRITE_ONLY flag forbids a kernel to do it")
    whole = math.gcd(16, command.size, *(each.slot.value.start + each.offset for each in pointers))
    size = next((n for n in sizes if least <= n and whole % n == 0), None)
    if size is None:
        raise Unproved("its pattern is longer than 16 bytes")
    arguments: list[Any] = pointers
    if isinstance(command, Fill):
        pattern = command.pattern
        arguments.append(pattern * (size // least) if isinstance(pattern, bytes) else pattern)
    routine = transfer_routine("copy" if source else "fill", size)
    return routine, Geometry((command.size // size,)), tuple(arguments)


def _task(routine: Routine, geometry: Geometry, arguments: tuple[Any, ...]) -> Task:
    instance = KernelInstance(routine.kernel, geometry, arguments)
    has_several_passes = instance.geometry.items > geometry.items  # for each work-item
    if routine.is_strided or not routine.sees_groups:
        geometry = instance.geometry._replace(local_size=None)
    needs_groups = routine.is_cooperative or (routine.sees_groups and not routine.is_strided)
    if needs_groups and (geometry.local_size is None or not geometry.is_uniform):
        raise Unproved("it uses its work-group's size. Give it a local_size that divides evenly")
    axes = _order_of_axes(routine, instance)
    footprints = list(instance.footprints(axes)) if geometry.items else []
    if axes[0]:
        sizes, local, offset = geometry
        geometry = Geometry(sizes[::-1], local and local[::-1], offset and offset[::-1])
    promoted = _promoted_elements(routine, footprints, arguments, geometry.items)
    uses = frozenset(_use(each, arguments) for each in footprints)
    is_elementwise = not any(a.access.crosses(b.access) for a in uses for b in uses)
    is_elementwise &= all(touch.parameter != ANY for touch in routine.kernel.effects.touches)
    for a, b in combinations(uses, 2):
        if a.aliases(b):
            raise Unproved("it reaches the same bytes by two buffers")
        # OpenCL forbids a race, so none is assumed where there may be none.
        is_sure = a.access.is_certain and b.access.is_certain and not routine.is_cooperative
        if is_sure and geometry.items > 1 and a.access.crosses(b.access):
            raise Unproved(
                "its work-items read or overwrite what others write in the same launch. "
                "Write to a separate buffer"
            )
    if has_several_passes and not is_elementwise:
        raise Unproved("a pass of its grid-stride loop may touch what another pass writes")
    work = instance.work(_USUAL_PASSES)
    is_counted, is_safe = work == instance.work(), is_elementwise and instance.stays_in_bounds()
    traffic, reads = defaultdict[int, float](float), {}
    for at in {each.parameter for each in footprints}:
        traffic[arguments[at].slot.value.handle] += instance.traffic(at, _USUAL_PASSES)
        if size := routine.loaded_sizes.get(at):
            reads[at] = instance.traffic(at, _USUAL_PASSES) / max(size, 4)
    return Task(
        routine, geometry, axes, tuple(footprints), uses, work, is_counted, is_elementwise,
        promoted, is_safe, traffic, reads, instance.most_passes(_USUAL_PASSES),
    )  # fmt: skip


def _order_of_axes(routine: Routine, instance: KernelInstance) -> tuple[int, ...]:
    """Return a kernel's axes, backwards if only then do neighbours store next to each other.

    That is so for a row-major array whose row is `get_global_id(0)`.
    """
    own = tuple(range(len(instance.geometry.global_size)))

    def is_coalesced(axes: tuple[int, ...]) -> bool:
        return all(each.element for _, each in instance.footprints(axes) if each.writes)

    may_turn = len(own) > 1 and instance.geometry.items and not routine.is_cooperative
    return own[::-1] if may_turn and not is_coalesced(own) and is_coalesced(own[::-1]) else own


def _use(footprint: Footprint, arguments: tuple[Any, ...]) -> BufferUse:
    memory, access = arguments[footprint.parameter].slot.value, footprint.access
    return BufferUse(access, memory.handle, Access.anywhere_in(memory, writes=access.writes))


def _promoted_elements(
    routine: Routine, footprints: list[Footprint], arguments: tuple[Any, ...], items: int
) -> dict[int, PromotedElement]:
    """Return, by parameter, the elements that a task may keep in variables."""
    promoted, sizes = {}, {at: node.type.size for node, at, _ in routine.kernel.effects.places}
    for index, kind in routine.promotable_types.items():
        accesses = {
            each.access._replace(writes=False) for each in footprints if each.parameter == index
        }
        if len(accesses) == 1:  # if it is within bounds, a load that may be skipped can be made
            (access,) = accesses
            size, length = sizes[index], access.stop - access.start
            offset = access.start - arguments[index].slot.value.start
            if access.element == (access.start, size, size) and length == size * items:
                promoted[index] = PromotedElement(offset, size, size, kind)
            elif not access.element and length == size and index != routine.written:
                promoted[index] = PromotedElement(offset, 0, size, kind)
    for a, b in combinations(footprints, 2):
        is_shared = a.parameter in promoted and b.parameter in promoted
        if a.access.conflicts(b.access) and not (is_shared and a.access[:3] == b.access[:3]):
            return {}
    return promoted if routine.written in promoted else {}
