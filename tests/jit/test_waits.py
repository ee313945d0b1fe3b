"""Waits, reads and uploads go with the launches, and keep all that they promised."""

import ctypes
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats
from support import Kernels, N, download, i32, make_queue, zeros

import cmdbuf
from cmdbuf.jit.runtime.segment import Segment

f32 = np.float32
SLOW = """kernel void slow(global int *a, int k) {
    uint x = k;
    for (int n = 0; n < 3000; n++) x = x * 9 + n;
    a[get_global_id(0)] += k + (x == 1);
}"""
WAITS = {
    "event": lambda queue, event: event.wait(),
    "events": lambda queue, event: cl.wait_for_events([event]),
    "queue": lambda queue, event: queue.finish(),
}


@pytest.fixture(scope="module")
def slow(context):
    return Kernels(context, SLOW).slow


def latest(step):
    """The lines of `explain()` for the latest trace, without its guards and its IR."""
    lines = step.explain(verbose=True).split("\n\n")[-1].splitlines()[1:]
    return [each.strip() for each in lines if not each.strip().startswith(("Guards", "|"))]


def outline(step):
    return " ".join(each.split()[0] for each in latest(step))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("profiling", [False, True])
@pytest.mark.parametrize("name", WAITS)
def test_the_last_wait_stands_for_all(context, kernels, slow, name, profiling, optimize):
    queue, other, wait = make_queue(context, profiling=profiling), make_queue(context), WAITS[name]
    a, slow = zeros(queue), kernels.add if optimize else slow

    @cmdbuf.jit(strict=True, optimize=optimize)
    def step():
        for k in 1, 2, 3:
            event = slow(queue, (N,), None, a, i32(k))
            wait(queue, event)

    for n in range(1, 7):
        step()
        assert set(download(other, a)) == {6 * n}
    assert step.stats.replays == 5 and outline(step) == "Launches Waits"
    assert ("merged to 1" in step.explain(verbose=True)) == optimize


def test_what_follows_the_last_wait_is_not_waited_for(queue, slow, monkeypatch):
    a, b, waited, other = zeros(queue), zeros(queue), [], make_queue(queue.context)

    @cmdbuf.jit(strict=True)
    def step():
        slow(queue, (N,), None, a, i32(1)).wait()
        return slow(queue, (N,), None, b, i32(1))

    submit = Segment.submit
    monkeypatch.setattr(
        Segment, "submit", lambda *given: waited.append(submit(*given)) or waited[-1]
    )
    step()
    for n in range(2, 5):
        assert step() is waited[-1] and waited[-2].command_execution_status == 0
        assert set(download(other, a)) == {n}
    assert outline(step) == "Launches Launches Waits"


def test_an_arrays_finish(queue):
    def program(jit):
        @jit
        def step(x):
            x += f32(1)
            (y := x * x).finish()
            (y := y + x).finish()
            return y

        x, other = floats(queue), make_queue(queue.context)
        for _ in range(5):
            y = step(x)
            yield len(y.events), download(other, y.data, f32)

    (step,) = both_ways(program)
    assert step.stats.replays == 4 and outline(step) == "Launches Waits"


def test_an_array_is_looked_into_only_after_the_wait(queue, slow):
    def program(jit):
        a, b, host = zeros(queue), zeros(queue), np.zeros(N, i32)

        @jit
        def step():
            slow(queue, (N,), None, b, i32(1)).wait()
            return int(host[0]), bool(host[1:2])

        for _ in range(6):
            slow(queue, (N,), None, a, i32(1))
            reading = cl.enqueue_copy(queue, host, a, is_blocking=False)
            yield step()
            del reading

    assert both_ways(program)[0].stats.replays == 5


def test_a_wait_behind_a_user_event_orders_another_threads_store(queue, slow):
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("the driver takes no calls from a second thread")
    a, world = zeros(queue), SimpleNamespace(value=0.5, is_ready=False)

    @cmdbuf.jit(strict=True)
    def step():
        world.is_ready = True
        slow(queue, (N,), None, a, i32(1)).wait()
        return world.value

    def release(gate, value):
        deadline = time.monotonic() + 20
        while not world.is_ready and time.monotonic() < deadline:
            time.sleep(0.001)
        world.value = value if world.is_ready else None
        gate.set_status(0)

    for n in range(1, 9):
        world.is_ready = False
        if n % 2:
            assert step() == world.value
            continue
        cl.enqueue_marker(queue, [gate := cl.UserEvent(queue.context)])
        threading.Thread(target=release, args=(gate, n + 0.5)).start()
        assert step() == n + 0.5
    assert step.stats.replays >= 3


@pytest.mark.parametrize("optimize", [False, True])
def test_uploads_and_reads_take_one_round_trip(queue, optimize):
    def program(jit):
        x, y, rate = floats(queue), floats(queue), floats(queue, [0])

        @jit
        def step(given, t):
            x.set(given)
            cl.enqueue_copy(queue, y.data, np.ones(8, f32))
            z = x + y
            cl.enqueue_copy(queue, rate.data, np.array([t], f32))
            return (z * z).get(), (z + x).get(), rate.get()

        for n in range(8):
            yield step(given := np.arange(n, n + 8, dtype=f32), n / 4)
            given[:] = -1

    (step,) = both_ways(program, optimize=optimize)
    assert step.stats.replays == 7 and "fill_buffer" in step.explain(verbose=True)
    assert sum(
        each.endswith(("waits", "for the device")) for each in latest(step)
    ) == 1 and "Calls" not in outline(step)


def test_a_blocking_upload_has_ended_for_another_queue(queue, slow):
    a, b, other = zeros(queue), zeros(queue), make_queue(queue.context)

    @cmdbuf.jit(strict=True)
    def step(given, n):
        slow(queue, (N,), None, b, i32(1))
        cl.enqueue_copy(queue, a, given)
        cl.enqueue_copy(queue, a, i32(n), dst_offset=4)
        slow(queue, (N,), None, b, i32(1))

    for n in range(8):
        step(given := np.full(N, 7 * n, i32), n)
        given[:] = -1
        assert download(other, a)[:3].tolist() == [7 * n, n, 7 * n]
    assert step.stats.replays >= 6


def test_an_upload_takes_what_an_earlier_read_has_brought(queue, slow):
    def program(jit):
        a, b, host = zeros(queue), zeros(queue), np.zeros(1, i32)

        @jit
        def step():
            slow(queue, (N,), None, a, i32(1))
            cl.enqueue_copy(queue, host, a)
            cl.enqueue_copy(queue, b, host)
            new = np.zeros(1, i32)
            cl.enqueue_copy(queue, new, b)
            cl.enqueue_copy(queue, b, new, dst_offset=4)

        for _ in range(5):
            step()
            yield download(queue, b)

    (step,) = both_ways(program)
    assert step.stats.replays == 4 and "Calls" not in outline(step)


def test_transfers_that_do_not_block(queue, slow):
    def program(jit):
        a, dropped, kept = zeros(queue), np.zeros(N, i32), np.zeros(N, i32)

        @jit
        def step(n):
            cl.enqueue_copy(queue, a, np.full(N, n, i32), is_blocking=False)
            slow(queue, (N,), None, a, i32(1))
            cl.enqueue_copy(queue, dropped, a, is_blocking=False)  # whose event waits as it dies
            slow(queue, (N,), None, a, i32(1))
            return cl.enqueue_copy(queue, kept, a, is_blocking=False)

        for n in range(6):
            event = step(n)
            yield dropped.copy(), event, event.get_ward() is kept
            event.wait()
            yield kept

    (step,) = both_ways(program)
    assert step.stats.replays >= 4 and "Calls" not in outline(step)


def test_a_transfer_that_is_refused_raises_in_its_place(queue, kernels):
    def program(jit):
        a, log, add = zeros(queue), [], kernels.add

        @jit
        def step(host, offset):
            log.append("before")
            add(queue, (N,), None, a, i32(1))
            cl.enqueue_copy(queue, host, a, src_offset=offset)
            add(queue, (N,), None, a, i32(1))
            log.append("after")

        frozen = np.frombuffer(bytes(8), i32)
        good = [(np.zeros(2, i32), 4 * n) for n in range(4)]
        bad = [
            (np.zeros(N + 1, i32), 0),
            (np.zeros(4, i32)[::2], 0),
            (frozen, 0),
            (good[0][0], 4 * N),
        ]
        for given in good + bad + good:
            yield type(attempt(step, *given)).__name__, log, download(queue, a)

    assert both_ways(program)[0].stats.replays >= 5


def test_each_launch_has_its_own_times(context, device, slow):
    if device.platform.name == "rusticl":
        pytest.skip("the device's profiles have no true times")
    queue, spans = make_queue(context, profiling=True), []
    a = zeros(queue)

    @cmdbuf.jit(strict=True, optimize=True)
    def step(n):
        first = slow(queue, (N,), None, a, i32(1))
        second = slow(queue, (N,), None, a, i32(1))
        second.wait()
        time.time()
        if n > 3:
            spans.append((first.profile.start, first.profile.end, second.profile.start))

    for n in range(10):
        step(n)
    assert step.stats.replays >= 7 and len(spans) == 6
    assert all(start <= end <= later and start < later for start, end, later in spans)


def test_a_loop_sinks_its_waits_to_the_end_of_a_batch(queue, slow, monkeypatch):
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("the device is a simulator, too slow to run ahead of")
    counts, submit, other = [], Segment.submit_many, make_queue(queue.context)
    monkeypatch.setattr(Segment, "submit_many", lambda *a: counts.append(a[2]) or submit(*a))

    def body(x, _):
        slow(queue, (N,), None, x.data, i32(1)).wait()
        slow(queue, (N,), None, x.data, i32(2)).wait()
        return x, None

    x, _ = cmdbuf.scan(body, cla.zeros(queue, N, i32), length=60, strict=True)
    assert set(download(other, x.data)) == {180} and max(counts) > 1


def test_a_finished_array_has_no_events_but_those_of_later_launches(queue):
    def program(jit):
        @jit
        def step(x, view):
            x += f32(1)
            x.finish()
            seen = bool(x.events), len(list(x.events))
            view += f32(1)
            return seen

        x = floats(queue)
        for _ in range(4):
            yield step(x, x[:4]), bool(x.events), x

    assert both_ways(program)[0].stats.replays == 3


def test_a_native_view_is_read_only_after_the_device(queue, slow):
    def program(jit):
        a, view = zeros(queue), ctypes.c_int32.from_buffer(host := np.zeros(1, i32))

        @jit
        def step():
            slow(queue, (N,), None, a, i32(1))
            cl.enqueue_copy(queue, host, a)
            return view.value

        for _ in range(6):
            yield step()

    assert both_ways(program)[0].stats.replays >= 4
