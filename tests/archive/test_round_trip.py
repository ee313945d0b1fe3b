"""Random graphs are saved partway through their executions, and go on from the file."""

import gc
import json

import numpy as np
import pyopencl as cl
import pytest
from archive_support import EXECUTIONS, RandomGraph, entries_of
from support import Kernels, holds, make_queue, run, zeros

import cmdbuf

ARRANGEMENTS = [(True,), (False,), (True, True), (True, False, True)]  # which queues are in order


def queues_on(device, arrangement):
    context = cl.Context([device])
    can_reorder = (
        device.queue_properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    return [make_queue(context, in_order or not can_reorder) for in_order in arrangement], context


def round_trip(seed, source, target, path, **options):
    gc.collect()  # a graph's steps refer to it, and on a GPU each context takes much memory
    queues, _context = queues_on(source, ARRANGEMENTS[seed % 4])
    graph = RandomGraph(seed, queues, [source, target])
    graph.cb.enqueue(repeat=2)
    graph.cb.save(path, graph.memory)
    graph.step(2)
    graph.check(queues[0], graph.memory)

    others, _other_context = queues_on(target, ARRANGEMENTS[(seed + seed // 4) % 4])
    loaded = cmdbuf.load(path, others, **options)
    graph.check(others[0], loaded.memory)
    for _ in range(EXECUTIONS - 2):
        loaded.enqueue().wait()
    graph.step(EXECUTIONS - 2)
    graph.check(others[0], loaded.memory)
    return graph.cb, loaded


@pytest.fixture
def seeds(request):
    return range(200 if request.config.getoption("long") else 8)


def test_on_one_driver(device, seeds, tmp_path):
    for seed in seeds:
        round_trip(seed, device, device, tmp_path / "graph")


def test_between_two_drivers(device, seeds, tmp_path):
    others = [each.get_devices()[0] for each in cl.get_platforms() if each != device.platform]
    if not others:
        pytest.skip("the loader has only one driver")
    for seed in seeds:
        pair = device, others[seed % len(others)]
        round_trip(seed, *(pair if seed % 3 else reversed(pair)), tmp_path / "graph")


def test_merged_after_loading(device, tmp_path):
    _, loaded = round_trip(0, device, device, tmp_path / "graph", optimize=True)
    assert loaded.optimization_report().merged


@pytest.mark.parametrize("seed", [0, 1])
def test_a_loaded_buffer_lists_and_saves_as_the_original_does(device, seed, tmp_path):
    queues, _context = queues_on(device, ARRANGEMENTS[seed])
    graph = RandomGraph(seed, queues, [device])
    graph.cb.save(tmp_path / "first", graph.memory)
    loaded = cmdbuf.load(tmp_path / "first", queues)
    assert (str(loaded), loaded.to_dot()) == (str(graph.cb), graph.cb.to_dot())
    assert loaded.find_races() == []
    loaded.save(tmp_path / "second")
    first, second = (entries_of(tmp_path / name) for name in ("first", "second"))
    assert first.keys() == second.keys()
    for entries in first, second:  # PyOpenCL adds an option on Oclgrind each time
        entries["manifest.json"] = json.loads(entries["manifest.json"]) | {"programs": None}
    assert [name for name in first if first[name] != second[name]] == []


def test_pyopencls_complex_header_goes_to_a_device_without_doubles(tmp_path):
    devices = sorted(
        (e.get_devices()[0] for e in cl.get_platforms()), key=lambda e: e.double_fp_config
    )
    if devices[0].double_fp_config or not devices[-1].double_fp_config:
        pytest.skip("the loader has no pair of devices of which just one has double precision")
    ((target,), _one), ((source,), _other) = (queues_on(devices[at], [True]) for at in (0, -1))
    text = """#define PYOPENCL_DEFINE_CDOUBLE
        #include <pyopencl-complex.h>
        kernel void norm(global float *x) { x[0] = cfloat_abs_squared(cfloat_new(3, 4)); }"""
    x, cb = zeros(source, 1), cmdbuf.CommandBuffer(source)
    cb.nd_range_kernel(Kernels(source.context, text).norm, (1,), None, x)
    cb.finalize()
    cb.save(tmp_path / "norm", {"x": x})
    run(loaded := cmdbuf.load(tmp_path / "norm", target))
    holds(target, loaded.memory["x"], 25, np.float32)
