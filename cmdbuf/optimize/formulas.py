"""A formula computes elements from element-wise tasks. Fusion plans stages in these terms."""

from typing import Any, NamedTuple

from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Slot
from cmdbuf.optimize.stages import Stage
from cmdbuf.optimize.tasks import Task


class Place(NamedTuple):
    """The element that item v has of a buffer: `size` bytes at `offset + v * stride`."""

    buffer: Slot[Any]
    offset: int
    stride: int  # its size, or 0 if all items have the same element
    size: int

    def bytes_of(self, items: range) -> range:
        first, last = (self.offset + each * self.stride for each in (items[0], items[-1]))
        return range(first, last + self.size)


class Step(NamedTuple):
    """A call of an element-wise task for its item `scale * v + shift`, on numbered variables."""

    task: Task
    scale: int  # 1, or 0 if all items need the same result
    shift: int
    operands: dict[int, int]  # by parameter
    result: int


class Formula(NamedTuple):
    """The steps that compute some elements of item v, from those that it loads."""

    items: range
    loads: dict[Place, int]
    steps: list[Step]
    results: dict[Place, int]

    @property
    def gathers(self) -> list[tuple[Slot[Any], Access]]:
        """The loads that its steps make for themselves, with their buffers."""
        tasks = (step.task for step in self.steps if step.scale)
        return [(task.arguments[at].slot, each) for task in tasks for at, each in task.gathers]

    @property
    def loaded_bytes(self) -> int:
        """The bytes that each item brings from memory. Neighbours share what they load."""
        strides = {slot.value.handle: e.element.stride for slot, e in self.gathers if e.element}
        strides |= {each.buffer.value.handle: each.stride for each in self.loads if each.stride}
        return sum(strides.values())

    @property
    def work(self) -> int:
        """The operations of each item."""
        return sum(step.scale * step.task.routine.arithmetic for step in self.steps)


class Loop(NamedTuple):
    """A stage that stores the results of a formula."""

    formula: Formula
    stage: Stage


class Epilogue(NamedTuple):
    """A formula that a task evaluates for each element that it would have stored."""

    parameter: int
    formula: Formula
    stored: Place  # among the formula's loads


class Call(NamedTuple):
    """A stage that runs one task, and computes what some of its parameters point to."""

    task: Task
    computed: dict[int, Formula]  # by parameter
    stage: Stage
    epilogue: Epilogue | None = None
