"""A PyOpenCL that has been patched, or whose internals have changed, gives plain Python."""

import builtins
import functools
import os
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import both_ways, floats
from support import N, holds, i32, python, refused, zeros

import cmdbuf
from cmdbuf.jit.models.pyopencl import launches

f32 = np.float32
# What a profiler or a debugging aid might wrap.
PATCHES = {
    "a method": (cla.Array, "__add__"),
    "a private method": (cla.Array, "_new_like_me"),
    "a native function": (cl._cl, "_enqueue_copy_buffer"),
    "a native method": (cl.Kernel, "__call__"),
    "a helper whose result is constant": (cla, "_get_common_dtype"),
}


@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_runs_at_every_call(queue, kernels, name, calls_before):
    def program(jit):
        log, original = [], getattr(*PATCHES[name])
        add, counts, copy = kernels.add, *(cla.zeros(queue, N, i32) for _ in range(2))

        @functools.wraps(original)
        def logging(*args, **keywords):
            log.append(len(args))
            return original(*args, **keywords)

        @jit
        def step(x):
            add(queue, (N,), None, counts.data, i32(1))
            cl.enqueue_copy(queue, copy.data, counts.data)
            return (x + x) * f32(0.75)

        x = floats(queue)
        for _ in range(calls_before):
            x = step(x)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*PATCHES[name], logging)
            for _ in range(3):
                x = step(x)
        assert len(log) >= 3
        yield x, copy, log

    with pytest.warns(RuntimeWarning, match="runs as plain Python.*patched") as caught:
        (step,) = both_ways(program, strict=False)
    assert [each.category for each in caught].count(RuntimeWarning) == 1
    assert step.stats.replays == max(calls_before - 1, 0)


@pytest.mark.filterwarnings("error:.* runs as plain Python")
def test_a_wrapper_of_a_function_that_the_step_names_is_followed(queue, monkeypatch):
    x, copy, log, original = floats(queue), floats(queue, [0] * 8), [], cl.enqueue_copy
    step = cmdbuf.jit(lambda: cl.enqueue_copy(queue, copy.data, x.data))
    step(), step()
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_copy", lambda *args: log.append(1) or original(*args))
        step(), step(), step()
    assert copy.get().tolist() == list(range(8)) and (len(log), step.stats.replays) == (3, 3)


def test_a_patch_that_changes_the_result_is_met_by_the_next_loop(queue, monkeypatch):
    body = cmdbuf.jit(lambda x, _: (x + f32(1), None))
    x, _ = cmdbuf.scan(body, floats(queue, [0]), length=30)
    assert body.stats.replays > 20
    monkeypatch.setattr(cla.Array, "__add__", lambda x, y: x * f32(2))
    with pytest.warns(RuntimeWarning, match="`__add__` has been patched"):
        x, _ = cmdbuf.scan(body, x, length=10)
    assert x.get() == 30 * 2**10


def test_a_strict_function_raises(queue, monkeypatch):
    monkeypatch.setattr(cla.Array, "__neg__", lambda x: x)
    with refused(-59, "`__neg__` has been patched", cmdbuf.CaptureError):
        cmdbuf.jit(lambda x: -x, strict=True)(floats(queue))


@pytest.mark.filterwarnings("error:.* runs as plain Python")
def test_a_patch_of_what_the_function_does_not_use_costs_nothing(queue, monkeypatch):
    step, x = cmdbuf.jit(lambda x: x * f32(2)), floats(queue)
    step(x)
    monkeypatch.setattr(cla.Array, "__neg__", lambda x: x)
    np.testing.assert_array_equal(step(x).get(), 2 * np.arange(8))
    assert (step.stats.traces, step.stats.replays) == (1, 1)


def test_kernels_that_are_called_in_an_unknown_way(queue, kernels, monkeypatch):
    monkeypatch.setattr(launches, "invoker_cell", lambda kernel: kernel.renamed)
    add, data = kernels.add, zeros(queue)
    step = cmdbuf.jit(lambda: add(queue, (N,), None, data, i32(2)))
    with pytest.warns(RuntimeWarning, match="does not recognise how kernels are called"):
        step(), step(), step()
    holds(queue, data, 6)


def test_a_release_that_has_renamed_a_helper(tmp_path):
    (path := tmp_path / "main.py").write_text("""if True:
    import warnings
    import numpy as np, pyopencl as cl, pyopencl.array as cla

    vars(cla)["_renamed"] = vars(cla).pop("_get_common_dtype")
    import cmdbuf

    queue = cl.CommandQueue(context := cl.create_some_context(interactive=False))
    x, step = cla.to_device(queue, np.float32([1, 2])), cmdbuf.jit(lambda x: -x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=RuntimeWarning)
        assert step(step(step(x))).get().tolist() == [-1, -2]
        assert cmdbuf.scan(lambda x, _: (-x, None), x, length=5)[0].get().tolist() == [-1, -2]
    assert sum("does not recognise" in str(each.message) for each in caught) == 2
    assert "does not recognise" in step.explain(verbose=True) and step.stats.replays == 0
    """)
    python(path)


@pytest.mark.filterwarnings("ignore:.*runs as plain Python")
def test_a_patch_in_the_middle_of_a_call_holds_for_the_rest_of_it(queue, monkeypatch):
    @cmdbuf.jit
    def step(x):
        before = x + x
        monkeypatch.setattr(cla.Array, "__add__", cla.Array.__sub__)
        return before, x + x

    assert [each.get()[1] for each in step(floats(queue))] == [2, 0]


def test_a_replaced_built_in_does_not_reach_the_tracer(queue):
    state, calls = SimpleNamespace(), []

    @cmdbuf.jit(strict=True)
    def step(x):
        real, builtins.len = builtins.len, calls.append
        try:
            os.getpid()  # which has the store done
            state.latest = [x]
        finally:
            builtins.len = real

    x = floats(queue)
    for _ in range(3):
        step(x)
    assert not [each for each in calls if isinstance(each, list)] and state.latest[0] is x
