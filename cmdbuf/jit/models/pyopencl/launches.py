"""Models of the native calls that set a kernel's arguments, and that launch it."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.models.pyopencl.enqueues import (
    NATIVES,
    awaited,
    is_ready,
    keep_apart,
    models,
    operand,
    settled,
)
from cmdbuf.jit.models.python.containers import is_sequence
from cmdbuf.jit.trace.device import Arguments, Enqueue
from cmdbuf.jit.trace.evaluation import call_template, path_of
from cmdbuf.jit.trace.values import NONE, Constant, Value, Variable, current
from cmdbuf.opencl.internals import BULK_SETTERS, unrecognised
from cmdbuf.opencl.invokers import Source, invoker_cell, parameter_count, sources_of

if TYPE_CHECKING:
    from cmdbuf.jit.interpret.tracer import Tracer

_FALSE = Constant(False)


def call(
    tracer: "Tracer", kernel: Constant, args: Sequence[Value], keywords: dict[str, Value]
) -> Value | None:
    if not tracer.rely_on(cl.Kernel, "__call__"):
        return None
    return models.call(tracer, cl.Kernel, [kernel, *args], keywords)


@models.of(cl.Kernel)
def _call(
    tracer: "Tracer", kernel: Constant, queue: Value, size: Value, local: Value, /, *args: Value,
    global_offset: Value = NONE, g_times_l: Value = _FALSE, allow_empty_ndrange: Value = _FALSE,
    wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    if not _is_kernel(kernel) or not is_ready(tracer, queue):
        return None
    sources, waits = _sources(tracer, kernel, args), awaited(tracer, wait_for)
    if sources is None or waits is None:
        return None
    for array in _arrays(sources, args):
        if (events := _events_of(tracer, array, queue)) is None:
            return None
        waits += events
    if (passed := _passed(tracer, sources, args)) is None:
        return None
    keywords = {"global_offset": global_offset, "g_times_l": g_times_l, "wait_for": wait_for}
    enqueue = call_template(kernel, [queue, size, local, *args], keywords)
    geometry = size, local, global_offset, g_times_l
    return _launch(tracer, enqueue, queue, waits, kernel, geometry, passed)


@models.of(NATIVES["nd_range_kernel"])
def _enqueue(
    tracer: "Tracer", queue: Value, kernel: Value, global_work_size: Value, local_work_size: Value,
    global_work_offset: Value = NONE, wait_for: Value = NONE, g_times_l: Value = _FALSE,
    allow_empty_ndrange: Value = _FALSE,
) -> Value | None:  # fmt: skip
    if not _is_kernel(kernel) or not is_ready(tracer, queue):
        return None
    if (waits := awaited(tracer, wait_for)) is None:
        return None
    sizes = global_work_size, local_work_size, global_work_offset
    given = queue, kernel, *sizes, wait_for, g_times_l
    enqueue = call_template(Constant(NATIVES["nd_range_kernel"]), given, {})
    return _launch(tracer, enqueue, queue, waits, kernel, (*sizes, g_times_l), None)


def _launch(
    tracer: "Tracer", enqueue: Enqueue, queue: Any, waits: list[Value], kernel: Any,
    geometry: Sequence[Value], passed: Arguments | None,
) -> Value | None:  # fmt: skip
    sizes = tracer.sequence(tuple, [settled(tracer, each, "launch's size") for each in geometry])
    if not isinstance(sizes, Constant):
        return None
    keep_apart(tracer, waits)
    is_visible = not tracer.in_library
    done = tracer.device.launch(enqueue, queue, waits, kernel.now, sizes, passed, is_visible)
    tracer.tape.visits.launches += bool(done)
    return done


@models.of(cl.Kernel.set_args)
def _set_args(tracer: "Tracer", kernel: Value, /, *args: Value) -> Value | None:
    sources = _sources(tracer, kernel, args) if _is_kernel(kernel) else None
    if sources is None or _arrays(sources, args):
        return None
    return _set(tracer, cl.Kernel.set_args, kernel, args, _passed(tracer, sources, args))


@models.of(cl.Kernel.set_arg)
def _set_arg(tracer: "Tracer", kernel: Value, arg_index: Value, arg: Value) -> Value | None:
    assigned = _assigned(tracer, [(arg_index, None, arg)])
    return _set(tracer, cl.Kernel.set_arg, kernel, [arg_index, arg], assigned)


def _set_many(name: str, tracer: "Tracer", kernel: Value, flat: Value, /) -> Value | None:
    if not is_sequence(flat):
        return None
    assigned = _assigned(tracer, list(BULK_SETTERS[name](list(tracer.items(flat)))))
    return _set(tracer, getattr(cl.Kernel, name), kernel, [flat], assigned)


for _name in BULK_SETTERS:  # as code that is generated for a kernel calls them
    models.of(getattr(cl.Kernel, _name))(partial(_set_many, _name))


def _set(
    tracer: "Tracer", setter: Any, kernel: Any, args: Sequence[Value], assigned: Arguments | None
) -> Value | None:
    if assigned is None or not _is_kernel(kernel):
        return None
    setting = call_template(Constant(setter), [kernel, *args], {})
    tracer.device.set_arguments(setting, kernel.now, assigned)
    return NONE


def _is_kernel(value: Value) -> bool:
    return isinstance(value, Constant) and value.kind is cl.Kernel


def _sources(tracer: "Tracer", kernel: Value, args: Sequence[Value]) -> tuple[Source, ...] | None:
    """Return where each argument comes from. None if they are too few or too many."""
    tape = tracer.tape
    is_usual = tracer.rely_on(cl.Kernel, *BULK_SETTERS)
    if not (is_usual and tracer.rely_on(vars(cl._cl), "enqueue_nd_range_kernel")):
        return None
    if (invoker := tape.fact(_invoker_of, kernel)) is None:
        tape.abandon(unrecognised("how kernels are called").what, is_hopeless=True)
        return None
    if not tracer.in_library:
        meaning = f"`{path_of(kernel)}` has the same argument types"
        cell = Constant(tape.fact(invoker_cell, kernel))
        guard = "{}.value is {} and {} is not None"  # the last keeps the kernel alive
        tape.decide(guard, cell, Constant(invoker), kernel, meaning=meaning)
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


def _events_of(tracer: "Tracer", array: Value, queue: Value) -> list[Value] | None:
    """None if the invoker would refuse the array."""
    if not issubclass(array.kind, Array):
        return None
    outer, tracer.in_library = tracer.in_library, True
    try:
        own = tracer.attribute(array, "queue")
        is_its_queue = own.kind is type(None) or tracer.is_same(own, queue)
        is_usable = tracer.truth(tracer.attribute(tracer.attribute(array, "flags"), "forc"))
        events = awaited(tracer, tracer.attribute(array, "events"))
        return events if is_its_queue and is_usable else None
    finally:
        tracer.in_library = outer


def _passed(tracer: "Tracer", sources: Sequence[Source], args: Sequence[Value]) -> Arguments | None:
    passed = {}
    for index, (format, operands) in enumerate(sources):
        given = [tracer.attribute(args[n], name) if name else args[n] for n, name in operands]
        if not (argument := _argument(tracer, format, given)):
            return None
        passed[index] = argument
    return passed


def _assigned(tracer: "Tracer", assignments: list[Any]) -> Arguments | None:
    """Each has an index, a declared type or None, and a value."""
    assigned = {}
    for index, declared, given in assignments:
        if index.kind is not int or (declared and declared.kind is not bytes):
            return None
        format = tracer.tape.pin(declared).now.decode().replace("c", "b") if declared else ""
        if not (argument := _argument(tracer, format, [given])):
            return None
        assigned[tracer.tape.pin(index).now] = argument
    return assigned


def _argument(tracer: "Tracer", format: str, given: list[Value]) -> Constant | Variable | None:
    if not format:
        return operand(tracer, current(given[0]))
    if not all(issubclass(each.kind, int | float | np.number) for each in given):
        return None
    template, *values = call_template(Constant(struct.pack, "pack"), [Constant(format), *given], {})
    if not tracer.tape.fact(_can_pack, *values[1:]):
        return None
    packed = tracer.tape.compute(template, *values, is_typed=True)
    return packed if isinstance(packed, Constant | Variable) else None


def _can_pack(*args: object) -> bool:
    try:
        return bool(struct.pack(*args))  # type: ignore[arg-type]
    except (struct.error, OverflowError):
        return False
