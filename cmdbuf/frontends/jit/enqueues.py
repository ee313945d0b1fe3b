"""Models of PyOpenCL's native calls that become part of a segment: launches, copies and fills.

Any other enqueue, and one whose sizes keep changing, is handed over.
"""

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.frontends.jit.builtins import Models
from cmdbuf.frontends.jit.constants import SIZE_PATIENCE
from cmdbuf.frontends.jit.containers import is_sequence
from cmdbuf.frontends.jit.tape import call_template, path_of
from cmdbuf.frontends.jit.values import (
    NONE,
    Constant,
    Spread,
    Value,
    Variable,
    current,
    is_plain,
)
from cmdbuf.ir.command import Command
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.opencl.internals import enqueue_functions
from cmdbuf.opencl.invokers import Source, invoker_cell, parameter_count, sources_of

if TYPE_CHECKING:
    from cmdbuf.frontends.jit.tracer import Tracer

models = Models()
NATIVES = {name: function for name, (function, _) in enqueue_functions().items()}
_ZERO, _FALSE, _WHOLE = Constant(0), Constant(False), Constant(-1)


def settled(tracer: "Tracer", value: Value, what: str) -> Value:
    """A size, as a Constant unless it has had several values here."""
    value = tracer.sequence(tuple, list(tracer.items(value))) if is_sequence(value) else value
    if isinstance(value, Constant) or not is_plain(value):
        return value
    parts = ", ".join(map(path_of, getattr(value, "parts", [value])))
    path = f"({parts}), the {what} at {tracer.tape.line}"
    return tracer.tape.load("{}", value, path=path, patience=SIZE_PATIENCE)


def allocate(tracer: "Tracer", maker: Constant, args: Sequence[Value]) -> Value | None:
    given = [settled(tracer, each, "size") for each in args]
    constants = [each for each in given if isinstance(each, Constant)]
    is_known = given and len(constants) == len(given) and constants[-1].now
    return tracer.device.allocate(maker, *constants) if is_known else None


@models.of(cl.Buffer)
def _buffer(tracer: "Tracer", context: Value, flags: Value, size: Value) -> Value | None:
    return allocate(tracer, Constant(cl.Buffer), [context, flags, size])


@models.of(cl.Kernel)
def _launch(
    tracer: "Tracer", kernel: Constant, queue: Value, size: Value, local: Value, /, *args: Value,
    global_offset: Value = NONE, g_times_l: Value = _FALSE, allow_empty_ndrange: Value = _FALSE,
    wait_for: Value = NONE,
) -> Value | None:  # fmt: skip
    tape = tracer.tape
    if kernel.kind is not cl.Kernel or not _is_ready(tracer, queue):
        return None
    assert isinstance(queue, Constant)
    geometry = [
        settled(tracer, e, "launch's size") for e in (size, local, global_offset, g_times_l)
    ]
    sizes, waits = tracer.sequence(tuple, geometry), _events(tracer, wait_for)
    invoker = tape.fact(_invoker_of, kernel)
    if not tracer.in_library:
        meaning = f"`{path_of(kernel)}` has the same argument types"
        guarded = Constant(tape.fact(invoker_cell, kernel)), Constant(invoker), kernel
        tape.decide(
            "{}.value is {} and {} is not None", *guarded, meaning=meaning
        )  # keeps it alive
    if not isinstance(sizes, Constant) or waits is None or len(args) != parameter_count(invoker):
        return None
    sources = sources_of(invoker)
    operands = (each for source in sources for each in source.operands)
    for array in (args[each.number] for each in operands if each.attribute == "base_data"):
        if (events := _events_of(tracer, array, queue)) is None:
            return None
        waits += events
    arguments = [each for source in sources if (each := _argument(tracer, source, args))]
    if len(arguments) < len(sources):
        return None
    keywords = {"global_offset": global_offset, "g_times_l": g_times_l, "wait_for": wait_for}
    enqueue = call_template(kernel, [queue, size, local, *args], keywords)
    _keep_apart(tracer, waits)
    tape.visits.launches += 1
    return tracer.device.launch(
        enqueue, queue, waits, kernel.now, sizes, arguments, is_visible=not tracer.in_library
    )


def _invoker_of(kernel: cl.Kernel) -> Any:
    return invoker_cell(kernel).value


def _is_ready(tracer: "Tracer", queue: Value) -> bool:
    """A segment has one queue."""
    if not isinstance(queue, Constant) or not issubclass(queue.kind, cl.CommandQueue):
        return False
    if tracer.device.is_elsewhere(queue):
        tracer.pause()
    return True


def _keep_apart(tracer: "Tracer", waits: list[Value]) -> None:
    """A segment waits as a whole, but earlier commands must not wait for a user event."""
    if any(issubclass(each.kind, cl.UserEvent) for each in waits):
        tracer.pause()


def _events(tracer: "Tracer", given: Value) -> list[Value] | None:
    if not is_sequence(given):
        return [] if given.kind is type(None) else None
    events = list(tracer.items(given, spreads=True))
    is_valid = all(isinstance(each, Spread) or issubclass(each.kind, cl.Event) for each in events)
    return events if is_valid else None


def _events_of(tracer: "Tracer", array: Value, queue: Value) -> list[Value] | None:
    """None if the invoker would refuse the array."""
    if not issubclass(array.kind, Array):
        return None
    outer, tracer.in_library = tracer.in_library, True
    try:
        own = tracer.attribute(array, "queue")
        is_its_queue = own.kind is type(None) or tracer.is_same(own, queue)
        is_usable = tracer.truth(tracer.attribute(tracer.attribute(array, "flags"), "forc"))
        events = _events(tracer, tracer.attribute(array, "events"))
        return events if is_its_queue and is_usable else None
    finally:
        tracer.in_library = outer


def _argument(
    tracer: "Tracer", source: Source, args: Sequence[Value]
) -> Constant | Variable | None:
    given = [tracer.attribute(args[n], name) if name else args[n] for n, name in source.operands]
    if not source.format:
        return _operand(tracer, current(given[0]))
    if not all(issubclass(each.kind, int | float | np.number) for each in given):
        return None
    pack = Constant(struct.pack, "pack")
    template, *values = call_template(pack, [Constant(source.format), *given], {})
    if not tracer.tape.fact(_can_pack, *values[1:]):
        return None
    packed = tracer.tape.compute(template, *values, is_typed=True)
    return packed if isinstance(packed, Constant | Variable) else None


def _can_pack(*args: object) -> bool:
    try:
        return bool(struct.pack(*args))  # type: ignore[arg-type]
    except (struct.error, OverflowError):
        return False


def _operand(tracer: "Tracer", given: Value) -> Constant | Variable | None:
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
        return given if issubclass(given.kind, cl.MemoryObjectHolder) else None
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
    if not _is_ready(tracer, queue):
        return None
    assert isinstance(queue, Constant)
    operands = [each for value in given if (each := _operand(tracer, value))]
    sizes = [settled(tracer, each, "offset or size") for each in numbers]
    constants = [
        Constant(int(each.now))
        for each in sizes
        if isinstance(each, Constant) and isinstance(each.now, int | np.integer)
    ]
    is_memory = [issubclass(each.kind, cl.MemoryObjectHolder) for each in given]
    waits = _events(tracer, wait_for)
    if len(operands) + len(constants) < len(given) + len(numbers) or waits is None:
        return None
    if is_memory != [True, name == "copy_buffer"] or not all(c.now >= -1 for c in constants):
        return None
    enqueue = call_template(Constant(NATIVES[name]), [queue, *given, *numbers, wait_for], {})
    _keep_apart(tracer, waits)
    return tracer.device.transfer(enqueue, queue, waits, command, *operands, *constants)
