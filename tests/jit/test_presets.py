"""Launches whose arguments were set beforehand, with no call of `track_arguments()`."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest
from jit_support import both_ways
from support import Kernels, N, download, i32, zeros

import cmdbuf
from cmdbuf.opencl import driver

SOURCE = """kernel void stir(global int *a, int k, local int *t, global int *nothing) {
    a[get_global_id(0)] = a[get_global_id(0)] * 3 % 1000 + k;
}"""


@pytest.fixture
def new_kernel(context):
    program = cl.Program(context, SOURCE).build()
    return lambda: cl.Kernel(program, "stir")


def by_set_args(kernel, a, k):
    kernel.set_args(a, i32(k), cl.LocalMemory(4), None)


def by_set_arg(kernel, a, k):
    given = np.array([k], i32)
    for index, value in enumerate([a, given, cl.LocalMemory(4), a]):
        kernel.set_arg(index, value)
    given[0] = -1


def by_declared_types(kernel, a, k):
    kernel.set_scalar_arg_dtypes([None, i32, None, None])
    kernel.set_args(a, k, cl.LocalMemory(4), None)


def by_native_code(kernel, a, k):
    by_set_args(kernel, a, 0)
    assert not driver.set_kernel_argument(kernel.int_ptr, 1, 4, i32(k).tobytes())


@pytest.mark.parametrize("setting", [by_set_args, by_set_arg, by_declared_types, by_native_code])
def test_launches_go_together_and_follow_new_arguments(queue, new_kernel, setting):
    def program(jit):
        kernels, a, b = [new_kernel() for _ in range(3)], zeros(queue), zeros(queue)

        @jit
        def step():
            for kernel in kernels:
                cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))

        for n in range(16):
            for k, kernel in enumerate(kernels if n % 4 == 0 else ()):
                setting(kernel, b if n == 8 and k else a, n + k)
            step()
            yield download(queue, a), download(queue, b)

    (step,) = both_ways(program, optimize=True)
    assert step.stats.replays >= 12 and "Calls Python" not in step.explain(verbose=True)
    assert "Launches 3 command(s)" in step.explain(verbose=True)


@pytest.mark.parametrize("setting", [by_set_args, by_native_code])
def test_arguments_that_the_step_sets_between_launches(queue, new_kernel, setting):
    def program(jit):
        kernel, a, b = new_kernel(), zeros(queue), zeros(queue)
        setting(kernel, a, 1)

        @jit
        def step(n):
            cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))
            kernel.set_arg(1, i32(n))
            cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))
            kernel(queue, (N,), (16,), b if n % 2 else a, i32(7), cl.LocalMemory(4), None)
            cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))
            kernel.set_arg(1, i32(-n))

        for n in range(12):
            step(n)
            yield download(queue, a), download(queue, b)
        cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))
        yield download(queue, a), download(queue, b)

    (step,) = both_ways(program)
    assert step.stats.replays >= 7 and "Calls Python" not in step.explain(verbose=True)


@pytest.mark.parametrize("is_exposed", [False, True])
def test_they_merge_if_the_arguments_are_known(queue, kernels, is_exposed):
    def program(jit):
        (stir := kernels.stir).set_args(a := zeros(queue), np.uint32(5))
        assert not is_exposed or stir.int_ptr

        @jit
        def step():
            for _ in range(3):
                cl.enqueue_nd_range_kernel(queue, stir, (N,), None)

        for _ in range(5):
            yield step(), download(queue, a)

    (step,) = both_ways(program, optimize=True)
    assert (
        step.stats.replays == 4
        and f"3 command(s){':' if is_exposed else ', merged to 1'}" in step.explain(verbose=True)
    )


def test_a_loop_that_leaves_an_argument_for_its_next_step(queue, new_kernel):
    def run(scan):
        by_set_args(kernel := new_kernel(), a := zeros(queue), 1)

        def body(state, n):
            cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))
            kernel.set_arg(1, i32(n))
            return state, None

        scan(body, 0, range(40))
        return download(queue, a).tolist()

    assert run(cmdbuf.scan) == run(lambda body, state, xs: [body(state, n) for n in xs])


def test_the_notes_keep_no_buffer_alive(context, new_kernel):
    class Watched(cl.Buffer):
        pass

    by_set_arg(kernel := new_kernel(), a := Watched(context, cl.mem_flags.READ_WRITE, 4), 1)
    reference = weakref.ref(a)
    del a
    gc.collect()
    assert reference() is None and kernel


@pytest.mark.parametrize(
    "value", [np.arange(4, dtype=i32).reshape(2, 2).T, np.array([3, 4], "m8[s]")], ids=["F", "time"]
)
def test_an_array_is_set_as_it_is_in_memory(queue, value):
    source = "kernel void put(global int4 *a, int4 v) { a[0] += v; }"

    def program(jit):
        (put := Kernels(queue.context, source).put).set_arg(0, a := zeros(queue, 4))
        put.set_arg(1, value)
        step = jit(lambda: cl.enqueue_nd_range_kernel(queue, put, (1,), None).wait())
        for _ in range(3):
            yield step(), download(queue, a)

    assert both_ways(program)[0].stats.replays == 2


@pytest.mark.parametrize("setting", [by_set_args, by_native_code])
def test_a_replay_leaves_its_constants_again_once_they_have_changed(queue, new_kernel, setting):
    def program(jit):
        kernel, a = new_kernel(), zeros(queue)
        step = jit(lambda: kernel(queue, (N,), (16,), a, i32(3), cl.LocalMemory(4), None).wait())
        for n in range(9):
            step()
            cl.enqueue_nd_range_kernel(queue, kernel, (N,), (16,))
            if n % 3 == 2:
                setting(kernel, a, n)
            yield download(queue, a)

    assert both_ways(program)[0].stats.replays == 8
