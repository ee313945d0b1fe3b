"""Changing recorded commands. Each function checks everything, and changes nothing itself."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from cmdbuf.arguments import Argument, Missing, convert
from cmdbuf.commands.base import Command
from cmdbuf.commands.geometry import Geometry
from cmdbuf.commands.launch import Field, Launch, exec_settings
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.lanes import Lane
from cmdbuf.opencl.memory import Memory, Operand, SharedMemory, array_storage, held, memory_of
from cmdbuf.validation import natural

_FIELDS = {
    "args": Field.ARGUMENTS,
    "global_size": Field.GLOBAL_SIZE,
    "local_size": Field.LOCAL_SIZE,
    "global_offset": Field.GLOBAL_OFFSET,
    "exec_info": Field.EXEC_INFO,
}


def paired(command: Any, changes: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """The forms that update() takes, as pairs of a sync point and its changes."""
    if isinstance(command, Mapping):
        if any(value is not None for value in changes.values()):
            raise Error(Code.INVALID_VALUE, "give the changes in the dict or as keywords, not both")
        return command.items()
    points = list(command) if isinstance(command, Iterable) else [command]
    if not points:
        raise Error(Code.INVALID_VALUE, "update() was given no command to change")
    return [(point, changes) for point in points]


def updated(launch: Command, changes: Any, device: Device, execution: int) -> Launch:
    """`launch` with the keywords of update() applied, before the given execution."""
    if not isinstance(launch, Launch):
        raise Error(
            Code.INVALID_MUTABLE_COMMAND_KHR, f"only kernels can be updated, not a {launch.name}"
        )
    if not isinstance(changes, Mapping) or not changes.keys() <= _FIELDS.keys():
        raise Error(Code.INVALID_VALUE, f"an update takes {', '.join(_FIELDS)}, not {changes!r}")
    changes = {name: value for name, value in changes.items() if value is not None}
    for name in changes:
        _require_updatable(launch, _FIELDS[name])
    parts: dict[str, Any] = {}
    if "args" in changes:
        parts["arguments"] = _arguments(launch, changes["args"], device, execution)
    if "exec_info" in changes:
        settings = (*launch.exec_info, *exec_settings(changes["exec_info"], device))
        parts["exec_info"] = tuple({setting.name: setting for setting in settings}.values())
    if changes.keys() - {"args", "exec_info"}:
        parts["geometry"] = _geometry(launch, changes, device)
    launch = attrs.evolve(launch, **parts)
    launch.check(device)
    return launch


def _require_updatable(launch: Launch, field: Field) -> None:
    if field not in launch.mutability.fields:
        raise Error(
            Code.INVALID_OPERATION,
            f"{launch.name} was recorded without {field.name} among its updatable fields",
        )


def _arguments(launch: Launch, args: Any, device: Device, execution: int) -> tuple[Argument, ...]:
    if not isinstance(args, Mapping):
        raise Error(Code.INVALID_VALUE, f"args must map argument indices to values, not {args!r}")
    function, arguments = launch.function, list(launch.arguments)
    for key, value in args.items():
        index = natural(key, "an argument index", Code.INVALID_ARG_INDEX)
        if index >= len(arguments):
            raise Error(
                Code.INVALID_ARG_INDEX,
                f"{launch.name} has {len(arguments)} arguments, so there is no number {index}",
            )
        if isinstance(value, Missing):
            raise Error(Code.INVALID_ARG_VALUE, "an update cannot unset an argument")
        types = launch.mutability.declared
        declared = types[index] if types and not isinstance(value, bytes) else None
        arguments[index] = convert(function, (index, declared, value), device, execution)
    return tuple(arguments)


def _geometry(launch: Launch, changes: Mapping[str, Any], device: Device) -> Geometry:
    old = launch.geometry
    new = Geometry.of(
        changes.get("global_size", old.global_size),
        changes.get("local_size", old.local_size),
        changes.get("global_offset", old.offset),
    )
    dimensions = len(old.global_size)
    if any(sizes is not None and len(sizes) != dimensions for sizes in new):
        raise Error(
            Code.INVALID_OPERATION,
            f"{launch.name} was recorded with {dimensions} dimension(s), which cannot change",
        )
    new.check(launch.function.limits(device), launch.name)
    if new.is_uniform != old.is_uniform:
        raise Error(
            Code.INVALID_OPERATION, "an update cannot change whether work-groups are uniform"
        )
    promised = launch.mutability.max_groups
    if promised is not None and new.groups > promised:
        raise Error(
            Code.INVALID_OPERATION,
            f"{launch.name} was promised at most {promised} work-groups, not {new.groups}",
        )
    return new


def rebound(graph: Graph, lanes: tuple[Lane, ...], old: Any, new: Any) -> dict[int, Command]:
    """The commands that change when each of `old` gives way to its counterpart in `new`."""
    olds, news = (list(each) if isinstance(each, list | tuple) else [each] for each in (old, new))
    if len(olds) != len(news):
        raise Error(Code.INVALID_VALUE, f"{len(olds)} objects cannot be swapped for {len(news)}")
    swaps = dict(_swap(*pair, lanes[0].device) for pair in zip(olds, news, strict=True))
    unused = set(swaps)

    def swap(operand: Any) -> Any:
        if not isinstance(operand, Operand):
            return operand
        if (key := _identity(operand)) in swaps:
            unused.discard(key)
            return swaps[key]
        if _whole(operand) in swaps:
            raise Error(
                Code.INVALID_OPERATION,
                "a part or view of the old memory is recorded too, and would be left "
                "behind. Rebind both in one call, with lists",
            )
        return operand

    commands = {}
    for index, node in enumerate(graph.nodes):
        if (command := node.command.rebound(swap)) is not node.command:
            if isinstance(command, Launch):
                _require_updatable(command, Field.ARGUMENTS)
            command.check(lanes[node.queue].device)
            commands[index] = command
    if unused:
        raise Error(Code.INVALID_MEM_OBJECT, "no command in this buffer uses the old memory")
    return commands


def _identity(operand: Operand) -> int:
    return operand.handle if isinstance(operand, Memory) else operand.start


def _whole(operand: Operand) -> int:
    if isinstance(operand, SharedMemory):
        return (operand.allocation or operand).start
    return operand.root if isinstance(operand, Memory) else 0


def _swap(old: Any, new: Any, device: Device) -> tuple[int, Operand]:
    offsets = [each.offset if isinstance(each, Array) else 0 for each in (old, new)]
    if offsets[0] != offsets[1]:
        raise Error(Code.INVALID_VALUE, f"the arrays' offsets differ: {offsets}")
    # A pool rounds its blocks up, by less than an eighth.
    is_whole_block = isinstance(old, Array) and isinstance(old.base_data, PooledBuffer)
    needed = old.nbytes if is_whole_block and old.base_data.size <= old.nbytes * 9 // 8 else None
    old, new = (array_storage(x, "an array") if isinstance(x, Array) else x for x in (old, new))
    replacement: Operand
    if isinstance(old, optional.SVMPointer) and isinstance(new, optional.SVMPointer):
        key, replacement = old.svm_ptr, SharedMemory.hold(new, device)
    elif isinstance(old, cl.MemoryObjectHolder):
        key, replacement = old.int_ptr, memory_of(new, "the new memory", device)
    else:
        raise Error(Code.INVALID_MEM_OBJECT, f"cannot swap {old!r} for {new!r}")
    if needed is None:
        needed = original.size if (original := held(old)) else 0
    if replacement.size < needed:
        raise Error(
            Code.INVALID_VALUE,
            f"the new memory has {replacement.size} bytes and the old one {needed}, so a kernel "
            "might run past its end. To shrink on purpose, use update()",
        )
    return key, replacement
