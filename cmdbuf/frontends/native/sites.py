"""A place where a jitted function calls a C library, and what the library enqueues there.

Each replay makes the call, since no guard can read a library's state. Its commands are guarded
instead, as they come: those that are as they were join a convoy, and any other goes to the driver.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_size_t
from functools import partial
from itertools import starmap
from typing import Any

from cmdbuf.frontends.jit.explain import launches, listed
from cmdbuf.frontends.jit.segment import COMMANDS_WORTH_A_MERGE, Segment
from cmdbuf.frontends.layer.native import packed, shim
from cmdbuf.frontends.native import convoy, listener
from cmdbuf.frontends.native.convoy import Expectation
from cmdbuf.frontends.native.lessons import Heard, Lesson
from cmdbuf.frontends.native.parts import Part
from cmdbuf.ir.arguments import Local
from cmdbuf.ir.graph import Node
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay import flight

_CALLS_WORTH_A_MERGE = COMMANDS_WORTH_A_MERGE // 10
_LESSONS = 8  # calls that are listened to, and then misses in a row, before a site gives up
_CONSTANT, _SCALAR, _LOCAL, _MEMORY = range(4)  # these are as in convoy.c


class _Operand(ctypes.Structure):
    _fields_ = (*((name, c_size_t) for name in ("role", "size", "flags")), ("constant", c_char_p))


class _Command(ctypes.Structure):
    _fields_ = (
        *(("part", c_size_t), ("call", c_size_t * 12), ("name", c_char_p)),
        *(("count", c_size_t), ("operands", ctypes.POINTER(_Operand))),
    )


class Site:
    def __init__(self, optimize: bool | None, line: SourceLine | None, live: set["Site"]) -> None:
        """It is among the `live` until it gives up. Meanwhile its function puts signals off."""
        self._line, self._live = line, live
        self._calls_to_wait = 0 if optimize else _CALLS_WORTH_A_MERGE
        self._expectation: Expectation | None = None
        self._lesson = Lesson()  # the latest
        self._heard: list[Heard] = []
        self._changing: set[tuple[int, int]] = set()  # scalars, by command and operand
        self._lessons = self._misses = 0
        self._is_learning, self._heard_any = True, False
        _sites.add(self)
        live.add(self)

    depart = staticmethod(convoy.depart)

    def __call__(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if expectation := self._expected():
            result, has_missed = convoy.call_within(expectation, function, args, keywords)
            self._misses = self._misses + 1 if has_missed else 0
            self._is_learning |= has_missed and self._lessons < _LESSONS
            return result
        convoy.depart()
        self._calls_to_wait -= 1
        if not self._is_learning:
            self._live.discard(self)
        elif self._calls_to_wait < 0:
            return self._learn(partial(function, *args, **keywords))
        return function(*args, **keywords)

    def submitter(self, segment: Segment, *, precedes: bool) -> Callable[..., Any]:
        """For a segment that precedes this call, or else follows it."""
        return convoy.submitter(segment, self._expected if precedes else lambda: None)

    def explained(self) -> Iterator[str]:
        known, left = self._expectation, "Leaves its commands to the library, since"
        nodes = [node for part in known.parts.values() for node in part.nodes] if known else []
        if self._misses >= _LESSONS or (self._heard_any and not known and not self._is_learning):
            yield f"{left} they or their programs keep changing"
        elif known and not known.pays:
            yield f"{left} none of them merged: {listed(nodes)}"
        elif known:
            yield f"Records its {len(nodes)} command(s): {listed(nodes)}"
            if known.latest:
                yield from launches(known.latest, "With those around it, they are")

    def forget(self) -> None:
        self._lesson.give_up()
        if self._expectation:
            self._expectation.give_up()
        self._expectation, self._heard = None, []
        self._is_learning = self in self._live and self._lessons < _LESSONS

    def _expected(self) -> Expectation | None:
        known = self._expectation
        if known is None or self._is_learning or not known.pays or self._misses >= _LESSONS:
            return None
        return None if listener.vendors_enqueue.value or sys.is_finalizing() else known

    def _learn(self, call: Callable[[], Any]) -> Any:
        lesson = self._lesson = Lesson()
        try:
            shim.cmdbuf_listen(id(hear := lesson.hear))
            return call()
        finally:
            shim.cmdbuf_listen(None)
            del hear
            self._lessons += 1
            self._is_learning = not lesson.heard and self._lessons < _LESSONS
            if lesson.queue and lesson.heard:
                self._changing.update(_differences(self._heard, lesson.heard))
                self._heard, self._heard_any, self._misses = lesson.heard, True, 0
                self._expectation = self._expectation_on(lesson.queue)

    def _expectation_on(self, queue: Queue) -> Expectation:
        parts, commands = zip(*starmap(self._prepared, enumerate(self._heard)), strict=True)
        by_number = {part.number: part for part in parts}
        return Expectation(queue, packed(_Command, commands), by_number)

    def _prepared(self, number: int, heard: Heard) -> tuple[Part, _Command]:
        part, given, wanted = Part([], [], []), list[Any](heard.operands), []
        for index, each in enumerate(heard.operands):
            if isinstance(each, Memory):
                given[index] = Slot(each)
                part.memory.append(given[index])
                wanted.append(_Operand(_MEMORY, each.size, each.flags))
            elif isinstance(each, Local):
                wanted.append(_Operand(_LOCAL, each.size))
            elif (number, index) in self._changing:
                given[index] = Slot(each)
                part.scalars.append(given[index])
                wanted.append(_Operand(_SCALAR, len(each)))
            else:
                wanted.append(_Operand(_CONSTANT, len(each), 0, each))
        part.nodes.append(Node(heard.command(*given), line=self._line))
        operands = len(wanted), packed(_Operand, wanted)
        return part, _Command(part.number, heard.call, heard.name.encode(), *operands)


_sites = weakref.WeakSet[Site]()


def _give_back() -> None:
    """All libraries' kernels, since one is about to build a program again."""
    convoy.depart()
    for site in list(_sites):
        site.forget()
    flight.sweep()


convoy.on_rebuilding(_give_back)


def _differences(before: list[Heard], now: list[Heard]) -> Iterator[tuple[int, int]]:
    for number, (old, new) in enumerate(zip(before, now, strict=False)):
        for index, (a, b) in enumerate(zip(old.operands, new.operands, strict=False)):
            if old[:2] == new[:2] and type(a) is bytes and a != b:
                yield number, index
