"""Record the commands of an archive, each checked as a record call's is."""

from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.archive import format, records
from cmdbuf.archive.allocation import LoadedMemory
from cmdbuf.archive.container import ArchiveReader, require_within
from cmdbuf.archive.layouts import dtype_named
from cmdbuf.archive.records import damage, item, parse
from cmdbuf.errors import Code, Error, named
from cmdbuf.ir.arguments import Argument, Local, Missing, SeriesValues
from cmdbuf.ir.command import Barrier, Command, EndRepeat, Repeat
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import ExecInfo, ExecValue, Field, Launch, Mutability
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl import optional, programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.memory import HostMemory, SharedMemory
from cmdbuf.record.calls import updatable_fields
from cmdbuf.record.enqueues import launch_geometry
from cmdbuf.record.operands import Window
from cmdbuf.record.recorder import Recorder
from cmdbuf.record.transfers import OPERANDS, TransferMaker
from cmdbuf.validation import shown

_VENDORS_OPTIONS = {"-cl-nv-": "NVIDIA", "-cl-intel-": "Intel"}  # which the others reject
_NODE_KEYS = attrs.fields_dict(format.Node).keys()


def check_sizes(archive: ArchiveReader) -> None:
    """Raise if a file's commands, programs or Series are past the format's limits."""
    manifest = archive.manifest
    if not manifest.queues:
        raise damage("it has no queue")
    require_within(archive.size_of(format.COMMANDS), format.MAX_COMMAND_BYTES, "bytes of commands")
    sources = (archive.size_of(format.PROGRAM.format(at)) for at in range(len(manifest.programs)))
    require_within(sum(sources), format.MAX_SOURCE_BYTES, "bytes of source")
    sizes = [each.count * dtype_named(each.dtype).itemsize for each in manifest.series]
    require_within(sum(sizes), format.MAX_SERIES_BYTES, "bytes of Series")
    for number, size in enumerate(sizes):
        archive.require_size(format.SERIES.format(number), size)


class Reader:
    """Record one archive's commands. A program is built when a command first needs it."""

    def __init__(self, archive: ArchiveReader, recorder: Recorder, memory: LoadedMemory) -> None:
        self._archive, self._manifest, self._recorder = archive, archive.manifest, recorder
        self._device = recorder.queues[0].device
        self._slots = [self._slot(memory, at) for at in range(len(self._manifest.memory))]
        self._series = [self._read_series(at) for at in range(len(self._manifest.series))]
        self._programs: dict[int, cl.Program] = {}
        self._kernels: dict[int, cl.Kernel] = {}
        self._shared: dict[Any, Any] = {}  # what many commands have alike, so that it is made once
        self._latest_on: dict[int, int] = {}  # by the file's queue, the index of its last command
        self._open_repeats: list[int] = []  # the queue of each

    def record_all(self) -> None:
        """Record every command. An overflow is raised at once."""
        recorder, index = self._recorder, -1
        for index, line in enumerate(self._archive.lines(format.COMMANDS)):
            if index >= self._manifest.commands:
                break
            try:
                recorder.store([self._node(records.loads(line, "its line"), index)])
            except cl.Error as error:
                raise named(f"command {index + 1}", error) from None
            recorder.raise_overflow()
        if index + 1 != self._manifest.commands:
            raise damage(
                f"it does not have the {self._manifest.commands:,} commands that it should"
            )
        if self._open_repeats:
            raise damage("a repeat has no end")

    def _slot(self, memory: LoadedMemory, number: int) -> Slot[Any]:
        storage = memory.storage(number)
        if not self._manifest.memory[number].is_temporary:
            return (
                Slot(storage)
                if type(storage) is HostMemory
                else self._recorder.slot_holding(storage)
            )
        self._recorder.graph.temporaries.add(slot := Slot(storage))
        return slot

    def _read_series(self, number: int) -> SeriesValues:
        record = self._manifest.series[number]
        values = np.empty(record.count, dtype_named(record.dtype))
        self._archive.read_into(format.SERIES.format(number), values.view(np.uint8).data)
        return SeriesValues(values.astype(values.dtype.newbyteorder("="), copy=False), 0)

    def _node(self, given: dict[str, Any], index: int) -> Node:
        head = parse(format.Node, {key: given.pop(key) for key in _NODE_KEYS & given.keys()}, "it")
        saved_queue = item(self._manifest.queues, head.queue, "queue")
        queue = head.queue % len(self._recorder.queues)
        waits = [point - 1 for point in head.wait_for or ()]
        if not all(0 <= wait < index for wait in waits):
            raise Error(Code.INVALID_SYNC_POINT_WAIT_LIST_KHR, "it waits for no earlier command")
        if saved_queue.in_order and not self._recorder.queues[queue].in_order:
            waits += [self._latest_on[head.queue]] if head.queue in self._latest_on else []
            self._latest_on[head.queue] = index
        device = self._recorder.queues[queue].device
        command = self._command(head, given, device)
        command.check(device)
        line = None if head.file is None else self._once(SourceLine(head.file, head.line))
        return Node(command, queue, tuple(waits), head.label, line)

    def _once(self, value: Any) -> Any:
        return self._shared.setdefault(value, value)

    def _command(self, head: format.Node, given: dict[str, Any], device: Device) -> Command:
        match head.call:
            case "nd_range_kernel":
                return self._launch(parse(format.Launch, given, "it"), device)
            case "barrier":
                barrier = parse(format.Barrier, given, "it")
                return Barrier(barrier.waits_for_all, barrier.holds_later)
            case "repeat":
                self._open_repeats.append(head.queue)
                require_within(len(self._open_repeats), format.MAX_NESTING, "nested repeats")
                return Repeat(count=parse(format.Repeat, given, "it").count)
            case "end_repeat":
                if given or not self._open_repeats or self._open_repeats.pop() != head.queue:
                    raise damage("it does not end a repeat")
                return EndRepeat()
            case call if keys := format.TRANSFERS.get(call):
                records.require_keys(given, keys, keys, call)
                arguments = {key: self._transfer_operand(call, key, given[key]) for key in given}
                return getattr(TransferMaker(device), call)(**arguments)
        raise damage(f"there is no call {shown(head.call)}")

    def _transfer_operand(self, call: str, name: str, given: Any) -> Any:
        if (kind := OPERANDS[call].get(name)) is None and type(given) is not dict:
            return parse(list[int] if type(given) is list else int, given, name)
        operand = _operand(parse(format.Operand, given, name))
        if kind is None:
            return self._value(operand, name)
        slot = None if operand.memory is None else item(self._slots, operand.memory, "memory")
        if slot is None or type(slot.value) is not kind:
            raise Error(
                Code.INVALID_MEM_OBJECT, f"{name} is not the kind of memory that {call} takes"
            )
        size = slot.value.size if operand.size is None else operand.size
        if operand.offset + size > slot.value.size or (kind is HostMemory and operand.offset):
            raise Error(Code.INVALID_VALUE, f"{name} runs past the end of its memory")
        return Window(slot, operand.offset, size, name)

    def _value(self, operand: format.Operand, name: str) -> bytes | SeriesValues:
        if operand.series is not None:
            return item(self._series, operand.series, "series")
        try:
            return bytes.fromhex(operand.bytes)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise damage(f"{name} must be bytes in hexadecimal, or a series") from None

    def _launch(self, record: format.Launch, device: Device) -> Launch:
        kernel = self._kernel(record.kernel)
        function = function_of(kernel, device)
        types = self._manifest.kernels[record.kernel].types or ()
        if {len(record.args), len(types or record.args)} != {function.argument_count}:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"kernel {function.name} has {function.argument_count} parameters, but the file "
                f"has {len(record.args)} arguments and {len(types)} types",
            )
        sizes = record.global_size, record.local_size, record.global_offset
        geometry = launch_geometry(function, device, *sizes)
        arguments = tuple([each and self._argument(_operand(each), device) for each in record.args])
        fields = updatable_fields(record.updatable)
        if record.max_groups is not None and geometry.local_size is None:
            raise damage("max_groups needs a local_size")
        declared = tuple([each.encode() if each else None for each in types])
        mutability = self._once(Mutability(kernel, fields, record.max_groups, declared))
        slots = tuple(self._svm_slot(number, device) for number in record.svm_pointers or ())
        exec_info = (ExecValue(ExecInfo.SVM_PTRS, slots=slots),) if slots else ()
        launch = Launch(function, geometry, arguments, exec_info, None, mutability)
        if not launch.is_complete and not (self._recorder.mutable and Field.ARGUMENTS in fields):
            raise Error(
                Code.INVALID_KERNEL_ARGS, "it has an unset argument, so it needs mutable=True"
            )
        return launch

    def _argument(self, operand: format.Operand, device: Device) -> Argument:
        if operand.size is not None:
            raise damage("a kernel's argument has no size")
        if operand.memory is not None:
            slot = item(self._slots, operand.memory, "memory")
            if operand.offset or type(slot.value) in (SharedMemory, HostMemory):
                self._svm_slot(operand.memory, device, operand.offset)
            return Pointer(slot, operand.offset)
        if operand.local is not None:
            return Local(operand.local)
        if (sampler := operand.sampler) is not None:
            device.require(device.cl.image_support, "samplers")
            if sampler not in self._shared:
                addressing = getattr(cl.addressing_mode, sampler.addressing_mode)
                modes = addressing, getattr(cl.filter_mode, sampler.filter_mode)
                self._shared[sampler] = cl.Sampler(
                    device.context, sampler.normalized_coords, *modes
                )
            return self._shared[sampler]
        return Missing.UNSET if operand.unset else self._value(operand, "an argument")

    def _svm_slot(self, number: int, device: Device, offset: int = 0) -> Slot[Any]:
        """Return the slot for SVM that a kernel uses."""
        slot = item(self._slots, number, "memory")
        if type(slot.value) is not SharedMemory or offset > slot.value.size:
            raise Error(Code.INVALID_MEM_OBJECT, f"a kernel cannot take memory {number} as SVM")
        if slot.value.is_ordinary:
            has_it = device.svm_capabilities & optional.SVM_FINE_GRAIN_SYSTEM
            device.require(has_it, "ordinary host memory as a kernel's argument")
        return slot

    def _kernel(self, number: int) -> cl.Kernel:
        if number not in self._kernels:
            record = item(self._manifest.kernels, number, "kernel")
            program = self._program(record.program)
            if record.name not in program.kernel_names.split(";") or not record.name:
                raise Error(Code.INVALID_KERNEL, f"its program has no kernel {shown(record.name)}")
            self._kernels[number] = cl.Kernel(program, record.name)
        return self._kernels[number]

    def _program(self, number: int) -> cl.Program:
        if number not in self._programs:
            options = item(self._manifest.programs, number, "program").options
            source = self._archive.read(format.PROGRAM.format(number)).decode(errors="replace")
            if not source or "\0" in source or not "".join(options).isprintable():
                raise damage(f"the source or the options of program {number} are not text")
            if not self._device.cl.double_fp_config:  # PyOpenCL defines this on any that has them
                source = source.replace("#define PYOPENCL_DEFINE_CDOUBLE", "")
            platform = self._device.cl.platform.name
            foreign = tuple(k for k, v in _VENDORS_OPTIONS.items() if not platform.startswith(v))
            options = [each for each in options if not each.startswith(foreign)]
            self._programs[number] = programs.build(self._device, source, options, cached=False)
        return self._programs[number]


def _operand(operand: format.Operand) -> format.Operand:
    """Return an operand, once it is seen to be of just one kind."""
    kinds = operand.memory, operand.bytes, operand.series, operand.local, operand.sampler
    if len(kinds) - kinds.count(None) + operand.unset != 1:
        raise damage("an operand must have one of memory, bytes, series, local, sampler and unset")
    if operand.memory is None and (operand.offset or operand.size is not None):
        raise damage("only memory has an offset or a size")
    return operand
