"""Models of the calls that wait for the device, and of reads and uploads, which may.

A replay waits only where the host could notice: before it stores, looks into a numpy array, makes a
residual call, turns to another queue, or returns. A wait that is not modelled is a residual call.
"""

from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.ir import Opcode, attribute_of
from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.models.pyopencl.enqueues import (
    NATIVES,
    awaited,
    is_ready,
    keep_apart,
    operand,
)
from cmdbuf.jit.models.python.attributes import get_attribute
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.trace.evaluation import call_of
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Value,
    Variable,
    Virtual,
    concrete,
    current,
    is_plain,
)

models = Models()
_ZERO, _TRUE = Constant(0), Constant(True)
_PATTERN_SIZES = 1, 2, 4, 8, 16, 32, 64, 128


def _defer_wait(ctx: DeviceContext, events: list[Value] | None) -> bool:
    """Put off a wait, if the segment has one of the events and its queue orders the others."""
    own = [each for each in events or () if ctx.device.is_own(each)]
    if not (events and own and ctx.device.may_defer_waits()) or ctx.device.would_hold_up(events):
        return False
    ctx.device.wait_for(*own)
    ctx.recorder.host_arrays.note_deferred(ctx.effects.end_fragment)
    return True


@models.of(cl.Event.wait)
def _wait(ctx: DeviceContext, event: Value, /) -> Value | None:
    return NONE if _defer_wait(ctx, [event]) else None


@models.of(cl.wait_for_events)
def _wait_for_events(ctx: DeviceContext, events: Value, /) -> Value | None:
    is_known = isinstance(events, Virtual) and ctx.device.queue()  # or it may have any length
    return NONE if is_known and _defer_wait(ctx, awaited(ctx, events)) else None


@models.of(cl.CommandQueue.finish)
def _finish_queue(ctx: DeviceContext, queue: Value, /) -> Value | None:
    is_ours = (
        isinstance(queue, Constant) and ctx.device.queue() and not ctx.device.is_elsewhere(queue)
    )
    if not (is_ours and ctx.device.may_defer_waits()):
        return None
    ctx.device.wait_for_all()
    ctx.recorder.host_arrays.note_deferred(ctx.effects.end_fragment)
    return NONE


@models.of(Array.finish)
def _finish_array(ctx: DeviceContext, array: Value, /) -> Value:
    events = current(get_attribute(ctx, array, "events")) if ctx.device.queue() else NONE
    if isinstance(events, Virtual) and _defer_wait(ctx, awaited(ctx, events)):
        events.parts.clear()
        return NONE
    return ctx.residual_call(Constant(Array.finish), [array], {})


@models.of(NATIVES["read_buffer"])
def _read(
    ctx: DeviceContext, queue: Value, mem: Value, hostbuf: Value, src_offset: Value = _ZERO,
    wait_for: Value = NONE, is_blocking: Value = _TRUE,
) -> Value | None:  # fmt: skip
    return _transfer(ctx, "read_buffer", queue, mem, hostbuf, src_offset, wait_for, is_blocking)


@models.of(NATIVES["write_buffer"])
def _upload(
    ctx: DeviceContext, queue: Value, mem: Value, hostbuf: Value, dst_offset: Value = _ZERO,
    wait_for: Value = NONE, is_blocking: Value = _TRUE,
) -> Value | None:  # fmt: skip
    return _transfer(ctx, "write_buffer", queue, mem, hostbuf, dst_offset, wait_for, is_blocking)


def _transfer(
    ctx: DeviceContext, name: str, queue: Any, memory: Value, host: Value, offset: Value,
    wait_for: Value, is_blocking: Value,
) -> Value | None:  # fmt: skip
    is_read = name == "read_buffer"
    is_memory = isinstance(memory, Variable) and issubclass(memory.type, cl.MemoryObjectHolder)
    is_host = is_plain(host) and issubclass(host.type, np.ndarray | np.number | bytes)
    is_usual = offset.type is int and is_blocking.type is bool and isinstance(is_blocking, Constant)
    if not (ctx.device.is_replayed and is_memory and is_host and is_usual and is_ready(ctx, queue)):
        return None
    if not is_read:  # NVIDIA's driver copies the array at once, ahead of any read into it
        ctx.recorder.host_arrays.before(Opcode.VALUE(host))
    pattern = None if is_read else _pattern(ctx, host)
    if (waits := awaited(ctx, wait_for)) is None:
        return None
    keep_apart(ctx, waits)
    if not ctx.device.may_defer_waits():
        return None
    blocks = bool(concrete(is_blocking))
    operands = Constant(NATIVES[name]), queue, memory, host, offset
    enqueue = call_of(operands[0], [*operands[1:], wait_for, is_blocking])
    done = ctx.device.host_transfer(
        enqueue, queue, waits, operands, is_read=is_read, is_blocking=blocks, pattern=pattern
    )
    if done:
        ctx.recorder.host_arrays.note_deferred(ctx.effects.catch_up, is_read=is_read)
        if blocks:
            ctx.device.wait_for(done)
    return done


def _pattern(ctx: DeviceContext, host: Value) -> Constant | Variable | None:
    """Return the bytes of an upload, if a fill can take them and no command changes them."""
    if host.type is np.ndarray:
        if not ctx.recorder.host_arrays.is_new(host):
            return None
        size = ctx.recorder.load(attribute_of(host, "nbytes"), f"{host.path}.nbytes")
        if not isinstance(size, Constant) or size.example not in _PATTERN_SIZES:
            return None
    return None if host.type is bytes else operand(ctx, host)
