"""Files of version 1, from Intel's CPU driver. Every release has to open them unchanged."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from archive_support import contents_of
from support import N, holds, run

import cmdbuf

SAMPLES = Path(__file__).with_name("version1")


@pytest.mark.parametrize("name", ["buffers", "images_and_svm"])
def test_a_random_graph_gives_what_numpy_did(request, any_queue, name):
    for feature in ("images", "svm") if name != "buffers" else ():
        request.getfixturevalue(feature)
    loaded = cmdbuf.load(SAMPLES / f"{name}.cmdbuf", any_queue)
    run(loaded, repeat=3)
    found = {
        k: hashlib.sha256(contents_of(any_queue, v)).hexdigest() for k, v in loaded.memory.items()
    }
    assert found == json.loads((SAMPLES / "expected.json").read_text())[name]


def test_a_capture_with_a_temporary_and_a_repeat(queue):
    loaded = cmdbuf.load(SAMPLES / "captured.cmdbuf", queue)
    run(loaded, update={tuple(loaded.find(label="step")): {"args": {1: 2}}})
    holds(queue, loaded.memory["x"], (np.arange(N) + 3 * 2) * 5 + np.arange(N))


@pytest.mark.parametrize("optimize", [False, True])
def test_a_buffer_of_the_layers_c_program(queue, optimize):
    """It is that of the scenario "replay" in client.c, from `run --save`."""
    loaded = cmdbuf.load(SAMPLES / "c_client.cmdbuf", queue, optimize=optimize)
    run(loaded, repeat=2)
    holds(queue, loaded.memory["buffer0"], (5 * 3 + 1) * 3 + 2)
