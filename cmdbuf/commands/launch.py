"""The kernel launch."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum, IntFlag
from functools import lru_cache
from typing import Any, Self

import attrs
import pyopencl as cl

from cmdbuf import arguments, capacity
from cmdbuf.arguments import Argument, Counter, Local, Missing, SeriesValues, SharedPointer
from cmdbuf.commands.base import NOTHING, Command, Opcode, row
from cmdbuf.commands.geometry import Geometry
from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.memory import Access, Memory, Operand, SharedMemory, Use
from cmdbuf.validation import listed

_REMEMBERED_CHECKS = 256


class Field(IntFlag):
    """The parts of a launch that update() may change."""

    GLOBAL_OFFSET = 1
    GLOBAL_SIZE = 2
    LOCAL_SIZE = 4
    ARGUMENTS = 8
    EXEC_INFO = 16
    ALL = 31


class ExecInfo(IntEnum):
    """The settings of clSetKernelExecInfo."""

    SVM_PTRS = 0x11B6
    SVM_FINE_GRAIN_SYSTEM = 0x11B7


@attrs.frozen
class ExecSetting:
    name: int
    value: bytes
    pointers: tuple[SharedPointer, ...] = ()

    @classmethod
    def of_pointers(cls, pointers: tuple[SharedPointer, ...]) -> Self:
        return cls(ExecInfo.SVM_PTRS, row(*(pointer.address for pointer in pointers)), pointers)


def exec_settings(exec_info: Any, device: Device) -> tuple[ExecSetting, ...]:
    if not isinstance(exec_info, Mapping):
        raise Error(Code.INVALID_VALUE, f"exec_info must be a dict, not {exec_info!r}")
    settings = []
    for name, value in exec_info.items():
        if isinstance(name, int) and 0 <= name < 2**32 and isinstance(value, bytes):
            settings.append(ExecSetting(name, value))
        elif name == ExecInfo.SVM_PTRS:
            pointers = listed(value, "SVM_PTRS", Code.INVALID_VALUE)
            if not pointers or not all(isinstance(each, optional.SVMPointer) for each in pointers):
                raise Error(Code.INVALID_VALUE, f"SVM_PTRS takes SVM pointers, not {value!r}")
            held = tuple(SharedPointer(SharedMemory.hold(each, device)) for each in pointers)
            settings.append(ExecSetting.of_pointers(held))
        elif name == ExecInfo.SVM_FINE_GRAIN_SYSTEM:
            settings.append(ExecSetting(name, struct.pack("I", bool(value))))
        else:
            raise Error(Code.INVALID_VALUE, f"{name!r} is not a member of cmdbuf.ExecInfo")
    return tuple(settings)


@attrs.frozen
class Mutability:
    """What a launch in a mutable buffer remembers for update() and for queries."""

    kernel: cl.Kernel | None = None
    fields: Field = Field.ALL
    max_groups: int | None = None  # the promise of no additional work-groups
    declared: tuple[bytes | None, ...] = ()  # struct codes from set_scalar_arg_dtypes


@lru_cache(maxsize=256)
def unrestricted(declared: tuple[bytes | None, ...] = ()) -> Mutability:
    return Mutability(declared=declared)


@attrs.frozen(eq=False, weakref_slot=False)
class Launch(Command):
    function: Function
    geometry: Geometry
    arguments: tuple[Argument, ...]
    exec_info: tuple[ExecSetting, ...] = ()
    clone: PrivateKernel | None = None  # carries the arguments that are Missing.CLONED
    mutability: Mutability = attrs.Factory(unrestricted)

    def check(self, device: Device) -> None:
        # Most launches differ from an earlier one only in what the checks do not look at.
        shape = [
            len(each) if type(each) is bytes else each.traits if type(each) is Memory else None
            for each in self.arguments
        ]
        key = (device.context_handle, device.handle, self.geometry, *shape)
        passed = self.function.passed_checks
        if key not in passed or self.exec_info:
            self._check(device)
            if None not in shape and len(passed) < _REMEMBERED_CHECKS:
                passed.add(key)

    def _check(self, device: Device) -> None:
        function = self.function
        limits = function.limits(device)
        local_bytes = 0 if device.quirks.understates_local_memory else limits.local_bytes
        for index, argument in enumerate(self.arguments):
            arguments.check(function, index, argument, device)
            if type(argument) is Local:
                local_bytes += argument.size
        self.geometry.check(limits, function.name)
        if local_bytes > device.local_memory:
            raise Error(
                Code.OUT_OF_RESOURCES,
                f"{function.name} needs {local_bytes} bytes of local memory, "
                f"but {device.name} has {device.local_memory}",
            )
        for setting in self.exec_info:
            device.require(device.svm_capabilities, "kernel execution info")
            if setting.name == ExecInfo.SVM_FINE_GRAIN_SYSTEM and any(setting.value):
                system = optional.SVM_FINE_GRAIN_SYSTEM
                device.require(device.svm_capabilities & system, "fine-grained system SVM")

    def encode(self, kernel_slot: int = 0) -> bytes:
        if not self.geometry.items:
            return NOTHING
        settings = [
            _encode_argument(index, argument)
            for index, argument in enumerate(self.arguments)
            if type(argument) is not Missing
        ]
        for setting in self.exec_info:
            size = len(setting.value)
            settings.append(row(_Setting.EXEC_INFO, setting.name, size, size, data=setting.value))
        return b"".join([_encode_header(kernel_slot, self.geometry, len(settings)), *settings])

    def accesses(self) -> Iterable[Access]:
        parameters = self.function.described_parameters or self.function.parameters
        for parameter, argument in zip(parameters, self.arguments, strict=True):
            operand = argument.memory if isinstance(argument, SharedPointer) else argument
            if isinstance(operand, Operand):
                flags = operand.flags if isinstance(operand, Memory) else 0
                use = Use.MAY_WRITE
                if parameter.is_read_only or flags & cl.mem_flags.READ_ONLY:
                    use = Use.READ
                elif parameter.is_write_only or flags & cl.mem_flags.WRITE_ONLY:
                    use = Use.WRITE
                yield operand.access(0, operand.size, use)
        for setting in self.exec_info:
            for pointer in setting.pointers:
                yield pointer.memory.access(0, pointer.memory.size, Use.MAY_WRITE)

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def sizes(self) -> str:
        return str(self.geometry)

    @property
    def cost(self) -> int:
        return capacity.kernel_bytes(len(self.arguments))

    @property
    def is_complete(self) -> bool:
        return not any(argument is Missing.UNSET for argument in self.arguments)

    def operands(self) -> Iterable[Operand]:
        held = (each.memory if type(each) is SharedPointer else each for each in self.arguments)
        return [each for each in held if isinstance(each, Operand)]

    def series(self) -> Iterator[SeriesValues]:
        return (argument for argument in self.arguments if type(argument) is SeriesValues)

    def rebound(self, swap: Callable[[Any], Any]) -> Self:
        def swapped(argument: Any) -> Any:
            if isinstance(argument, SharedPointer):
                return attrs.evolve(argument, memory=swap(argument.memory))
            return swap(argument)

        if self.clone is not None:
            raise Error(
                Code.INVALID_OPERATION,
                f"rebind() cannot see the arguments of {self.name}, which were set before it was "
                "recorded. Call cmdbuf.track_arguments() before setting them",
            )
        changed = tuple(map(swapped, self.arguments))
        exec_info = tuple(
            ExecSetting.of_pointers(tuple(map(swapped, each.pointers))) if each.pointers else each
            for each in self.exec_info
        )
        if changed == self.arguments and exec_info == self.exec_info:
            return self
        return attrs.evolve(self, arguments=changed, exec_info=exec_info)


class _Setting(IntEnum):
    """The cases of `apply` in replay/_loop.c. A row holds kind, index, size, data length, data."""

    VALUE = 0
    LOCAL = 1
    SVM = 2
    EXEC_INFO = 3
    SERIES = 4
    EXECUTION = 5
    BATCH = 6


_HANDLE = struct.Struct("5N")
_HANDLE_BYTES = struct.calcsize("P")


@lru_cache(maxsize=256)
def _encode_header(kernel_slot: int, geometry: Geometry, setting_count: int) -> bytes:
    sizes = (geometry.global_size, geometry.local_size or (), geometry.offset or ())
    return row(
        *(Opcode.LAUNCH, kernel_slot, setting_count, len(geometry.global_size)),
        *(number for each in sizes for number in (*each, 0, 0, 0)[:3]),
    )


def _encode_argument(index: int, argument: Argument) -> bytes:
    def pointer(kind: _Setting, address: int) -> bytes:
        return _HANDLE.pack(kind, index, _HANDLE_BYTES, _HANDLE_BYTES, address)

    match argument:
        case Memory():
            return pointer(_Setting.VALUE, argument.handle)
        case bytes():
            return row(_Setting.VALUE, index, len(argument), len(argument), data=argument)
        case cl.Sampler() | cl.CommandQueue():
            return pointer(_Setting.VALUE, argument.int_ptr)
        case SharedPointer():
            return pointer(_Setting.SVM, argument.address)
        case Local(size):
            return row(_Setting.LOCAL, index, size, 0)
        case SeriesValues(values, origin):
            place = row(values.ctypes.data, origin)
            return row(_Setting.SERIES, index, values.itemsize, len(place), data=place)
        case Counter():
            return row(_Setting[argument.name], index, 8, 0)
    return pointer(_Setting.VALUE, 0)
