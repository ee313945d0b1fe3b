"""Captures of native calls. Run by test_tracking.py."""

import ctypes
import operator
import signal
import threading
from ctypes import byref, c_float, c_void_p
from functools import partial, reduce

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import floats
from native_support import (
    BYTES,
    COPY_HOST_PTR,
    LOADER,
    READ_WRITE,
    REGION,
    SOURCE,
    call,
    enqueue,
    sizes,
)

import cmdbuf

capture_step = partial(cmdbuf.capture_step, assume_repeats=True)  # no proof sees into C


@pytest.fixture
def axpb(context):
    """Model a C library that makes a kernel for each launch, as CLBlast does."""
    program = call("CreateProgramWithSource", context, 1, byref(ctypes.c_char_p(SOURCE)), 0, 0)
    call("BuildProgram", program, 0, 0, b"", 0, 0)

    def launch(queue, out, x, a, after=None):
        kernel = call("CreateKernel", program, b"axpb", 0)
        for index, memory in enumerate((out, x)):
            call(
                "SetKernelArg",
                kernel,
                index,
                8,
                byref(c_void_p(getattr(memory, "int_ptr", memory))),
            )
        call("SetKernelArg", kernel, 2, 4, byref(c_float(a)))
        event = enqueue("NDRangeKernel", queue, kernel, 1, 0, sizes(8), 0, after=after)
        call("ReleaseKernel", kernel)
        return event

    return launch


@pytest.mark.parametrize("optimize", [False, True])
def test_launches_transfers_and_scratch_memory(queue, context, axpb, optimize):
    x, expected = floats(queue), np.arange(8, dtype=np.float32)

    def step():
        scratch = call("CreateBuffer", context, READ_WRITE | COPY_HOST_PTR, BYTES, bytes(BYTES), 0)
        axpb(queue, scratch, scratch, 3)  # ones, if each replay starts from the zeros
        enqueue("CopyBuffer", queue, x.data, scratch, 0, 16, 16)
        enqueue("FillBuffer", queue, scratch, byref(c_float(5)), 4, 0, 4)
        enqueue("WriteBuffer", queue, scratch, 1, 4, 4, byref(c_float(7)))
        axpb(queue, x.data, scratch, 2)
        call("ReleaseMemObject", scratch)
        x[:] = x - x[3]

    cb = capture_step(step, queue, optimize=optimize)
    cb.enqueue(repeat=4).wait()
    for _ in range(7):
        expected = 2 * np.float32([5, 7, 1, 1, *expected[:4]]) + 1
        expected -= expected[3]
    assert (x.get() == expected).all()
    assert len(cb.find("axpb")) == 2


def test_native_launches_merge_with_their_neighbours(queue, axpb):
    x = floats(queue)
    with cmdbuf.capture(queue, optimize=True) as cb:
        for _ in range(4):
            axpb(queue, x.data, x.data, 1)
            x += 1
    cb.enqueue(repeat=3).wait()
    assert (x.get() == np.arange(8) + 32).all()
    assert cb.optimization_report().launches == 1


def test_a_pools_block_stays_with_the_recording(queue, axpb):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    x = floats(queue)

    def step():
        temporary = cla.empty(queue, 8, np.float32, allocator=pool)
        axpb(queue, temporary.data, x.data, 1)
        axpb(queue, x.data, temporary.data, 1)

    cb = capture_step(step, queue)
    others = [cla.zeros(queue, 8, np.float32, allocator=pool) for _ in range(4)]
    cb.enqueue(repeat=2).wait()
    assert (x.get() == np.arange(8) + 10).all()
    assert not any(each.get().any() for each in others)


def test_a_pools_block_stays_with_a_native_sub_buffer(queue, axpb):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    x, block = floats(queue), pool(2 * BYTES)
    with cmdbuf.capture(queue) as cb:
        part = call("CreateSubBuffer", block, 0, REGION, sizes(0, BYTES), 0)
        axpb(queue, part, x.data, 1)
        axpb(queue, x.data, part, 1)
        call("ReleaseMemObject", part)
        del block
    other = cla.zeros(queue, 16, np.float32, allocator=pool)
    cb.enqueue(repeat=2).wait()
    assert (x.get() == np.arange(8) + 6).all() and not other.get().any()


@pytest.fixture(params=[int, c_void_p, partial(ctypes.cast, typ=ctypes.POINTER(c_float))])
def tensor(request, queue, context, axpb):
    """Pool raw handles, and take memory only when it is needed, as tinygrad does."""
    free = []

    class Tensor:
        def allocate(self):
            new = partial(call, "CreateBuffer", context, READ_WRITE, BYTES, 0, 0)
            self.handles = {"device": free.pop() if free else request.param(new())}
            return self

        def __del__(self):
            free.append(self.handles["device"])

        @property
        def int_ptr(self):
            return ctypes.cast(self.handles["device"], c_void_p).value

        def plus_one(self, out=None):
            axpb(queue, out := out or Tensor().allocate(), self, 1)
            return out

        def first(self):
            enqueue("ReadBuffer", queue, self, 1, 0, 4, byref(value := c_float()))
            return value.value

    def filled(value):
        made = Tensor().allocate()
        enqueue("FillBuffer", queue, made, byref(c_float(value)), 4, 0, BYTES)
        return made

    return filled


@pytest.mark.parametrize("spare", [0, 5])
def test_a_pool_of_raw_handles_does_not_get_recorded_memory_back(queue, tensor, spare):
    x = [tensor(0) for _ in range(1 + spare)][-1]
    cb = capture_step(lambda: x.plus_one().plus_one(out=x), queue)
    others = [tensor(-1) for _ in range(8)]
    cb.enqueue(repeat=2).wait()
    assert x.first() == 10 and {each.first() for each in others} == {-1}


@pytest.mark.parametrize("spare", [0, 5])
def test_a_block_that_rebinds_a_raw_handle_is_refused(queue, tensor, spare):
    x = [tensor(0) for _ in range(1 + spare)][-1]
    with cmdbuf.capture(queue):
        result = x.plus_one().plus_one()
    assert result.first() == 2
    state = tensor(0)
    with pytest.raises(cmdbuf.CaptureError, match="update it in place"), cmdbuf.capture(queue):
        state = state.plus_one()


@pytest.mark.parametrize("made", ["before", "within"])
def test_memory_that_the_library_keeps_is_refused_if_it_is_written(queue, context, axpb, made):
    x, new = floats(queue), partial(call, "CreateBuffer", context, READ_WRITE, BYTES, 0, 0)
    block = new() if made == "before" else None
    with pytest.raises(cmdbuf.CaptureError, match="C code keeps"), cmdbuf.capture(queue):
        axpb(queue, block := block or new(), x.data, 1)
    with cmdbuf.capture(queue) as cb:
        axpb(queue, x.data, block, 2)
    x.fill(0)
    cb.enqueue().wait()
    assert (x.get() == 2 * np.arange(8) + 3).all()


def test_a_refusal_names_the_caller_of_generated_code(queue):
    x, generated = floats(queue), eval("lambda x: x.get()")
    with pytest.raises(cmdbuf.CaptureError, match=r"^\S*tracked.py:"), cmdbuf.capture(queue):
        generated(x)


def test_handles_from_before_the_capture_can_be_rebound(queue, axpb):
    x, y = floats(queue), floats(queue)
    handles = queue.int_ptr, x.data.int_ptr, x.data.int_ptr
    with cmdbuf.capture(queue, mutable=True) as cb:
        axpb(*handles, 2)
    cb.rebind(x, y)
    cb.enqueue().wait()
    assert (x.get() == y.get()).all() and y.get()[7] == 15


def test_events_between_queues_become_edges(queue, context, axpb):
    x, other = floats(queue), cl.CommandQueue(context)
    with cmdbuf.capture([queue, other]) as cb:
        first = axpb(queue, x.data, x.data, 2)
        call("Flush", queue)
        axpb(other, x.data, x.data, 3, after=first)
        call("Finish", other)
        axpb(queue, x.data, x.data, 1)
    assert not cb.find_races()
    cb.enqueue().wait()
    assert (x.get() == 36 * np.arange(8) + 35).all()


def test_rectangles_and_live_arrays(queue):
    x, y = floats(queue), floats(queue, [0] * 8)
    given, read = np.float32([1, 2]), np.zeros(8, np.float32)
    square = sizes(0, 0, 0), sizes(0, 0, 0), sizes(8, 2, 1), 16, 0
    with cmdbuf.capture(queue, live=[given, read], allow_reads=True) as cb:
        enqueue("WriteBufferRect", queue, x.data, 1, *square, 8, 0, np.float32([9] * 4).tobytes())
        enqueue("WriteBuffer", queue, x.data, 1, 0, 8, given.ctypes.data)
        enqueue("CopyBufferRect", queue, x.data, y.data, *square, 8, 0)
        enqueue("ReadBuffer", queue, y.data, 1, 0, BYTES, read.ctypes.data)
    given[:] = 3, 4
    x.fill(0)
    cb.enqueue()
    assert read.tolist() == [3, 4, 9, 9, 0, 0, 0, 0]


def test_a_host_write_between_native_transfers_is_refused(queue):
    x, host = floats(queue), np.zeros(8, np.float32)
    with (
        pytest.raises(cmdbuf.CaptureError, match="live array has changed"),
        cmdbuf.capture(queue, live=[host]),
    ):
        enqueue("ReadBuffer", queue, x.data, 0, 0, BYTES, host.ctypes.data)
        call("Finish", queue)
        host += 1
        enqueue("WriteBuffer", queue, x.data, 1, 0, BYTES, host.ctypes.data)


def test_images(queue, context):
    if not queue.device.image_support:
        pytest.skip("the device has no images")
    x, y = floats(queue), floats(queue)
    pixel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    first, second = (cl.create_image(context, READ_WRITE, pixel, (2, 1)) for _ in range(2))
    origin, both = sizes(0, 0, 0), sizes(2, 1, 1)
    with cmdbuf.capture(queue) as cb:
        enqueue("CopyBufferToImage", queue, x.data, first, 0, origin, both)
        enqueue("FillImage", queue, first, np.float32([9] * 4).tobytes(), origin, sizes(1, 1, 1))
        enqueue("CopyImage", queue, first, second, origin, origin, both)
        enqueue("CopyImageToBuffer", queue, second, y.data, origin, both, 0)
    x *= 2
    cb.enqueue().wait()
    assert y.get().tolist() == [9, 9, 9, 9, 8, 10, 12, 14]


def test_a_librarys_changing_state_is_refused(queue, axpb):
    x, counter = floats(queue), iter(range(9))
    with pytest.raises(cmdbuf.CaptureError, match=r"cannot see into.*assume_repeats=True"):
        cmdbuf.capture_step(lambda: axpb(queue, x.data, x.data, 1), queue)
    with pytest.raises(cmdbuf.CaptureError, match="argument 2 of axpb is a scalar that changes"):
        capture_step(lambda: axpb(queue, x.data, x.data, next(counter)), queue)


def test_what_cannot_be_recorded_is_refused(queue, context, axpb):
    x, other = floats(queue), cl.CommandQueue(context)
    handles = queue.int_ptr, x.data.int_ptr, x.data.int_ptr
    thread = threading.Thread(target=axpb, args=(*handles, 1))
    for reason, work in {
        "reads from the device": lambda: enqueue(
            "ReadBuffer", queue, x.data, 1, 0, 4, byref(c_float())
        ),
        "not captured": lambda: (axpb(other, x.data, x.data, 1), other.finish()),
        "another thread": lambda: (thread.start(), thread.join()),
        "no work came through": lambda: queue.int_ptr,
    }.items():
        with pytest.raises(cmdbuf.CaptureError, match=reason), cmdbuf.capture(queue):
            work()
            x.fill(1)
        queue.finish()


def test_ctrl_c_within_a_library_is_not_lost(queue):
    press = partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
    finish = partial(LOADER.clFinish, c_void_p(queue.int_ptr))
    with pytest.raises(KeyboardInterrupt), cmdbuf.capture(queue):
        list(map(operator.call, [press, finish, finish]))  # with no Python in between


def test_a_destructor_may_wait_while_an_exception_is_raised(queue):
    x = floats(queue)
    with cmdbuf.capture(queue) as cb, pytest.raises(ZeroDivisionError):
        print(cl.enqueue_copy(queue, x.data, np.ones(8, np.float32), is_blocking=False), 1 / 0)
    x.fill(0)
    cb.enqueue().wait()
    assert (x.get() == 1).all()


def test_pyopencls_own_calls_are_recorded_once(queue):
    x = floats(queue)
    with cmdbuf.capture(queue) as inner:
        x += 1
    with cmdbuf.capture(queue) as outer:
        x *= 2
        inner.enqueue()
    outer.enqueue().wait()
    assert (x.get() == 4 * np.arange(8) + 7).all()


def test_jit_makes_a_librarys_call_each_time(queue, axpb):
    x, factors = cla.zeros(queue, 8, np.float32), iter(range(1, 7))
    library = ctypes.CFUNCTYPE(None, c_void_p)(lambda at: axpb(queue, at, at, next(factors)))

    @cmdbuf.jit(strict=True, optimize=True)
    def step():
        x[:] = x + 1
        library(x.data.int_ptr)
        x[:] = x - 1

    for _ in range(6):
        step()
    assert (x.get() == reduce(lambda value, factor: (value + 1) * factor, range(1, 7), 0)).all()
    assert step.stats.replays >= 4
