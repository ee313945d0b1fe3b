"""Every block of IR that these tests make is checked, before and after the passes."""

import pytest

from cmdbuf.jit import passes
from cmdbuf.jit.passes.verify import verify


@pytest.fixture(scope="module", autouse=True)
def verified_ir():
    passes.PIPELINE[:] = [verify, *passes.PIPELINE, verify]
    yield
    del passes.PIPELINE[0], passes.PIPELINE[-1]
