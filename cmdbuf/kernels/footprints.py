"""The bytes that a launch may touch are found from its kernel's summary, sizes and scalars."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cmdbuf.ir.arguments import Argument
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.regions import Access, Element
from cmdbuf.ir.slots import Pointer
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.effects import ANY, Touch
from cmdbuf.kernels.loops import Loop
from cmdbuf.kernels.polynomials import Polynomial, Range, range_of
from cmdbuf.kernels.source import Kernel, kernel_of
from cmdbuf.kernels.tree import AstKind
from cmdbuf.opencl.devices import Device

# Below this, an index that a kernel works out in 32 bits equals the one that we work out.
MAX_INDEX = 2**31 - 2**16
_WORD = 4  # bytes; a touch of unknown size, such as an atomic's, is listed as one byte
_BRANCHES = {AstKind.CHOICE, AstKind.FOR, AstKind.LOOP, AstKind.SWITCH}


class Footprint(NamedTuple):
    """One access of a launch, with the parameter that it goes through."""

    parameter: int
    access: Access


class KernelInstance:
    """A kernel as one launch runs it. Scalars in slots and series count as unknown."""

    def __init__(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._ranges: dict[str, Range] = {}
        for index, (parameter, given) in enumerate(zip(kernel.parameters, arguments, strict=True)):
            if type(given) is bytes and (is_signed := parameter.type.is_signed) is not None:
                value = int.from_bytes(given, "little", signed=is_signed)
                self._ranges[f"argument {index}"] = value, value
        if max(geometry.offset or (0,)) + geometry.items >= MAX_INDEX:
            raise Unproved("its work-item ids pass 2**31")
        self.geometry = self._unrolled(geometry) if kernel.effects.stride else geometry
        sizes, local = ((*(each or ()), 1, 1, 1) for each in self.geometry[:2])
        offset = (*(self.geometry.offset or ()), 0, 0, 0)
        for axis in range(3):
            fixed = {"size": sizes[axis], "offset": offset[axis]}
            self._ranges[f"item {axis}"] = 0, sizes[axis] - 1
            if self.geometry.local_size and self.geometry.is_uniform:
                fixed |= {"group size": local[axis], "groups": sizes[axis] // local[axis]}
                self._ranges[f"group {axis}"] = 0, fixed["groups"] - 1
            self._ranges |= {f"{name} {axis}": (value, value) for name, value in fixed.items()}

    def work(self, uncounted: float = math.inf) -> float:
        """Count the simple operations of all work-items.

        A loop whose passes cannot be counted is taken to make `uncounted` of them.
        """
        nests = self._kernel.effects.work.items()
        each = sum(count * self._within(loops, uncounted)[1] for loops, count in nests)
        return (1 + each) * self.geometry.items

    def most_passes(self, uncounted: int) -> int:
        """Return how often the busiest load or store runs in a work-item."""
        counts = (self._within(each.loops, uncounted)[1] for each in self._kernel.effects.touches)
        return int(max(counts, default=1))

    def traffic(self, parameter: int, uncounted: float) -> float:
        """Estimate the bytes that all work-items read and write behind a parameter."""
        touches = (e for e in self._kernel.effects.touches if e.parameter in (parameter, ANY))
        each = sum(max(e.size, _WORD) * self._within(e.loops, uncounted)[1] for e in touches)
        return each * self.geometry.items

    def footprints(self, axes: Sequence[int] = (0, 1, 2)) -> Iterator[Footprint]:
        """Yield each range of bytes that the launch may read or write, with its parameter.

        Work-items are numbered along the first of the `axes`, and then the next.
        """
        for index, given in enumerate(self._arguments):
            if self._kernel.parameters[index].type.is_opaque and type(given) is Pointer:
                yield Footprint(index, Access.anywhere_in(given.slot.value, writes=False))
        for touch in self._kernel.effects.touches:
            indices: Iterable[int] = [touch.parameter]
            if touch.parameter == ANY:
                indices = (
                    index
                    for index, each in enumerate(self._kernel.parameters)
                    if each.type.target and not (touch.writes and each.type.target.is_const)
                )
            for index in indices:
                if type(pointer := self._arguments[index]) is Pointer:
                    access = self._access(touch, pointer, axes)
                    if access.start < access.stop:
                        yield Footprint(index, access)

    def stays_in_bounds(self) -> bool:
        """Say whether every access is within its buffer, whichever branches are taken."""
        for touch in self._kernel.effects.touches:
            pointer = None if touch.parameter == ANY else self._arguments[touch.parameter]
            if type(pointer) is not Pointer or touch.offset is None:
                return False
            ranges, _ = self._within(touch.loops)
            reach = range_of(touch.offset.given(ranges), ranges)
            last_offset = min(pointer.slot.value.size, MAX_INDEX) - pointer.offset - touch.size
            if reach is None or reach[0] < -pointer.offset or reach[1] > last_offset:
                return False
        return True

    def _unrolled(self, geometry: Geometry) -> Geometry:
        """Return a geometry with one work-item for each pass of the kernel's grid-stride loop."""
        assert self._kernel.effects.stride
        loop, size = self._kernel.effects.stride[0], geometry.items
        count = loop._replace(start=Polynomial.of(0), increment=Polynomial.of(1)).passes(
            self._ranges
        )
        is_plain = len(geometry.global_size) == 1 and not any(geometry.offset or ())
        if (
            count is None
            or not (is_plain and geometry.is_uniform)
            or count + max(count, size) >= MAX_INDEX
        ):
            raise Unproved("its grid-stride loop is not over a known 1-D range")
        return Geometry((size and count,))

    def _within(
        self, loops: Sequence[Loop], uncounted: float = math.inf
    ) -> tuple[dict[str, Range], float]:
        """Return the symbols' ranges inside these loops, and how often the innermost body runs."""
        ranges, total = dict(self._ranges) if loops else self._ranges, 1.0
        for loop in loops:
            if (passes := loop.passes(ranges)) is not None:
                ranges[loop.symbol] = 0, max(passes - 1, 0)
            total *= uncounted if passes is None else max(passes, 1)
        return ranges, total

    def _access(self, touch: Touch, pointer: Pointer, axes: Sequence[int]) -> Access:
        """Turn a touch into a range of bytes, which is all of the buffer if nothing is known."""
        storage = pointer.slot.value
        whole = Access.anywhere_in(storage, writes=touch.writes)
        if touch.offset is None or storage.size >= MAX_INDEX:
            return whole
        ranges, _ = self._within(touch.loops)
        terms = touch.offset.given(ranges)
        reach = range_of(terms, ranges)
        if reach is None or max(map(abs, reach)) >= MAX_INDEX:
            return whole
        base, element = storage.start + pointer.offset, None
        # Work-items are numbered row by row, so each axis must stride over all of those before it.
        strides, sizes, before = [], (*self.geometry.global_size, 1, 1), 1
        for axis in (each for each in axes if sizes[each] > 1):
            strides.append(divmod(terms.pop((f"item {axis}",), 0), before))
            before *= sizes[axis]
        least, most = range_of(terms, ranges) or reach
        strides = strides or [(most - least + touch.size, 0)]
        if len(set(strides)) == 1 and strides[0][0] > 0 == strides[0][1]:
            element = Element(base + least, strides[0][0], most - least + touch.size)
        is_dense = least == most and (
            element.stride <= touch.size if element else reach[0] == reach[1]
        )
        branches = self._kernel.kinds & _BRANCHES
        if self._kernel.effects.stride and not touch.loops:  # each of its passes is a work-item
            branches -= {AstKind.FOR}
        return whole._replace(
            start=max(whole.start, base + reach[0]),
            stop=min(whole.stop, base + reach[1] + touch.size),
            is_certain=is_dense and not branches,
            element=element,
        )


class AccessFinder:
    """A finder lists a command's accesses, for a kernel as narrowly as its source allows."""

    def __init__(self) -> None:
        self._known: dict[object, Iterable[Access]] = {}

    def __call__(self, command: Command, device: Device) -> Iterable[Access]:
        if type(command) is not Launch or command.exec_info or command.clone:
            return command.accesses()
        try:
            return self._proved(kernel_of(command.function, device), command)
        except Unproved:
            return command.accesses()

    def _proved(self, kernel: Kernel, launch: Launch) -> Iterable[Access]:
        given = zip(kernel.parameters, launch.arguments, strict=True)
        # Of the scalars, only integers can say where it reads and writes.
        addressing = (
            None if type(a) is bytes and p.type.is_signed is None else a for p, a in given
        )
        key = launch.function, launch.geometry, *addressing
        if key not in self._known:
            instance = KernelInstance(kernel, launch.geometry, launch.arguments)
            found = sorted((each.access for each in instance.footprints()), key=lambda a: a[:5])
            # Of those with the same bytes, the last writes if any does.
            self._known[key] = {a[:3]: a for a in found if instance.geometry.items}.values()
        return self._known[key]
