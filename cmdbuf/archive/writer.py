"""Write a recording to an archive."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.archive import format
from cmdbuf.archive.addresses import AddressFinder, may_load_addresses
from cmdbuf.archive.container import ArchiveWriter, require_within, writing
from cmdbuf.archive.layouts import dtype_name
from cmdbuf.archive.memory_table import MemoryTable, Names
from cmdbuf.archive.records import fields_of
from cmdbuf.archive.sources import standalone_source
from cmdbuf.archive.waiting import wait_for_earlier_work
from cmdbuf.errors import Code, Error, named, naming
from cmdbuf.ir.arguments import Argument, Local, Missing, SeriesValues
from cmdbuf.ir.command import Barrier, Command, EndRepeat, Repeat
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import ExecInfo, Field, Launch
from cmdbuf.ir.slots import Pointer, Slot, current
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.operands import Window
from cmdbuf.record.recorder import Recorder
from cmdbuf.record.transfers import arguments_of
from cmdbuf.replay.pending import pending_submissions_of
from cmdbuf.replay.player import Player

_LINES_PER_PIECE = 1024
_to_json = json.JSONEncoder(default=fields_of, separators=(",", ":")).encode


def save(
    recorder: Recorder, player: Player, names: Names, events: Iterable[cl.Event],
    queues: Iterable[Queue], path: Path,
) -> None:  # fmt: skip
    """Write a finalized recording, once its own work and these events and queues have ended.

    The caller holds the recorder's lock.
    """
    submissions = [each.last for each in pending_submissions_of(player.error_state)]
    arrays = recorder.enqueue_hooks.array_events() if recorder.enqueue_hooks else []
    with naming(f"cannot save {path}"):
        earlier = [*events, *submissions, *arrays, *recorder.preceding]
        wait_for_earlier_work([*recorder.queues, *queues], earlier)
        _Writer(recorder, player).write(path, names)


class _Writer:
    """Turn one recording into records, and write those."""

    def __init__(self, recorder: Recorder, player: Player) -> None:
        self._recorder, self._execution = recorder, player.executions
        self._simultaneous_use = player.simultaneous_use
        self._device = recorder.queues[0].device
        self._memory = MemoryTable(self._device, recorder.graph.temporaries)
        self._programs: dict[tuple[str, tuple[str, ...]], int] = {}
        self._sources: dict[object, tuple[str, list[str]]] = {}
        self._kernels: dict[format.Kernel, int] = {}
        self._kernel_numbers: dict[object, int] = {}
        self._series: dict[object, tuple[int, np.ndarray[Any, Any]]] = {}
        self._launches: list[Launch] = []  # one of each kernel, and those with SVM in exec_info
        # A scalar that a captured step has to be given anew has no value to save.
        hooks = recorder.enqueue_hooks
        self._unset: Collection[tuple[int, int]] = hooks.stale_arguments() if hooks else ()

    def write(self, path: Path, names: Names) -> None:
        """Write the file."""
        with writing(path) as archive:
            archive.add(format.COMMANDS, self._commands(), is_text=True)
            self._memory.apply_names(names)
            self._write_the_rest(archive)

    def _write_the_rest(self, archive: ArchiveWriter) -> None:
        """Write what the commands refer to."""
        blocks, memory = self._memory.layout()
        manifest = self._manifest([each.record() for each in blocks], memory)
        text = _manifest_text(manifest)
        sources = [source.encode() for source, _ in self._programs]
        series = [values for _, values in self._series.values()]
        require_within(2 + len(sources) + len(series) + len(blocks), format.MAX_ENTRIES, "entries")
        require_within(len(text), format.MAX_JSON_BYTES, "bytes of manifest")
        require_within(sum(map(len, sources)), format.MAX_SOURCE_BYTES, "bytes of source")
        require_within(sum(e.nbytes for e in series), format.MAX_SERIES_BYTES, "bytes of Series")
        addresses = self._check_operands_for_addresses(series)
        archive.add(format.MANIFEST, [text], is_text=True)
        for number, source in enumerate(sources):
            archive.add(format.PROGRAM.format(number), [source], is_text=True)
        for number, values in enumerate(series):
            archive.add(format.SERIES.format(number), [values.view(np.uint8)])
        names = {manifest.memory[at].block: name for name, at in reversed(manifest.names.items())}
        for number, block in enumerate(blocks):
            if manifest.blocks[number].has_contents:
                pieces = block.read(self._device.side_queue)
                if addresses:
                    pieces = addresses.checked(pieces, _described(names.get(number)))
                archive.add(format.BLOCK.format(number), pieces)

    def _check_operands_for_addresses(self, series: Iterable[Any]) -> AddressFinder | None:
        """Raise if a scalar or a pattern is an address. Return a finder if memory may have any."""
        if not self._memory.svm_in_kernels:
            return None
        addresses = AddressFinder(self._memory.svm_in_kernels)
        for values in series:
            addresses.refuse_any(values.view(np.uint8), "a Series")
        for index, node in enumerate(self._recorder.graph.nodes):
            command = node.command
            operands = (
                command.arguments if type(command) is Launch else arguments_of(command).values()
            )
            for value in (each.value if type(each) is Slot else each for each in operands):
                if type(value) is bytes and len(value) >= np.uintp().itemsize:
                    addresses.refuse_any(value, node.describe(index))
        return (
            addresses if any(may_load_addresses(e, self._device) for e in self._launches) else None
        )

    def _manifest(self, blocks: list[format.Block], memory: list[format.Memory]) -> format.Manifest:
        recorder, device = self._recorder, self._device.cl
        return format.Manifest(
            format=format.NAME,
            version=format.VERSION,
            device=f"{device.name}, {device.platform.name}, {device.driver_version}",
            commands=len(recorder.graph.nodes),
            mutable=recorder.mutable,
            simultaneous_use=self._simultaneous_use,
            queues=list(map(format.Queue, recorder.graph.in_order)),
            programs=[format.Program(list(options)) for _, options in self._programs],
            kernels=list(self._kernels),
            blocks=blocks,
            memory=memory,
            names=self._memory.names,
            series=[format.Series(dtype_name(e.dtype), len(e)) for _, e in self._series.values()],
        )

    def _commands(self) -> Iterator[bytes]:
        """Yield the commands' lines, many at a time."""
        nodes, size, depth = self._recorder.graph.nodes, 0, 0
        for first in range(0, len(nodes), _LINES_PER_PIECE):
            lines = []
            for index, node in enumerate(nodes[first : first + _LINES_PER_PIECE], first):
                try:
                    lines.append(line := _to_json(self._node(node, index)) + "\n")
                    depth += (type(node.command) is Repeat) - (type(node.command) is EndRepeat)
                    require_within(depth, format.MAX_NESTING, "nested repeats")
                    require_within(len(line), format.MAX_JSON_BYTES, "bytes in one command")
                except cl.Error as error:
                    raise named(node.describe(index), error) from None
            size += len(piece := "".join(lines).encode())
            require_within(size, format.MAX_COMMAND_BYTES, "bytes of commands")
            yield piece

    def _node(self, node: Node, index: int) -> dict[str, Any]:
        call, rest = self._command(node.command, self._recorder.queues[node.queue].device, index)
        waits = [wait + 1 for wait in node.waits] or None
        head = fields_of(format.Node(call, node.queue, waits, node.label, *node.line or ()))
        return {"call": call} | rest | head

    def _command(self, command: Command, device: Device, index: int) -> tuple[str, dict[str, Any]]:
        match command:
            case Launch():
                return "nd_range_kernel", fields_of(self._launch(command, device, index))
            case Repeat(count=count):
                return "repeat", fields_of(format.Repeat(current(count)))
            case EndRepeat():
                return "end_repeat", {}
            case Barrier(waits_for_all, holds_later):
                return "barrier", fields_of(format.Barrier(waits_for_all, holds_later))
        return command.name, {
            k: self._transfer_operand(v) for k, v in arguments_of(command).items()
        }

    def _transfer_operand(self, given: Any) -> Any:
        if isinstance(given, Window):
            return format.Operand(self._memory.number_of(given.slot), *given.extent or ())
        return self._value(given) if isinstance(given, bytes | SeriesValues) else given

    def _value(self, given: bytes | SeriesValues) -> format.Operand:
        if isinstance(given, bytes):
            return format.Operand(bytes=given.hex())
        values = given.starting_at(self._execution).values
        key = values.ctypes.data, len(values), values.dtype
        return format.Operand(series=self._series.setdefault(key, (len(self._series), values))[0])

    def _launch(self, launch: Launch, device: Device, index: int) -> format.Launch:
        kernel, args = self._kernel_number(launch, device), []
        for at, argument in enumerate(launch.arguments):
            try:
                args.append(
                    self._argument(Missing.UNSET if (index + 1, at) in self._unset else argument)
                )
            except Error as error:
                raise named(launch.function.name_of(at), error) from None
        size, local, offset = (list(each or ()) for each in launch.geometry)
        pointers = self._svm_pointers(launch)
        fields, max_groups = launch.mutability.fields, launch.mutability.max_groups
        return format.Launch(
            kernel, size, args, local or None, offset or None, pointers or None,
            None if fields is Field.ALL else int(fields), max_groups,
        )  # fmt: skip

    def _argument(self, argument: Argument) -> format.Operand | None:
        match argument:
            case Pointer(slot, offset):
                return self._memory.argument(slot, offset)
            case bytes() | SeriesValues():
                return self._value(argument)
            case Slot():
                return self._value(argument.value)
            case None:
                return None
            case Local(size):
                return format.Operand(local=size)
            case Missing.UNSET:
                return format.Operand(unset=True)
            case cl.Sampler():
                modes = (
                    cl.addressing_mode.to_string(argument.addressing_mode),
                    cl.filter_mode.to_string(argument.filter_mode),
                )
                return format.Operand(
                    sampler=format.Sampler(bool(argument.normalized_coords), *modes)
                )
            case Missing.CLONED:
                raise Error(
                    Code.INVALID_OPERATION,
                    "it was set where cmdbuf could not see it. Pass it to the record call, or call "
                    "cmdbuf.track_arguments() before it is set",
                )
        raise Error(Code.INVALID_OPERATION, "it is a device-side queue")

    def _svm_pointers(self, launch: Launch) -> list[int]:
        numbers = []
        for name, data, slots in launch.exec_info:
            if any(data) or name not in (*ExecInfo,):
                raise Error(
                    Code.INVALID_OPERATION,
                    f"its exec_info {name:#x} may let it reach memory that cmdbuf does not know",
                )
            numbers += [self._memory.argument(each).memory or 0 for each in slots]
            self._launches.append(launch)
        return numbers

    def _kernel_number(self, launch: Launch, device: Device) -> int:
        key = launch.function, device.handle, launch.mutability.declared
        if key not in self._kernel_numbers:
            source, options = self._source_of(launch.function, device)
            program = self._programs.setdefault((source, tuple(options)), len(self._programs))
            types: Any = tuple(each and each.decode() for each in launch.mutability.declared)
            kernel = format.Kernel(program, launch.name, types if any(types) else None)
            self._kernel_numbers[key] = self._kernels.setdefault(kernel, len(self._kernels))
            self._launches.append(launch)
        return self._kernel_numbers[key]

    def _source_of(self, function: Function, device: Device) -> tuple[str, list[str]]:
        """Return a kernel's standalone source. That takes a build, so a program's share it."""
        program = function.program.int_ptr if function.program else function
        key = program, function.source, function.build, device.handle
        if key not in self._sources:
            self._sources[key] = standalone_source(function, device)
        return self._sources[key]


def _manifest_text(manifest: format.Manifest) -> bytes:
    """Return the manifest as JSON, with a line for each record."""

    def spread(value: Any) -> str:
        if not isinstance(value, list) or not value:
            return _to_json(value)
        return "[\n    " + ",\n    ".join(map(_to_json, value)) + "\n  ]"

    fields = (f'  "{name}": {spread(value)}' for name, value in fields_of(manifest).items())
    return ("{\n" + ",\n".join(fields) + "\n}\n").encode()


def _described(name: str | None) -> str:
    return "some memory" if name is None else f"the memory named {name!r}"
