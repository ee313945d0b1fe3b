"""Commands are encoded here as rows of machine words, laid out as the structs of _loop.c."""

import struct
from enum import IntEnum
from functools import cache, lru_cache
from itertools import chain
from typing import Any

import pyopencl as cl

from cmdbuf.ir.arguments import Argument, Counter, Local, Missing, SeriesOffsets, SeriesValues
from cmdbuf.ir.command import Blocking, Command, Repeat
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.scalars import Evaluate, Operation, ReadScalar
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl import driver
from cmdbuf.opencl.memory import Memory

_WORD = struct.calcsize("N")
_NO_SLOT, _IN_THIS_ROW, _IF_DOWNLOADS_BLOCK = (
    0,
    1,
    2,
)  # in the place of a slot's address
_LOAD, _STORE = len(Operation), len(Operation) + 1
_address_of = cache(driver.address_of)


class _Row(IntEnum):
    NOTHING = 0
    LAUNCH = 1
    CALL = 2
    REPEAT = 3
    READ_SCALAR = 4
    EVALUATE = 5


class _Setter(IntEnum):
    VALUE = 0
    SLOT = 1
    LOCAL = 2
    SVM = 3
    EXEC_INFO = 4
    SERIES = 5
    EXECUTION = 6
    BATCH = 7


def words(*numbers: int) -> bytes:
    """Pack numbers as machine words."""
    return struct.pack(f"{len(numbers)}N", *numbers)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _WORD)


_NOTHING = words(_Row.NOTHING)


def command_row(command: Command) -> bytes:
    """Encode a command that is not a launch."""
    if isinstance(command, Repeat):
        return words(_Row.REPEAT, *_operand(command.count), command.batch)
    if isinstance(command, ReadScalar):
        place = *_operand(command.source), command.offset
        kind = ord(command.dtype.kind), command.dtype.itemsize
        return words(_Row.READ_SCALAR, *place, *kind, command.register, command.column)
    if isinstance(command, Evaluate):
        return _evaluate_row(command)
    if not (call := command.call()):
        return _NOTHING
    function, *given = call
    series = [words(at, *entry) for at, each in enumerate(given) if (entry := _series_entry(each))]
    head, data = [_Row.CALL, _address_of(function), len(given), len(series)], b"".join(series)
    data_start = _WORD * (len(head) + 2 * len(given))
    for each in given:
        if type(each) in (bytes, tuple):
            head += _IN_THIS_ROW, data_start + len(data)
            data += words(*each) if isinstance(each, tuple) else _padded(each)  # type: ignore[arg-type]
        else:
            head += _operand(each)
    return words(*head) + data


def _series_entry(operand: Any) -> tuple[int, ...]:
    """Return the rest of a `struct series` if an operand has a Series, or else ()."""
    series = operand.offset if type(operand) is Pointer else operand
    if not isinstance(series, SeriesValues):
        return ()
    values = series.values
    return values.ctypes.data, series.origin, values.itemsize, type(series) is SeriesOffsets


def _evaluate_row(command: Evaluate) -> bytes:
    instructions = [
        *((_LOAD, register, slot.address, 0) for register, slot in command.inputs),
        *command.instructions,
        *(
            (_STORE, slot.address, register, dtype.itemsize + 16 * (dtype.kind == "f"))
            for register, dtype, slot in command.outputs
        ),
    ]
    return words(_Row.EVALUATE, command.exit, len(instructions), *chain(*instructions))


def _operand(given: Any) -> tuple[int, int]:
    """Return an operand as the address of a slot to read, and a number to add to its value."""
    match given:
        case Pointer(slot, offset):
            return slot.address, _operand(offset)[1]
        case SeriesOffsets(start=start):
            return _NO_SLOT, start
        case SeriesValues():
            return _NO_SLOT, 0
        case Slot(value=bytes()):
            return _NO_SLOT, given.address
        case Slot():
            return given.address, 0
        case Blocking():
            return _IF_DOWNLOADS_BLOCK, 0
    return _NO_SLOT, given


def launch_row(launch: Launch, kernel_number: int) -> bytes:
    """Encode a launch: its sizes, and then a setter for each argument."""
    if not launch.geometry.items:
        return _NOTHING
    setters = [
        _argument_setter(index, argument)
        for index, argument in enumerate(launch.arguments)
        if type(argument) is not Missing
    ]
    for name, data, slots in launch.exec_info:
        data = data or words(*(slot.value.handle for slot in slots))
        setters.append(_setter(_Setter.EXEC_INFO, name, len(data), data))
    return b"".join([_launch_head(kernel_number, launch.geometry, len(setters)), *setters])


@lru_cache(maxsize=256)
def _launch_head(kernel_number: int, geometry: Geometry, setter_count: int) -> bytes:
    sizes = (geometry.global_size, geometry.local_size or (), geometry.offset or ())
    return words(
        *(_Row.LAUNCH, kernel_number, setter_count, len(geometry.global_size)),
        *(number for each in sizes for number in (*each, 0, 0, 0)[:3]),
    )


def _setter(kind: _Setter, index: int, size: int, data: bytes = b"") -> bytes:
    return struct.pack("4I", kind, index, size, len(data)) + _padded(data)


def _argument_setter(index: int, argument: Argument) -> bytes:
    match argument:
        case Pointer(slot) if type(slot.value) is Memory:
            return struct.pack("4IN", _Setter.SLOT, index, _WORD, _WORD, slot.address)
        case bytes():
            return _setter(_Setter.VALUE, index, len(argument), argument)
        case Pointer():
            return _setter(_Setter.SVM, index, _WORD, words(*_operand(argument)))
        case Slot():
            return _setter(_Setter.SLOT, index, len(argument.value), words(argument.address))
        case cl.Sampler() | cl.CommandQueue():
            return _setter(_Setter.VALUE, index, _WORD, words(argument.int_ptr))
        case Local(size):
            return _setter(_Setter.LOCAL, index, size)
        case SeriesValues(values, origin):
            return _setter(
                _Setter.SERIES, index, values.itemsize, words(values.ctypes.data, origin)
            )
        case Counter():
            return _setter(_Setter[argument.name], index, 8)
    return _setter(_Setter.VALUE, index, _WORD, words(0))
