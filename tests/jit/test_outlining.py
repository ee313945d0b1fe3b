"""Loops and comprehensions that launch nothing are left to Python."""

import signal
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
from jit_support import attempt, both_ways, floats

import cmdbuf
from cmdbuf.jit.function import cache_of
from cmdbuf.jit.runtime import signals

f32, TOTAL = np.float32, 0
WEIGHTS = [n / 4 for n in range(2000)]


def summed(n):
    return sum(WEIGHTS) + max(WEIGHTS)


def generated(n):
    return sum(each * n for each in WEIGHTS if each)


def listed(n):
    by_weight = {w: w + n for w in WEIGHTS}
    return [w * n for w in WEIGHTS][-1] + len({w % 3 for w in WEIGHTS}) + by_weight[1]


def stored(n):
    out = np.zeros(100, f32)
    for j in range(len(out)):
        out[j] = j * n
    return out.sum() + j


def zipped(n):
    total = 0.0
    for a, b in zip(WEIGHTS, range(1500)):  # noqa: B905
        total += a * b + n
    for at, each in enumerate(WEIGHTS):
        total -= at * each
    return total


def leaving(n):
    for each in WEIGHTS:
        if each == 100 + n:
            break
        if each == 200 and n % 2:
            return each + n
        last = each
    else:
        return -1
    return last


def waiting(n):
    k = n
    while k < 5000:
        k += 3
    return k


def outer_variables(n):
    global TOTAL
    count, TOTAL = 0, 0

    def add():
        nonlocal count
        global TOTAL
        for each in WEIGHTS:
            count += n
            TOTAL += each

    add()
    return count + TOTAL


def failing(n):
    try:
        for each in WEIGHTS:
            last = each / (each - 50 * (n % 5 == 4) - 1000 * (n % 5 < 4))
    except ZeroDivisionError:
        return each
    return last


def rebinding(n):
    total, k = 0, n
    for each in (i + k for i in range(260)):
        k += 1
        total += each
    return total + sum((i + k for i in range(300)), (k := 0))


def test_a_generator_sees_the_variables_change():
    (step,) = both_ways(lambda jit: map(jit(rebinding), range(5)))
    assert step.stats.replays >= 3


def test_a_signal_reaches_a_loop_of_an_installed_package(monkeypatch):
    monkeypatch.setattr(signals, "is_library", lambda file: True)
    world = SimpleNamespace(stops=False)

    @cmdbuf.jit(strict=True)
    def spin():
        n = 0
        while not world.stops and n < 3 * 10**7:
            n += 1
        return world.stops

    before = signal.signal(signal.SIGALRM, lambda *_: setattr(world, "stops", True))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        assert spin()
    finally:
        signal.signal(signal.SIGALRM, before)


HELPERS = summed, generated, listed, stored, zipped, leaving, waiting, outer_variables, failing


@pytest.mark.parametrize("helper", HELPERS)
def test_python_runs_it(queue, helper):
    def program(jit):
        step = jit(lambda x, n: x + f32(helper(n)))
        for n in range(12):
            yield step(floats(queue), n)

    (step,) = both_ways(program)
    assert step.stats.replays >= 6
    for trace in cache_of(step).kept:
        assert len(trace.fragments) < 9 and sum(len(e.block.ops) for e in trace.fragments) < 1500


def test_a_loop_that_launches_is_still_traced(queue):
    def program(jit):
        @jit
        def step(x):
            for each in WEIGHTS[:40]:
                x += f32(each + 1)

        for _ in range(3):
            step(x := floats(queue))
            yield x

    (step,) = both_ways(program)
    assert "Launches 40 command(s)" in step.explain(
        verbose=True
    ) and "Calls Python" not in step.explain(verbose=True)


def test_an_error_has_the_traceback_that_it_had():
    def step(n):
        for each in WEIGHTS:
            each += n
            each /= each - 400

    def program(jit):
        jitted = jit(step)
        for n in 0.125, 0.375, 0.125, 0.0:
            error = attempt(jitted, n)
            frames = traceback.extract_tb(error.__traceback__) if error else ()
            yield error, [each.lineno for each in frames if each.name == "step"]

    assert both_ways(program)[0].stats.replays == 2


def test_a_helper_that_mostly_stores_into_numpy_is_called(queue):
    def program(jit):
        grid = np.zeros((4, 4))

        def bound(n):
            grid[0], grid[-1] = n, -n
            grid[:, 0], grid[:, -1] = grid[:, 1], grid[:, -2]
            return grid.sum()

        step = jit(lambda x, n: x + f32(bound(n) + 1))
        for n in range(10):
            yield step(floats(queue), n / 2), grid

    (step,) = both_ways(program, strict=False)
    assert step.stats.replays >= 7 and step.explain(verbose=True).count("Calls Python") == 1
