"""track_native_calls() has to come before any OpenCL call, so each test has a process."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import python, script

pytestmark = pytest.mark.usefixtures("layered_loaders")
TRACK = "import cmdbuf; cmdbuf.track_native_calls()\n"


@pytest.mark.parametrize("tests", ["tracked.py", "jitted.py"])
def test_native_calls(tests):
    arguments = [str(Path(__file__).with_name(tests)), "-q", "-p", "no:cacheprovider"]
    python("-c", f"{TRACK}import pytest; raise SystemExit(pytest.main({arguments}))")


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


def test_what_ctrl_c_left_held_back_goes_before_a_librarys_exit_handler(device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver cannot be called from an exit handler")
    body = f"""
        import ctypes, sys, pytest
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from jitted import LOADER, Library, convoy, floats, interrupt_departures
        apply, x = Library(queue).apply, floats(queue)
        step = cmdbuf.jit(lambda: apply(x.data.int_ptr, x.data.int_ptr), optimize=True)
        step()
        LOADER.clRetainCommandQueue(handle := ctypes.c_void_p(queue.int_ptr))
        ctypes.CDLL(None)["__cxa_atexit"](LOADER.clFinish, handle, None)
        interrupt_departures(pytest.MonkeyPatch(), 1)
        with pytest.raises(KeyboardInterrupt):
            step()
        print(len(convoy._open))
    """
    assert python("-c", TRACK + script(body)) == "1\n"
