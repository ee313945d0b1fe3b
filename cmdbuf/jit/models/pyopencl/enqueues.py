"""Models of PyOpenCL's native calls that become part of a segment: allocations, copies and fills.

launches.py has kernels. Any other enqueue, and one whose sizes keep changing, is handed over.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from pyopencl import tools

from cmdbuf.ir.command import Command
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.jit.models.python.containers import is_sequence
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.profile import SIZE_PATIENCE
from cmdbuf.jit.trace.evaluation import call_template, path_of
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Spread,
    Value,
    Variable,
    is_fixed,
    is_plain,
)
from cmdbuf.opencl.internals import enqueue_functions

if TYPE_CHECKING:
    from cmdbuf.jit.interpret.tracer import Tracer

models = Models()
NATIVES = {name: function for name, (function, _) in enqueue_functions().items()}
_ZERO, _WHOLE = Constant(0), Constant(-1)


def settled(tracer: "Tracer", value: Value, what: str) -> Value:
    """A size, as a Constant unless it has had several values here."""
    value = tracer.sequence(tuple, list(tracer.items(value))) if is_sequence(value) else value
    if isinstance(value, Constant) or not is_plain(value):
        return value
    parts = ", ".join(map(path_of, getattr(value, "parts", [value])))
    path = f"({parts}), the {what} at line {tracer.tape.line and tracer.tape.line.number}"
    return tracer.tape.load("{}", value, path=path, patience=SIZE_PATIENCE)


def allocate(tracer: "Tracer", maker: Constant | Variable, args: Sequence[Value]) -> Value | None:
    given = [settled(tracer, each, "size") for each in args]
    constants = [each for each in given if isinstance(each, Constant)]
    is_known = given and len(constants) == len(given) and constants[-1].now
    return tracer.device.allocate(maker, *constants) if is_known else None


@models.of(cl.Buffer)
def _buffer(tracer: "Tracer", context: Value, flags: Value, size: Value) -> Value | None:
    return allocate(tracer, Constant(cl.Buffer), [context, flags, size])


def _allocator_model(kind: type) -> None:
    @models.of(kind)
    def model(tracer: "Tracer", *args: Value) -> Value | None:
        """It has no state, so one will do for every call."""
        given = call_template(Constant(kind), args, {})
        return tracer.tape.fold(*given, path="an allocator") if all(map(is_fixed, args)) else None


_allocator_model(tools.DeferredAllocator)
_allocator_model(tools.ImmediateAllocator)


@models.of(cl.MemoryObject.release, tools.PooledBuffer.release)
def _release(tracer: "Tracer", memory: Value, /) -> Value:
    if isinstance(memory, Variable) and tracer.device.is_fresh(memory):
        tracer.device.release(memory)
        return NONE
    return tracer.hand_over(f"{path_of(memory)}.release()", "{}.release()", memory)


def is_ready(tracer: "Tracer", queue: Value) -> bool:
    """A segment has one queue."""
    if not isinstance(queue, Constant) or not issubclass(queue.kind, cl.CommandQueue):
        return False
    if tracer.device.is_elsewhere(queue):
        tracer.pause()
    return True


def keep_apart(tracer: "Tracer", waits: list[Value]) -> None:
    """Start a new segment, if the commands so far must not share these waits."""
    is_gate = any(issubclass(each.kind, cl.UserEvent) for each in waits)
    if is_gate or (waits and tracer.device.would_hold_up(waits)):
        tracer.pause()


def awaited(tracer: "Tracer", given: Value) -> list[Value] | None:
    """None if it is not a list of events."""
    if not is_sequence(given):
        return [] if given.kind is type(None) else None
    events = tracer.all_events(given) or list(tracer.items(given))
    is_valid = all(isinstance(each, Spread) or issubclass(each.kind, cl.Event) for each in events)
    return events if is_valid else None


def operand(tracer: "Tracer", given: Value) -> Constant | Variable | None:
    """Memory, bytes, or a Constant that a kernel takes as it is."""
    if given.kind is np.void or (
        is_plain(given) and issubclass(given.kind, np.generic | np.ndarray)
    ):
        has_any_size = given.kind in (np.ndarray, np.void)
        if has_any_size and not tracer.tape.decide("{0}.flags.c_contiguous * {0}.nbytes", given):
            return None
        given = tracer.tape.compute("b''.join(({},))", given, path="its bytes", is_typed=True)
        return given if isinstance(given, Constant | Variable) else None
    if isinstance(given, Variable):
        if given.kind is bytes:
            return given if tracer.tape.decide("len({})", given) else None
        return given if issubclass(given.kind, tracer.device.memory_kinds) else None
    is_taken = given.kind in (bytes, type(None), cl.LocalMemory, cl.Sampler)
    return given if isinstance(given, Constant) and is_taken else None


@models.of(NATIVES["copy_buffer"])
def _copy(
    tracer: "Tracer", queue: Value, src: Value, dst: Value, byte_count: Value = _WHOLE,
    src_offset: Value = _ZERO, dst_offset: Value = _ZERO, wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    def command(src: Any, dst: Any, size: int, src_offset: int, dst_offset: int) -> Command:
        size = min(src.value.size, dst.value.size) if size < 0 else size
        return Copy(dst, src, size, src_offset, dst_offset)

    numbers = byte_count, src_offset, dst_offset
    return _transfer(tracer, "copy_buffer", command, queue, [src, dst], numbers, wait_for)


@models.of(NATIVES["fill_buffer"])
def _fill(
    tracer: "Tracer", queue: Value, mem: Value, pattern: Value, offset: Value, size: Value,
    wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    return _transfer(tracer, "fill_buffer", Fill, queue, [mem, pattern], (offset, size), wait_for)


def _transfer(
    tracer: "Tracer", name: str, command: Callable[..., Command], queue: Value,
    given: list[Value], numbers: Sequence[Value], wait_for: Value,
) -> Value | None:  # fmt: skip
    if not is_ready(tracer, queue):
        return None
    assert isinstance(queue, Constant)
    operands = [each for value in given if (each := operand(tracer, value))]
    sizes = [settled(tracer, each, "offset or size") for each in numbers]
    constants = [
        Constant(int(each.now))
        for each in sizes
        if isinstance(each, Constant) and isinstance(each.now, int | np.integer)
    ]
    is_memory = [issubclass(each.kind, cl.MemoryObjectHolder) for each in given]
    waits = awaited(tracer, wait_for)
    if len(operands) + len(constants) < len(given) + len(numbers) or waits is None:
        return None
    if is_memory != [True, name == "copy_buffer"] or not all(c.now >= -1 for c in constants):
        return None
    enqueue = call_template(Constant(NATIVES[name]), [queue, *given, *numbers, wait_for], {})
    keep_apart(tracer, waits)
    return tracer.device.transfer(enqueue, queue, waits, command, *operands, *constants)
