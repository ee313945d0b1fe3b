"""A merge on another thread holds up no call, and leaves exit, fork and Ctrl-C clean."""

import os
import threading
import warnings

import pytest
from support import N, download, i32, python, script, zeros

import cmdbuf
from cmdbuf.jit.runtime import segment
from cmdbuf.opencl import background, programs
from cmdbuf.opencl.queues import queue_of
from cmdbuf.optimize.optimizer import Optimizer


@pytest.fixture(autouse=True)
def threads(device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver cannot compile on another thread")


def adding(queue, kernels):
    add, a = kernels.add, zeros(queue)

    def step():
        for k in 1, 2:
            add(queue, (N,), None, a, i32(k))

    jitted = cmdbuf.jit(step, strict=True)
    jitted._dispatcher._key = object()
    return jitted, a


def test_calls_go_on_while_it_compiles(queue, kernels, monkeypatch):
    begun, may_end, optimize = threading.Event(), threading.Event(), Optimizer.optimize
    monkeypatch.setattr(
        Optimizer, "optimize", lambda *a: begun.set() or (may_end.wait(60) and optimize(*a))
    )
    step, a = adding(queue, kernels)
    for _ in range(segment.COMMANDS_WORTH_A_MERGE):
        step()
    assert begun.wait(60) and "merged" not in step.explain(verbose=True)
    may_end.set()
    background.wait_for_all()
    for _ in range(200):
        step()
    assert "merged to 1" in step.explain(verbose=True) and set(download(queue, a)) == {
        3 * step.stats.calls
    }


def test_a_merge_that_fails_is_only_reported(queue, kernels, monkeypatch):
    monkeypatch.setattr(Optimizer, "optimize", lambda *_: 1 / 0)
    monkeypatch.setattr(segment, "COMMANDS_WORTH_A_MERGE", 4)
    monkeypatch.setattr(segment, "_COMMANDS_BETWEEN_LOOKS", 0)
    step, a = adding(queue, kernels)
    for _ in range(8):
        step()
        background.wait_for_all()
    assert "Not merged: division by zero" in step.explain(verbose=True) and set(
        download(queue, a)
    ) == {24}


def test_a_build_hides_the_warnings_of_its_own_thread_alone(queue, monkeypatch):
    def build(*_):
        warnings.warn("ours", stacklevel=1)
        (thread := threading.Thread(target=warnings.warn, args=["theirs"])).start()
        thread.join()

    monkeypatch.setattr(programs.cl.Program, "build", build)
    with warnings.catch_warnings(record=True, action="always") as seen:
        programs.build(queue_of(queue).device, "", [])
    assert [str(each.message) for each in seen] == ["theirs"]


ENDINGS = {
    "exit": "",
    "ctrl-c": "try: os.kill(os.getpid(), 2), [step() for _ in range(10**5)], sys.exit(1)\n"
    "except KeyboardInterrupt: sys.exit()",
    "fork": "assert not os.waitpid(os.fork() or os._exit(0), 0)[1]",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDINGS)
def test_a_program_ends_cleanly_while_it_compiles(name):
    if name == "fork" and not hasattr(os, "fork"):
        pytest.skip("the system has no fork")
    body = f"""
    import os
    from cmdbuf.opencl import background
    add, a = kernels.add, zeros(queue)

    @cmdbuf.jit(strict=True)
    def step():
        for k in 1, 2:
            add(queue, (N,), None, a, i32(k))

    while not background._threads:
        step()
    queue.finish()
    print("compiling")
    exec({ENDINGS[name]!r})
    """
    assert "compiling" in python("-c", script(body))
