"""capture() and capture_step(), against the same code run eagerly."""

import inspect
import threading
import weakref
from contextlib import suppress

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest
from pyopencl import enqueue_nd_range_kernel
from pyopencl.clrandom import PhiloxGenerator
from support import (
    N,
    counter,
    holds,
    i32,
    make_image,
    make_queue,
    make_svm,
    pixels_of,
    python,
    refused,
    run,
    script,
    svm_values,
    upload,
    zeros,
)  # fmt: skip

import cmdbuf
from cmdbuf import CaptureError, State, capture, capture_step
from cmdbuf.opencl.internals import WeakObject


@pytest.fixture
def pool(queue):
    return cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))


def not_replayable(match):
    return refused(-59, rf"tests/[\w/]+.py:\d+: .*{match}", CaptureError)


def test_the_block_runs_and_is_recorded_however_it_launches(queue, kernels):
    data, copy, add = zeros(queue), zeros(queue), kernels.add
    set_arg = add.set_arg
    with capture(queue, max_commands=6) as cb:
        add(queue, (N,), None, data, i32(1)).wait()
        set_arg(1, i32(10))
        enqueue_nd_range_kernel(queue, add, (N,), None)
        add.set_args(data, i32(100))
        cl.enqueue_nd_range_kernel(
            queue=queue, kernel=add, global_work_size=iter([N]), local_work_size=None
        )
        add(queue, (0,), None, data, i32(7), allow_empty_ndrange=True)
        cl.enqueue_barrier(queue)
        queue.finish()
        cl.enqueue_copy(queue, copy, data)
        cl.enqueue_fill_buffer(queue, copy, i32(-1), 0, 4)
    assert (cb.state, cb.capacity.used_commands) == (State.EXECUTABLE, 5)
    holds(queue, data, 111)
    run(cb, repeat=2)
    holds(queue, copy, [-1] + [333] * (N - 1))


def test_uploads_are_snapshots_unless_live(queue):
    frozen, live, result = np.full(4, 1, i32), np.full(4, 2, i32), np.zeros(4, i32)
    a, b, rectangle = zeros(queue, 4), zeros(queue, 4), zeros(queue, 4)
    with capture(queue, live=[live, result], allow_reads=True) as cb:
        cl.enqueue_copy(queue, a, frozen)
        cl.enqueue_copy(queue, b, live[:2], dst_offset=8, is_blocking=False)
        cl.enqueue_copy(queue, result, b)
        places = {"buffer_origin": (4, 0), "host_origin": (4, 1), "region": (4, 2)}
        pitches = {"buffer_pitches": (8,), "host_pitches": (12,)}
        cl.enqueue_copy(queue, rectangle, np.arange(9, dtype=i32), **places, **pitches)
    frozen[:], live[:] = 8, 9
    for buffer in a, rectangle:
        cl.enqueue_fill_buffer(queue, buffer, i32(0), 0, 16)
    run(cb)
    holds(queue, a, 1)
    holds(queue, rectangle, [0, 4, 0, 7])
    assert list(result) == [0, 0, 9, 9]


def test_a_live_array_must_be_what_a_replay_would_upload(queue):
    live, a, b = np.zeros(N, i32), cl_array.zeros(queue, N, i32), cl_array.zeros(queue, N, i32)
    for reason, actions in [
        ("has changed since", [lambda: a.set(live), lambda: live.fill(1), lambda: b.set(live)]),
        ("has changed since", [lambda: a.get(ary=live), lambda: live.fill(2), lambda: b.set(live)]),
        ("never transferred", [lambda: a.set(live.copy())]),
    ]:
        with not_replayable(reason), capture(queue, live=[live]):
            for action in actions:
                action()
    rows, ticks = np.zeros((3, N), i32), iter(range(3))

    def window():
        memory = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=rows[next(ticks)])
        cl.enqueue_copy(queue, a.data, memory).wait()

    with not_replayable("different memory"):
        capture_step(window, queue, live=[rows])


def test_the_first_replay_follows_the_captured_work(queue, kernels, gate):
    data = zeros(queue)
    held = cl.enqueue_marker(queue, [gate])
    with capture(queue) as cb:
        kernels.stir(queue, (N,), None, data, i32(1))
    done = cb.enqueue(make_queue(queue.context))
    assert done.event.command_execution_status > 0
    gate.set_status(0)
    done.wait(), held.wait()
    holds(queue, data, 4)


def test_a_block_that_another_buffer_has_is_not_reused(queue, pool):
    total = cl_array.zeros(queue, N, i32)
    with capture(queue):
        inner = cmdbuf.CommandBuffer(queue)
        inner.copy_buffer(total, cl_array.zeros(queue, N, i32, allocator=pool).fill(5))
        inner.finalize()
        cl_array.empty(queue, N, i32, allocator=pool).fill(9)
        inner.enqueue()
    assert (total.get() == 5).all()


def test_a_buffer_made_with_contents_starts_each_replay_with_them(queue, kernels):
    with capture(queue) as cb:
        data = upload(queue, np.full(N, 5, i32))
        kernels.add(queue, (N,), None, data, i32(1))
    run(cb, repeat=3)
    holds(queue, data, 6)


def test_images(queue, images):
    pixels = np.arange(64, dtype=np.uint32).reshape(4, 4, 4)
    first, second, staging = make_image(queue, 0 * pixels), make_image(queue, pixels), zeros(queue)
    corner = {"origin": (0, 0), "region": (2, 2)}
    with capture(queue) as cb:
        cl.enqueue_copy(queue, first, pixels, pitches=(64,), **corner)
        cl.enqueue_fill_image(queue, second, np.ones(4, np.uint32), (0, 0), (4, 4))
        cl.enqueue_copy(queue, second, first, src_origin=(0, 0), dest_origin=(2, 2), region=(2, 2))
        cl.enqueue_copy(queue, staging, first, offset=0, **corner)
        cl.enqueue_copy(queue, second, staging, offset=0, origin=(0, 0), region=(4, 1))
    eager = pixels_of(queue, second)
    for image in first, second:
        cl.enqueue_fill_image(queue, image, np.zeros(4, np.uint32), (0, 0), (4, 4))
    run(cb)
    np.testing.assert_array_equal(pixels_of(queue, second), eager)
    with not_replayable("before the capture"), capture(queue):
        make_image(queue, pixels)


def test_svm(queue, kernels, svm):
    allocator = cl.tools.SVMPool(cl.tools.SVMAllocator(queue.context))
    total, host = make_svm(queue, np.zeros(N, i32)), np.full(N, 3, i32)

    def step():
        temporary = allocator(4 * N)
        cl.enqueue_svm_memfill(queue, temporary, i32(0))
        cl.enqueue_copy(queue, temporary, host)
        kernels.blend(queue, (N,), None, total, temporary).wait()

    cb = capture_step(step, queue)
    run(cb)
    assert (svm_values(queue, total) == 3 * (1 + 5 + 25 + 125)).all()
    source = make_svm(queue, host)
    with capture(queue) as cb:
        cl.enqueue_copy(queue, total, cl.SVM(source.buf))
    cl.enqueue_svm_memfill(queue, source, i32(7))
    run(cb)
    assert (svm_values(queue, total) == 7).all()
    with not_replayable("reads from the device"), capture(queue):
        svm_values(queue, total)


def test_enqueues_of_other_buffers(any_queue, kernels):
    inner, data = counter(any_queue, kernels, 2)
    with capture(any_queue) as cb:
        done = inner.enqueue(repeat=3)
        kernels.stir(any_queue, (N,), None, data, np.uint32(0), wait_for=[done.event]).wait()
    run(cb)
    holds(any_queue, data, (18 + 6) * 3)


def test_events_and_host_waits_become_edges(queue, unordered_queue, kernels):
    data, stir, expected = zeros(queue), kernels.stir, np.zeros(N, np.uint32)
    queues = [unordered_queue, queue, make_queue(queue.context, in_order=False)]
    with capture(queues) as cb:
        wait_for = None
        for value in range(60):
            on = queues[value % 3]
            event = stir(on, (N,), None, data, np.uint32(value), wait_for=wait_for)
            on.flush()
            wait_for = [[event], [cl.enqueue_marker(on, [event])], None, None, None][value % 5]
            [on.flush, on.flush, event.wait, on.finish, lambda e=event: cl.wait_for_events([e])][
                value % 5
            ]()
    first, second = cb.find("stir")[:2]
    assert cb.command(second).wait_for == (first,)
    run(cb, repeat=2)
    for value in [*range(60)] * 3:
        expected = expected * 3 + value
    holds(queue, data, expected, np.uint32)


def test_what_cannot_be_replayed_is_refused(queue, kernels, gate):
    array, other = cl_array.zeros(queue, N, i32), make_queue(queue.context)
    host = np.zeros(N, i32)
    for reason, action in [
        ("reads from the device", lambda: array.get()),
        ("reads from the device", lambda: array.get_async()),
        ("reads from the device", lambda: array.map_to_host(flags=cl.map_flags.READ)),
        ("maps memory for writing", lambda: array.map_to_host()),
        ("not captured", lambda: array.with_queue(other).fill(1)),
        ("raw handle", lambda: queue.int_ptr),
        ("callback", lambda: cl.enqueue_marker(queue).set_callback(0, id)),
        ("nested", lambda: capture(other).__enter__()),
        ("from host data", lambda: cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, 0, host)),
        ("recorded nothing", lambda: cl.enqueue_marker(queue)),
        ("user event", lambda: cl.enqueue_marker(queue, [gate])),
    ]:
        with not_replayable(reason), capture(queue) as cb:
            action()
        assert cb.state is State.RELEASED
    gate.set_status(0)


def test_a_swallowed_refusal_still_fails_the_capture(queue):
    array = cl_array.zeros(queue, N, i32)
    with not_replayable("reads"), capture(queue):
        array += 1
        with suppress(CaptureError):
            array.get()


def test_options_let_harmless_things_through(queue):
    array = cl_array.zeros(queue, N, i32)
    with capture(queue, allow_reads=True, allow_queue_handle=True) as cb:
        array += 1
        assert array.get()[0] == 1
        assert queue.int_ptr
    run(cb)
    assert array.get()[0] == 2


def test_arguments_set_beforehand_are_snapshotted_or_refused(queue, kernels):
    out, is_null = zeros(queue, 1), kernels.is_null
    is_null.set_args(out, None)
    if queue.device.platform.name in ("Portable Computing Language", "Oclgrind"):
        with refused(-52, "track_arguments", CaptureError), capture(queue):
            cl.enqueue_nd_range_kernel(queue, is_null, (1,), None)
        with refused(-52, "track_arguments"):
            cmdbuf.CommandBuffer(queue).nd_range_kernel(is_null, (1,), None)
        return
    cb = cmdbuf.CommandBuffer(queue)
    cb.nd_range_kernel(is_null, (1,), None)
    is_null.set_args(out, out)
    holds(queue, out, 0)
    run(cb)
    holds(queue, out, 2)


def test_tracked_arguments_are_known_and_die_with_their_kernel():
    body = """
        import pyopencl.tools
        cmdbuf.track_arguments()
        pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
        data, add, value = zeros(queue), kernels.add, np.array(1, i32)
        add.set_args(data, value)
        value[()] = 50
        with cmdbuf.capture(queue) as cb:
            cl.enqueue_nd_range_kernel(queue, add, (N,), None)
        add.set_arg(1, i32(10))
        direct = cmdbuf.CommandBuffer(queue)
        direct.nd_range_kernel(add, (N,), None)
        add.set_args(pool(256), value)
        run(cb), run(direct)
        del add
        print(download(queue, data)[0], pool.active_blocks)
    """
    assert python("-c", script(body)) == "12 0\n"


def test_what_one_capture_saw_is_not_trusted_by_the_next(queue, kernels):
    first, second, add = zeros(queue), zeros(queue), kernels.add
    with capture(queue):
        add(queue, (N,), None, first, i32(1))
    add.set_args(second, i32(1))
    with suppress(CaptureError):
        with capture(queue) as cb:
            cl.enqueue_nd_range_kernel(queue, add, (N,), None)
        run(cb)
    holds(queue, first, 1)


def test_temporaries_stay_the_buffers_own_and_are_reused(queue, pool):
    x = cl_array.zeros(queue, N, i32, allocator=pool)

    def held_by(steps):
        with capture(queue) as cb:
            for _ in range(steps):
                x[:] = (x + 1) * 2 - x - 1
        return cb, pool.active_bytes - x.base_data.size

    cb, one = held_by(1)
    cb.release()
    cb, hundred = held_by(100)
    assert hundred <= 2 * one
    later = [cl_array.zeros(queue, N, i32, allocator=pool) for _ in range(8)]
    run(cb)
    assert (x.get() == 201).all()
    assert not any(each.get().any() for each in later)
    cb.release()
    del later
    assert pool.active_blocks == 1


def test_blank_memory_that_outlives_the_capture_is_not_shared_with_it(queue, pool):
    x = cl_array.zeros(queue, N, i32, allocator=pool)
    with capture(queue) as cb:
        x += x + 1
        kept = cl_array.empty_like(x)
    kept.fill(9)
    run(cb)
    assert (x.get()[0], kept.get()[0]) == (3, 9)


@pytest.mark.parametrize("has_pool", [False, True], ids=["no pool", "pool"])
def test_temporaries_take_no_more_blocks_than_the_eager_loop(any_queue, pool, has_pool):
    x = cl_array.zeros(any_queue, N, i32, allocator=pool if has_pool else None)
    alive, counts = [], []

    def step():
        y = x
        for _ in range(40):
            y = y + 1
            alive.append(WeakObject(y.base_data))
            counts.append(sum(each() is not None for each in alive))
        x[:] = y

    cb = capture_step(step, any_queue, assume_repeats=True)
    arguments = (each for point in cb.find() for each in cb.command(point).args)
    blocks = {each.int_ptr for each in arguments if isinstance(each, cl.MemoryObjectHolder)}
    assert max(counts) <= len(blocks - {x.base_data.int_ptr}) == 2
    run(cb, repeat=2)
    assert (x.get() == 200).all()


def test_a_temporary_that_is_known_by_a_sub_buffer_stays_that_memory(queue, kernels):
    out, flags = zeros(queue), cl.mem_flags.READ_WRITE
    with capture(queue) as cb:
        whole = cl.Buffer(queue.context, flags, 4 * N)
        part = whole.get_sub_region(0, 4 * N)
        cl.enqueue_copy(queue, whole, out)
        del whole
        kernels.add(queue, (N,), None, part, i32(2))
        cl.enqueue_copy(queue, out, part)
        del part
    run(cb, repeat=2)
    holds(queue, out, 6)


@pytest.mark.parametrize("by_finalizer", [False, True], ids=["__del__", "weakref.finalize"])
def test_a_librarys_own_pool_does_not_get_recorded_memory_back(queue, kernels, by_finalizer):
    free, total = [], zeros(queue)

    class Tensor:
        def __init__(self, value):
            self.memory = free.pop() if free else zeros(queue)
            if by_finalizer:
                weakref.finalize(self, free.append, self.memory)
            cl.enqueue_fill_buffer(queue, self.memory, i32(value), 0, 4 * N)

        def add_to(self, buffer):
            kernels.blend(queue, (N,), None, buffer, self.memory)

    if not by_finalizer:
        Tensor.__del__ = lambda self: free.append(self.memory)
    with not_replayable("cannot see into"):
        capture_step(lambda: Tensor(1).add_to(zeros(queue)), queue)
    cb = capture_step(lambda: Tensor(1).add_to(total), queue, assume_repeats=True)
    later = [Tensor(7) for _ in range(4)]
    run(cb)
    holds(queue, total, 1 + 5 + 25 + 125)
    for tensor in later:
        holds(queue, tensor.memory, 7)


def test_pyopencl_is_left_as_it_was_even_after_an_exception(queue, kernels):
    subjects = cl, cl._cl, cl.Kernel, cl.CommandQueue, cl.Event, cl.Buffer
    before, data, add = [dict(vars(each)) for each in subjects], zeros(queue), kernels.add
    with pytest.raises(ZeroDivisionError), capture(queue) as cb:
        add(queue, (N,), None, data, i32(1))
        _ = 1 / 0
    assert [dict(vars(each)) for each in subjects] == before
    assert cb.state is State.RELEASED
    with pytest.raises(cl.LogicError) as caught:
        add(queue, (N,), (7,), data, i32(1))
    assert not any("cmdbuf/capture" in str(entry.path) for entry in caught.traceback)
    holds(queue, data, 1)


def test_other_threads_are_undisturbed(queue, kernels):
    data, results = zeros(queue), []

    def elsewhere(on):
        thread = threading.Thread(
            target=lambda: results.append(cl_array.zeros(on, 1, i32).get()[0])
        )
        thread.start()
        thread.join()

    with pytest.raises(CaptureError, match="another thread"), capture(queue) as cb:
        kernels.add(queue, (N,), None, data, i32(1))
        elsewhere(make_queue(queue.context))
    assert cb.capacity.used_commands == 1
    with not_replayable("another thread"), capture(queue):
        kernels.add(queue, (N,), None, data, i32(1))
        elsewhere(queue)
    assert results == [0, 0]


@pytest.mark.parametrize(
    "change",
    [
        "del cl._cl._enqueue_copy_buffer",
        "cl._cl.enqueue_nd_range_kernel = lambda *a: None",
        "cl.Kernel._set_arg_new_way = None",
    ],
)
def test_a_pyopencl_that_we_do_not_recognise_is_refused(change):
    body = f"""
        {change}
        with refused(-59, "does not recognise", cmdbuf.CaptureError), cmdbuf.capture(queue):
            pass
        print("refused")
    """
    assert python("-c", script(body)) == "refused\n"


def test_capture_step_takes_three_real_steps_and_lets_the_first_set_up(queue, pool):
    x, state = cl_array.zeros(queue, N, i32, allocator=pool), {}

    def step():
        if not state:
            state["ones"] = cl_array.to_device(queue, x.get() + 1, allocator=pool)
        x[:] = x + state["ones"]
        state["double"] = 2 * x

    cb = capture_step(step, queue, pool=cmdbuf.CommandPool(max_buffers=1))
    assert x.get()[0] == 3
    run(cb, repeat=7)
    assert (x.get()[0], state["double"].get()[0]) == (10, 20)


@pytest.mark.parametrize("pooled", [False, True])
def test_capture_step_names_what_does_not_repeat(queue, kernels, pool, pooled):
    allocator = pool if pooled else None
    x, y, *batches = (cl_array.zeros(queue, N, np.float32, allocator=allocator) for _ in range(5))
    ticks, history, random = iter(range(1, 999)), [], PhiloxGenerator(queue.context, seed=1)

    def rebind():
        nonlocal x
        x = x + 1

    def swap():
        nonlocal x, y
        y[:] = x
        x, y = y, x

    for cause, step in [
        ("scalar that changes.*varying", lambda: x.__iadd__(next(ticks))),
        ("scalar that changes", lambda: random.fill_uniform(x)),
        ("rebinds", rebind),
        ("swapped", swap),
        ("bytes change", lambda: x.set(np.full(N, next(ticks), np.float32))),
        ("bytes change", lambda: upload(queue, np.full(N, next(ticks)))),
        ("sequence of commands differs", lambda: [x.fill(1) for _ in range(next(ticks) % 2 + 1)]),
        ("launch size", lambda: kernels.add(queue, (next(ticks),), None, x.data, i32(0))),
        ("different memory", lambda: x.__iadd__(batches.pop())),
        ("keeps a new result", lambda: history.append(x + 1)),
    ]:
        with not_replayable(cause):
            capture_step(step, queue)


def test_varying_lists_only_the_launches_that_changed(queue):
    x, clock = cl_array.zeros(queue, N, i32), iter(range(1, 9))

    def step():
        x[:] = 2 * x + next(clock) * (x * 0 + 1)

    cb = capture_step(step, queue, varying="axpb")
    assert len(cb.find("axpb")) > 1
    ((point, (number,)),) = cb.varying.items()
    cb.update(point, args={number: cmdbuf.Series([4, 5])})
    run(cb, repeat=2)
    assert (x.get() == (((1 * 2 + 2) * 2 + 3) * 2 + 4) * 2 + 5).all()


def test_a_time_step_takes_its_time_from_a_series(queue):
    x, clock = cl_array.zeros(queue, N, np.float32), iter(np.arange(10, dtype=np.float32))
    advance = cl.elementwise.ElementwiseKernel(
        queue.context, "float *x, float t", "x[i] = x[i] / 2 + t", "advance"
    )
    line = inspect.currentframe().f_lineno + 1
    cb = capture_step(lambda: advance(x, next(clock)), queue, varying=["advance"])
    assert cb.find(line=line) == cb.find(line=f"test_capture.py:{line}") == cb.find("advance")
    cb.update(cb.find("advance"), args={2: cmdbuf.Series(list(clock))})
    run(cb, repeat=7)
    expected = np.float32(0)
    for time in range(10):
        expected = expected / 2 + np.float32(time)
    assert (x.get() == expected).all()
