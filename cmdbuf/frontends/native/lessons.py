"""Listening to one native call, for the commands that a convoy could take in the next."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.frontends.layer import native
from cmdbuf.frontends.layer.arguments import settings_of
from cmdbuf.ir.arguments import Local
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.opencl.functions import Function, function_of
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.parameters import HANDLE_BYTES, Kind
from cmdbuf.opencl.queues import Queue, queue_of

_LAUNCH, _COPY, _FILL = range(3)  # as in convoy.c
_MOST_COMMANDS = 256

Operand = bytes | Local | Memory


class Heard(NamedTuple):
    call: tuple[int, ...]  # all but its operands, as convoy.c compares it
    name: str
    operands: list[Operand]
    command: Callable[..., Command]  # of the operands, with slots for memory


class Lesson:
    """It ends at the first call that would make a convoy depart."""

    def __init__(self) -> None:
        self.heard: list[Heard] = []
        self.queue: Queue | None = None
        self._is_open = True

    def hear(self, name: str, _is_work: int, _result: int, *words: int) -> None:
        if self._is_open and not name.startswith(("Create", "Release")):
            self._is_open = False  # also to our own calls meanwhile
            if name in _READERS and not any(words[-3:]):
                with suppress(cl.Error):
                    self._add(_READERS[name], words[0], words[1:-3])

    def give_up(self) -> None:
        self.heard, self._is_open = [], False

    def _add(self, read: Callable[..., Heard], handle: int, operands: tuple[int, ...]) -> None:
        queue = self.queue or queue_of(native.adopt(cl.CommandQueue, handle, Code.INVALID_VALUE))
        _require(queue.handle == handle and queue.in_order and not queue.profiles)
        heard = read(queue, *operands)
        given = (Slot(each) if isinstance(each, Memory) else each for each in heard.operands)
        heard.command(*given).check(queue.device)
        self.heard.append(heard)
        self.queue, self._is_open = queue, len(self.heard) < _MOST_COMMANDS


def _require(condition: object) -> None:
    if not condition:
        raise Error(Code.INVALID_OPERATION, "no convoy can take this command")


def _memory(handle: int) -> Memory:
    memory = Memory(native.memory(handle))
    _require(memory.is_buffer and memory.space == handle)
    return memory


def _launch(queue: Queue, handle: int, dimensions: int, *addresses: int) -> Heard:
    offset, size, local = (native.sizes(each, dimensions) if each else None for each in addresses)
    function = function_of(native.adopt(cl.Kernel, handle, Code.INVALID_KERNEL), queue.device)
    arguments, exec_info = settings_of(handle, function, _memory)
    _require(size and all(size) and function.program and not exec_info)
    operands = [Local(each.size) if type(each) is cl.LocalMemory else each for each in arguments]
    for each, parameter in zip(operands, function.parameters, strict=True):
        _require(isinstance(each, Operand))
        _require(parameter.kind is not Kind.OPAQUE or len(each) != HANDLE_BYTES)
    geometry = Geometry.of(size, local, offset).completed(function.limits(queue.device))
    program = function.program.int_ptr  # type: ignore[union-attr]
    native.mark(program, native.Note.BORROWED, b"")
    rows = [(*(each or [-1] * dimensions), 0, 0)[:3] for each in (offset, size, local)]
    call = _LAUNCH, program, dimensions, *rows[0], *rows[1], *rows[2]
    return Heard(call, function.name, operands, partial(_launch_of, function, geometry))


def _launch_of(function: Function, geometry: Geometry, *given: Any) -> Command:
    pointers = (Pointer(e) if type(e) is Slot and type(e.value) is Memory else e for e in given)
    return Launch(function, geometry, tuple(pointers))


def _copy(queue: Queue, src: int, dst: int, src_at: int, dst_at: int, size: int) -> Heard:
    _require(src != dst)

    def command(source: Slot[Any], dest: Slot[Any]) -> Command:
        return Copy(dest, source, size, src_at, dst_at)

    return Heard((_COPY, src_at, dst_at, size), "", [_memory(src), _memory(dst)], command)


def _fill(queue: Queue, memory: int, pattern: int, length: int, offset: int, size: int) -> Heard:
    operands: list[Operand] = [_memory(memory), native.data(pattern, length)]
    return Heard((_FILL, offset, size), "", operands, partial(Fill, offset=offset, size=size))


_READERS: dict[str, Callable[..., Heard]] = {
    "NDRangeKernel": _launch,
    "CopyBuffer": _copy,
    "FillBuffer": _fill,
}
