"""A driver that we have never run on gets the strictest rules. A real device stands in for it."""

import attrs
import numpy as np
import pyopencl as cl
import pytest
from support import Kernels, N, both_ways, counter, holds, noise, refused

from cmdbuf.opencl import devices
from cmdbuf.opencl.devices import CompilerQuirks, Device

# What each does, and the reason that it is left alone.
RISKY = {
    "a[i] = sin(b[i]);": "may round differently",
    "switch (i & 1) { case 0: a[i] += 1; }": "has a switch",
    "for (int k = 0; k < 20; k++) a[i] += b[i + k];": "it has a loop",
    "struct { float x; } p = {s}, q = p; a[i] += q.x;": "copies a struct",
    "float p = s * s, q = b[i] * s; a[i] = q + p;": "adds a product",
    "a[i] = (int)b[i];": "out of range",
    "local float t[8]; t[i & 7] = b[i]; barrier(CLK_LOCAL_MEM_FENCE); a[i] = t[0];": "barriers",
}


@pytest.fixture(params=["CPU", "GPU"])
def stranger(request, device, monkeypatch):
    """Give a queue in a context of its own, of which cmdbuf has seen nothing yet."""
    if device.platform.name in ("rusticl", "Oclgrind"):
        pytest.skip("the driver needs workarounds that would be wrong for another")
    if request.param == "GPU" and "Portable" in device.platform.name:
        pytest.skip("the driver takes minutes to build a GPU's merged kernel")
    monkeypatch.setattr(cl.Platform, "name", "Acme OpenCL")
    monkeypatch.setattr(cl.Device, "type", getattr(cl.device_type, request.param))
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    yield queue
    queue.finish()


def test_only_plain_kernels_merge(stranger):
    bodies = [*RISKY, "a[i] = a[i] * s + b[i];", "a[i] = b[i + 1] * s;"]
    source = "".join(
        f"kernel void k{number}(global float *a, global float *b, float s)"
        f"{{ int i = get_global_id(0); {body} }}"
        for number, body in enumerate(bodies)
    )
    program = Kernels(stranger.context, source)

    def record(cb, a, b):
        for number in range(len(bodies)):
            cb.nd_range_kernel(getattr(program, f"k{number}"), (N,), (8,), a, b, np.float32(0.3))
            a, b = b, a

    report = both_ways(stranger, noise(N, buffers=2), record, repeat=2)
    for left, reason in zip(report.unmerged, RISKY.values(), strict=True):
        assert reason in left.reason
    assert [(run.kind, run.commands) for run in report.merged] == [("phases", 2)]


def test_nothing_runs_behind_a_gate_that_fails(stranger):
    cb, data = counter(stranger, Kernels(stranger.context), launches=5)
    gate = cl.UserEvent(stranger.context)
    submission = cb.enqueue(wait_for=[gate])
    gate.set_status(-1)
    with refused(-14):
        submission.wait()
    holds(stranger, data, 0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("rusticl", "GPU"),
        ("Portable Computing Language", "GPU"),
        ("Intel(R) OpenCL", "ACCELERATOR"),
    ],
)
def test_a_known_driver_on_another_type_of_device(context, device, monkeypatch, name, kind):
    monkeypatch.setattr(cl.Platform, "name", name)
    monkeypatch.setattr(cl.Device, "type", getattr(cl.device_type, kind))
    presented = Device(context, device)
    is_pocl_3 = name.startswith("Portable") and device.driver_version.startswith("3.")
    expected = attrs.evolve(devices._QUIRKS[name], crashes_on_copies_of_views=is_pocl_3)
    assert (presented.quirks, presented.compiler) == (expected, CompilerQuirks())
