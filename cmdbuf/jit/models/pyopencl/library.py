"""Which of PyOpenCL's own Python is inlined, and models for the rest.

Nothing of pyopencl.array is written again here. Only what would make a poor trace is modelled:
its caches, which go by shapes and types, and its lists of events.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import array as cl_array
from pyopencl import tools
from pyopencl.array import Array

from cmdbuf.jit.data import NUMBERS, TYPES_IGNORE_VALUES, module_of
from cmdbuf.jit.ir import Opcode, attribute_of, leaves
from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.models.pyopencl import enqueues, launches, waits
from cmdbuf.jit.models.pyopencl.summaries import summarized
from cmdbuf.jit.models.python.attributes import get_attribute
from cmdbuf.jit.models.python.classes import rely_on
from cmdbuf.jit.models.python.containers import unpacked
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.profile import OBJECT_LIMIT
from cmdbuf.jit.trace.evaluation import call_of
from cmdbuf.jit.trace.stack import PYOPENCL
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Keywords,
    Value,
    Variable,
    Virtual,
    concrete,
    current,
    is_fixed,
    is_plain,
    path_of,
    sequence_of,
)
from cmdbuf.opencl.queues import Queue, queue_of

_INLINED = {
    "pyopencl",
    *(f"pyopencl.{name}" for name in ("array", "clmath", "clrandom", "elementwise")),
    *(f"pyopencl.{name}" for name in ("reduction", "scan", "algorithm", "bitonic_sort")),
}
_HELPERS = ("pyopencl.tools", "pyopencl.characterize", "pyopencl.compyte", "pytools")
_GETTERS = ("pyopencl.array", "pyopencl.clmath")
_LAYOUT = "shape", "dtype", "strides", "size", "context", "queue"
_ALLOCATORS = tools.DeferredAllocator, tools.ImmediateAllocator, tools.MemoryPool
# The ids of the helpers that read no more of an array than its layout, or of a number its type.
_BY_LAYOUT = {
    *map(id, (cl_array._get_common_dtype, cl_array._get_truedivide_dtype)),
    *map(id, (Array._get_sizes, Array.flags.fget)),
}
_RUNNER = cl_array.elwise_kernel_runner(len).__code__  # which calls a getter for its kernel
if not {"shape", "strides"} <= {*inspect.signature(Array.__init__).parameters}:
    raise TypeError("the parameters of Array have changed")
_models = Models()
_BORROWERS = set(map(id, [*enqueues.NATIVES.values(), cl.Event.wait, cl.wait_for_events]))
_TRANSFERS = {id(enqueues.NATIVES[name]) for name in ("read_buffer", "write_buffer")}


def _module_of(function: Any) -> str:
    """Return the module of a function's code. A wrapper's `__module__` names what it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_inlined(function: FunctionType) -> bool:
    """Return whether a function is PyOpenCL's own, and is to be inlined under its rules."""
    owner, _, name = function.__qualname__.partition(".")
    makes_kernels = name == "__init__" and owner != "Array"
    return _module_of(function) in _INLINED and owner != "Program" and not makes_kernels


def blocks(function: Value, keywords: Keywords) -> bool:
    """Return whether a call is a transfer that has ended when it returns."""
    given = keywords.get("is_blocking", Constant(True))
    is_plain_transfer = isinstance(function, Constant) and id(function.example) in _TRANSFERS
    return is_plain_transfer and isinstance(given, Constant) and given.example is True


def queue_in(args: Sequence[Value]) -> Queue | None:
    """Return the queue among an enqueue's arguments, if it is constant."""
    is_known = args and isinstance(args[0], Constant) and issubclass(args[0].type, cl.CommandQueue)
    try:
        return queue_of(concrete(args[0])) if is_known else None
    except cl.Error:  # PyOpenCL has the last word
        return None


def is_own(function: Value) -> bool:
    module = getattr(function.example, "__module__", "") if isinstance(function, Constant) else ""
    return str(module).partition(".")[0] == "pyopencl"


def only_borrows(function: Value) -> bool:
    """Return whether it keeps no list that it is given, and only waits for any event."""
    return isinstance(function, Constant) and id(function.example) in _BORROWERS


def allocate(
    ctx: DeviceContext, allocator: Value, args: list[Value], keywords: Keywords
) -> Value | None:
    """Model a call of one of PyOpenCL's allocators. A subclass may do more, so it is not one."""
    if not isinstance(allocator, Constant | Variable) or allocator.type not in _ALLOCATORS:
        return None
    is_usual = not keywords and rely_on(ctx, allocator.type, "__call__")
    return enqueues.allocate(ctx, allocator, args) if is_usual else None


def call(
    ctx: DeviceContext, function: Constant, args: list[Value], keywords: Keywords
) -> Value | None:
    """Model a call of a function of PyOpenCL's. Returns None if no model covers it."""
    callee = function.example
    if function.type is cl.Kernel:
        return launches.call(ctx, function, args, keywords)
    if callee is cl.Buffer and not rely_on(ctx, cl.Buffer, "__init__"):
        return None
    for models in _models, waits.models, enqueues.models:
        if result := models.call(ctx, callee, args, keywords):
            ctx.recorder.device_calls += models is not _models
            return result
    if _is_query(callee, args) and all(map(is_fixed, (*args, *keywords.values()))):
        return ctx.recorder.fold(call_of(function, args, keywords))
    if ctx.stack.rules is not PYOPENCL:
        return None
    is_cached = hasattr(callee, "__wrapped__") and _module_of(callee) not in _INLINED
    is_getter = ctx.stack.codes[-1] is _RUNNER and _module_of(callee) in _GETTERS
    if (is_cached and is_own(function)) or is_getter or id(callee) in _BY_LAYOUT:
        ctx.recorder.rely_on_callees(function)
        return _by_layout(ctx, function, args, keywords)
    if _module_of(callee).startswith(_HELPERS) and all(map(is_plain, args)) and not keywords:
        return ctx.recorder.compute(call_of(function, args, keywords))
    return None


def _is_query(callee: Any, args: Sequence[Value]) -> bool:
    """Return whether a call only asks something whose answer never changes."""
    name = getattr(callee, "__name__", "")
    if callee is cl.LocalMemory or callee is cl.get_cl_header_version or callee is tools.bitlog2:
        return True
    is_handle = bool(args) and args[0].type in (cl.CommandQueue, cl.Device, cl.Kernel, cl.Context)
    is_known = _module_of(callee) in ("pyopencl._monkeypatch", "pyopencl.characterize")
    return is_handle and is_known and any(part in name for part in ("get_", "has_"))


def _first_holds(ctx: DeviceContext, args: Sequence[Value], kind: type) -> bool:
    """Return whether the first argument is an array whose dtype holds every number of a type."""
    if not (args and issubclass(args[0].type, Array)):
        return False
    dtype = unpacked(ctx, get_attribute(ctx, args[0], "dtype"))
    return isinstance(dtype, Constant) and np.can_cast(kind, dtype.example)


def _by_layout(
    ctx: DeviceContext, function: Constant, args: Sequence[Value], keywords: Keywords
) -> Value | None:
    """Model a function that reads only the layouts of arrays, and the types of numbers."""

    def described(value: Value) -> Value:
        if issubclass(value.type, Array):
            fields = [unpacked(ctx, get_attribute(ctx, value, name)) for name in _LAYOUT]
            expr = call_of(Constant(_stand_in), fields, {})
            if all(map(is_fixed, fields)):
                return summarized(ctx, leaves(expr), partial(ctx.recorder.fold, expr))  # type: ignore[return-value]
            return ctx.recorder.compute(expr)
        # An int's dtype goes by its size, but a fill's kernel goes by the array alone.
        has_dtype = value.type is not int or function.example.__name__ == "_fill"
        is_number = isinstance(value, Variable) and value.type in NUMBERS and has_dtype
        # A kernel's getter reads a number's dtype, which no numpy picks by its value.
        ignores_value = TYPES_IGNORE_VALUES or id(function.example) not in _BY_LAYOUT
        ignores_value = ignores_value or (is_number and _first_holds(ctx, args, value.type))
        is_typed = is_number and ignores_value and not hasattr(function.example, "__wrapped__")
        return Constant(value.type(1)) if is_typed else unpacked(ctx, value)

    args, keywords = [*map(described, args)], {k: described(v) for k, v in keywords.items()}
    given = *args, *keywords.values()
    if not all(isinstance(each, Constant | Variable) or is_plain(each) for each in given):
        return None
    expr = call_of(function, args, keywords)
    if not all(map(is_fixed, leaves(expr))):
        path = f"{path_of(function)}({', '.join(map(path_of, args))}) at {ctx.recorder.line}"
        return ctx.recorder.load(expr, path=path, limit=OBJECT_LIMIT)
    operands = [function, Constant(tuple(keywords)), *given]
    result = summarized(ctx, operands, partial(ctx.recorder.fold, expr))
    assert result is not None
    is_generator = module_of(result.type) == "pyopencl.clrandom"  # cached, but it has a state
    return (
        ctx.recorder.load(Opcode.VALUE(result), path="the default generator")
        if is_generator
        else result
    )


def _stand_in(*layout: Any) -> Array:
    array = object.__new__(Array)
    vars(array).update(zip(_LAYOUT, layout, strict=True), _flags=None)
    return array


def before_inlining(ctx: DeviceContext, function: Value, bound: Keywords) -> None:
    """Specialize on a new array's layout while that can be, even if variables gave it."""
    if isinstance(function, Constant) and function.example is Array.__init__:
        if issubclass(bound["shape"].type, int | np.integer):
            bound["shape"] = sequence_of(tuple, [bound["shape"]])
        for name in "shape", "strides":
            bound[name] = enqueues.settled(ctx, bound[name], name)


@_models.of(Array.add_event)
def _add_event(ctx: DeviceContext, array: Value, event: Value, /) -> Value:
    events, is_own = current(get_attribute(ctx, array, "events")), ctx.device.is_own(event)
    if isinstance(events, Virtual):
        events.is_events = True
        if is_own and isinstance(event, Variable):
            ctx.events.queues[event.var] = ctx.device.queue()
        events.parts[:] = [*_not_before(ctx, events.parts, event), event]
    elif isinstance(events, Variable) and is_own and isinstance(event, Variable):
        ctx.device.note_event(events, event)
    else:
        ctx.residual_call(Constant(Array.add_event), [array, event], {})
    return NONE


def _not_before(ctx: DeviceContext, events: list[Value], latest: Value) -> list[Value]:
    """Return the events that the latest does not imply, as it does those of its own queue."""

    def queue_of_event(event: Value) -> Queue | None:
        return ctx.events.queues.get(event.var) if isinstance(event, Variable) else None

    queue = queue_of_event(latest)
    return [each for each in events if queue is None or queue_of_event(each) is not queue]


def _memory_property(name: str) -> None:
    @_models.of(vars(cl.MemoryObjectHolder)[name].fget)
    def model(ctx: DeviceContext, memory: Value, /) -> Value:
        if ctx.device.is_fresh(memory):  # which this must not make a replay allocate
            return ctx.recorder.fold(attribute_of(memory, name))
        return ctx.recorder.load(attribute_of(memory, name), path=f"{memory.path}.{name}")


@_models.of(vars(cl.MemoryObjectHolder)["int_ptr"].fget)
def _handle(ctx: DeviceContext, memory: Value, /) -> Value:
    """Model `int_ptr`. It is no mere load, since whoever has the handle has the memory."""
    return ctx.recorder.compute(
        attribute_of(memory, "int_ptr"), path=f"{memory.path}.int_ptr", is_typed=True
    )


for _name in "type", "size", "flags":
    _memory_property(_name)
