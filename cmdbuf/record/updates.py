"""Work out the commands that `cb.update()` asks for. This checks all, and changes nothing."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import Argument, Missing
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Field, Launch
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.record.arguments import convert, exec_values
from cmdbuf.record.operands import SlotOf
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.transfers import OPERANDS, TransferMaker, arguments_of
from cmdbuf.validation import listed, natural, shown

LAUNCH_KEYWORDS = {
    "args": Field.ARGUMENTS,
    "global_size": Field.GLOBAL_SIZE,
    "local_size": Field.LOCAL_SIZE,
    "global_offset": Field.GLOBAL_OFFSET,
    "exec_info": Field.EXEC_INFO,
}
_SLOT_FIELDS = {
    "fill_buffer": ("pattern", "offset"),
    "copy_buffer": ("src_offset", "dst_offset"),
    "read_buffer": ("src_offset",),
    "write_buffer": ("dst_offset",),
}


def paired(command: Any, changes: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Return any of the forms that update() takes as pairs of a sync point and its changes."""
    code = Code.INVALID_MUTABLE_COMMAND_KHR
    if isinstance(command, SyncPoint):
        return [(command, changes)]
    if isinstance(command, Mapping):
        if any(value is not None for value in changes.values()):
            raise Error(Code.INVALID_VALUE, "give the changes in command or as keywords, not both")
        groups = ((k if type(k) is tuple else (k,), each) for k, each in command.items())
        pairs = [(point, each) for points, each in groups for point in points]
    else:
        points = listed(command, "command", code) if isinstance(command, Iterable) else [command]
        if not (pairs := [(point, changes) for point in points]):
            raise Error(Code.INVALID_VALUE, "update() was given no command to change")
    for point, _ in pairs:
        if not isinstance(point, SyncPoint):
            raise Error(code, f"command takes a record call's SyncPoint, not {shown(point)}")
    return pairs


def updated(command: Command, changes: Any, device: Device, execution: int) -> Command:
    """Return a command with the keywords of update() applied, from the given execution on."""
    if not isinstance(changes, Mapping):
        raise Error(Code.INVALID_VALUE, f"a command's changes are a dict, not {shown(changes)}")
    changes = {name: value for name, value in changes.items() if value is not None}
    if isinstance(command, Launch):
        _require_among(LAUNCH_KEYWORDS, changes, command)
        command = _updated_launch(command, changes, device, execution)
    elif command.name in OPERANDS:
        given = arguments_of(command.with_series(lambda each: each.starting_at(execution)))
        _require_among(given.keys() - OPERANDS[command.name].keys(), changes, command)
        command = getattr(TransferMaker(device, execution), command.name)(**given | changes)
    else:
        raise Error(
            Code.INVALID_MUTABLE_COMMAND_KHR,
            f"command is a {command.name}, which has nothing to update",
        )
    command.check(device)
    return command


def _require_among(names: Collection[str], changes: Mapping[str, Any], command: Command) -> None:
    for name in changes:
        if name not in names:
            raise Error(
                Code.INVALID_VALUE,
                f"an update of {command.name} takes {', '.join(sorted(names))}, not {shown(name)}",
            )


def _updated_launch(
    launch: Launch, changes: Mapping[str, Any], device: Device, execution: int
) -> Launch:
    for name in changes:
        if LAUNCH_KEYWORDS[name] not in launch.mutability.fields:
            raise not_updatable(launch, LAUNCH_KEYWORDS[name])

    def slot_of(owner: Any) -> Slot[Any]:
        return Slot(hold(owner, device))

    parts: dict[str, Any] = {}
    if "args" in changes:
        parts["arguments"] = _arguments(launch, changes["args"], slot_of, execution)
    if "exec_info" in changes:
        values = (*launch.exec_info, *exec_values(changes["exec_info"], slot_of))
        parts["exec_info"] = tuple({value.name: value for value in values}.values())
    if changes.keys() - {"args", "exec_info"}:
        parts["geometry"] = _geometry(launch, changes, device)
    return attrs.evolve(launch, **parts)


def not_updatable(launch: Launch, field: Field) -> Error:
    """Return the error for a change to a field that was recorded as fixed."""
    return Error(
        Code.INVALID_OPERATION,
        f"{launch.name} was recorded without {field.name} among its updatable fields",
    )


def _arguments(launch: Launch, args: Any, slot_of: SlotOf, execution: int) -> tuple[Argument, ...]:
    if not isinstance(args, Mapping):
        raise Error(
            Code.INVALID_VALUE, f"args must map argument indices to values, not {shown(args)}"
        )
    function, arguments = launch.function, list(launch.arguments)
    for key, value in args.items():
        index = natural(key, "an index in args", Code.INVALID_ARG_INDEX)
        if index >= len(arguments):
            raise Error(
                Code.INVALID_ARG_INDEX,
                f"{launch.name} has {len(arguments)} arguments, but args has the index {index}",
            )
        if isinstance(value, Missing):
            raise Error(Code.INVALID_ARG_VALUE, "args cannot unset an argument")
        types = launch.mutability.declared
        declared = types[index] if types and not isinstance(value, bytes) else None
        arguments[index] = convert(function, (index, declared, value), slot_of, execution)
    return tuple(arguments)


def _geometry(launch: Launch, changes: Mapping[str, Any], device: Device) -> Geometry:
    old = launch.geometry
    new = Geometry.of(
        changes.get("global_size", old.global_size),
        changes.get("local_size", old.local_size),
        changes.get("global_offset", old.offset),
    )
    dimensions = len(old.global_size)
    for name, sizes in zip(("global_size", "local_size", "global_offset"), new, strict=True):
        if sizes is not None and len(sizes) != dimensions:
            raise Error(
                Code.INVALID_OPERATION,
                f"{name} is {sizes}, but {launch.name} was recorded with {dimensions} "
                "dimension(s), which cannot change",
            )
    new.check(launch.function.limits(device), launch.name)
    if new.is_uniform != old.is_uniform:
        raise Error(
            Code.INVALID_OPERATION, "an update cannot change whether local_size divides global_size"
        )
    promised = launch.mutability.max_groups
    if promised is not None and new.groups > promised:
        raise Error(
            Code.INVALID_OPERATION,
            f"{launch.name} was recorded with no_additional_work_groups, so it can have at most "
            f"{promised} work-groups, not {new.groups}",
        )
    return new


def only_new_values(old: Command, new: Command) -> dict[Slot[Any], Any] | None:
    """Return the values to bind if that alone makes `old` into `new`, or else None."""
    values = {}
    for before, after in zip(_parts(old), _parts(new), strict=True):
        if type(before) is Slot and _is_alike(before.value, after):
            values[before] = after
        elif before is not after and (type(before) is not type(after) or before != after):
            return None
    return values


def with_value_slots(old: Command, new: Command) -> Command:
    """Return `new` with a slot for each changed value that can have one.

    Its next change then costs the same however long the recording is.
    """
    if isinstance(old, Launch) and isinstance(new, Launch):
        pairs = zip(old.arguments, new.arguments, strict=True)
        arguments = (Slot(b) if type(b) is bytes and b is not a else b for a, b in pairs)
        return attrs.evolve(new, arguments=tuple(arguments))
    changed = {
        name: Slot(value)
        for name in _SLOT_FIELDS.get(new.name, ())
        if type(value := getattr(new, name)) in (int, bytes) and value != getattr(old, name)
    }
    return attrs.evolve(new, **changed)


def _parts(command: Command) -> tuple[Any, ...]:
    if isinstance(command, Launch):
        return *command.arguments, command.geometry, command.exec_info
    return attrs.astuple(command, recurse=False)


def _is_alike(old: Any, new: Any) -> bool:
    """Return whether a slot that holds `old` can be given `new`."""
    return type(old) is type(new) and (type(new) is int or len(old) == len(new))
