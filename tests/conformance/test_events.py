"""The submission: its event, user events, failure, profiling, callbacks and asyncio."""

import asyncio
import itertools
import threading
from contextlib import nullcontext

import numpy as np
import pyopencl as cl
import pytest
from support import (
    N,
    counter,
    eventually,
    holds,
    i32,
    make_queue,
    python,
    refused,
    script,
    zeros,
)  # fmt: skip

from cmdbuf import CommandBuffer, capture, scan
from cmdbuf.opencl import devices


def test_the_submission_describes_itself(queue, kernels):
    cb, data = counter(queue, kernels)
    substitute = make_queue(queue.context)
    done = cb.enqueue(substitute)
    assert (done.command_type, done.queue, done.context) == (0x12A8, substitute, queue.context)
    assert type(done.event) is cl.Event
    eventually(lambda: done.done)
    holds(queue, data, 1)


def test_a_gated_submission_stays_queued_and_holds_back_later_work(queue, kernels, gate):
    cb, data = counter(queue, kernels, 3)
    done = cb.enqueue(wait_for=[gate])
    later = kernels.stir(queue, (N,), None, data, np.uint32(0))
    assert not done.done
    assert later.command_execution_status > 0
    assert cb.in_flight == [done]
    gate.set_status(0)
    holds(queue, data, 9)
    assert done.done
    assert cb.in_flight == []


@pytest.mark.parametrize("directly", [True, False], ids=["in wait_for", "earlier in the queue"])
def test_a_long_run_never_blocks_on_a_gate(queue, kernels, gate, directly):
    data = zeros(queue, 1)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (1,), None, data, i32(1))
    cb.finalize()
    earlier = None if directly else cl.enqueue_marker(queue, [gate])
    done = cb.enqueue(wait_for=None if earlier else [gate], repeat=9000)
    gate.set_status(0)
    done.wait()
    holds(queue, data, 9000)


def test_two_gated_submissions_complete_one_at_a_time(queue, kernels, gate):
    cb, data = counter(queue, kernels)
    second_gate = cl.UserEvent(queue.context)
    first, second = cb.enqueue(wait_for=[gate]), cb.enqueue(wait_for=[second_gate])
    assert cb.in_flight == [first, second]
    gate.set_status(0)
    first.wait()
    assert not second.done
    second_gate.set_status(0)
    second.wait()
    holds(queue, data, 2)


def test_a_submission_gates_work_on_another_queue(queue, kernels, gate):
    cb, data = counter(queue, kernels, 2)
    other = make_queue(queue.context)
    done = cb.enqueue(wait_for=[gate])
    after = kernels.stir(other, (N,), None, data, np.uint32(1), wait_for=[done.event])
    gate.set_status(0)
    after.wait()
    holds(other, data, 7)


def test_submissions_of_one_buffer_are_ordered_unless_simultaneous(queue, kernels, gate):
    other = make_queue(queue.context)
    simultaneous, _ = counter(queue, kernels, simultaneous_use=True)
    simultaneous.enqueue(wait_for=[gate])
    simultaneous.enqueue(other).wait()
    ordered, data = counter(queue, kernels)
    ordered.enqueue()
    second = ordered.enqueue(other)
    assert not second.done
    gate.set_status(0)
    second.wait()
    holds(queue, data, 2)


def test_an_already_failed_event_runs_nothing(queue, kernels, gate):
    cb, data = counter(queue, kernels)
    gate.set_status(-1)
    with refused(-14, "nothing was enqueued"):
        cb.enqueue(wait_for=[gate])
    holds(queue, data, 0)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_gate_that_fails_later_raises_and_runs_nothing(context, in_order):
    make_queue(context, in_order)
    if not in_order and context.devices[0].platform.name == "Intel(R) OpenCL":
        pytest.skip("the driver crashes after any user event fails on an out-of-order queue")
    body = f"""
        import asyncio
        gated = make_queue(context, {in_order})
        cb, data = counter(gated, kernels, 300)
        gate = cl.UserEvent(context)
        first = cb.enqueue(wait_for=[gate], repeat=2)
        second = cb.enqueue(wait_for=[first])
        gate.set_status(-1)
        async def await_first(): await first
        for check in cb.finish, first.wait, lambda: second.done, lambda: asyncio.run(await_first()):
            with refused(-14):
                check()
        holds(queue, data, 0)
        print("survived")
    """
    assert "survived" in python("-c", script(body))


def test_a_gate_that_fails_ahead_of_us_in_the_queue_does_not_kill_the_process():
    body = """
        cb, data = counter(queue, kernels, 300)
        gate = cl.UserEvent(context)
        earlier = cl.enqueue_fill_buffer(queue, data, i32(0), 0, 4, wait_for=[gate])
        done = cb.enqueue()
        gate.set_status(-1)
        try:
            done.wait()
        except cmdbuf.Error:
            holds(make_queue(context), data, 0)
        else:  # the driver lets later commands run
            holds(make_queue(context), data, 300)
        print("survived")
    """
    assert "survived" in python("-c", script(body))


@pytest.mark.parametrize("in_order", [True, False])
def test_profiling_spans_every_command(queue, kernels, in_order):
    cb = CommandBuffer(make_queue(queue.context, in_order))
    points = [cb.nd_range_kernel(kernels.add, (N,), None, zeros(queue), i32(1)) for _ in range(4)]
    points.insert(2, cb.barrier(points[:1]))
    cb.finalize()
    with refused(-7):
        _ = cb.enqueue().profile
    cb.finish()
    done = cb.enqueue(make_queue(queue.context, in_order, profiling=True), events=True)
    done.wait()
    assert list(done.profile) == sorted(done.profile)
    events = list(map(done.event_of, points))
    assert len(set(events)) == 5
    for event in events[:2] + events[3:]:
        assert event.command_type == cl.command_type.NDRANGE_KERNEL
        assert done.profile.start <= event.profile.start <= event.profile.end <= done.profile.end
    with refused(-59, "events=True"):
        cb.enqueue().event_of(points[0])
    cb.finish()


def test_callbacks_run_once_even_after_one_raises(queue, kernels, gate, caplog):
    cb, _ = counter(queue, kernels)
    done, calls = cb.enqueue(wait_for=[gate]), []
    done.add_done_callback(lambda _: 1 / 0)
    done.add_done_callback(calls.append)
    assert calls == []
    gate.set_status(0)
    eventually(lambda: calls)
    done.add_done_callback(calls.append)
    eventually(lambda: calls == [done, done])
    assert "ZeroDivisionError" in caplog.text


def test_ten_thousand_awaits_share_one_thread(queue, kernels, gate):
    data = zeros(queue, 1)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (1,), None, data, i32(1))
    cb.finalize()

    async def main():
        threads = threading.active_count()
        gates = itertools.chain([[gate]], itertools.repeat(None, 9999))
        waiting = asyncio.gather(*(cb.enqueue(wait_for=each) for each in gates))
        await asyncio.sleep(0.01)
        assert threading.active_count() <= threads + 1
        assert not waiting.done()
        gate.set_status(0)
        await waiting

    asyncio.run(main())
    holds(queue, data, 10_000)


def test_cancelling_a_wait_leaves_the_work_alone(queue, kernels, gate):
    cb, data = counter(queue, kernels)
    done = cb.enqueue(wait_for=[gate])

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(done, 0.01)
        gate.set_status(0)
        await done

    asyncio.run(main())
    holds(queue, data, 1)


def test_opencl_1_1_orders_work_with_the_old_calls(context, kernels, monkeypatch, gate):
    if context.devices[0].platform.name in ("Portable Computing Language", "rusticl"):
        pytest.skip("the driver has no clEnqueueWaitForEvents")
    monkeypatch.setattr(devices, "opencl_version", lambda _: (1, 1))
    queue = make_queue(context, in_order=False)
    buffers = [zeros(queue) for _ in range(12)]
    cb = CommandBuffer(queue)
    with refused(-59, "OpenCL 1.2"):
        cb.fill_buffer(buffers[0], i32(0))
    for kernel in kernels.add, kernels.stir:
        for buffer in buffers:
            cb.nd_range_kernel(kernel, (N,), None, buffer, i32(2))
        cb.barrier()
    cb.finalize()
    done = cb.enqueue(wait_for=[gate])
    assert done.event.command_type == cl.command_type.MARKER
    assert not done.done
    gate.set_status(0)
    done.wait()
    for buffer in buffers:
        holds(queue, buffer, 8)


def test_finishing_the_queue_waits_for_a_submission(queue, kernels):
    submission = counter(queue, kernels, 200)[0].enqueue()
    queue.finish()
    assert submission.event.command_execution_status == 0


@pytest.mark.parametrize("between", ["capture", "poll", "gate", "scan"])
def test_finish_still_waits_for_the_programs_own_launches(queue, kernels, between):
    """On rusticl, clFinish ignores launches that are flushed, and any wait flushes them."""
    data, add, reader = zeros(queue), kernels.add, make_queue(queue.context)
    elsewhere, earlier = counter(reader, kernels)[0], counter(queue, kernels)[0].enqueue()
    earlier.event.wait()

    def launch(*_):
        for _ in range(100):
            add(queue, (N,), None, data, i32(1))
        return None, None

    if between == "scan":
        scan(launch, None, length=8)
    else:
        with capture(queue) if between == "capture" else nullcontext():
            for _ in range(8):
                launch()
    if between == "poll":
        assert earlier.done
    elif between == "gate":
        elsewhere.enqueue(wait_for=[earlier.event])
    queue.finish()
    holds(reader, data, 800)
