"""A new machine: the command line, and systems that lack what Linux has."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyopencl as cl
import pytest
from support import python, script

from cmdbuf import Error
from cmdbuf.opencl import embedded, internals, trial

pytestmark = [pytest.mark.slow, pytest.mark.platform]

# PyOpenCL's loader then looks only where OCL_ICD_VENDORS says.
WITHOUT_EMBEDDED = "import os, pyopencl; os.environ['PYOPENCL_HOME'] += '/nowhere'"


def command_line(*arguments, before="", **variables):
    program = f"{before}\nimport cmdbuf.__main__ as m; m.main()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_info_tries_the_device(device):
    listing = rf"{re.escape(device.name)} \(PYOPENCL_CTX=.*\n.*\n +works +yes.*\n.* 4,194,304"
    assert re.search(listing, python("-m", "cmdbuf", "info"))


def test_info_says_what_to_install_when_there_is_no_driver(tmp_path):
    nowhere = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    result = command_line("info", before=WITHOUT_EMBEDDED, **nowhere)
    assert (result.returncode, result.stdout) == (1, "")
    assert "pip install 'cmdbuf[cpu]'" in result.stderr


def test_info_says_when_a_device_cannot_build_a_kernel():
    result = command_line("info", PYOPENCL_BUILD_OPTIONS="-Dtriple=)")
    assert re.search(r"(?s)works +no:\n.*clBuildProgram failed", result.stdout)
    assert (result.returncode, "No OpenCL device works" in result.stderr) == (1, True)


def test_a_driver_that_crashes_is_reported(monkeypatch):
    monkeypatch.setattr(trial, "_PROGRAM", "import os; os._exit(11)")
    assert trial.fault_of(0, 0) == "the driver ended the process with status 11"


def test_setup_registers_a_driver_that_loads(tmp_path, monkeypatch):
    if embedded.library() is None:
        pytest.skip("cmdbuf[cpu] is not installed")
    monkeypatch.setattr(embedded, "_ENTRY", tmp_path / "missing" / "cpu.icd")
    with pytest.raises(Error, match=r"cannot write .* set OCL_ICD_VENDORS=.*libintelocl"):
        embedded.register()
    (tmp_path / "missing").mkdir()
    only = {"OCL_ICD_VENDORS": str(embedded.register().parent)}
    program = f"{WITHOUT_EMBEDDED}; print(*(each.name for each in pyopencl.get_platforms()))"
    assert python("-c", program, env=os.environ | only) == "Intel(R) OpenCL\n"


def test_setup_says_what_to_install():
    result = command_line(
        "setup", before="import cmdbuf.opencl.embedded as e; e.library = lambda: None"
    )
    assert (result.returncode, "pip install 'cmdbuf[cpu]'" in result.stderr) == (1, True)


def test_only_run_needs_the_layer():
    hide = "import sys; sys.modules['cmdbuf.layer._shim'] = None"
    result = command_line("run", "--", "true", before=hide)
    assert (result.returncode, "has no loader layer" in result.stderr) == (1, True)


def test_a_pyopencl_without_opencl_2():
    """Its macOS wheel is built against the 1.2 headers."""
    remove = """
import pyopencl as cl, pyopencl.array, pyopencl.tools
cl.get_cl_header_version = lambda: (1, 2)
for owner in cl, cl.tools, cl._cl, cl.Kernel:
    for name in [name for name in vars(owner) if "svm" in name.lower()]:
        delattr(owner, name)
for owner in cl.command_queue_properties, cl.kernel_arg_type_qualifier, cl.mem_object_type:
    for name in {"ON_DEVICE", "PIPE"} & vars(owner).keys():
        delattr(owner, name)
"""
    body = """
        data, add = zeros(queue), kernels.add
        def step():
            add.set_arg(0, data), add.set_arg(1, i32(1))
            cl.enqueue_nd_range_kernel(queue, add, (N,), None)
        run(cmdbuf.capture_step(step, queue), repeat=4)
        with refused(-59, "shared virtual memory"):
            cmdbuf.CommandBuffer(queue).svm_memfill(np.zeros(4, i32), i32(0))
        print(download(queue, data)[0])
    """
    assert python("-c", remove + script(body)) == "7\n"


def test_on_windows_the_loader_is_the_one_in_pyopencls_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(cl._cl, "__file__", str(tmp_path / "pyopencl" / "_cl.pyd"))
    assert internals.loader_path() == "OpenCL.dll"
    bundled = tmp_path / "pyopencl.libs" / "opencl-9c0d.dll"
    bundled.parent.mkdir()
    bundled.touch()
    assert Path(internals.loader_path()) == bundled
