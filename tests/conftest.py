"""Fixtures. PYOPENCL_CTX chooses the device, as it does for any PyOpenCL program."""

import ctypes.util
import math
import os
import signal
import sys
from pathlib import Path

# Two CPU devices on PoCL, for the tests that need several. Other drivers ignore it.
os.environ.setdefault("POCL_DEVICES", "pthread pthread")

import pyopencl as cl
import pytest
from hypothesis import HealthCheck, settings
from support import Kernels, make_queue, python

from cmdbuf.jit import budget
from cmdbuf.jit import timing as jit_timing
from cmdbuf.jit.codegen import batch
from cmdbuf.optimize import grids, machines, optimizer
from cmdbuf.replay import timing

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A script's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


grids.MOST_POLLS = 2**24  # so that a fault ends in seconds
# So that what is merged and what is traced do not depend on the machine's load.
timing._NOISE, budget._FREE_SECONDS = math.inf, 1000
batch._SECONDS_TO_PLAN = 0.05
jit_timing._SECONDS_BEFORE_PLAIN = math.inf  # so that tests can count a loop's replays


def pytest_addoption(parser):
    parser.addoption(
        "--long",
        action="store_true",
        help="run the random programs at length, and all of CPython's tests",
    )


def pytest_report_header():
    device = cl.choose_devices(interactive=False)[0]
    return f"device: {device.name}, {device.platform.version}"


@pytest.fixture(scope="session")
def device():
    return cl.choose_devices(interactive=False)[0]


@pytest.fixture(scope="session", autouse=True)
def small_phases_on_a_simulator(device):
    """Limit phases on Oclgrind, so that long recordings take seconds there and not minutes."""
    if device.platform.name == "Oclgrind":
        machines._SMALL_ITEMS_ON_A_GPU = 1024


@pytest.fixture(params=["straight-line", "interpreted"])
def generator(request, monkeypatch):
    """Run a test with each code generator. The interpreter is otherwise for long recordings."""
    if request.param == "interpreted":
        monkeypatch.setattr(optimizer, "_STRAIGHT_RUNS", 0)
    launch = optimizer.straight_launch

    def with_no_way_back(*given):
        try:
            return launch(*given)
        except cl.Error as error:
            pytest.fail(f"straight-line code did not build: {error}")

    monkeypatch.setattr(optimizer, "straight_launch", with_no_way_back)
    return request.param


@pytest.fixture(scope="session")
def context(device):
    return cl.Context([device])


@pytest.fixture(scope="session")
def layered_loaders():
    """Skip unless PyOpenCL's loader and the system's load layers, as track_native_calls() needs."""
    if sys.platform != "linux" or not ctypes.util.find_library("OpenCL"):
        pytest.skip("the system has no OpenCL loader for a C library to link to")
    body = "import ctypes; ctypes.CDLL('libOpenCL.so.1'); print(open('/proc/self/maps').read())"
    maps = python("-c", f"import pyopencl; {body}")
    for loader in {path for path in maps.split() if "libOpenCL" in path}:
        if b"OPENCL_LAYERS" not in Path(loader).read_bytes():
            pytest.skip(f"{loader} does not load layers")


@pytest.fixture(scope="session")
def kernels(context):
    return Kernels(context)


@pytest.fixture(scope="session")
def foreign_queue(device):
    context = cl.Context([device])
    yield cl.CommandQueue(context)


@pytest.fixture
def queue(context):
    queue = make_queue(context)
    yield queue
    queue.finish()


@pytest.fixture
def unordered_queue(context):
    queue = make_queue(context, in_order=False)
    yield queue
    queue.finish()


@pytest.fixture(params=["in-order", "out-of-order"])
def any_queue(request):
    return request.getfixturevalue("queue" if request.param == "in-order" else "unordered_queue")


@pytest.fixture
def gate(context, queue):
    """An unset user event, which is set at the end if the test has not set it."""
    event = cl.UserEvent(context)
    yield event
    if event.command_execution_status > 0:
        event.set_status(0)


@pytest.fixture(scope="session")
def device_pair(device):
    """Give queues on two devices of one context."""
    devices = device.platform.get_devices()[:2]
    if len(devices) < 2:
        pytest.skip("the platform has one device")
    context = cl.Context(devices)
    yield [cl.CommandQueue(context, each) for each in devices]


@pytest.fixture
def images(device):
    if not device.image_support:
        pytest.skip("the device has no images")


@pytest.fixture
def svm(device):
    if device.version < "OpenCL 2" or not hasattr(cl, "SVM") or not device.svm_capabilities:
        pytest.skip("the device has no shared virtual memory")


@pytest.fixture
def doubles(device):
    """Skip without double precision, which pyopencl.array uses for Python's own floats."""
    if not device.double_fp_config:
        pytest.skip("the device has no double precision")
