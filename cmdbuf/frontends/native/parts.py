"""The parts of a convoy, and the one segment that they make."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import attrs

from cmdbuf.frontends.jit.segment import Segment, recorder_for
from cmdbuf.ir.graph import Node
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue


@attrs.define(eq=False)
class Part:
    """Commands whose slots are given anew each time: first those of memory, then the scalars."""

    nodes: list[Node]
    memory: list[Slot[Any]]
    scalars: list[Slot[Any]]
    temporaries: dict[Slot[Any], Memory] = attrs.Factory(dict)
    number: int = attrs.Factory(itertools.count().__next__)  # by which the shim knows it

    @staticmethod
    def of(segment: Segment) -> "Part":
        """Before any replay, which gives its temporaries memory."""
        scalars = [slot for slot in segment.slots if type(slot.value) is bytes]
        memory = segment.slots[: len(segment.slots) - len(scalars)]
        temporaries = {slot: slot.value for slot in segment.temporaries}
        return Part(list(segment.recorder.graph.nodes), memory, scalars, temporaries)


def joined(parts: Iterable[tuple[Part, list[int]]], queue: Queue) -> Segment:
    """Each part comes with a number for the memory in each of its slots."""
    recorder = recorder_for(queue)
    memory: dict[int, Slot[Any]] = {}
    scalars: list[Slot[Any]] = []
    temporaries: list[Slot[Any]] = []

    def slot_for(about: Memory) -> Slot[Any]:
        about = copy.copy(about)  # with a handle that no real memory has, as in jit/device.py
        about.handle = about.root = about.space = 2 * (len(memory) + len(temporaries)) + 1
        return Slot(about)

    for part, numbers in parts:
        own = {slot: Slot(slot.value) for slot in part.scalars}
        scalars += own.values()
        for slot, number in zip(part.memory, numbers, strict=True):
            own[slot] = memory[number] = memory.get(number) or slot_for(slot.value)
        for slot, about in part.temporaries.items():
            temporaries.append(own.setdefault(slot, slot_for(about)))
        for node in part.nodes:
            recorder.store([Node(node.command.with_slots(own.__getitem__), line=node.line)])
    return Segment(recorder, [*memory.values(), *scalars], temporaries, optimize=None, is_hot=True)
