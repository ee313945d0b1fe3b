"""The verdict of tools/khronos.py, on a stand-in for the suite."""

import importlib.util
import subprocess
import sys

import pytest
from support import ROOT

TOOL = ROOT / "tools" / "khronos.py"
# Each of its tests is named after its result.
SUITE = """#!/bin/sh
case $1 in --list) echo {tests}; exit;; crash) kill -KILL $$;; esac
printf '{{"results": {{"%s": "%s"}}}}' $1 $1 > "$CL_CONFORMANCE_RESULTS_FILENAME"
"""


@pytest.mark.parametrize(
    ("tests", "status", "message"),
    [
        ("pass skip", 0, "1 pass"),
        ("pass fail", 1, "1 fail"),
        ("pass crash", 1, "1 crash"),
        ("skip", 1, "No test passed"),
        ("", 1, "No test passed"),
    ],
)
def test_it_succeeds_only_if_some_passed_and_none_failed(tmp_path, tests, status, message):
    if not TOOL.exists():
        pytest.skip("these tests were copied without tools/")
    if importlib.util.find_spec("cmdbuf.layer._shim") is None:
        pytest.skip("this installation was built without the layer")
    suite = tmp_path / "suite"
    suite.write_text(SUITE.format(tests=tests))
    suite.chmod(0o755)
    result = subprocess.run([sys.executable, TOOL, suite], capture_output=True, text=True)
    assert (result.returncode, message in result.stdout + result.stderr) == (status, True)
