"""What explain() says. Its times are checked for sense, and never against a clock."""

import io
import re

import numpy as np
import pyopencl.array as cla
import pytest
from jit_support import floats

import cmdbuf
from cmdbuf.jit import policy, timing
from cmdbuf.jit.loops import driver
from cmdbuf.opencl import background


def row(function, label):
    """The text of a row, on one line."""
    rows = function.explain()._rows
    return next(text for name, text in rows if name == label or name.endswith(f":{label}"))


def numbers_in(text):
    return [float(each.replace(",", "")) for each in re.findall(r"([\d,.]+) us", text)]


def line_of(function, offset):
    return str(function.__code__.co_firstlineno + offset)


def test_it_leads_with_times_that_add_up(queue, monkeypatch):
    monkeypatch.setattr(policy, "_FIRST_TRIAL", 8)

    @cmdbuf.jit(optimize=False)
    def step(x):
        return cla.max(x * x + x).get()

    x = floats(queue)
    while step.stats.speedup is None and step.stats.calls < 50_000:
        step(x)
    assert step.explain().splitlines()[1].split()[0] in ("Time", "Plain")
    plain, jitted = numbers_in(row(step, "Time"))
    assert plain / jitted == pytest.approx(step.stats.speedup, rel=0.02)
    guards, python, in_driver, waiting = numbers_in(row(step, "Of that"))
    assert guards + python + in_driver + waiting == pytest.approx(jitted, rel=0.02, abs=1)
    assert min(guards, in_driver, waiting) > 0
    assert re.fullmatch(r"tracing took [1-9][\d,]* ms", row(step, "Set-up"))
    assert timing.stopwatches == {}


def test_it_names_the_lines_that_cost_and_what_to_do(queue):
    log = io.StringIO()

    def untraceable(x):
        class Local:
            pass

    @cmdbuf.jit(strict=True)
    def step(x):
        x += np.float32(1)
        untraceable(x)
        print(cla.max(x).get(), file=log)
        (x + x).finish()

    for _ in range(4):
        step(floats(queue))
    assert "is not traced, since it defines a class" in row(step, line_of(step, 3))
    assert "Print every 100th" in row(step, line_of(step, 4))
    assert "waits for the device" in row(step, line_of(step, 5))


def test_a_retrace_names_its_guard_with_both_values(queue):
    @cmdbuf.jit(strict=True)
    def step(x, power):
        return x * np.float32(power)

    for size, power in (8, 2), (8, 3), (4, 3):
        step(floats(queue, range(size)), power)
    assert row(step, "Trace 2").startswith("`power` was 2, and is now 3")
    assert row(step, "Trace 3").startswith("`x.shape` was (8,), and is now (4,)")


def test_many_traces_fit_one_screen_and_verbose_has_them_all(queue):
    @cmdbuf.jit(strict=True)
    def step(x, n):
        for _ in range(n):
            x = x + np.float32(1)
            print(end="")
        return x

    for n in range(12):
        step(floats(queue), n)
    lines, full = step.explain().splitlines(), step.explain(verbose=True)
    assert len(lines) < 24 and max(map(len, lines)) <= 100
    assert "Trace 12," in full and "Guards at" in full and "block(args" in full


def test_a_loop_in_batches_is_compared_with_a_few_plain_steps(queue, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_BEFORE_PLAIN", 0)
    monkeypatch.setattr(timing, "_CALLS_BEFORE_PLAIN", 100)
    monkeypatch.setattr(driver, "_LONGEST_BACKLOG", 60)

    @cmdbuf.jit(optimize=False)
    def solve(x):
        for n in range(3000):
            x = x + np.float32(n % 3)
        return x

    background.wait_for_all()  # since no steps are timed beside another test's merge
    assert solve(floats(queue)).get().tolist() == list(range(3000, 3008))
    assert re.search(r"a step plain, [\d.,]+ us jitted", solve.explain())
    assert "steps in batches" in solve.explain()


def test_a_notebook_gets_a_table_in_which_text_stays_text(queue):
    def step(x):
        return x + x

    step.__qualname__ = "<b>&"
    (jitted := cmdbuf.jit(step))(floats(queue))
    table = jitted.explain(verbose=True)._repr_html_()
    assert table.startswith("<table>") and "&lt;b&gt;&amp;" in table and "<b>" not in table
    assert repr(jitted.explain()) == jitted.explain()
