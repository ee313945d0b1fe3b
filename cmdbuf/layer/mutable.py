"""Serve the entry points of cl_khr_command_buffer_mutable_dispatch."""

import ctypes
from ctypes import c_size_t, c_uint32, c_void_p
from typing import Any

import pyopencl as cl

from cmdbuf.buffer import updatable
from cmdbuf.errors import Code
from cmdbuf.layer import native
from cmdbuf.layer.arguments import argument, exec_value, svm_argument
from cmdbuf.layer.handles import Buffer, MutableCommand, buffer_of, command_of
from cmdbuf.layer.native import array, packed, require, sizes
from cmdbuf.opencl.functions import function_of
from cmdbuf.record.calls import recorder_of

_DISPATCH_CONFIG = 0


class _ArgumentEntry(ctypes.Structure):
    """Mirror cl_mutable_dispatch_arg_khr, and the struct for execution info, which is alike."""

    _fields_ = (("index", c_uint32), ("size", c_size_t), ("value", c_size_t))


class _Config(ctypes.Structure):
    """Mirror cl_mutable_dispatch_config_khr."""

    _fields_ = (
        ("command", c_size_t),
        *((name, c_uint32) for name in ("arg_count", "svm_count", "info_count", "dimensions")),
        *((name, c_size_t) for name in ("args", "svm_args", "infos")),
        *((name, c_size_t) for name in ("global_offset", "global_size", "local_size")),
    )


def update(handle: int, count: int, types: int, configs: int) -> None:
    """Serve clUpdateMutableCommandsKHR."""
    entry = buffer_of(handle)
    executable = updatable(entry.buffer, "update")
    addresses = array(c_size_t, configs, count)
    require(all(kind == _DISPATCH_CONFIG for kind in array(c_uint32, types, count)))
    require(all(addresses))
    with entry.shortcut.lock:
        changed = [_changes(entry, _Config.from_address(each)) for each in addresses]
        has_replaced = True
        try:
            undo = executable.update([(each.point, changes) for each, changes in changed])
            has_replaced = bool(undo.commands)
        finally:
            if has_replaced:
                entry.shortcut.forget_table()
        for command, changes in changed:
            command.has_local_size |= "local_size" in changes
    if has_replaced:
        entry.submissions.free_when_ended()


def _changes(entry: Buffer, config: _Config) -> tuple[MutableCommand, dict[str, Any]]:
    """Return the command that a config names, and its changes as keywords of update()."""
    command = command_of(config.command)
    require(command.owner is entry, Code.INVALID_MUTABLE_COMMAND_KHR)
    device = recorder_of(entry.buffer).queues[0].device
    function = function_of(command.kernel, device)
    dimensions = len(entry.buffer.command(command.point).global_size or ())
    require(config.dimensions in (0, dimensions), Code.INVALID_OPERATION)
    args = {
        each.index: argument(function, each.index, each.size, each.value)
        for each in array(_ArgumentEntry, config.args, config.arg_count)
    }
    for each in array(_ArgumentEntry, config.svm_args, config.svm_count):
        args[each.index] = svm_argument(each.value)
    require(device.svm_capabilities or not config.info_count, Code.INVALID_OPERATION)
    exec_info = {
        each.index: exec_value(function, each.index, each.size, each.value)
        for each in array(_ArgumentEntry, config.infos, config.info_count)
    }
    changes: dict[str, Any] = {"args": args or None, "exec_info": exec_info or None}
    for name in ("global_offset", "global_size", "local_size"):
        if address := getattr(config, name):
            changes[name] = sizes(address, dimensions)
    return command, changes


def get_command_info(handle: int, name: int, room: int, value: int, size: int) -> None:
    """Serve clGetMutableCommandInfoKHR."""
    command = command_of(handle)
    info = command.owner.buffer.command(command.point)
    zeros = [0] * len(info.global_size or ())
    answers = {
        0x12A0: c_void_p(info.queue.int_ptr),
        0x12A1: c_void_p(command.owner.handle),
        0x12A2: command.properties,
        0x12A3: c_void_p(command.kernel.int_ptr),
        0x12A4: c_uint32(len(zeros)),
        0x12A5: packed(c_size_t, info.global_offset or zeros),
        0x12A6: packed(c_size_t, info.global_size),
        0x12A7: packed(c_size_t, info.local_size if command.has_local_size else zeros),
        0x12AD: c_uint32(cl.command_type.NDRANGE_KERNEL),
    }
    native.answer(answers, name, room, value, size)
