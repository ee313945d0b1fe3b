"""Models of PyOpenCL's native calls that become part of a segment: allocations, copies and fills.

launches.py has kernels, and waits.py has reads and uploads. Any other enqueue, or one whose sizes
keep changing, is a residual call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import tools

from cmdbuf.ir.command import Command
from cmdbuf.ir.transfers import Fill
from cmdbuf.jit.data import bytes_of, contiguous_bytes
from cmdbuf.jit.ir import Opcode
from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.models.python.containers import is_sequence, iterate
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.profile import SIZE_LIMIT
from cmdbuf.jit.trace.evaluation import applied, call_of
from cmdbuf.jit.trace.values import (
    NONE,
    AllEvents,
    Constant,
    Value,
    Variable,
    is_fixed,
    is_plain,
    path_of,
    sequence_of,
)
from cmdbuf.opencl.internals import enqueue_functions
from cmdbuf.record.enqueues import copy_command

models = Models()
NATIVES = {name: function for name, (function, _) in enqueue_functions().items()}
_ZERO, _WHOLE = Constant(0), Constant(-1)


def settled(ctx: DeviceContext, value: Value, what: str) -> Value:
    """Return a size as a Constant, unless it has had several values here."""
    value = sequence_of(tuple, list(iterate(ctx, value))) if is_sequence(value) else value
    if isinstance(value, Constant) or not is_plain(value):
        return value
    parts = ", ".join(map(path_of, getattr(value, "parts", [value])))
    path = f"({parts}), the {what} at line {ctx.recorder.line and ctx.recorder.line.number}"
    return ctx.recorder.load(Opcode.VALUE(value), path=path, limit=SIZE_LIMIT)


def allocate(ctx: DeviceContext, maker: Constant | Variable, args: Sequence[Value]) -> Value | None:
    """Model an allocation. Returns None unless its size is constant, and not zero."""
    given = [settled(ctx, each, "size") for each in args]
    constants = [each for each in given if isinstance(each, Constant)]
    is_known = given and len(constants) == len(given) and constants[-1].example
    return ctx.device.allocate(maker, *constants) if is_known else None


@models.of(cl.Buffer)
def _buffer(ctx: DeviceContext, context: Value, flags: Value, size: Value) -> Value | None:
    return allocate(ctx, Constant(cl.Buffer), [context, flags, size])


def _allocator_model(kind: type) -> None:
    @models.of(kind)
    def model(ctx: DeviceContext, *args: Value) -> Value | None:
        """Model the making of an allocator. It has no state, so one serves every call."""
        given = call_of(Constant(kind), args, {})
        return ctx.recorder.fold(given, path="an allocator") if all(map(is_fixed, args)) else None


_allocator_model(tools.DeferredAllocator)
_allocator_model(tools.ImmediateAllocator)


@models.of(cl.MemoryObject.release, tools.PooledBuffer.release)
def _release(ctx: DeviceContext, memory: Value, /) -> Value:
    if isinstance(memory, Variable) and ctx.device.is_fresh(memory):
        ctx.device.release(memory)
        return NONE
    return ctx.graph_break(f"{path_of(memory)}.release()", applied(release, memory))


def release(memory: Any) -> None:
    """Release memory by its own method, which a command buffer may have shadowed."""
    memory.release()


def is_ready(ctx: DeviceContext, queue: Value) -> bool:
    """Return whether a command can be recorded on a queue. Another queue ends the segment."""
    if not isinstance(queue, Constant) or not issubclass(queue.type, cl.CommandQueue):
        return False
    if ctx.device.is_elsewhere(queue):
        ctx.effects.end_fragment()
    return True


def keep_apart(ctx: DeviceContext, waits: list[Value]) -> None:
    """Start a new segment, if the commands so far must not share these waits."""
    is_gate = any(issubclass(each.type, cl.UserEvent) for each in waits)
    if is_gate or (waits and ctx.device.would_hold_up(waits)):
        ctx.effects.end_fragment()


def awaited(ctx: DeviceContext, given: Value) -> list[Value] | None:
    """Return the events of a wait list, or None if it is not a list of events."""
    if not is_sequence(given):
        return [] if given.type is type(None) else None
    events = ctx.events.all_in(given) or list(iterate(ctx, given))
    is_valid = all(
        isinstance(each, AllEvents) or issubclass(each.type, cl.Event) for each in events
    )
    return events if is_valid else None


def operand(ctx: DeviceContext, given: Value) -> Constant | Variable | None:
    """Return an argument as memory, bytes or a Constant that a kernel takes, or else None."""
    if given.type is np.void or (
        is_plain(given) and issubclass(given.type, np.generic | np.ndarray)
    ):
        has_any_size = given.type in (np.ndarray, np.void)
        if has_any_size and not ctx.recorder.guard(applied(contiguous_bytes, given)):
            return None
        given = ctx.recorder.compute(
            applied(bytes_of, Opcode.TUPLE(given)), "its bytes", is_typed=True
        )
        return given if isinstance(given, Constant | Variable) else None
    if isinstance(given, Variable):
        if given.type is bytes:
            return given if ctx.recorder.guard(Opcode.LEN(given)) else None
        return given if issubclass(given.type, ctx.device.memory_types) else None
    is_taken = given.type in (bytes, type(None), cl.LocalMemory, cl.Sampler)
    return given if isinstance(given, Constant) and is_taken else None


@models.of(NATIVES["copy_buffer"])
def _copy(
    ctx: DeviceContext, queue: Value, src: Value, dst: Value, byte_count: Value = _WHOLE,
    src_offset: Value = _ZERO, dst_offset: Value = _ZERO, wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    numbers = byte_count, src_offset, dst_offset
    return _transfer(ctx, "copy_buffer", copy_command, queue, [src, dst], numbers, wait_for)


@models.of(NATIVES["fill_buffer"])
def _fill(
    ctx: DeviceContext, queue: Value, mem: Value, pattern: Value, offset: Value, size: Value,
    wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    return _transfer(ctx, "fill_buffer", Fill, queue, [mem, pattern], (offset, size), wait_for)


def _transfer(
    ctx: DeviceContext, name: str, command: Callable[..., Command], queue: Value,
    given: list[Value], numbers: Sequence[Value], wait_for: Value,
) -> Value | None:  # fmt: skip
    if not is_ready(ctx, queue):
        return None
    assert isinstance(queue, Constant)
    operands = [each for value in given if (each := operand(ctx, value))]
    sizes = [settled(ctx, each, "offset or size") for each in numbers]
    constants = [
        Constant(int(each.example))
        for each in sizes
        if isinstance(each, Constant) and isinstance(each.example, int | np.integer)
    ]
    is_memory = [issubclass(each.type, cl.MemoryObjectHolder) for each in given]
    waits = awaited(ctx, wait_for)
    if len(operands) + len(constants) < len(given) + len(numbers) or waits is None:
        return None
    if is_memory != [True, name == "copy_buffer"] or not all(c.example >= -1 for c in constants):
        return None
    enqueue = call_of(Constant(NATIVES[name]), [queue, *given, *numbers, wait_for], {})
    keep_apart(ctx, waits)
    return ctx.device.transfer(enqueue, queue, waits, command, *operands, *constants)
