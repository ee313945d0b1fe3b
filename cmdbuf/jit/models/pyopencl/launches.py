"""Models of the native calls that set a kernel's arguments, and that launch it."""

import struct
from collections.abc import Sequence
from functools import partial
from types import NotImplementedType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.ir import Expr, Opcode, attribute_of
from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.models.pyopencl.enqueues import (
    NATIVES,
    awaited,
    is_ready,
    keep_apart,
    models,
    operand,
    settled,
)
from cmdbuf.jit.models.python.attributes import get_attribute
from cmdbuf.jit.models.python.classes import rely_on
from cmdbuf.jit.models.python.containers import is_sequence, iterate
from cmdbuf.jit.models.python.operators import is_same, truth_of
from cmdbuf.jit.trace.arguments import Arguments
from cmdbuf.jit.trace.evaluation import applied, call_of
from cmdbuf.jit.trace.stack import PYOPENCL
from cmdbuf.jit.trace.values import NONE, Constant, Value, Variable, current, path_of, sequence_of
from cmdbuf.opencl.internals import BULK_SETTERS, WeakObject, struct_format, unrecognised
from cmdbuf.opencl.invokers import Source, invoker_cell, parameter_count, sources_of
from cmdbuf.opencl.presets import handle_of, presets_of

_FALSE = Constant(False)


def call(
    ctx: DeviceContext, kernel: Constant, args: Sequence[Value], keywords: dict[str, Value]
) -> Value | None:
    if not rely_on(ctx, cl.Kernel, "__call__"):
        return None
    return models.call(ctx, cl.Kernel, [kernel, *args], keywords)


@models.of(cl.Kernel)
def _call(
    ctx: DeviceContext, kernel: Constant, queue: Value, size: Value, local: Value, /, *args: Value,
    global_offset: Value = NONE, g_times_l: Value = _FALSE, allow_empty_ndrange: Value = _FALSE,
    wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    if not _is_kernel(kernel) or not is_ready(ctx, queue):
        return None
    sources, waits = _sources(ctx, kernel, args), awaited(ctx, wait_for)
    if sources is None or waits is None:
        return None
    for array in _arrays(sources, args):
        if (events := _events_of(ctx, array, queue)) is None:
            return None
        waits += events
    if (passed := _passed(ctx, sources, args)) is None:
        return None
    keywords = {"global_offset": global_offset, "g_times_l": g_times_l, "wait_for": wait_for}
    enqueue = call_of(kernel, [queue, size, local, *args], keywords)
    geometry = size, local, global_offset, g_times_l
    return _launch(ctx, enqueue, queue, waits, kernel, geometry, passed)


@models.of(NATIVES["nd_range_kernel"])
def _enqueue(
    ctx: DeviceContext, queue: Value, kernel: Value, global_work_size: Value,
    local_work_size: Value, global_work_offset: Value = NONE, wait_for: Value = NONE,
    g_times_l: Value = _FALSE, allow_empty_ndrange: Value = _FALSE,
) -> Value | None:  # fmt: skip
    if not _is_kernel(kernel) or not is_ready(ctx, queue):
        return None
    if (waits := awaited(ctx, wait_for)) is None:
        return None
    sizes = global_work_size, local_work_size, global_work_offset
    given = queue, kernel, *sizes, wait_for, g_times_l
    enqueue = call_of(Constant(NATIVES["nd_range_kernel"]), given, {})
    return _launch(ctx, enqueue, queue, waits, kernel, (*sizes, g_times_l), None)


def _launch(
    ctx: DeviceContext, enqueue: Expr, queue: Any, waits: list[Value], kernel: Any,
    geometry: Sequence[Value], passed: Arguments | None,
) -> Value | None:  # fmt: skip
    sizes = sequence_of(tuple, [settled(ctx, each, "launch's size") for each in geometry])
    if not isinstance(sizes, Constant):
        return None
    keep_apart(ctx, waits)
    preset = _preset(ctx, kernel) if passed is None and ctx.device.is_replayed else None
    is_visible = ctx.stack.rules.is_observable and kernel.example not in ctx.objects.unseen_kernels
    given = kernel.example, sizes, passed, is_visible, preset
    done = ctx.device.launch(enqueue, queue, waits, *given)
    ctx.recorder.inlining.launches += bool(done)
    ctx.recorder.device_calls += bool(done)
    return done


def _preset(ctx: DeviceContext, kernel: Constant) -> Arguments | None:
    """Return the arguments that a kernel has from before this fragment, if all are known."""
    if (indices := ctx.device.unset_indices(kernel.example)) is None:
        return None
    notes, preset = ctx.recorder.fold(applied(presets_of, kernel)), {}
    name = _name_of(ctx, kernel)
    for index in indices:
        path = f"argument {index} of {name}"
        if not (argument := _noted(ctx, notes, Constant(index), path)):
            return None
        preset[index] = argument
    return preset


def _noted(
    ctx: DeviceContext, notes: Constant, index: Constant, path: str
) -> Constant | Variable | None:
    """Return an argument from its note, or None if it has no usable one."""
    recorder, read = ctx.recorder, Opcode.GET_ITEM(notes, index)
    kind = recorder.query(lambda all, at: type(all.get(at, NotImplemented)), notes, index)
    if kind is NotImplementedType:
        return None
    note = recorder.load(read, path, limit=0 if kind is cl.LocalMemory else None)
    if kind is cl.LocalMemory:  # which programs make anew each time
        size = recorder.specialize(recorder.load(attribute_of(note, "size"), f"{path}.size"))
        return recorder.fold(applied(cl.LocalMemory, size))
    if kind is WeakObject:
        memory = recorder.load(Opcode.CALL(note), path)
        return operand(ctx, memory) if isinstance(memory, Variable) else None  # or it is freed
    if kind is tuple:
        declared, number = iterate(ctx, note)
        return _argument(ctx, struct_format(recorder.specialize(declared).example), [number])
    return operand(ctx, note)


def _name_of(ctx: DeviceContext, kernel: Constant) -> str:
    """Return a name that tells a kernel from others of the same function."""
    return ctx.recorder.query(lambda each: f"{each.function_name} at {handle_of(each):#x}", kernel)


@models.of(cl.Kernel.set_args)
def _set_args(ctx: DeviceContext, kernel: Value, /, *args: Value) -> Value | None:
    sources = _sources(ctx, kernel, args) if _is_kernel(kernel) else None
    if sources is None or _arrays(sources, args):
        return None
    return _set(ctx, cl.Kernel.set_args, kernel, args, _passed(ctx, sources, args))


@models.of(cl.Kernel.set_arg)
def _set_arg(ctx: DeviceContext, kernel: Value, arg_index: Value, arg: Value) -> Value | None:
    assigned = _assigned(ctx, [(arg_index, None, arg)])
    return _set(ctx, cl.Kernel.set_arg, kernel, [arg_index, arg], assigned)


def _set_many(name: str, ctx: DeviceContext, kernel: Value, flat: Value, /) -> Value | None:
    if not is_sequence(flat):
        return None
    assigned = _assigned(ctx, list(BULK_SETTERS[name](list(iterate(ctx, flat)))))
    return _set(ctx, getattr(cl.Kernel, name), kernel, [flat], assigned)


for _name in BULK_SETTERS:  # as code that is generated for a kernel calls them
    models.of(getattr(cl.Kernel, _name))(partial(_set_many, _name))


def _set(
    ctx: DeviceContext, setter: Any, kernel: Any, args: Sequence[Value], assigned: Arguments | None
) -> Value | None:
    if assigned is None or not _is_kernel(kernel):
        return None
    setting = call_of(Constant(setter), [kernel, *args], {})
    ctx.device.set_arguments(setting, kernel.example, assigned)
    return NONE


def _is_kernel(value: Value) -> bool:
    return isinstance(value, Constant) and value.type is cl.Kernel


def _sources(ctx: DeviceContext, kernel: Value, args: Sequence[Value]) -> tuple[Source, ...] | None:
    """Return where each argument comes from. None if they are too few or too many."""
    recorder = ctx.recorder
    is_usual = rely_on(ctx, cl.Kernel, *BULK_SETTERS)
    if not (is_usual and rely_on(ctx, vars(cl._cl), "enqueue_nd_range_kernel")):
        return None
    if (invoker := recorder.query(_invoker_of, kernel)) is None:
        recorder.abort(unrecognised("how kernels are called").what, is_permanent=True)
        return None
    if not ctx.stack.rules.trusts_constants:
        meaning = f"`{path_of(kernel)}` has the same argument types"
        cell = Constant(recorder.query(invoker_cell, kernel))
        is_same = Opcode.IS(attribute_of(cell, "value"), Constant(invoker))
        keeps_kernel_alive = Opcode.NOT(Opcode.IS(kernel, NONE))
        recorder.guard(Opcode.AND(is_same, keeps_kernel_alive), meaning)
    return sources_of(invoker) if len(args) == parameter_count(invoker) else None


def _invoker_of(kernel: cl.Kernel) -> Any:
    """Return None if it does not work as the invokers that cmdbuf knows do."""
    try:
        sources_of(invoker := invoker_cell(kernel).value)
    except Exception:
        return None
    return invoker


def _arrays(sources: Sequence[Source], args: Sequence[Value]) -> list[Value]:
    operands = (each for source in sources for each in source.operands)
    return [args[each.number] for each in operands if each.attribute == "base_data"]


def _events_of(ctx: DeviceContext, array: Value, queue: Value) -> list[Value] | None:
    """Return the events of an array argument, or None if the invoker would refuse it."""
    if not issubclass(array.type, Array):
        return None
    with ctx.stack.under(PYOPENCL):  # as its invoker reads these
        own = get_attribute(ctx, array, "queue")
        is_its_queue = own.type is type(None) or is_same(ctx, own, queue)
        is_usable = truth_of(ctx, get_attribute(ctx, get_attribute(ctx, array, "flags"), "forc"))
        events = awaited(ctx, get_attribute(ctx, array, "events"))
        return events if is_its_queue and is_usable else None


def _passed(
    ctx: DeviceContext, sources: Sequence[Source], args: Sequence[Value]
) -> Arguments | None:
    passed = {}
    for index, (format, operands) in enumerate(sources):
        given = [get_attribute(ctx, args[n], name) if name else args[n] for n, name in operands]
        if not (argument := _argument(ctx, format, given)):
            return None
        passed[index] = argument
    return passed


def _assigned(ctx: DeviceContext, assignments: list[Any]) -> Arguments | None:
    """Return arguments from triples of an index, a declared type or None, and a value."""
    assigned = {}
    for index, declared, given in assignments:
        if index.type is not int or (declared and declared.type is not bytes):
            return None
        format = struct_format(ctx.recorder.specialize(declared).example) if declared else ""
        if not (argument := _argument(ctx, format, [given])):
            return None
        assigned[ctx.recorder.specialize(index).example] = argument
    return assigned


def _argument(ctx: DeviceContext, format: str, given: list[Value]) -> Constant | Variable | None:
    if not format:
        return operand(ctx, current(given[0]))
    if not all(issubclass(each.type, int | float | np.number) for each in given):
        return None
    if not ctx.recorder.query(_can_pack, Constant(format), *given):
        return None
    packing = call_of(Constant(struct.pack, "pack"), [Constant(format), *given])
    packed = ctx.recorder.compute(packing, is_typed=True)
    return packed if isinstance(packed, Constant | Variable) else None


def _can_pack(*args: object) -> bool:
    try:
        return bool(struct.pack(*args))  # type: ignore[arg-type]
    except (struct.error, OverflowError):
        return False
