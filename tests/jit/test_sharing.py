"""Functions with the same code use each other's traces, and nothing else of each other's."""

import gc
import warnings
import weakref

import numpy as np
import pyopencl.array as cla
from jit_support import floats

import cmdbuf
from cmdbuf.jit.cache import TraceCache

f32 = np.float32


def test_a_step_that_a_solver_defines(queue):
    def solve(rate, size):
        x = cla.zeros(queue, size, f32)

        @cmdbuf.jit
        def step():
            nonlocal x
            x = x + f32(rate)

        for _ in range(4):
            step()
        assert x.get().tolist() == [4 * rate] * size
        return step.stats

    assert [solve(n + 0.5, 8).traces for n in range(6)] == [1, 1, 0, 0, 0, 0]
    assert all(solve(0.5, size).replays >= 3 for size in range(9, 20))  # no size counts as changing


def test_later_loops_find_each_branch_where_it_was_traced(queue, monkeypatch):
    traces, count = [], TraceCache.count
    monkeypatch.setattr(TraceCache, "count", lambda *given: traces.append(1) or count(*given))

    def run(steps):
        before, start = len(traces), floats(queue, [0])
        x, _ = cmdbuf.scan(lambda x, n: (x + f32(2) if n > 9 else x + x, None), start, range(steps))
        assert x.get()[0] == 2 * max(steps - 10, 0)
        return len(traces) - before

    assert run(8) and run(30) and run(8) < 2 and [run(8), run(30), run(30)] == [0, 0, 0]


def test_jit_within_a_loop(queue):
    def step(x, n):
        return x + f32(n)

    x, traces = floats(queue, [0]), 0
    for n in range(1, 30):
        x, traces = (jitted := cmdbuf.jit(step))(x, n), traces + jitted.stats.traces
    assert x.get()[0] == sum(range(30)) and traces <= 3


def test_each_closure_has_its_own_variables_and_defaults(queue):
    def made(amount):
        x = floats(queue, [0])

        def step(by=amount):
            nonlocal x
            x = x + f32(by)
            return x

        return cmdbuf.jit(step, strict=True)

    steps = [made(n) for n in (1, 1, 2, 3, 4)]
    for turn in range(1, 4):
        assert [step().get()[0] for step in steps] == [turn * n for n in (1, 1, 2, 3, 4)]
    assert steps[3].stats.traces == steps[4].stats.traces == 0


def test_one_that_falls_back_takes_no_other_with_it(queue):
    def made(helper):
        def step(x):
            print(end="")
            return helper(x)

        return cmdbuf.jit(step)

    def patient(x):
        try:
            return x + f32(1 // 0)
        except ZeroDivisionError:
            return x

    good, bad, x = made(lambda x: x + x), made(patient), floats(queue)
    good(x)
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(8):
            bad(x)
    assert len(warned) == 1 and "plain Python" in bad.explain(verbose=True)
    good(x), (later := made(lambda x: x + x))(x), later(x), later(x)
    assert good.stats.replays == 1 and later.stats.replays


def test_kept_traces_hold_none_of_a_solvers_data(queue):
    def solve():
        x, table = floats(queue), np.ones(8)

        @cmdbuf.jit
        def step():
            return x + f32(table[0])

        step(), step()
        return weakref.ref(x), weakref.ref(table), weakref.ref(step)

    references = [each for _ in range(4) for each in solve()]
    gc.collect()
    assert not any(each() is not None for each in references)


def test_kept_traces_have_no_class_that_holds_a_solvers_data(queue):
    def solve():
        table = np.ones(8)

        class Model:
            def rate(self):
                return f32(table[0])

        x, model = floats(queue), Model()
        step = cmdbuf.jit(lambda: x + model.rate())
        step(), step()
        return weakref.ref(table)

    references = [solve() for _ in range(4)]
    gc.collect()
    assert not any(each() is not None for each in references)


def test_functions_for_one_call_use_up_nothing_of_each_others(queue):
    for size in range(1, 41):
        x = cmdbuf.jit(lambda x: x + f32(1), strict=True)(cla.zeros(queue, size, f32))
        assert x.get().sum() == size
