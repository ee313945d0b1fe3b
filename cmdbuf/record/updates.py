"""Work out the launches that `cb.update()` asks for. This checks all, and changes nothing."""

from collections.abc import Iterable, Mapping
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
from cmdbuf.validation import listed, natural, shown

_FIELDS = {
    "args": Field.ARGUMENTS,
    "global_size": Field.GLOBAL_SIZE,
    "local_size": Field.LOCAL_SIZE,
    "global_offset": Field.GLOBAL_OFFSET,
    "exec_info": Field.EXEC_INFO,
}


def paired(command: Any, changes: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Return any of the forms that update() takes as pairs of a sync point and its changes."""
    code = Code.INVALID_MUTABLE_COMMAND_KHR
    if isinstance(command, SyncPoint):
        return [(command, changes)]
    if isinstance(command, Mapping):
        if any(value is not None for value in changes.values()):
            raise Error(Code.INVALID_VALUE, "give the changes in command or as keywords, not both")
        pairs = list(command.items())
    else:
        points = listed(command, "command", code) if isinstance(command, Iterable) else [command]
        if not (pairs := [(point, changes) for point in points]):
            raise Error(Code.INVALID_VALUE, "update() was given no command to change")
    for point, _ in pairs:
        if not isinstance(point, SyncPoint):
            raise Error(code, f"command takes a record call's SyncPoint, not {shown(point)}")
    return pairs


def updated(launch: Command, changes: Any, device: Device, execution: int) -> Launch:
    """Return `launch` with the keywords of update() applied, from the given execution on."""
    if not isinstance(launch, Launch):
        raise Error(
            Code.INVALID_MUTABLE_COMMAND_KHR,
            f"command is a {launch.name}; only kernels can be updated",
        )
    if not isinstance(changes, Mapping) or not changes.keys() <= _FIELDS.keys():
        raise Error(
            Code.INVALID_VALUE,
            f"a dict in command takes {', '.join(_FIELDS)}, not {shown(changes)}",
        )
    changes = {name: value for name, value in changes.items() if value is not None}
    for name in changes:
        if _FIELDS[name] not in launch.mutability.fields:
            raise not_updatable(launch, _FIELDS[name])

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
    launch = attrs.evolve(launch, **parts)
    launch.check(device)
    return launch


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


def only_new_scalars(old: Launch, new: Launch) -> dict[Slot[bytes], bytes] | None:
    """Return the values to bind if that alone makes `old` into `new`, or else None."""
    values = {}
    for before, after in zip(old.arguments, new.arguments, strict=True):
        if type(before) is Slot and type(after) is bytes and len(after) == len(before.value):
            values[before] = after
        elif before is not after:
            return None
    return values if (old.geometry, old.exec_info) == (new.geometry, new.exec_info) else None


def with_scalar_slots(old: Launch, new: Launch) -> Launch:
    """Return `new` with a slot for each changed scalar, so that its next change is cheap."""
    pairs = zip(old.arguments, new.arguments, strict=True)
    arguments = (Slot(b) if type(b) is bytes and b is not a else b for a, b in pairs)
    return attrs.evolve(new, arguments=tuple(arguments))
