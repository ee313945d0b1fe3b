"""Fixtures for the tests of merging."""

import attrs
import pytest
from support import is_nvidia

from cmdbuf.optimize import grids, machines

ON_A_CPU = """
#define cmdbuf_acquire(at) atomic_or(at, 0)
#define cmdbuf_arrive(at) atomic_inc(at)
#define cmdbuf_give_up() break
"""


@pytest.fixture
def persistent(device, monkeypatch):
    """Allow persistent kernels on Intel's CPU too, where some of the groups start too late."""
    monkeypatch.setattr(machines, "_GRID_BARRIER", -9)
    if is_nvidia(device):
        return
    if device.platform.name != "Intel(R) OpenCL":
        pytest.skip("the device's work-groups are not known to be able to wait for each other")
    of = machines.Machine.of

    def like_a_gpu(device, may_overlap):
        changes = {"max_lanes": 64, "compute_units": 5, "may_persist": not may_overlap}
        return attrs.evolve(of(device, may_overlap=may_overlap), **changes)

    monkeypatch.setattr(machines.Machine, "of", like_a_gpu)
    monkeypatch.setattr(machines.Machine, "promotes_elements", lambda *_: True)
    monkeypatch.setattr(grids, "MEMORY_ORDER", ON_A_CPU)
    monkeypatch.setattr(grids, "MOST_POLLS", 2**31)
    monkeypatch.setattr(machines.Machine, "is_sure_to_gain", lambda *_: True)
