"""Define the command that launches a kernel."""

from collections.abc import Callable, Iterable
from enum import IntEnum, IntFlag
from functools import lru_cache
from typing import Any, NamedTuple, Self

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import Argument, Local, Missing, SeriesValues, check_argument
from cmdbuf.ir.command import Command, Substitution
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.memory import Memory

_REMEMBERED_CHECKS = 256


def launch_bytes(argument_count: int) -> int:
    """Return how many bytes of a buffer's `max_bytes` a launch takes."""
    return 128 + 32 * argument_count


class Field(IntFlag):
    """List the parts of a launch that update() may change."""

    GLOBAL_OFFSET = 1
    GLOBAL_SIZE = 2
    LOCAL_SIZE = 4
    ARGUMENTS = 8
    EXEC_INFO = 16
    ALL = 31


class ExecInfo(IntEnum):
    """List what clSetKernelExecInfo can set."""

    SVM_PTRS = 0x11B6
    SVM_FINE_GRAIN_SYSTEM = 0x11B7


class ExecValue(NamedTuple):
    """Describe one call of clSetKernelExecInfo: with these bytes, or these slots' addresses."""

    name: int
    data: bytes = b""
    slots: tuple[Slot[Any], ...] = ()


@attrs.frozen
class Mutability:
    """Hold what a launch in a mutable buffer remembers for update() and for queries."""

    kernel: cl.Kernel | None = None
    fields: Field = Field.ALL
    max_groups: int | None = None  # the promise of no additional work-groups
    declared: tuple[bytes | None, ...] = ()  # struct codes from set_scalar_arg_dtypes


@lru_cache(maxsize=256)
def unrestricted(declared: tuple[bytes | None, ...] = ()) -> Mutability:
    """Return the Mutability, shared between launches, that lets every field be updated."""
    return Mutability(declared=declared)


@attrs.frozen(eq=False, weakref_slot=False)
class Launch(Command):
    """Launch a kernel."""

    function: Function
    geometry: Geometry
    arguments: tuple[Argument, ...]
    exec_info: tuple[ExecValue, ...] = ()
    clone: PrivateKernel | None = None  # carries the arguments that are Missing.CLONED
    mutability: Mutability = attrs.Factory(unrestricted)

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def sizes(self) -> str:
        return str(self.geometry)

    @property
    def cost(self) -> int:
        return launch_bytes(len(self.arguments))

    @property
    def is_complete(self) -> bool:
        """Return whether no argument is UNSET."""
        is_any_missing = Missing in map(type, self.arguments)
        return not is_any_missing or not any(each is Missing.UNSET for each in self.arguments)

    def check(self, device: Device) -> None:
        # Most launches differ from an earlier one only in what the checks do not look at.
        shape = [
            len(a) if type(a) is bytes else (a.slot.value.traits,) if type(a) is Pointer else None
            for a in self.arguments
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
            check_argument(function, index, argument, device)
            if type(argument) is Local:
                local_bytes += argument.size
        self.geometry.check(limits, function.name)
        if local_bytes > device.local_memory:
            raise Error(
                Code.OUT_OF_RESOURCES,
                f"{function.name} needs {local_bytes} bytes of local memory, "
                f"but {device.name} has {device.local_memory}",
            )
        for value in self.exec_info:
            device.require(device.svm_capabilities, "exec_info")
            if value.name == ExecInfo.SVM_FINE_GRAIN_SYSTEM and any(value.data):
                has_it = device.svm_capabilities & optional.SVM_FINE_GRAIN_SYSTEM
                device.require(has_it, "fine-grained system SVM (exec_info)")
            if not value.slots:
                function.check_exec_info(value.name, value.data)

    def accesses(self) -> Iterable[Access]:
        """Yield the accesses that the parameters' qualifiers allow.

        kernels/footprints.py finds narrower ones, by reading the source.
        """
        parameters = self.function.described_parameters or self.function.parameters
        for parameter, argument in zip(parameters, self.arguments, strict=True):
            if type(argument) is Pointer:
                storage = argument.slot.value
                flags = storage.flags if type(storage) is Memory else 0
                only_reads = parameter.is_read_only or flags & cl.mem_flags.READ_ONLY
                only_writes = parameter.is_write_only or flags & cl.mem_flags.WRITE_ONLY
                access = Access.anywhere_in(storage, writes=not only_reads)
                yield access._replace(is_certain=bool(only_writes))
        for value in self.exec_info:
            yield from (Access.anywhere_in(slot.value, writes=True) for slot in value.slots)

    def slots(self) -> list[Slot[Any]]:
        parts = [each.slot if type(each) is Pointer else each for each in self.arguments]
        parts += (slot for value in self.exec_info for slot in value.slots)
        return [each for each in parts if type(each) is Slot]

    def with_slots(self, substitute: Substitution) -> Self:
        def changed(argument: Argument) -> Any:
            if type(argument) is Pointer:
                return Pointer(substitute(argument.slot), argument.offset)
            return substitute(argument) if type(argument) is Slot else argument

        info = (each._replace(slots=tuple(map(substitute, each.slots))) for each in self.exec_info)
        arguments = tuple(map(changed, self.arguments))
        return attrs.evolve(self, arguments=arguments, exec_info=tuple(info))

    def series(self) -> list[SeriesValues]:
        return [argument for argument in self.arguments if type(argument) is SeriesValues]

    def with_series(self, change: Callable[[SeriesValues], SeriesValues]) -> Self:
        arguments = (change(e) if type(e) is SeriesValues else e for e in self.arguments)
        return attrs.evolve(self, arguments=tuple(arguments))
