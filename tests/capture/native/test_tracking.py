"""track_native_calls() has to come before any OpenCL call, so each test has a process."""

import os
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import python, script

pytestmark = [pytest.mark.slow, pytest.mark.platform, pytest.mark.usefixtures("layered_loaders")]
TRACK = "import cmdbuf; cmdbuf.track_native_calls()\n"
TRACKED = Path(__file__).with_name("tracked.py")


@pytest.fixture(scope="module")
def tracked_cases(tmp_path_factory):
    """Run the tests of tracked.py, all in one process."""
    report = tmp_path_factory.mktemp("tracked") / "report.xml"
    arguments = [str(TRACKED), "-p", "no:cacheprovider", f"--junitxml={report}"]
    python("-c", f"{TRACK}import pytest; pytest.main({arguments})")
    return list(ElementTree.parse(report).iter("testcase"))


@pytest.mark.parametrize("name", re.findall(r"^def (test_\w+)", TRACKED.read_text(), re.MULTILINE))
def test_tracked(tracked_cases, name):
    cases = [each for each in tracked_cases if each.get("name").partition("[")[0] == name]
    problems = [each for case in cases for each in case if each.tag in ("failure", "error")]
    assert cases and not problems, "\n".join(each.text for each in problems)
    if all(case.find("skipped") is not None for case in cases):
        pytest.skip(cases[0].find("skipped").get("message"))


def test_it_says_when_it_is_too_late():
    body = """
        try:
            cmdbuf.track_native_calls()
        except cmdbuf.Error as error:
            print(error)
    """
    assert "too late" in python("-c", script(body))


def test_it_names_a_loader_without_layers(tmp_path):
    if shutil.which("cc") is None:
        pytest.skip("the machine has no C compiler")
    source = "int clGetPlatformIDs() {return 0;} void *clGetExtensionFunctionAddress() {return 0;}"
    (tmp_path / "old.c").write_text(source)
    loader = tmp_path / "libOpenCL-old.so"
    assert not os.system(f"cc -shared -fPIC {tmp_path / 'old.c'} -o {loader}")
    body = f"""
        import ctypes
        ctypes.CDLL({str(loader)!r})
        def capture():
            with cmdbuf.capture(queue):
                cl.enqueue_fill_buffer(queue, cl.Buffer(context, 1, 4), np.int32(0), 0, 4)
        for attempt in cmdbuf.track_native_calls, capture:
            try:
                attempt()
            except cmdbuf.Error as error:
                print(error)
    """
    assert python("-c", TRACK + script(body)).count("libOpenCL-old.so does not load layers") == 2


def test_it_announces_no_extension_and_leaves_children_alone():
    body = """
        import subprocess
        print(queue.device.extensions, subprocess.getoutput("echo $OPENCL_LAYERS"))
    """
    assert python("-c", TRACK + TRACK + script(body)) == python("-c", script(body))


def test_it_works_under_the_launcher():
    body = "print('cl_khr_command_buffer' in queue.device.extensions)"
    assert (
        python("-m", "cmdbuf", "run", "--", sys.executable, "-c", TRACK + script(body)) == "True\n"
    )
