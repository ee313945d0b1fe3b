"""What becomes of commands and kernels in a file, and what cannot travel."""

import time

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from archive_support import edited, entries_of
from support import Kernels, N, counter, download, holds, i32, is_nvidia, refused, run, zeros

import cmdbuf
from cmdbuf import UNSET, CommandBuffer, Field, Series


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.cmdbuf"


def test_a_loaded_buffer_is_updated_as_the_original_is(queue, kernels, path):
    x, add, cb = cla.zeros(queue, N, i32), kernels.add, CommandBuffer(queue, mutable=True)
    add.set_scalar_arg_dtypes([None, i32])
    cb.fill_buffer(x[8:16], i32(100), 0, 4, label="fill")
    point = cb.nd_range_kernel(add, (N,), None, x, 1, label="add")
    cb.nd_range_kernel(
        add, (N,), (8,), x, 0, updatable=Field.GLOBAL_SIZE, no_additional_work_groups=True
    )
    cb.finalize()
    for k in 2, 3, 4:
        cb.update(point, args={1: k})
    cb.save(path, {"x": x})

    loaded = cmdbuf.load(path, queue)
    (fill,), (free, fixed) = loaded.find(label="fill"), loaded.find("add")
    assert loaded.command(free).source == cb.command(point).source
    run(loaded)
    run(loaded, update={fill: {"offset": 4}, free: {"args": {1: 10}}})
    assert download(queue, loaded.memory["x"])[7:11].tolist() == [14, 114, 110, 14]
    for code, where, change in [
        (-30, fill, {"offset": 32}),
        (-59, fixed, {"args": {1: 1}}),
        (-59, fixed, {"global_size": (2 * N,)}),
    ]:
        with refused(code):
            loaded.update(where, **change)


def test_a_loaded_buffer_is_rebound_and_saved_again(queue, kernels, path):
    cb, data = counter(queue, kernels)
    cb.save(path, {"x": data})
    loaded = cmdbuf.load(path, queue, mutable=True)
    loaded.rebind(loaded.memory["x"], other := zeros(queue))
    run(loaded)
    holds(queue, other, 1)
    loaded.save(path)
    assert cmdbuf.load(path, queue).memory == {}  # since no command uses "x" any more
    loaded.save(path, {"y": other})
    run(again := cmdbuf.load(path, queue))
    holds(queue, again.memory["y"], 2)


def test_an_unset_argument_and_a_used_up_series_await_an_update(queue, kernels, path):
    data, cb = zeros(queue), CommandBuffer(queue, mutable=True)
    point = cb.nd_range_kernel(kernels.add, (N,), None, data, UNSET)
    cb.fill_buffer(data, i32(7), Series([0]), 4)
    cb.finalize()
    cb.save(path)
    assert cmdbuf.load(path, queue).state is cmdbuf.State.FINALIZED
    with refused(-52, "mutable=True"):
        cmdbuf.load(path, queue, mutable=False)
    run(cb, update={point: {"args": {1: i32(1)}}})
    cb.save(path, {"x": data})
    loaded = cmdbuf.load(path, queue)
    with refused(-59, "0 value"):
        loaded.enqueue()
    run(loaded, update={loaded.find("fill_buffer")[0]: {"offset": 4}})
    assert download(queue, loaded.memory["x"])[:3].tolist() == [8, 7, 2]


def test_a_loaded_buffer_keeps_to_its_capacity(queue, kernels, path):
    counter(queue, kernels, 4)[0].save(path)
    pool = cmdbuf.CommandPool(max_buffers=1)
    for kind, options in [
        (cmdbuf.CapacityError, {"max_commands": 3}),
        (cmdbuf.CapacityError, {"max_bytes": 700}),
        (cmdbuf.SyncPointOverflowError, {"sync_point_bits": 2}),
    ]:
        with refused(-5, path.name, kind):
            cmdbuf.load(path, queue, pool=pool, **options)
        assert (pool.consumption.used_buffers, pool.consumption.used_bytes) == (0, 0)
    loaded = cmdbuf.load(path, queue, pool=pool, max_commands=4, simultaneous_use=True)
    assert (loaded.capacity.remaining_commands, loaded.flags) == (0, cmdbuf.Flags.SIMULTANEOUS_USE)


def test_only_a_finalized_buffer_is_saved(queue, path):
    with CommandBuffer(queue) as cb:
        with refused(-59, "cannot save.*recording"):
            cb.save(path)
        cb.finalize()
        cb.save(path)
    with refused(-1138):
        cb.save(path)
    run(loaded := cmdbuf.load(path, queue))
    assert loaded.capacity.used_commands == 0


def test_a_captured_step_travels_with_its_temporaries_and_merges_alike(queue, foreign_queue, path):
    x = cla.to_device(queue, np.arange(1000, dtype=np.complex64))
    y = cla.to_device(queue, np.arange(256, dtype=np.float32))

    def step():
        x[:] = x * x.conj() / np.float32(1000)  # PyOpenCL's headers
        y[:] = (y + np.float32(1)) * (y - np.float32(2)) / cla.max(y).with_queue(queue)

    cb = cmdbuf.capture_step(step, queue, optimize=True)
    cb.save(path, {"x": x, "y": y})
    loaded = cmdbuf.load(path, foreign_queue, optimize=True)
    for each in cb, loaded, cb, loaded:
        run(each)
    for name, array in ("x", x), ("y", y):
        holds(foreign_queue, loaded.memory[name], array.get().view(i32))
    assert str(loaded.optimization_report()) == str(cb.optimization_report())
    assert len(loaded._recorder.graph.temporaries) == len(cb._recorder.graph.temporaries) > 0


def test_a_scalar_that_varies_in_a_captured_step_is_unset_in_the_file(queue, kernels, path):
    data, add, steps = zeros(queue), kernels.add, [0]

    def step():
        steps[0] += 1
        add(queue, (N,), None, data, i32(steps[0]))

    cmdbuf.capture_step(step, queue, varying=["add"], mutable=True).save(path, {"x": data})
    loaded = cmdbuf.load(path, queue)
    assert loaded.state is cmdbuf.State.FINALIZED
    run(loaded, update={loaded.find("add")[0]: {"args": {1: i32(4)}}})
    holds(queue, loaded.memory["x"], 1 + 2 + 3 + 4)


def test_repeats_within_repeats(any_queue, kernels, path):
    cb, data = counter(any_queue, kernels)
    for times in 3, 4:
        with cmdbuf.capture(any_queue) as outer:
            cb.enqueue(repeat=times)
        cb = outer
    cb.save(path, {"x": data})
    loaded = cmdbuf.load(path, any_queue)
    run(loaded, repeat=2)
    holds(any_queue, loaded.memory["x"], 3 + 12 + 2 * 12)
    assert len(loaded.find("repeat")) == 2


def test_labels_and_names_stay_text(queue, path):
    text, data, cb = '../"\n\0\\ \ud800 \u4e16', zeros(queue), CommandBuffer(queue)
    cb.fill_buffer(data, i32(1), label=text)
    cb.finalize()
    cb.save(path, {text: data})
    loaded = cmdbuf.load(path, queue)
    assert len(loaded.find(label=text)) == 1
    assert list(loaded.memory) == [text]
    assert sorted(entries_of(path)) == ["commands.jsonl", "manifest.json", "memory/0.bin"]


def test_a_program_without_source_is_refused_by_name(queue, context, device, kernels, path):
    binary = cl.Program(context, [device], kernels.program.binaries).build()
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(cl.Kernel(binary, "add"), (N,), None, zeros(queue), i32(1))
    cb.finalize()
    with refused(-59, "command 1 .add 64.*no source"):
        cb.save(path)
    assert list(path.parent.iterdir()) == []


def test_arguments_that_were_not_seen_are_refused_by_name(queue, kernels, path):
    cb, add, data = CommandBuffer(queue), kernels.add, zeros(queue)
    if not cb._recorder.queues[0].device.quirks.clones_soundly:
        pytest.skip("the driver cannot copy a kernel with its arguments")
    add.set_args(data, i32(1))
    vars(add).pop("_cmdbuf_assignments", None)  # in case another test has begun tracking
    cb.nd_range_kernel(add, (N,), None)
    cb.finalize()
    with refused(-59, "argument 0 of add.*track_arguments"):
        cb.save(path)


HEADERS = {
    "outer.h": """#ifndef OUTER
        #define OUTER
        #include "deep/inner.h" // beside this one
        #include "deep/inner.h"
        int outer(void) { return inner() + __LINE__; }
        #endif""",
    "deep/inner.h": """#pragma once
        #include <outer.h>
        #include "leaf.h"
        int inner(void) { return LEAF * SCALE; }""",
    "deep/leaf.h": "#define LEAF 100",
    "twice.h": "out[AT] = AT;",
}
MAIN = """#include <outer.h>
    #ifdef NEVER
    #include "absent.h"
    #endif
    /*
    #include "commented.h" */
    kernel void k(global int *out) {
        out[0] = outer(), out[1] = __LINE__;
        #define AT 2
        #include "twice.h"
        #undef AT
        #define AT 3
        #  include "twice.h"
    }"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "include/deep").mkdir(parents=True)
    for name, text in HEADERS.items():
        (tmp_path / "include" / name).write_text(text)
    return tmp_path / "include"


def launching(queue, folder, source=MAIN):
    kernel = Kernels(queue.context, source, ["-I", str(folder), "-DSCALE=3"]).k
    cb, out = CommandBuffer(queue), zeros(queue, 4)
    cb.nd_range_kernel(kernel, (1,), None, out)
    cb.finalize()
    return cb, out


def test_headers_and_options_travel(queue, folder, path):
    cb, out = launching(queue, folder)
    cb.save(path, {"out": out})
    run(cb)
    holds(queue, out, [305, 8, 2, 3])
    folder.rename(folder.with_name("gone"))
    run(loaded := cmdbuf.load(path, queue))
    holds(queue, loaded.memory["out"], [305, 8, 2, 3])
    assert str(folder).encode() not in b"".join(entries_of(path).values())


def test_a_kernel_with_headers_merges_once_it_is_loaded(queue, folder, path):
    source = '#include "deep/leaf.h"\nkernel void k(global int *out) { out[0] += LEAF; }'
    inner, out = launching(queue, folder, source)
    cb = CommandBuffer(queue)
    for _ in range(2):
        cb.command_buffer(inner)
    cb.finalize()
    cb.save(path, {"out": out})
    run(loaded := cmdbuf.load(path, queue, optimize=True), repeat=3)
    holds(queue, loaded.memory["out"], [600, 0, 0, 0])
    assert loaded.optimization_report().launches == 1


def test_a_header_that_cannot_be_saved_is_refused_by_name(queue, folder, path):
    computed, _ = launching(queue, folder, '#define H "deep/leaf.h"\n#include H\n' + MAIN)
    with refused(-59, "#include H takes its name from a macro"):
        computed.save(path)
    asking, _ = launching(queue, folder, "#define HAS(x) __has_include(x)\n" + MAIN)
    with refused(-59, "takes a header's name from a macro"):
        asking.save(path)
    cb, _ = launching(queue, folder)
    time.sleep(0.02)  # a file's clock is coarse
    (folder / "deep/leaf.h").write_text("#define LEAF 5")
    with refused(-59, "leaf.h has been modified since"):
        cb.save(path)
    (folder / "deep/leaf.h").unlink()
    with refused(-59, "leaf.h cannot be found"):
        cb.save(path)


EACH_INCLUDES_ALL_BEFORE = {
    f"h{n}.h": f"#ifndef H{n}\n#define H{n}\n"
    + "".join(f'#include "h{m}.h"\n' for m in range(n))
    + "#endif"
    for n in range(30)
}
GUARDED = "#ifndef G\n#define G\n+3\n#endif"


@pytest.mark.parametrize(
    ("headers", "expression"),
    [
        ({"a.h": "7"}, '#if __has_include("a.h") && !__has_include(<b.h>)\n7\n#else\n1\n#endif'),
        ({"a.h": "7"}, '/* one\ntwo */ # /* three */ include \\\n"a.h"'),
        ({"a.h": '#ifndef P\n#define P\n1\n#include "a.h"\n#else\n+6\n#endif'}, '#include "a.h"'),
        ({"a.h": "\n"}, '#line 6\n#include "a.h"\n__LINE__'),
        ({"a.h": GUARDED}, '1\n#include "a.h"\n#include "a.h"\n#undef G\n#include "a.h"'),
        ({"a.h": GUARDED}, '4\n#if 0\n#include "a.h"\n#endif\n#include "a.h"'),
        (
            {"a.h": GUARDED, "b.h": '#ifndef B\n#define B\n#include "a.h"\n#endif'},
            '4\n#define B\n#include "b.h"\n#include "a.h"',
        ),
        ({"real/a.h": '#include "b.h"', "real/b.h": "1", "b.h": "7"}, '#include "link.h"'),
        ({"a.h": "#if 0\n#pragma once\n#endif\n+3"}, '1\n#include "a.h"\n#include "a.h"'),
        (
            {"a.h": GUARDED},
            '1\n#pragma push_macro("G")\n#include "a.h"\n#pragma pop_macro("G")\n#include "a.h"',
        ),
        (EACH_INCLUDES_ALL_BEFORE, '#include "h29.h"\n7'),
    ],
    ids=range(11),
)
def test_headers_mean_what_they_meant_to_the_driver(queue, tmp_path, path, headers, expression):
    (tmp_path / "real").mkdir()
    (tmp_path / "link.h").symlink_to("real/a.h")
    for name, text in headers.items():
        (tmp_path / name).write_text(text)
    source = f"kernel void k(global int *out) {{ out[0] =\n{expression}\n; }}"
    cb, out = launching(queue, tmp_path, source)
    cb.save(path, {"out": out})
    for name in headers:
        (tmp_path / name).unlink()
    for each in cb, (loaded := cmdbuf.load(path, queue)):
        run(each)
    assert download(queue, out)[0] == download(queue, loaded.memory["out"])[0] == 7


def test_another_vendors_option_is_left_out(queue, kernels, path):
    cb, data = counter(queue, kernels)
    cb.save(path, {"x": data})
    foreign = "-cl-intel-no-prera-scheduling" if is_nvidia(queue.device) else "-cl-nv-verbose"
    edited(path, path, lambda manifest, _: manifest["programs"][0]["options"].append(foreign))
    run(loaded := cmdbuf.load(path, queue))
    holds(queue, loaded.memory["x"], 1)


def test_commands_on_many_arrays_share_a_series(queue, path):
    rows, cb = cla.zeros(queue, (20, 4), i32), CommandBuffer(queue)
    offsets = Series(np.uint8([4, 12]))
    for row in range(20):
        cb.fill_buffer(rows[row], i32(row), offsets, 4)
    cb.finalize()
    cb.save(path, {"rows": rows})
    assert [name for name in entries_of(path) if "series" in name] == ["series/0.bin"]
    run(cmdbuf.load(path, queue, {"rows": rows}), repeat=2)
    assert rows.get().tolist() == [[0, row, 0, row] for row in range(20)]
