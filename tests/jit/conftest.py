"""Fixtures for the tests of jit."""

import random

import pytest

from cmdbuf.jit import passes
from cmdbuf.jit.passes.verify import verify
from cmdbuf.jit.trace import recorder
from cmdbuf.jit.trace.clock import TraceClock


@pytest.fixture(scope="module", autouse=True)
def verified_ir():
    """Check every block of IR that these tests make, before and after the passes."""
    passes.PIPELINE[:] = [verify, *passes.PIPELINE, verify]
    yield
    del passes.PIPELINE[0], passes.PIPELINE[-1]


@pytest.fixture
def hurried(monkeypatch):
    """Abandon every other trace at a random operation, and give the list of those that were."""
    choose, abandoned = random.Random(0), []

    class Clock(TraceClock):
        def __init__(self, allowance):
            super().__init__(allowance)
            self.left = choose.choice([10**9, int(2 ** choose.uniform(0, 10))])

        def count_operation(self):
            self.left -= 1
            abandoned.extend([self] * (self.left == 0))
            return self.left <= 0

    monkeypatch.setattr(recorder, "TraceClock", Clock)
    return abandoned
