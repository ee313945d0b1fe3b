"""The budget for tracing, and the choice between replays and plain calls, by a made-up clock."""

import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from jit_support import floats

import cmdbuf
from cmdbuf.jit import budget, policy
from cmdbuf.jit.cache import TraceCache
from cmdbuf.jit.dispatcher import Dispatcher
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.trace import clock
from cmdbuf.jit.trace.recorder import TraceRecorder

f32 = np.float32


@pytest.fixture
def world(monkeypatch):
    """Time passes only for a plain call of `work`, for a submission, and for a traced operation."""
    world = SimpleNamespace(now=0.0, plain=1e-3, replay=1e-4, operation=1e-5, lost=0.0)
    submit, note = Segment.submit, TraceRecorder.note_answer

    def submitting(*given):
        world.now += world.replay
        return submit(*given)

    def noting(recorder, *given):
        cost = world.operation * (not recorder.aborted)
        world.now, world.lost = world.now + cost, world.lost + cost
        note(recorder, *given)

    def profiler(frame, event, _):
        if event == "call" and frame.f_code.co_name == "work":
            world.now += world.plain

    fake = SimpleNamespace(perf_counter=lambda: world.now, sleep=policy.time.sleep)
    monkeypatch.setattr(policy, "time", fake)
    monkeypatch.setattr(clock, "perf_counter", fake.perf_counter)
    monkeypatch.setattr(budget, "_FREE_SECONDS", 0.3)
    monkeypatch.setattr(Segment, "submit", submitting)
    monkeypatch.setattr(TraceRecorder, "note_answer", noting)
    sys.setprofile(profiler)
    yield world
    sys.setprofile(None)


def counting(queue, launches=1, **options):
    x = floats(queue, [0])

    def work():
        [x.__iadd__(f32(1)) for _ in range(launches)]  # which is never outlined

    step = cmdbuf.jit(work, optimize=False, **options)
    step._dispatcher._key = object()

    def run(calls):
        before = step.stats.replays
        for _ in range(calls):
            step()
        assert x.get()[0] == step.stats.calls * launches
        return step.stats.replays - before

    return step, run


def test_the_speedup_is_measured_after_a_while(queue, world):
    step, run = counting(queue)
    assert run(100) == 99 and step.stats.speedup is None
    assert run(400) > 380 and step.stats.speedup == pytest.approx(10)
    assert "10.0 times faster" in step.explain(verbose=True)


def test_a_function_steps_aside_and_comes_back(queue, world):
    step, run = counting(queue)
    world.replay = 2e-3
    run(320)
    assert step.stats.speedup == pytest.approx(0.5) and "plain for now" in step.explain(
        verbose=True
    )
    assert run(500) < 25
    world.replay = 1e-4
    run(2500)
    assert step.stats.speedup == pytest.approx(10) and run(200) > 180


def test_strict_always_replays(queue, world):
    step, run = counting(queue, launches=10, strict=True)
    world.replay, world.operation = 1, 4e-4
    assert run(300) == 299 and world.lost > 0.1 and step.stats.speedup is None


def test_a_trace_that_overruns_waits_until_it_is_earned(queue, world):
    step, run = counting(queue, launches=40)
    world.operation, world.plain = 4e-4, 0.2
    for calls in range(1, 300):
        replays = run(1)
        assert world.lost <= 0.3 + 0.1 * world.plain * calls
        if replays:
            break
    assert 10 < calls < 299 and 1 < step.stats.traces < 6
    assert "ran out of budget" in step.explain(verbose=True)


def test_what_borrowed_traces_have_saved_pays_for_a_trace(queue, world):
    def stepper(x):
        def work(sign):
            [x.__iadd__(f32(1)) if sign else x.__isub__(f32(1)) for _ in range(40)]

        return cmdbuf.jit(work, optimize=False)

    world.plain, x = 0.02, floats(queue, [0])
    lender, borrower = stepper(x), stepper(x)
    for step in [lender] * 400 + [borrower] * 4:
        step(True)
    assert borrower.stats.traces == 0
    world.operation, world.lost = 4e-4, 0
    for _ in range(3):
        borrower(False)
    assert world.lost > 0.3 and borrower.stats.replays == 6 and x.get()[0] == 40 * 401


def test_no_trial_waits_for_a_device_that_is_held_up(queue, world, gate):
    step, _ = counting(queue)
    step()
    cl.enqueue_marker(queue, [gate])
    for _ in range(300):
        step()
    assert step.stats.replays == 300 and step.stats.speedup is None


def test_a_trial_gives_up_on_a_device_that_does_not_come_to_rest(queue, world, monkeypatch):
    step, run = counting(queue)
    waits = []

    def is_idle_within(queues, seconds):
        waits.append(seconds)
        return len(waits) % 2  # at the start of each block, and never at its end

    monkeypatch.setattr(policy, "is_idle_within", is_idle_within)
    assert run(1000) == 999 and step.stats.speedup is None and 0 < sum(waits[1::2]) < 0.3


def test_a_solvers_steps_go_by_one_verdict(queue, world):
    x, world.replay = floats(queue, [0]), 2e-3

    def solve():
        def work():
            x.__iadd__(f32(1))

        step = cmdbuf.jit(work, optimize=False)
        for _ in range(20):
            step()
        return step.stats

    last = [solve() for _ in range(25)][-1]
    assert x.get()[0] == 500 and last.replays == 1 and last.speedup == pytest.approx(0.5)


def test_slow_calls_are_soon_measured(queue, world):
    step, run = counting(queue)
    world.replay, world.plain = 1, 0.4
    assert run(20) < 9 and step.stats.speedup == pytest.approx(0.4)


def test_a_loop_that_launches_nothing_is_left_to_python(queue):
    x = floats(queue, [0])

    @cmdbuf.jit
    def solve(count):
        total = 0
        for n in range(count):
            total += n
        x.__iadd__(f32(total))

    for count in 100, 200, 1000:
        solve(count)
    assert x.get()[0] == 4950 + 19900 + 499500
    assert "is left to Python" in solve.explain(verbose=True) and solve.stats.replays


def test_a_loops_cold_first_step_does_not_pay_for_traces(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_SECONDS", 0)
    own = policy.Policy()
    for steps, seconds in (1, 0.01), (1, 1e-4), (2, 2e-4), (4, 4e-4):
        own.note_plain(steps, seconds)
        own.note_batch(1000, 1000 * 1e-4)  # which saves nothing
        assert own.allowance() < 0.1
    assert own.allowance() > 0


def test_calls_that_no_trace_serves_soon_skip_the_guards(queue, world, monkeypatch):
    x, tries, replay = floats(queue, [0]), [], Dispatcher._replay

    @cmdbuf.jit(optimize=False)
    def work(up):
        x.__iadd__(f32(1)) if up else x.__isub__(f32(1))

    work(True)
    work._dispatcher.policy.charge(1)
    monkeypatch.setattr(Dispatcher, "_replay", lambda *given: tries.append(1) or replay(*given))
    for _ in range(500):
        work(False)
    assert len(tries) < 25 and work.stats.replays == 0
    for _ in range(200):
        work(True)
    assert work.stats.replays > 100 and x.get()[0] == 201 - 500


def test_a_long_loop_that_saves_nothing_does_not_keep_the_tracer_going(queue, world, monkeypatch):
    step, run = counting(queue, launches=40)
    monkeypatch.setattr(TraceCache, "has_long_loop", True)
    monkeypatch.setattr(TraceRecorder, "note_answer", noting_even_if_aborted(world))
    run(300)
    traces = step.stats.traces
    assert run(300) == 0 and step.stats.traces == traces


def noting_even_if_aborted(world):
    note = TraceRecorder.note_answer

    def noting(*given):
        world.now += 4e-4
        note(*given)

    return noting


def test_traces_leave_half_of_what_replays_save(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_SECONDS", 0)
    own = policy.Policy()
    own.note_plain(10, 10e-3)
    own.note_batch(1000, 0)
    assert own.allowance() == pytest.approx(0.9 * (0.101 + 0.5))


def test_steps_that_are_sure_to_come_earn_their_share_once(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_SECONDS", 0)
    own = policy.Policy()
    for to_come in range(990, -1, -10):
        own.note_plain(10, 0.1, to_come)
        assert own.allowance() == pytest.approx(0.9 * 0.1 * 10)


def test_a_loops_set_up_is_not_traced(queue):
    x, made = floats(queue, [0]), []

    @cmdbuf.jit
    def solve():
        for _ in range(100):
            if not made:
                made.append(sorted([1]))
            x.__iadd__(f32(1))

    solve()
    assert x.get()[0] == 100 and "100 steps, 98 replays, 1 trace" in solve.explain()


def test_a_step_that_is_defined_anew_goes_on_earning(queue, world):
    x, world.operation, world.plain = floats(queue, [0]), 4e-4, 0.2

    def solve():
        def work():
            [x.__iadd__(f32(1)) for _ in range(40)]

        step = cmdbuf.jit(work, optimize=False)
        for _ in range(10):
            step()
        return step.stats.replays

    replays = [solve() for _ in range(30)]
    assert replays[0] == 0 and replays[-1] > 0 and x.get()[0] == 300 * 40
