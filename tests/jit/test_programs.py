"""The programs of examples/jit: the same bits as undecorated, and nearly every call replayed."""

import re
import runpy

import numpy as np
import pytest
from jit_support import both_ways
from support import ROOT

import cmdbuf

pytestmark = pytest.mark.slow


def loaded(name, monkeypatch, context, decorator):
    monkeypatch.setattr(cmdbuf, "jit", decorator)
    monkeypatch.setattr("pyopencl.create_some_context", lambda interactive: context)
    return runpy.run_path(str(ROOT / f"examples/jit/{name}.py"))["solve"]


@pytest.mark.parametrize("optimize", [False, True], ids=["plain", "merged"])
@pytest.mark.parametrize("name", ["rk4", "fdtd", "cg", "langevin", "mlp", "lbm", "video"])
def test_a_program(name, optimize, monkeypatch, context, device, request):
    if name in ("rk4", "cg", "mlp", "video", "langevin"):
        request.getfixturevalue("doubles")
    is_simulated = device.platform.name == "Oclgrind"
    if is_simulated and (optimize or name not in ("lbm", "langevin")):
        pytest.skip("the device is a simulator, too slow for this program")
    steps, jit, jitted = 1000 if name == "cg" else 60 if is_simulated else 100, cmdbuf.jit, []

    def decorate(function):
        jitted.append(jit(function, optimize=optimize, strict=True))
        return jitted[-1]

    wanted = loaded(name, monkeypatch, context, lambda function: function)(steps)
    got = loaded(name, monkeypatch, context, decorate)(steps)
    for ours, theirs in zip(
        *((each,) if name != "video" else each for each in (got, wanted)), strict=True
    ):
        assert ours.tobytes() == theirs.tobytes()
        assert np.isfinite(ours).all()
    (step,) = jitted
    assert step.stats.replays >= 0.95 * step.stats.calls > 0
    assert "Launches" in step.explain(verbose=True)
    assert ("merged to" in step.explain(verbose=True)) == optimize


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["life", "wave", "lbm_waits", "elastic", "room", "cg_host_dots"])
def test_the_field_programs(context, device, name, monkeypatch):
    if name == "room" and not device.double_fp_config:
        pytest.skip("the device has no doubles")
    monkeypatch.setenv("JOBS_SMALL", "1")
    make = runpy.run_path(str(ROOT / "benchmarks/field.py"))["JOBS"][name]

    def program(jit):
        step, result = make(context)
        step = jit(step)
        for _ in range(14):
            step()
        yield result()

    (step,) = both_ways(program, optimize=True)
    assert step.stats.replays >= 10 and not re.search(
        "Calls Python.*(enqueue|wait)", step.explain(verbose=True)
    )
