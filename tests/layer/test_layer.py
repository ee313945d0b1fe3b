"""The loader layer and its launcher, from C and from Python."""

import ctypes.util
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pyopencl as cl
import pytest
from archive_support import contents_of
from support import python, run, script

import cmdbuf
from cmdbuf.layer.launcher import libpython

pytestmark = [pytest.mark.slow, pytest.mark.platform]

RUN = ["-m", "cmdbuf", "run"]


def launch(*arguments):
    command = [sys.executable, *RUN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def pyopencl_loader():
    maps = Path("/proc/self/maps").read_text().split()
    return next(path for path in maps if "libOpenCL" in path)


@pytest.fixture(autouse=True)
def layer_support():
    if sys.platform != "linux":
        pytest.skip("these tests find the loader through /proc")
    if importlib.util.find_spec("cmdbuf.layer._shim") is None:
        pytest.skip("this installation was built without the layer")
    require_layers(pyopencl_loader())


def require_layers(loader):
    if b"OPENCL_LAYERS" not in Path(loader).read_bytes():
        pytest.skip(f"{loader} does not load layers")


@pytest.fixture(autouse=True)
def embedded_driver_on_the_path(monkeypatch):
    """Let other programs find the embedded driver, as otherwise only PyOpenCL can."""
    folders = [str(Path(cl.__file__).parent / ".libs"), os.environ.get("LD_LIBRARY_PATH")]
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(filter(None, folders)))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("the machine has no C compiler")
    folder = tmp_path_factory.mktemp("client")
    for name in "client", "client.so", "again", "again.so", "vendor.so":
        target = folder / name
        source = Path(__file__).with_name(f"{target.stem}.c")
        flags = ["-shared", "-fPIC"] if target.suffix else []
        subprocess.run(["cc", *flags, source, "-o", target, "-ldl", "-lpthread"], check=True)
    return folder


@pytest.fixture
def launch_client(built, device):
    if not libpython().exists():
        pytest.skip("this Python has no shared libpython")

    def run(scenario, *options, loader=None, program="client"):
        arguments = [loader or pyopencl_loader(), device.platform.version, scenario]
        return launch(*options, "--", built / program, *arguments)

    return run


@pytest.fixture
def client(launch_client):
    """Return the output of a scenario of client.c, which must end cleanly."""

    def run(*arguments, **options):
        result = launch_client(*arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    "scenario", ["replay", "errors", "leave in flight", "release and leave", "release at exit"]
)
def test_a_c_program(client, scenario):
    assert client(scenario) == ""


def saved_by(launch_client, scenario, folder, queue):
    """Return the memory of each file that a scenario leaves, after one execution of that file."""
    result = launch_client(scenario, "--save", folder)
    assert result.returncode == 0, result.stderr
    found = []
    for path in sorted(folder.iterdir()):
        assert f"saved {path}" in result.stderr
        run(loaded := cmdbuf.load(path, queue))
        found.append({name: contents_of(queue, e).tolist() for name, e in loaded.memory.items()})
    return found, result.stderr


def test_a_c_programs_buffer_is_saved_as_it_is_first_enqueued(launch_client, queue, tmp_path):
    assert saved_by(launch_client, "replay", tmp_path / "new", queue)[0] == [{"buffer0": [5]}]


def test_a_c_programs_svm_is_saved_whole(launch_client, queue, svm, tmp_path):
    (memory,), _ = saved_by(launch_client, "shared memory", tmp_path, queue)
    assert max(memory.values(), key=len) == [2, 2, 7, 9]


def test_a_buffer_that_cannot_be_saved_still_runs(launch_client, queue, tmp_path):
    found, messages = saved_by(launch_client, "fire and forget", tmp_path, queue)
    assert found == []
    assert "cannot save" in messages and "user event" in messages


def test_work_ends_before_any_exit_handler_runs(client, device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver cannot be called from an exit handler")
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("only glibc runs anything before the exit handlers")
    assert client("later exit handler") == client("leave", program="again") == ""


@pytest.fixture
def shortcuts(built, device):
    """Return a word for each submission of a scenario of again.c that takes the shortcut."""

    def run(scenario, *options):
        arguments = ["again", pyopencl_loader(), device.platform.version, scenario]
        body = f"""
            import ctypes
            from cmdbuf.layer.shortcut import Shortcut
            taken, enqueue = [], Shortcut.enqueue
            Shortcut.enqueue = lambda *given: (ends := enqueue(*given), taken.append(ends))[0]
            arguments = (ctypes.c_char_p * 4)(*map(str.encode, {arguments}))
            assert ctypes.CDLL("{built}/again.so").main(4, arguments) == 0
            for first, last in filter(None, taken):
                print("one-event" if first == last else "two-events")
        """
        result = launch(*options, "--", sys.executable, "-c", textwrap.dedent(body))
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return run


@pytest.mark.parametrize("options", [[], ["--optimize"]])
def test_the_shortcut_keeps_order_across_queues_wait_lists_and_updates(shortcuts, device, options):
    """Most of 400 submissions do. Those that make or check a merge go the long way."""
    least = 100 if device.platform.name == "rusticl" else 300
    assert len(shortcuts("wander", *options)) > least


def test_clfinish_waits_for_a_submission(client):
    assert client("finish", program="again") == ""


def test_a_shortcuts_profile_starts_with_its_first_launch(shortcuts):
    assert shortcuts("profile") == ["two-events"] * 2


@pytest.mark.parametrize(
    ("scenario", "least"), [("refusals", 1), ("opened gate", 2), ("threads", 599)]
)
def test_a_buffer_that_is_enqueued_again_takes_the_shortcut(shortcuts, device, scenario, least):
    if scenario == "threads" and device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe")
    if scenario == "threads" and device.platform.name == "rusticl":
        least = 0  # each change of queue goes the long way
    assert len(shortcuts(scenario)) >= least


def test_an_event_that_is_its_submissions_first_and_last_is_freed():
    body = """
        import ctypes
        from cmdbuf.layer.native import shim
        event = cl.UserEvent(context)
        event.set_status(0)
        handle = event.int_ptr
        shim.cmdbuf_give_event(handle, handle, ctypes.byref(ctypes.c_void_p()))
        given = cl.Event.from_int_ptr(handle, False)
        print(hex(given.command_type))
        del event, given
        shim.cmdbuf_sweep_events()
        print(shim.cmdbuf_notes(handle))
    """
    assert python(*RUN, "--", sys.executable, "-c", script(body)) == "0x12a8\nNone\n"


def test_ctrl_c_before_a_call_fails_it_and_reaches_python():
    body = """
        import ctypes, functools, operator, signal
        from ctypes import byref, c_void_p
        find = ctypes.CDLL(LOADER).clGetExtensionFunctionAddress
        find.restype = c_void_p
        def entry(name, result=ctypes.c_int):
            return ctypes.CFUNCTYPE(result, *[c_void_p] * 4)(find(b"cl%sBufferKHR" % name))
        cb = entry(b"CreateCommand", c_void_p)(1, byref(c_void_p(queue.int_ptr)), 0, 0)
        finalize = functools.partial(entry(b"FinalizeCommand"), cb, 0, 0, 0)
        press, codes = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT), []
        try:
            codes.extend(map(operator.call, [press, finalize]))  # with no Python in between
        except KeyboardInterrupt:
            print(codes[1], finalize())
    """.replace("LOADER", repr(pyopencl_loader()))
    assert python(*RUN, "--", sys.executable, "-c", script(body)) == "-6 0\n"


def test_a_gate_may_fail_ahead_of_a_buffer_that_is_enqueued_again(client):
    assert client("failed gate", program="again") == ""


def test_a_launcher_in_a_checkout_beside_an_installed_copy(client, tmp_path, monkeypatch):
    installed = Path(cmdbuf.__file__).parent
    shutil.copytree(installed, tmp_path / "cmdbuf")
    monkeypatch.setenv("PYTHONPATH", str(installed.parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    assert client("replay") == ""


def test_a_released_event_keeps_its_type_for_its_callback(client):
    assert client("fire and forget") == ""


@pytest.mark.parametrize("wait", ["clFinish", "clWaitForEvents", "a blocking read"])
def test_released_memory_is_freed_once_its_submissions_end(client, device, wait):
    if wait == "a blocking read" and device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe, so no thread watches it")
    assert client(f"free after {wait}") == ""


def test_a_null_global_size_is_empty_from_opencl_2_1(client, device):
    assert client("no global size") == ("0" if device.version >= "OpenCL 2.1" else "-63")


def test_the_local_size_query_gives_only_what_the_program_gave(client):
    assert client("required local size") == ""


def test_execution_info_is_checked_when_updated_and_may_be_empty(client, svm):
    assert client("exec info") == ""


def test_a_c_program_with_threads(client, device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe")
    assert client("threads") == ""


def test_a_c_program_with_optimization(client):
    assert client("replay", "--optimize") == ""


@pytest.mark.parametrize("options", [[], ["--optimize"]])
@pytest.mark.parametrize(
    ("scenario", "status"), [("interrupt", -signal.SIGINT), ("handled interrupt", 0)]
)
def test_a_c_program_keeps_its_signals(launch_client, scenario, status, options):
    result = launch_client(scenario, *options)
    assert (result.stdout, result.returncode) == ("", status), result.stderr


@pytest.fixture
def system_loader(monkeypatch, tmp_path):
    """The process then has two loaders, since PyOpenCL brings its own."""
    if ctypes.util.find_library("OpenCL") is None:
        pytest.skip("the machine has no OpenCL loader of its own")
    find = "import ctypes; ctypes.CDLL('libOpenCL.so.1'); print(open('/proc/self/maps').read())"
    require_layers(next(path for path in python("-c", find).split() if "libOpenCL" in path))
    # The system's loader knows nothing of the drivers that are registered with PyOpenCL alone.
    vendors = Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"))
    for entry in [*vendors.glob("*.icd"), *Path(cl.__file__).parent.glob(".libs/*.icd")]:
        shutil.copy(entry, tmp_path)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(vendors if vendors.is_file() else tmp_path))
    return "libOpenCL.so.1"


def test_a_c_program_linked_to_the_systems_loader(client, system_loader):
    assert client("replay", loader=system_loader) == ""


@pytest.mark.parametrize("options", [[], ["--optimize"]])
@pytest.mark.parametrize(
    "extension", ["cl_intel_unified_shared_memory", "cl_ext_buffer_device_address"]
)
def test_pointers_from_a_vendors_setter(client, device, extension, options):
    if extension not in device.extensions:
        pytest.skip(f"the device lacks {extension}")
    assert client(extension, *options) == "5 7"


@pytest.fixture
def vendor(built, monkeypatch):
    monkeypatch.setenv("OPENCL_LAYERS", str(built / "vendor.so"))


def test_a_vendors_pointer_is_replayed_by_its_own_setter(client, vendor, svm, system_loader):
    assert client("opaque addresses", loader=system_loader) == "5 7"


def test_a_kernel_that_an_unknown_setter_changed_is_refused(launch_client, vendor, system_loader):
    result = launch_client("unknown setter", loader=system_loader)
    assert result.stdout == "-59"
    assert "kernel stir was changed by a vendor's clSetKernel function" in result.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "1 2 3 4 5 0 0"),
        (["--max-commands", 4], "1 2 3 4 5 -5 -59"),
        (["--max-bytes", 100], "1 2 3 4 5 -5 -59"),
        (["--sync-point-bits", 2], "1 2 3 0 0 -5 -59"),
    ],
)
def test_capacity_options(client, options, expected):
    assert client("overflow", *options).strip() == expected


@pytest.mark.parametrize(
    "scenario", ["replay", "leave in flight", "release at exit", "free after clFinish"]
)
def test_c_code_inside_a_python_process(built, scenario):
    body = f"""
        import ctypes
        version = queue.device.platform.version
        words = ["", {pyopencl_loader()!r}, version, {scenario!r}, "hosted"]
        arguments = (ctypes.c_char_p * 5)(*map(str.encode, words))
        print(ctypes.CDLL({str(built / "client.so")!r}).main(5, arguments))
    """
    assert python(*RUN, "--", sys.executable, "-c", script(body)) == "0\n"


def test_the_extensions_and_their_versions(device):
    body = """
        for subject in queue.device, queue.device.platform:
            print(*(name for name in subject.extensions.split() if "command_buffer" in name))
        if queue.device.version >= "OpenCL 3":
            extensions = queue.device.extensions_with_version
            print(*(hex(e.version) for e in extensions if "command_buffer" in e.name))
    """

    def reported(*options):
        return python(*RUN, *options, "--", sys.executable, "-c", script(body)).splitlines()

    names = "cl_khr_command_buffer cl_khr_command_buffer_mutable_dispatch"
    versions = device.version >= "OpenCL 3"
    assert reported() == [names, names] + ["0x400000 0x9005"] * versions
    assert reported("--report-version", "0.9.8") == [names, names] + ["0x9008 0x9005"] * versions
    has_its_own = "cl_khr_command_buffer" in device.extensions
    native = python("-c", script(body)).splitlines()
    assert reported("--keep-native") == (native if has_its_own else reported())


def test_the_launcher_passes_on_arguments_status_and_signals():
    result = launch("--", "sh", "-c", 'echo "$@"; exit 7', "sh", "--optimize", "a b", "--")
    assert (result.stdout, result.returncode) == ("--optimize a b --\n", 7)
    assert launch("--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["--sync-point-bits", "40", "--", "true"], 1, "an id has 32 bits"),
        (["--report-version", "new", "--", "true"], 2, "not a version"),
    ],
)
def test_the_launcher_says_what_is_wrong(arguments, status, message):
    result = launch(*arguments)
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr


def test_the_layer_says_when_it_cannot_start_python(built, device):
    arguments = [built / "client", pyopencl_loader(), device.platform.version, "errors", "hosted"]
    result = launch("--", "env", "CMDBUF_LAYER_LIBPYTHON=missing.so", *arguments)
    assert "the layer cannot start Python: missing.so" in result.stderr
    assert "expected -30, found -59" in result.stderr
