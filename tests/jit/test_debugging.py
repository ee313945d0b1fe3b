"""Jitted functions under a debugger, after an exception, at a prompt, and turned off."""

import code
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from jit_support import floats

import cmdbuf


@contextmanager
def by_settrace(seen):
    def trace(frame, event, _):
        seen[frame.f_code, frame.f_lineno] += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def by_monitoring(seen):
    if not hasattr(sys, "monitoring"):
        pytest.skip("this Python has no sys.monitoring")
    tool, line = sys.monitoring.COVERAGE_ID, sys.monitoring.events.LINE
    sys.monitoring.use_tool_id(tool, "test")
    sys.monitoring.register_callback(tool, line, lambda *place: seen.update([place]))
    sys.monitoring.set_events(tool, line)
    try:
        yield
    finally:
        sys.monitoring.set_events(tool, 0)
        sys.monitoring.free_tool_id(tool)


def step(x, _=None):
    return x + np.float32(1), None


def solve(x):
    for _ in range(70):
        x, _ = step(x)
    return x


@pytest.mark.parametrize("watched", [by_settrace, by_monitoring])
def test_a_debugger_sees_every_line_and_replays_go_on_afterwards(queue, watched):
    x, seen, jitted = floats(queue), Counter(), cmdbuf.jit(step, strict=True)
    body, whole = cmdbuf.jit(step), cmdbuf.jit(solve)
    for _ in range(3):
        jitted(x), whole(x), cmdbuf.scan(body, x, length=20)
    replays = jitted.stats.replays
    with watched(seen):
        for _ in range(9):
            jitted(x)
        results = whole(x), cmdbuf.scan(body, x, length=20)[0]
    assert seen[step.__code__, step.__code__.co_firstlineno + 1] == 9 + 70 + 20
    assert [each.get()[0] for each in results] == [70, 20]
    jitted(x)
    assert jitted.stats.replays == replays + 1


@pytest.mark.parametrize(("setting", "is_off"), [("1", True), ("0", False), ("", False)])
def test_the_environment_turns_it_off(queue, monkeypatch, setting, is_off):
    monkeypatch.setenv("CMDBUF_DISABLE_JIT", setting)
    x, jitted = floats(queue), cmdbuf.jit(step, strict=True)
    for _ in range(5):
        x, _ = jitted(x)
    x, _ = cmdbuf.scan(jitted, x, length=20)
    x = cmdbuf.while_loop(lambda x: True, lambda x: jitted(x)[0], x, 5)
    assert x.get()[0] == 30
    assert (jitted.stats.replays == jitted.stats.traces == 0) == is_off
    assert ("CMDBUF_DISABLE_JIT" in jitted.explain()) == is_off


def helper(x, n):
    doubled, names = x * np.float32(2), ["a", n]
    cycle = []
    cycle.append(cycle)
    return doubled * np.float32(1 // n if n >= 0 else {}[n]), names


def outer(x, n):
    shifted = x + np.float32(1)
    return helper(shifted, n)


@pytest.mark.parametrize("earlier_calls", [0, 5])
@pytest.mark.parametrize(("bad", "error"), [(0, ZeroDivisionError), (-1, KeyError)])
def test_a_post_mortem_has_the_variables_of_each_frame(queue, earlier_calls, bad, error):
    x, jitted = floats(queue), cmdbuf.jit(outer, strict=True)
    for n in range(earlier_calls):
        jitted(x, n + 1)
    with pytest.raises(error) as caught:
        jitted(x, bad)
    found = {f.f_code.co_name: dict(f.f_locals) for f, _ in traceback.walk_tb(caught.tb)}
    assert found["outer"].keys() == {"x", "n", "shifted"}
    assert found["outer"]["x"] is x
    assert found["helper"]["names"] == ["a", bad]
    assert found["helper"]["doubled"].get().tolist() == list(range(2, 18, 2))


# None of this can be followed without its source.
TYPED = """\
@cmdbuf.jit(strict=True)
def typed(x):
    try:
        return sum([x * np.float32(k) for k in (1, 2)], (lambda: x)(
        ))
    finally:
        pass
"""


def check_typed(namespace, queue):
    function, x = namespace["typed"], floats(queue)
    assert [function(x).get()[1] for _ in range(4)] == [4] * 4
    assert function.stats.replays >= 2


def test_a_function_from_the_prompt_is_traced(queue, monkeypatch):
    history = ["x = 1", *TYPED.splitlines(), "def typed(x): return 0", "y = 2"]
    readline = SimpleNamespace(
        get_current_history_length=lambda: len(history), get_history_item=lambda n: history[n - 1]
    )
    monkeypatch.setitem(sys.modules, "readline", readline)
    monkeypatch.delitem(sys.modules, "IPython", raising=False)
    console = code.InteractiveConsole(namespace := {"cmdbuf": cmdbuf, "np": np})
    for line in [*TYPED.splitlines(), ""]:
        console.push(line)
    check_typed(namespace, queue)


def test_a_function_under_a_cell_magic_is_traced(queue, monkeypatch):
    body = f"import numpy as np\n\n{TYPED}\nz = 3"
    shell = SimpleNamespace(history_manager=SimpleNamespace(input_hist_raw=["", f"%%time\n{body}"]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    exec(compile(body, "<timed exec>", "exec"), namespace := {"cmdbuf": cmdbuf})
    check_typed(namespace, queue)
