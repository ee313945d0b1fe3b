"""Updates and Series for fills and copies, and an update that is a part of an enqueue."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from support import (
    N,
    download,
    holds,
    i32,
    make_image,
    make_svm,
    pixels_of,
    refused,
    run,
    svm_values,
    upload,
    zeros,
)

import cmdbuf
from cmdbuf import CommandBuffer, Series
from cmdbuf.buffer import executable_of


@pytest.fixture
def cb(queue):
    with CommandBuffer(queue, mutable=True) as buffer:
        yield buffer


def test_a_fill_takes_a_new_offset_size_and_pattern(cb, queue):
    data, expected = zeros(queue), np.zeros(N, i32)
    point = cb.fill_buffer(data, i32(1), 0, 8)
    cb.finalize()
    for change, place, value in [
        ({"offset": 16}, slice(4, 6), 1),
        ({"pattern": i32(2), "offset": 32}, slice(8, 10), 2),
        ({"size": 12, "pattern": i32(3)}, slice(8, 11), 3),
        ({"pattern": np.int8(1), "offset": 100}, slice(25, 28), 0x01010101),
        ({"size": 0, "pattern": i32(9)}, slice(0), 9),
        ({"size": 4}, 25, 9),
    ]:
        cb.update(point, **change)
        run(cb)
        expected[place] = value
        holds(queue, data, expected)


def test_copies_and_transfers_take_new_offsets_and_sizes(cb, queue):
    source, target = zeros(queue), zeros(queue)
    given, result = np.arange(1, 9, dtype=i32), np.zeros(8, i32)
    write, copy = cb.write_buffer(source, given), cb.copy_buffer(target, source, 4)
    read = cb.read_buffer(result, target)
    cb.finalize()
    cb.update(
        {
            write: {"dst_offset": 40, "byte_count": 24},
            copy: {"src_offset": 44, "dst_offset": 100, "byte_count": 28},
            read: {"src_offset": 96, "byte_count": 16},
        }
    )
    run(cb)
    assert result.tolist() == [0, 2, 3, 4, 0, 0, 0, 0]
    assert download(queue, target)[25:33].tolist() == [2, 3, 4, 5, 6, 0, 0, 0]


def test_an_update_counts_from_the_start_of_an_array_and_stays_within_it(cb, queue):
    whole = cla.zeros(queue, N, i32)
    fill = cb.fill_buffer(whole[8:16], i32(7), 0, 4)
    copy = cb.copy_buffer(whole[32:40], whole[8:16], 4)
    cb.finalize()
    cb.update({fill: {"offset": 28}, copy: {"src_offset": 28, "dst_offset": 4}})
    with refused(-30, "past the end of mem, which has 32"):
        cb.update(fill, offset=32)
    with refused(-30, "past the end of src"):
        cb.update(copy, byte_count=8)
    run(cb)
    assert np.flatnonzero(whole.get()).tolist() == [15, 33]


def test_a_rectangle_keeps_the_pitches_that_it_was_given(cb, queue):
    grid, packed = np.arange(N, dtype=i32).reshape(8, 8), zeros(queue)
    point = cb.copy_buffer_rect(packed, upload(queue, grid), (0, 3), (0, 0), (8, 2), (32,))
    cb.finalize()
    cb.update(point, region=(12, 4))
    run(cb)
    assert download(queue, packed)[:12].tolist() == grid[3:7, :3].ravel().tolist()
    cb.update(point, src_origin=(4, 0), dst_origin=(48, 0))
    run(cb)
    assert download(queue, packed)[12:24].tolist() == grid[:4, 1:4].ravel().tolist()


def test_pocl_3_refuses_the_rectangle_that_would_crash_it(cb, queue, device):
    parent, target = upload(queue, np.arange(1024, dtype=i32)), zeros(queue)
    rectangle = target, parent.get_sub_region(0, 256), (0, 0), (0, 0), (8, 2), (32,)
    if device.platform.name.startswith("Portable") and device.driver_version.startswith("3."):
        with refused(-59, "Use its parent"):
            cb.copy_buffer_rect(*rectangle)
    else:
        cb.copy_buffer_rect(*rectangle)
        run(cb)
        assert download(queue, target)[:4].tolist() == [0, 1, 8, 9]


def test_image_commands_take_new_places_and_a_series_of_colors(cb, queue, images):
    first, second = (make_image(queue, np.zeros((4, 4, 4))) for _ in range(2))
    colors, packed = np.uint32([[1] * 4, [2] * 4]).view("V16").ravel(), zeros(queue)
    fill = cb.fill_image(first, np.zeros(4, np.uint32), (0, 0), (1, 1))
    copy = cb.copy_image(second, first, (0, 0), (0, 0), (1, 1))
    cb.copy_image_to_buffer(packed, second, (3, 3), (1, 1), Series([0, 16]))
    cb.finalize()
    cb.update(
        {
            fill: {"color": Series(colors), "origin": (1, 2)},
            copy: {"src_origin": (1, 2), "dest_origin": (3, 3)},
        }
    )
    with refused(-30, "non-empty part"):
        cb.update(copy, region=(2, 1))
    run(cb, repeat=2)
    assert download(queue, packed)[:9].tolist() == [1] * 4 + [2] * 4 + [0]
    assert pixels_of(queue, second).sum() == 8


def test_svm_commands_take_updates_and_series(cb, queue, svm):
    pointer, host = make_svm(queue, np.zeros(8, i32)), np.zeros(8, i32)
    fill = cb.svm_memfill(pointer, i32(0), 4)
    copy = cb.svm_memcpy(host, pointer, 4)
    cb.finalize()
    cb.update(fill, pattern=Series(i32([5, 6])), offset=Series([4, 12]), byte_count=8)
    cb.update(copy, src_offset=Series([4, 16]), dst_offset=Series([28, 0]))
    run(cb, repeat=2)
    assert svm_values(queue, pointer).tolist() == [0, 5, 5, 6, 6, 0, 0, 0]
    assert host.tolist() == [6, 0, 0, 0, 0, 0, 0, 5]


def test_a_bad_value_raises_as_it_would_when_recorded_and_changes_nothing(cb, queue):
    data, host = zeros(queue), np.zeros(4, i32)
    recorded = {
        "fill_buffer": {"mem": data, "pattern": i32(1), "offset": 0, "size": 8},
        "copy_buffer": {"dest": data, "src": data, "byte_count": 8, "dst_offset": 16},
        "read_buffer": {"dest": host, "src": data, "byte_count": 8},
    }
    points = {call: getattr(cb, call)(**given) for call, given in recorded.items()}
    good = cb.fill_buffer(data, i32(2), 40, 4)
    cb.finalize()
    for code, call, change in [
        (-30, "fill_buffer", {"offset": 2}),
        (-30, "fill_buffer", {"offset": 4 * N - 4}),
        (-30, "fill_buffer", {"offset": -4}),
        (-30, "fill_buffer", {"offset": 1.0}),
        (-30, "fill_buffer", {"offset": 2**70}),
        (-30, "fill_buffer", {"size": 6}),
        (-30, "fill_buffer", {"size": Series([4])}),
        (-30, "fill_buffer", {"pattern": b"abc"}),
        (-30, "fill_buffer", {"pattern": 1}),
        (-30, "fill_buffer", {"pattern": Series([1, 2])}),
        (-30, "fill_buffer", {"pattern": Series(np.zeros(2, "V16"))}),
        (-30, "fill_buffer", {"offset": Series([0, 4, 6, 8])}),
        (-30, "fill_buffer", {"offset": Series([0, 4 * N - 4, 8])}),
        (-30, "fill_buffer", {"offset": Series([0, -4])}),
        (-30, "fill_buffer", {"offset": Series([0.0])}),
        (-30, "fill_buffer", {"offset": Series(np.uint64([0, 2**64 - 4]))}),
        (-8, "copy_buffer", {"dst_offset": 4}),
        (-8, "copy_buffer", {"byte_count": 20}),
        (-8, "copy_buffer", {"dst_offset": Series([8, 16, 7])}),
        (-8, "copy_buffer", {"src_offset": Series([0, 40]), "dst_offset": Series([40, 44])}),
        (-30, "read_buffer", {"byte_count": 20}),
        (-30, "read_buffer", {"src_offset": Series([0, 4 * N - 7])}),
    ]:
        with refused(code) as when_recorded:
            getattr(CommandBuffer(queue), call)(**recorded[call] | change)
        with refused(code) as when_updated:
            cb.update({good: {"pattern": i32(100)}, points[call]: change})
        assert str(when_updated.value) == str(when_recorded.value)
    for call, name in [("fill_buffer", "args"), ("copy_buffer", "size"), ("read_buffer", "dest")]:
        with refused(-30, f"an update of {call} takes .* not '{name}'"):
            cb.update(points[call], **{name: 4})
    run(cb)
    assert download(queue, data)[:12].tolist() == [1, 1, 0, 0, 1, 1, 0, 0, 0, 0, 2, 0]


@pytest.mark.parametrize("optimize", [False, True])
def test_a_series_of_offsets_keeps_a_history(any_queue, kernels, optimize):
    state, rows, cb = zeros(any_queue, 4), zeros(any_queue, 400), CommandBuffer(any_queue)
    waits = None
    for k in 1, 2:
        waits = [cb.nd_range_kernel(kernels.add, (4,), None, state, i32(k), wait_for=waits)]
    cb.copy_buffer(rows, state, dst_offset=Series(np.arange(100)[::-1] * 16), wait_for=waits)
    cb.finalize(optimize)
    cb.enqueue(repeat=30)
    with refused(-59, "70 value"):
        cb.enqueue(repeat=71)
    run(cb, repeat=70)
    holds(any_queue, rows, np.repeat(np.arange(100, 0, -1) * 3, 4))
    assert not optimize or len(cb.optimization_report().merged) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_a_series_of_patterns_merges(queue, kernels, generator, dtype):
    total, term, cb = zeros(queue), zeros(queue), CommandBuffer(queue)
    patterns = np.random.default_rng(0).integers(0, 200, 90).astype(dtype)
    cb.fill_buffer(term, Series(patterns))
    cb.nd_range_kernel(kernels.blend, (N,), None, total, term)
    cb.finalize(optimize=True)
    for repeat in 1, 9, 80:
        run(cb, repeat=repeat)
    expected = np.zeros(N, np.uint32)
    for pattern in patterns:
        expected = expected * np.uint32(5) + np.full(4 * N // pattern.itemsize, pattern).view(
            np.uint32
        )
    holds(queue, total, expected, np.uint32)
    assert cb.optimization_report().launches == 1


def test_two_series_in_one_buffer_may_cross_if_they_never_meet(cb, queue):
    data = upload(queue, i32([1, 2, 3, 4]))
    point = cb.copy_buffer(data, data, 4, Series([0, 12, 4]), Series([4, 0, 12]))
    run(cb)
    cb.update(point, dst_offset=Series([8, 0]))  # which is paired with what is left of the other
    with refused(-8):
        cb.update(point, dst_offset=Series([12, 0]))
    run(cb, repeat=2)
    holds(queue, data, [1, 1, 4, 4])
    cb.update(point, byte_count=8, src_offset=0, dst_offset=8)
    run(cb)
    holds(queue, data, 1)


def test_races_and_nesting_know_of_a_series(unordered_queue):
    data, cb = zeros(unordered_queue), CommandBuffer(unordered_queue)
    cb.fill_buffer(data, i32(1), Series([0, 64]), 4)
    cb.fill_buffer(data, i32(2), 68, 4)
    assert cb.find_races() == []
    cb.fill_buffer(data, i32(2), 64, 4)
    assert [(int(each.first), int(each.second)) for each in cb.find_races()] == [(1, 3)]
    cb.finalize()
    with refused(-59, "Series"):
        CommandBuffer(unordered_queue).command_buffer(cb)


def test_a_value_that_keeps_changing_only_binds_a_slot(cb, queue, kernels, gate):
    total, term, rows = zeros(queue, 1), zeros(queue, 1), zeros(queue)
    fill = cb.fill_buffer(term, i32(0))
    cb.nd_range_kernel(kernels.blend, (1,), None, total, term)
    copy = cb.copy_buffer(rows, total, 4)
    cb.finalize(optimize=True)
    expected, nodes = [0], cb._recorder.graph.nodes
    for step in range(1, 40):
        before = list(nodes)
        cb.update({fill: {"pattern": i32(step)}, copy: {"dst_offset": 4 * step}})
        assert step < 3 or nodes == before
        cb.enqueue()
        expected.append((expected[-1] * 5 + step) % 2**32)
    cb.finish()
    assert download(queue, rows, np.uint32)[:40].tolist() == expected
    assert executable_of(cb, "test").merging.merge().report.merged[0].commands == 2


def test_a_submission_keeps_the_offsets_that_it_was_given(cb, queue, gate):
    data = zeros(queue, 8)
    point = cb.fill_buffer(data, i32(0), 0, 4)
    cb.finalize()
    for at in range(8):
        cb.enqueue(wait_for=[gate], update={point: {"offset": 4 * at, "pattern": i32(at + 1)}})
    gate.set_status(0)
    cb.finish()
    holds(queue, data, np.arange(1, 9))


def test_threads_share_a_buffer(cb, queue, device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe")
    cell, rows = zeros(queue, 1), zeros(queue, 2000)
    fill, copy = cb.fill_buffer(cell, i32(0)), cb.copy_buffer(rows, cell)
    cb.finalize()

    def store(at):
        cb.enqueue(update={fill: {"pattern": i32(at)}, copy: {"dst_offset": 4 * at}})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store, range(2000)))
    cb.finish()
    holds(queue, rows, np.arange(2000))


@pytest.mark.parametrize("earlier_updates", [0, 3])
def test_a_refused_enqueue_undoes_its_update(cb, queue, kernels, foreign_queue, earlier_updates):
    data = zeros(queue, 4)
    fill = cb.fill_buffer(data, i32(1), 0, 4)
    add = cb.nd_range_kernel(kernels.add, (4,), None, data, i32(10))
    cb.finalize()
    for k in range(earlier_updates, 0, -1):
        cb.update({fill: {"pattern": i32(k)}, add: {"args": {1: i32(10 * k)}}})
    update = {fill: {"pattern": i32(5)}, add: {"args": {1: i32(50)}}}
    for code, options in [
        (-30, {"update": update, "repeat": 0}),
        (-57, {"update": update, "wait_for": [1]}),
        (-34, {"update": update, "queue": foreign_queue}),
        (-59, {"update": update | {fill: {"offset": Series([4])}}, "repeat": 2}),
        (-30, {"update": update | {fill: {"offset": 2}}}),
        (-30, {"update": [fill]}),
    ]:
        with refused(code):
            cb.enqueue(**options)
    run(cb)
    holds(queue, data, [11, 10, 10, 10])
    run(cb, update=update)
    run(cb)  # an update lasts
    holds(queue, data, [55, 110, 110, 110])


def test_an_enqueue_can_give_the_argument_that_is_unset(cb, queue, kernels):
    data = zeros(queue)
    point = cb.nd_range_kernel(kernels.add, (N,), None, data, cmdbuf.UNSET)
    cb.finalize()
    with refused(-30):
        cb.enqueue(repeat=0, update={point: {"args": {1: i32(1)}}})
    assert cb.state is cmdbuf.State.FINALIZED
    run(cb, update={point: {"args": {1: i32(3)}}})
    holds(queue, data, 3)


def test_an_enqueue_with_an_update_needs_a_mutable_buffer(queue):
    fixed = CommandBuffer(queue)
    point = fixed.fill_buffer(zeros(queue), i32(1))
    fixed.finalize()
    with refused(-59, "mutable=True"):
        fixed.enqueue(update={point: {"offset": 0}})


def test_a_capture_has_each_enqueue_with_its_own_update(cb, queue):
    data = zeros(queue, 2)
    point = cb.fill_buffer(data, i32(0), 0, 4)
    cb.finalize()
    with cmdbuf.capture(queue) as outer:
        for at in 0, 1:
            cb.enqueue(update={point: {"offset": 4 * at, "pattern": i32(at + 1)}})
    cl.enqueue_fill_buffer(queue, data, i32(0), 0, 8)
    run(outer)
    holds(queue, data, [1, 2])


def test_a_step_whose_update_changes_is_not_captured(cb, queue):
    point, steps = cb.fill_buffer(zeros(queue), i32(0)), [0]
    cb.finalize()

    def step():
        steps[0] += 1
        cb.enqueue(update={point: {"pattern": i32(steps[0] // 10)}})

    with pytest.raises(cmdbuf.CaptureError):
        cmdbuf.capture_step(step, queue)


def test_refused_enqueues_do_not_count_against_a_merge(cb, queue, kernels):
    data = zeros(queue)
    point = cb.fill_buffer(data, i32(1))
    cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1))
    cb.finalize(optimize=True)
    for size in 4, 8, 12:
        with refused(-30):
            cb.enqueue(repeat=0, update={point: {"size": size}})
    assert cb.optimization_report().launches == 1


def test_a_rebind_of_a_part_sees_the_latest_offset(cb, queue):
    a, b = (cla.zeros(queue, 2 * N, i32) for _ in range(2))
    point = cb.fill_buffer(a, i32(1), 0, 4)
    cb.finalize()
    for offset in 4, 8:
        cb.update(point, offset=offset)
    cb.rebind(a[:N], b[:N])
    cb.update(point, offset=4 * N)
    with refused(-30, "outside the array"):
        cb.rebind(b[:N], a[:N])


def test_moving_a_copy_does_not_vouch_for_a_captured_steps_constants(queue, kernels):
    data, rows, add, rates = zeros(queue, 1), zeros(queue), kernels.add, [1]

    def step():
        add(queue, (1,), None, data, i32(rates[0]))
        cl.enqueue_copy(queue, rows, data, byte_count=4)

    cb = cmdbuf.capture_step(step, queue, mutable=True)
    update = {tuple(cb.find("copy_buffer")): {"dst_offset": 4}}
    run(cb, update=update)
    assert download(queue, rows)[:2].tolist() == [3, 4]
    copy = cb.command(*cb.find("copy_buffer"))
    assert copy.transfer == {"byte_count": 4, "src_offset": 0, "dst_offset": 4}
    rates[0] = 100
    for each in update, {}:
        with pytest.raises(cmdbuf.CaptureError, match="rates"):
            cb.enqueue(update=each)
