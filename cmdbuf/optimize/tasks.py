"""A command as a call of a routine: the bytes that each work-item touches, and the cost."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import attrs

from cmdbuf.arguments import Local, SeriesValues
from cmdbuf.commands.base import Command
from cmdbuf.commands.buffers import CopyBuffer, FillBuffer
from cmdbuf.commands.geometry import Geometry
from cmdbuf.commands.launch import Launch
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Access, Memory, Use
from cmdbuf.optimize import Unproved, effects
from cmdbuf.optimize.routines import Routine, routine_of, transfer_routine

# Below this, an index that a kernel works out in 32 bits equals the one that we work out.
MAX_INDEX = 2**31 - 2**16
_READ_ONLY, _WRITE_ONLY = 4, 2  # cl_mem_flags


class Address(NamedTuple):
    memory: Memory
    offset: int = 0


class Element(NamedTuple):
    """Item i touches `size` bytes from `base + i * stride`."""

    base: int
    stride: int
    size: int

    def keeps_clear_of(self, other: "Element") -> bool:
        """Whether no item's part here overlaps another item's part of `other`."""
        distance = other.base - self.base
        nearest = -((other.size - 1 + distance) // self.stride)
        farthest = (self.size - 1 - distance) // self.stride
        return self.stride == other.stride and (nearest > farthest or nearest == farthest == 0)


class Footprint(NamedTuple):
    """Bytes that a launch may touch. With an `element`, item i keeps to its own part of them."""

    memory: Memory
    start: int
    stop: int
    writes: bool
    element: Element | None
    is_dense: bool  # the range has no gaps, and is no wider than what is indexed

    def crosses(self, other: "Footprint") -> bool:
        """Whether one work-item might depend on what another does."""
        return (
            (self.writes or other.writes)
            and self.memory.space == other.memory.space
            and max(self.start, other.start) < min(self.stop, other.stop)
            and not (self.element and other.element and self.element.keeps_clear_of(other.element))
        )

    def aliases(self, other: "Footprint") -> bool:
        """Whether it takes two overlapping memory objects, which one kernel must not."""
        a, b = self.memory, other.memory
        return (
            (self.writes or other.writes)
            and a.space == b.space
            and a.handle != b.handle
            and max(a.start, b.start) < min(a.start + a.size, b.start + b.size)
        )


@attrs.frozen(eq=False)
class Task:
    routine: Routine
    geometry: Geometry
    arguments: tuple[Address | bytes | SeriesValues | Local | None, ...]
    footprints: frozenset[Footprint]
    work: float  # of all work-items, in simple operations; infinite if unknown
    is_elementwise: bool  # no work-item touches what another writes


def task_of(command: Command, device: Device, element_sizes: Mapping[int, int]) -> Task:
    """`element_sizes` says, by memory space, how a fill or a copy is best cut among work-items."""
    if isinstance(command, Launch):
        arguments = _arguments(command)
        task = _task(routine_of(command.function, device), command.geometry, arguments)
    elif isinstance(command, FillBuffer | CopyBuffer):
        task = _transfer(command, element_sizes.get(command.dest.space, 4))
    else:
        raise Unproved("only kernels, buffer fills and buffer copies are merged")
    if not 0 < task.geometry.items < MAX_INDEX:
        raise Unproved("it has no work-items, or more than 2**31")
    return task


def _arguments(launch: Launch) -> tuple[Any, ...]:
    plain = (Memory, bytes, SeriesValues, Local, type(None))
    if launch.exec_info or not all(isinstance(each, plain) for each in launch.arguments):
        raise Unproved("it has an argument that is SVM, a sampler, unset or unseen")
    return tuple(Address(each) if isinstance(each, Memory) else each for each in launch.arguments)


class AccessFinder:
    """A command's accesses; for a kernel, as narrow and as sure as its source makes them."""

    def __init__(self) -> None:
        self._known: dict[object, list[Access]] = {}

    def __call__(self, command: Command, device: Device) -> Iterable[Access]:
        if not isinstance(command, Launch):
            return command.accesses()
        key = (command.function, command.geometry, command.arguments, command.exec_info)
        if key not in self._known:
            try:
                self._known[key] = self._from_source(command, device)
            except Unproved:
                self._known[key] = list(command.accesses())
        return self._known[key]

    def _from_source(self, launch: Launch, device: Device) -> list[Access]:
        routine = routine_of(launch.function, device)
        geometry, _, placed = _placed(routine, launch.geometry, _arguments(launch))
        uses: dict[tuple[int, int, int], Use] = {}
        for _, each in sorted(placed, key=lambda pair: pair[1].writes) if geometry.items else ():
            write = Use.WRITE if each.is_dense and not routine.has_branches else Use.MAY_WRITE
            uses[each.memory.space, each.start, each.stop] = write if each.writes else Use.READ
        return [Access(*place, use) for place, use in uses.items()]


def _transfer(command: FillBuffer | CopyBuffer, preferred: int) -> Task:
    if isinstance(command, FillBuffer):
        least, offsets = len(command.pattern), [command.offset]
    else:
        least, offsets = 1, [command.dst_offset, command.src_offset]
    whole = math.gcd(command.size, *offsets, *(each.start for each in command.operands()))
    sizes = (preferred, 4, 8, 16, 2, 1)
    size = next((n for n in sizes if least <= n and math.gcd(whole, 16) % n == 0), None)
    if size is None:
        raise Unproved("its pattern is longer than 16 bytes")
    if max(offsets) >= MAX_INDEX:
        raise Unproved("its offset passes 2**31")
    if command.dest.flags & _READ_ONLY or getattr(command, "src", command.dest).flags & _WRITE_ONLY:
        raise Unproved("the flags of its buffer forbid a kernel to do the same")
    source: Address | bytes
    if isinstance(command, FillBuffer):
        name, source = "fill", command.pattern * (size // least)
    else:
        name, source = "copy", Address(command.src, command.src_offset)
    arguments = (Address(command.dest, offsets[0]), source)
    return _task(transfer_routine(name, size), Geometry((command.size // size,)), arguments)


def _placed(
    routine: Routine, geometry: Geometry, arguments: tuple[Any, ...]
) -> tuple[Geometry, dict[str, int], list[tuple[effects.Touch, Footprint]]]:
    values = {
        f"argument {index}": int.from_bytes(each, "little", signed=index not in routine.unsigned)
        for index, each in enumerate(arguments)
        if type(each) is bytes
    }
    geometry = _effective(routine, geometry, values)
    values[effects.GLOBAL_SIZE] = geometry.global_size[0]
    values[effects.OFFSET] = geometry.offset[0] if geometry.offset else 0
    if geometry.local_size:
        values[effects.LOCAL_SIZE] = geometry.local_size[0]
    return geometry, values, list(_place(routine, geometry, arguments, values))


def _task(routine: Routine, geometry: Geometry, arguments: tuple[Any, ...]) -> Task:
    geometry, values, placed = _placed(routine, geometry, arguments)
    if geometry.items > 1:
        _refuse_races(routine, placed)
    terms = routine.effects.work.given(values)
    work = abs(terms.get((), 0)) + 1 if terms.keys() <= {()} else math.inf
    footprints = frozenset(footprint for _, footprint in placed)
    is_elementwise = not any(a.crosses(b) for a in footprints for b in footprints)
    if routine.effects.stride_bound is not None and geometry.items > 1 and not is_elementwise:
        raise Unproved("a pass of its grid-stride loop may touch what another pass writes")
    return Task(routine, geometry, arguments, footprints, work * geometry.items, is_elementwise)


def _effective(routine: Routine, geometry: Geometry, values: Mapping[str, int]) -> Geometry:
    """The geometry, with a local size only if the kernel can tell."""
    if max(geometry.offset or (0,)) + geometry.items >= MAX_INDEX:
        raise Unproved("its work-item ids pass 2**31")
    if (bound := routine.effects.stride_bound) is not None:
        terms = bound.given(values)
        is_plain = len(geometry.global_size) == 1 and not any(geometry.offset or ())
        if terms.keys() != {()} or not is_plain or not geometry.items or not geometry.is_uniform:
            raise Unproved("its grid-stride loop is empty, or not over a plain 1-D range")
        return Geometry((max(terms[()], 0),))
    if not routine.sees_groups:
        return geometry._replace(local_size=None)
    if geometry.local_size is None or not geometry.is_uniform:
        raise Unproved(
            "it depends on its work-group size. Give it a local_size that divides evenly"
        )
    return geometry


def _place(
    routine: Routine, geometry: Geometry, arguments: tuple[Any, ...], values: Mapping[str, int]
) -> Iterator[tuple[effects.Touch, Footprint]]:
    for touch in routine.effects.touches:
        parameter, offset, size = touch.place
        if not isinstance(arguments[parameter], Address):
            continue
        memory, shift = arguments[parameter]
        start, stop, element, is_dense = memory.start, memory.start + memory.size, None, False
        if offset is not None and size is not None and memory.size < MAX_INDEX:
            terms = offset.given(values)
            base, stride = terms.pop((), 0), terms.pop((effects.ITEM,), 0)
            reach = stride * (geometry.global_size[0] - 1)
            if not terms and max(abs(base), abs(base + reach)) < MAX_INDEX:
                base += start + shift
                if stride >= size and len(geometry.global_size) == 1:
                    element = Element(base, stride, size)
                is_dense = abs(stride) <= size
                start = max(start, base + min(reach, 0))
                stop = min(stop, base + max(reach, 0) + size)
        yield touch, Footprint(memory, start, stop, touch.writes, element, is_dense)


def _refuse_races(routine: Routine, placed: list[tuple[effects.Touch, Footprint]]) -> None:
    """What a launch that races with itself gives depends on the driver's order of work-items."""
    for (a, first), (b, second) in combinations(placed, 2):
        if first.aliases(second) or (first.crosses(second) and _may_race(routine, a, b)):
            raise Unproved(
                "its work-items may read or overwrite what others write in the same launch. "
                "Write to a separate buffer"
            )


def _may_race(routine: Routine, a: effects.Touch, b: effects.Touch) -> bool:
    if a.place.parameter != b.place.parameter:
        return True
    is_read_elsewhere = a.writes != b.writes and a.spelling != b.spelling
    return is_read_elsewhere and bool(a.spelling and b.spelling) and not routine.is_cooperative
