"""A capture accounts for all that the program does: it replays it or refuses it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle
from types import ModuleType, SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest
from support import (
    N,
    counter,
    holds,
    i32,
    make_queue,
    make_svm,
    python,
    refused,
    run,
    script,
    svm_values,
    zeros,
)

import cmdbuf
from cmdbuf import CaptureError, CommandBuffer, capture, capture_step
from cmdbuf.capture.live import _Bytes
from cmdbuf.capture.session import open_sessions


def not_replayable(match):
    return pytest.raises(CaptureError, match=rf"tests/[\w/]+.py:\d+: .*{match}")


def refused_for(match):
    return pytest.raises(CaptureError, match=match)


def unproved(step, queue, **options):
    return capture_step(step, queue, assume_repeats=True, **options)


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(function, *args).result()


@pytest.fixture
def x(queue):
    return cl_array.zeros(queue, N, i32)


# Refusals


def test_a_refusal_comes_after_whole_steps_and_lists_every_cause(queue, x):
    other, ticks, trace = make_queue(queue.context), count(1), cl_array.zeros(queue, N, i32)

    def step():
        tick = next(ticks)
        x.__iadd__(tick)
        x.get()
        cl.enqueue_marker(other)
        trace[tick] = x[5]
        cl.enqueue_fill_buffer(queue, zeros(queue, tick).get_sub_region(0, 4), i32(0), 0, 4)
        cl.enqueue_fill_buffer(queue, cl.Buffer(queue.context, 1, 16 * tick), i32(0), 0, 4)
        x.__isub__(tick)

    with pytest.raises(CaptureError) as caught:
        capture_step(step, queue, steps=9)
    for cause in [
        "reads from the device",
        "not captured",
        "scalar that changes",
        "offset of a slice that moves from step to step (byte 8, then 12)",
        "(32 bytes, then 48 bytes)",
        "3 steps ran",
    ]:
        assert cause in str(caught.value)
    assert next(ticks) == 4
    assert not x.get().any()


def test_a_refused_block_runs_to_its_end(queue, x):
    with pytest.raises(CaptureError, match=r"(?s)reads.*nested.*ran to its end"), capture(queue):
        x += 1
        x.get()
        with capture(queue):
            x += 10
        x += 100
    assert (x.get() == 111).all()


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ("cl.enqueue_fill_buffer = lambda *a: None", "fill_buffer"),
        ("cl.Kernel.__call__ = lambda *a: None", "kernel launches"),
    ],
)
def test_an_enqueue_that_slips_past_fails_the_self_test(change, missed):
    body = f"""
        {change}
        for _ in range(2):
            with refused(-59, "self-test.*{missed}", cmdbuf.CaptureError):
                cmdbuf.capture_step(lambda: print("ran"), queue)
        print("refused")
    """
    assert python("-c", script(body)) == "refused\n"


OPENING_AND_CLOSING = {
    *("__enter__", "__exit__", "_leave", "begin", "end", "abandon"),
    *("open", "close", "hold", "release"),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["block", "step"])
def test_ctrl_c_as_a_capture_opens_or_closes_leaves_none_open(queue, x, kind):
    def work():
        if kind == "step":
            capture_step(lambda: x.__iadd__(0), queue)
        else:
            with capture(queue):
                x.__iadd__(0)

    def trace(frame, event, _):
        nonlocal countdown
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if "/capture/" not in file or name not in OPENING_AND_CLOSING:
            return None
        if event != "line":
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt
        return trace

    work()
    tracebacks, tracer = [], sys.gettrace()  # a notebook keeps them
    for instant in count(1):
        countdown = instant
        sys.settrace(trace)
        try:
            work()
        except KeyboardInterrupt as interruption:
            tracebacks.append(interruption)
        finally:
            sys.settrace(tracer)
        assert (open_sessions, sys.getprofile(), cmdbuf.buffer.interceptors) == ({}, None, [])
        if countdown > 0:
            break
    assert len(tracebacks) > 10
    with ExitStack() as stack:
        cb = stack.enter_context(capture(queue))
        x += 1
    run(cb)
    assert (x.get() == 2).all()


# Work that is not seen


@pytest.mark.parametrize("how", ["kernel", "sub-buffer", "copy", "buffer", "temporary"])
def test_a_workers_queue_on_the_captured_memory_is_refused(queue, kernels, how):
    own, add = make_queue(queue.context), kernels.add
    inner, data = counter(own, kernels)
    part = data.get_sub_region(0, 16)

    def step():
        memory = zeros(queue) if how == "temporary" else data
        add(queue, (N,), None, memory, i32(1)).wait()
        work = {
            "sub-buffer": lambda: add(own, (4,), None, part, i32(1)),
            "copy": lambda: cl.enqueue_copy(own, data, np.ones(N, i32)),
            "buffer": inner.enqueue,
        }.get(how, lambda: add(own, (N,), None, memory, i32(1)))
        in_a_thread(lambda: work().wait())

    with not_replayable("another thread uses the captured memory"):
        capture_step(step, queue)


def test_a_workers_queue_on_other_memory_is_refused(queue, x):
    y = cl_array.zeros(make_queue(queue.context), N, i32)

    def step():
        x.__iadd__(1)
        in_a_thread(lambda: y.fill(1).finish())

    with refused_for("cannot see into"):
        capture_step(step, queue)
    with refused_for("another thread"):
        capture_step(step, queue, assume_repeats=True)
    assert (x.get() == 6).all()


def test_two_threads_capture_at_once_from_one_input(queue, kernels):
    shared, barrier, turn = zeros(queue), threading.Barrier(2, timeout=60), threading.Lock()
    cl.enqueue_fill_buffer(queue, shared, i32(1), 0, 4 * N).wait()

    def work(own, data, blend):
        with capture(own) as cb:
            barrier.wait()
            with turn:  # some drivers cannot run kernels from two threads
                blend(own, (N,), None, data, shared).wait()
            barrier.wait()
        return cb, data

    capture_step(lambda: cl.enqueue_copy(queue, zeros(queue), shared), queue).release()
    with ThreadPoolExecutor(2) as workers:
        tasks = [(make_queue(queue.context), zeros(queue), kernels.blend) for _ in range(2)]
        results = [each.result() for each in [workers.submit(work, *task) for task in tasks]]
    for cb, data in results:
        run(cb)
        holds(queue, data, 6)


def test_raw_handles(queue, kernels, x):
    plan, add = {}, kernels.add
    with not_replayable("raw handle"):
        capture_step(lambda: (x.fill(1), plan or plan.update(queue=queue.int_ptr)), queue)
    with not_replayable("raw handle"), capture(queue):
        x.fill(1)
        in_a_thread(lambda: queue.int_ptr)
    with refused_for("raw handle of memory"):
        unproved(lambda: (x.fill(1), "x" in plan or plan.update(x=x.data.int_ptr)), queue)
    with refused_for("raw handle of kernel add"), capture(queue):
        add.set_args(x.data, i32(1))
        cl.Kernel.from_int_ptr(add.int_ptr).set_arg(1, i32(10))
        cl.enqueue_nd_range_kernel(queue, add, (N,), None)
    assert (x.get() == 11).all()


def test_a_clone_carries_the_arguments_that_were_seen(queue, kernels, device, x):
    if device.version < "OpenCL 2.1":
        pytest.skip("the device cannot clone kernels")
    add = kernels.add
    with capture(queue, mutable=True) as cb:
        add.set_args(x.data, i32(2))
        cl.enqueue_nd_range_kernel(queue, add.clone(), (N,), None)
    y = cl_array.zeros(queue, N, i32)
    cb.rebind(x, y)
    run(cb, repeat=3)
    assert (x.get()[0], y.get()[0]) == (2, 6)


def test_kernels_that_only_look_alike_do_not_compare_equal(queue, kernels):
    a, b, there, back = zeros(queue), zeros(queue), kernels.blend, kernels.blend
    there.set_args(a, b), back.set_args(b, a)
    turns = cycle([there, back])
    with not_replayable("track_arguments"):
        capture_step(lambda: cl.enqueue_nd_range_kernel(queue, next(turns), (N,), None), queue)
    source = "kernel void put(global int *a) { a[0] = VALUE; }"
    for _ in range(2):  # the second time from PyOpenCL's cache, where rusticl loses the options
        programs = [cl.Program(queue.context, source).build([f"-DVALUE={v}"]) for v in (1, 2)]
    builds = cycle([cl.Kernel(program, "put") for program in programs])
    with not_replayable("another build"):
        capture_step(lambda: next(builds)(queue, (1,), None, a), queue)


@pytest.mark.parametrize("how", ["unmap", "map", "thread", "enqueue_release", "bind", "unbind"])
def test_every_call_that_orders_two_queues_is_an_edge(request, queue, kernels, how):
    second, data, spare = make_queue(queue.context), zeros(queue), zeros(queue)
    if how not in ("unmap", "map", "thread"):
        request.getfixturevalue("svm")
        shared = cl.SVMAllocation(queue.context, 16, 0, cl.svm_mem_flags.READ_WRITE, queue)
    stir, wait_for = kernels.stir, None
    with capture([queue, second], allow_reads=True) as cb:
        if how == "unmap":
            view, _ = cl.enqueue_map_buffer(queue, spare, cl.map_flags.READ, 0, (1,), i32)
        event = stir(queue, (N,), None, data, i32(1))
        if how == "unmap":
            wait_for = [view.base.release(queue)]
        elif how == "map":
            view, _ = cl.enqueue_map_buffer(queue, spare, cl.map_flags.READ, 0, (1,), i32)
        elif how == "thread":
            in_a_thread(event.wait)
        elif how == "enqueue_release":
            wait_for = [shared.enqueue_release(queue)]
        else:
            shared.bind_to_queue(second) if how == "bind" else shared.unbind_from_queue()
        queue.flush()
        stir(second, (N,), None, data, i32(2), wait_for=wait_for)
    assert cb.find_races() == []
    run(cb)
    holds(queue, data, (5 * 3 + 1) * 3 + 2)


def test_an_svm_fill_covers_what_pyopencl_covers(queue, svm):
    memory = make_svm(queue, np.zeros(N, i32))
    with capture(queue) as cb:
        cl.enqueue_svm_memfill(queue, memory, i32(7), byte_count=16)
    eager = svm_values(queue, memory)
    cl.enqueue_svm_memfill(queue, memory, i32(0))
    run(cb)
    assert svm_values(queue, memory).tolist() == eager.tolist()


def test_memory_that_stays_mapped_is_refused(queue):
    data, other = zeros(queue), zeros(queue)
    view, _ = cl.enqueue_map_buffer(queue, data, cl.map_flags.READ, 0, (N,), i32)
    if not data.map_count:
        view.base.release(queue)
        pytest.skip("the device does not count maps")
    with refused_for("is mapped"), capture(queue):
        cl.enqueue_copy(queue, other, data)
    view.base.release(queue)


# Host data


def test_host_work_on_live_arrays(queue, x):
    sent, received, ticks = np.zeros(N, i32), np.zeros(N, i32), count()

    def exchange():
        x.get(ary=sent)
        received[:] = sent + 1
        x.set(received)

    with not_replayable("host writes this live array after the read"):
        capture_step(exchange, queue, live=[sent, received], allow_reads=True)
    for step in (
        lambda: (received.fill(next(ticks)), x.set(received)),
        lambda: (x.set(received), received.fill(next(ticks))),
    ):
        with refused_for("writes a live array on the host"):
            capture_step(step, queue, live=[received])
    for record, cause in (capture_step, "is a live array"), (unproved, "does with the values"):
        with refused_for(cause):
            record(lambda: (x.fill(min(sent[0], 0)), x.get(ary=sent)), queue, live=[sent])
    with refused_for("not what the program does with the values"), capture(queue, live=[sent]):
        x.fill(x.get(ary=sent)[0])
    with capture(queue, live=[sent, received]) as cb:
        x.__iadd__(1).get(ary=sent)
        x.get(ary=received)
    cb.enqueue()
    assert sent[0] == received[0] == 2


@pytest.mark.parametrize("how", ["set", "async", "buffer"])
def test_an_upload_that_may_be_computed_from_a_live_array_is_refused(queue, x, how):
    batch, constant, y = np.ones(N, i32), np.full(N, 3, i32), x.copy()

    def step(other):
        x.set(batch)
        if how != "buffer":
            y.set(other, async_=how == "async")
        else:
            source = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=other)
            cl.enqueue_copy(queue, y.data, source)

    for record, cause in (capture_step, "is a live array"), (unproved, "short-lived array"):
        with refused_for(cause):
            record(lambda: step(batch * 2), queue, live=[batch])
    cb = capture_step(lambda: step(constant[:]), queue, live=[batch])
    batch[:] = 5
    run(cb)
    assert ((x + y).get() == 8).all()


@pytest.mark.parametrize("how", ["USE_HOST_PTR", "SVM"])
def test_the_host_may_work_on_shared_memory_whenever_it_has_waited(request, queue, kernels, how):
    if how == "SVM":
        request.getfixturevalue("svm")
        if not queue.device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER:
            pytest.skip("the device has no fine-grained SVM")
        host = cl.fsvm_empty(queue.context, N, i32)
        host[:], memory = 0, cl.SVM(host)
    else:
        host = np.zeros(N, i32)
        memory = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    add = kernels.add

    def launch():
        return add(queue, (N,), None, memory, i32(1))

    for record in capture_step, unproved:
        with refused_for("shares with the device|shares 256 bytes with a host array"):
            record(lambda: (launch().wait(), host.__imul__(1)), queue)
    run(unproved(lambda: launch().wait(), queue, allow_reads=True))
    run(capture_step(lambda: launch().wait(), queue))
    if how != "SVM":
        cl.enqueue_copy(queue, host := np.empty(N, i32), memory)
    assert (host == 14).all()


@pytest.mark.parametrize("kind", ["block", "step"])
@pytest.mark.parametrize(
    "how", ["scalar", "declared", "set_arg", "record", "Array.fill", "pattern", "size"]
)
def test_a_live_array_is_not_taken_by_value(queue, kernels, x, how, kind):
    settings, add, copy = np.full(2, 4, i32), kernels.add, zeros(queue)
    if how == "declared":
        add.set_scalar_arg_dtypes([None, i32])
    launch = partial(add, queue, (N,), None, x.data)
    use = {
        "scalar": lambda given: launch(given[:1]),
        "declared": lambda given: launch(given[:1].reshape(())),
        "set_arg": lambda given: add.set_arg(1, given[1:].data),
        "record": lambda given: launch(given.view([("k", i32)])[0]),
        "Array.fill": lambda given: x.fill(given[:1].reshape(())),
        "pattern": lambda given: cl.enqueue_fill_buffer(queue, x.data, given, 0, 8),
        "size": lambda given: add(queue, given[:1], None, x.data, i32(1)),
    }[how]

    def record(given):
        def step():
            cl.enqueue_copy(queue, copy, settings)
            use(given)

        if kind == "step":
            return capture_step(step, queue, live=[settings])
        with capture(queue, live=[settings]) as cb:
            step()
        return cb

    with not_replayable("is a live array, but is taken by value"):
        record(settings)
    cb = record(settings.copy())
    settings[:] = 5
    run(cb)
    holds(queue, copy, [5, 5, *[0] * (N - 2)])


def test_the_live_arrays_of_an_enqueued_buffer_are_watched_too(queue, x):
    batch, inner = np.zeros(N, i32), CommandBuffer(queue)
    inner.write_buffer(x, batch)
    inner.finalize()
    with refused_for("Name it in live="), capture(queue):
        inner.enqueue()
    with not_replayable("has changed since"), capture(queue, live=[batch]):
        inner.enqueue().wait()
        batch += 1
        inner.enqueue().wait()


@pytest.mark.parametrize("copy", ["itself", "nested", "remapped"])
@pytest.mark.parametrize("how", ["blocking", "finish", "dropped event", "copied", "shared"])
def test_a_live_array_may_be_refilled_as_soon_as_it_could_be_eagerly(queue, how, copy):
    batch, flags = np.zeros(4096, i32), cl.mem_flags
    x, total = (cl_array.zeros(queue, batch.shape, i32) for _ in range(2))

    def step():
        if how in ("copied", "shared"):
            kind = flags.COPY_HOST_PTR if how == "copied" else flags.USE_HOST_PTR
            source = cl.Buffer(queue.context, kind, hostbuf=batch)
            cl.enqueue_copy(queue, x.data, source).wait()
        elif how == "dropped event":
            cl.enqueue_copy(queue, x.data, batch.data, is_blocking=False)
        else:
            x.set(batch, async_=how == "finish")
            how == "finish" and queue.finish()
        total.__iadd__(x)

    with capture(queue, live=batch.data) as cb:
        step()
    cb = copied(cb, copy, queue)
    for number in range(8):
        batch[:] = number
        assert cb.enqueue().done
    assert (total.get() == sum(range(8))).all()


def copied(cb, how, queue):
    if how == "nested":
        outer = CommandBuffer(queue, mutable=True)
        outer.barrier()
        outer.command_buffer(cb)
        outer.finalize()
        return outer
    return cb.remap(queue) if how == "remapped" else cb


def test_only_a_transfer_that_was_awaited_makes_enqueue_wait(queue, x, gate):
    batch = np.zeros(N, i32)
    awaited = capture_step(lambda: x.set(batch), queue, live=[batch])
    with capture(queue, live=[batch]) as free:
        x.set(batch, async_=True)
    queue.finish()
    batch[:] = 5
    first = free.enqueue(wait_for=[gate])
    with refused_for("behind a user event"):
        awaited.enqueue(wait_for=[gate])
    assert not first.done
    gate.set_status(0)
    assert awaited.enqueue(wait_for=[gate]).done
    assert (x.get() == 5).all()


def test_a_live_row_costs_only_its_own_bytes(queue, monkeypatch):
    rows, data, looked_at, changes = np.zeros((300, N), i32), zeros(queue), [], _Bytes.changes
    with capture(queue):
        cl.enqueue_copy(queue, data, rows[0])
    monkeypatch.setattr(_Bytes, "changes", lambda b: looked_at.append(b.now.size) or changes(b))
    for live in [rows], list(rows):
        with capture(queue, live=live):
            for row in rows:
                cl.enqueue_copy(queue, data, row)
    assert sum(looked_at) == 2 * 2 * rows.nbytes


def test_a_block_that_rebinds_its_state(queue, x):
    model = SimpleNamespace(fields={"u": x.copy()})
    with not_replayable(r"rebinds it.*model.fields\['u'\]\[:\] ="), capture(queue):
        model.fields["u"] = model.fields["u"] + 1
    a, b = x.copy(), x.copy()
    with refused_for("rebinds it"), capture(queue):
        b[:] = a + 1
        a, b = b, a
    result = x.copy()
    with capture(queue) as cb:
        result = eval("x + 1 + x")
    x.fill(3)
    run(cb)
    assert (result.get() == 7).all()


def test_state_is_found_behind_functions_and_object_arrays(queue, x):
    def solver(old, new):
        def advance():
            nonlocal old, new
            new[:] = old + 1
            old, new = new, old

        return advance

    advance, vector = solver(x.copy(), x.copy()), np.empty(2, object)
    with refused_for("advance's (old|new) and then rebinds it"), capture(queue):
        advance()
    vector[0], vector[1] = x.copy(), x.copy()
    with not_replayable(r"vector.flat\[0\] and then rebinds it"), capture(queue):
        vector = vector + 1


def test_state_that_is_rebound_where_the_block_cannot_name_it_is_refused(queue, x):
    hidden = ModuleType("hidden")
    hidden.u = x.copy()
    with refused_for("drops it and keeps new memory"), capture(queue):
        hidden.u = hidden.u + 1
    with capture(queue) as inner:
        x[:] = x + 1
    with capture(queue) as cb:  # an upload's snapshot and a buffer's own block are not state
        inner.enqueue()
        hidden.u = x + cl_array.to_device(queue, np.ones(N, i32))
    run(cb)
    assert (hidden.u.get() == 4).all()


# Array.events


@pytest.mark.parametrize("copy", ["itself", "nested", "remapped"])
def test_a_replay_waits_for_its_inputs_and_is_awaited_by_its_outputs(any_queue, gate, copy):
    other = make_queue(any_queue.context)
    x, y = (cl_array.to_device(any_queue, np.zeros(N, i32)) for _ in range(2))
    with capture(any_queue) as cb:
        y += x
    cb = copied(cb, copy, any_queue)
    any_queue.finish()
    x.add_event(cl.enqueue_fill_buffer(other, x.data, i32(2), 0, 4 * N, wait_for=[gate]))
    done = cb.enqueue(repeat=50)
    assert y.events == [done.event]
    assert done.event.command_execution_status > 0
    gate.set_status(0)
    assert (y.get(other) == 100).all()


def test_an_array_that_is_only_read_does_not_wait_for_the_replay(queue, x):
    y = x.copy()
    with capture(queue) as cb:
        y += x
    assert cb.enqueue().event not in x.events


def test_arrays_are_followed_through_rebind_update_and_other_queues(queue, kernels, x):
    other, (y, z) = make_queue(queue.context), (x.copy() for _ in range(2))
    queue.finish()
    with capture(queue, mutable=True) as cb:
        kernels.add(queue, (N,), None, x.data, i32(1))
    assert [cb.enqueue(other).event] == x.events
    cb.rebind(x, y)
    assert [cb.enqueue(repeat=30).event] == y.events != x.events
    cb.rebind(y.data, x.data)
    assert [cb.enqueue().event] == x.events
    cb.update(cb.find("add"), args={0: z})
    assert [cb.enqueue(repeat=40).event] == z.events
    assert [array.get(other)[0] for array in (x, y, z)] == [3, 30, 40]


def test_arrays_forget_a_replay_that_failed(queue, x, gate):
    cb = capture_step(lambda: x.__iadd__(1), queue)
    queue.finish()
    done = cb.enqueue(wait_for=[gate])
    gate.set_status(-1)
    with refused(-14):
        done.wait()
    assert done.event not in x.events
    x.fill(5)
    run(cb)
    assert (x.get() == 6).all()


# varying


@pytest.mark.parametrize("copy", ["itself", "nested", "remapped"])
def test_a_varying_scalar_that_is_never_updated_is_refused(queue, kernels, x, copy):
    add, ticks = kernels.add, count(1)
    original = capture_step(
        lambda: add(queue, (N,), None, x.data, i32(next(ticks))), queue, varying="add"
    )
    updated, forgotten = copied(original, copy, queue), copied(original, copy, queue)
    if copy != "itself":
        updated.update(updated.find("add"), args={1: i32(0)})
        run(updated)
    for _ in range(2):
        with refused_for("argument 1 of add changes"):
            run(forgotten)
    forgotten.update(forgotten.find("add"), args={1: i32(10)})
    run(forgotten)
    assert (x.get() == 1 + 2 + 3 + 10).all()


def test_a_kernel_in_varying_that_did_not_vary_needs_the_proof(queue, kernels, x):
    add = kernels.add
    with refused_for("varying names 'add'"):
        unproved(lambda: add(queue, (N,), None, x.data, i32(0)), queue, varying="add")
    cb = capture_step(lambda: add(queue, (N,), None, x.data, i32(0)), queue, varying="add")
    cb.update(cb.find("add"), args={1: cmdbuf.Series(np.arange(4, dtype=i32))})
    run(cb, repeat=4)
    assert (x.get() == 6).all()
