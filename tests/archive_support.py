"""Random graphs of every kind of command, each with a numpy model of what it does."""

import json
import zipfile
from functools import partial

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from support import SOURCE, Kernels, make_image, make_svm, pixels_of, upload

import cmdbuf

u32 = np.uint32
ITEMS, EXECUTIONS = 512, 5
SIDE = 8  # of the images
PAINT = """
kernel void paint(global uint *a, read_only image2d_t image, sampler_t sampler) {
    int i = get_global_id(0);
    a[i] += read_imageui(image, sampler, (int2)(i, 1)).y;
}
"""


def has_svm(device):
    return device.version >= "OpenCL 2" and hasattr(cl, "SVM") and bool(device.svm_capabilities)


def contents_of(queue, memory):
    """The words of any kind of memory, flat."""
    if isinstance(memory, np.ndarray):
        return memory.reshape(-1).view(u32)
    if isinstance(memory, cl.Image):
        return pixels_of(queue, memory).reshape(-1)
    cl.enqueue_copy(queue, values := np.empty(memory.size // 4, u32), memory)
    return values


class RandomGraph:
    """A finalized buffer, with `memory` by name, and a `model` of each that `step` advances."""

    def __init__(self, seed, queues, devices, commands=40):
        self.random = random = np.random.default_rng(seed)
        self.queues, queue = queues, queues[0]
        self.memory, self.model, self.roots = {}, {}, {}
        self.steps, self.last_use, self.executions = [], {}, 0
        self.cb = cmdbuf.CommandBuffer(queues)
        has_images = all(device.image_support for device in devices)
        self.kernels = Kernels(queue.context, SOURCE + PAINT * has_images)

        def words(count=ITEMS):
            return random.integers(0, 2**32, count, u32)

        for name in "a", "b", "parent":
            self._add(name, upload(queue, values := words()), values)
        for name, start in ("left", 128), ("right", 256):  # which overlap
            part = self.memory["parent"].get_sub_region(4 * start, 4 * 256)
            self._add(name, part, self.model["parent"][start : start + 256], "parent")
        self._add("host", host := words(), host.copy())
        self._add("tail", host[100:], self.model["host"][100:], "host")
        kinds = [self.stir, self.blend, self.reverse, self.fill, self.copy, self.rect]
        kinds += [self.read, self.write, self.barrier, self.nest]
        if has_images:
            for name in "image", "canvas":
                pixels = words(SIDE * SIDE * 4)
                self._add(name, make_image(queue, pixels.reshape(SIDE, SIDE, 4)), pixels)
            kinds += [self.fill_image, self.copy_image, self.pixels, self.paint]
        if all(map(has_svm, devices)):
            self._add("svm", make_svm(queue, values := words()), values)
            kinds += [self.svm_stir, self.svm_fill, self.svm_copy]
        for kind in [*random.permutation(kinds), *random.choice(kinds, commands - len(kinds))]:
            kind()
        self.cb.finalize()
        self.memory = {k: v for k, v in self.memory.items() if self.roots[k] in self.last_use}

    def step(self, executions):
        for self.execution in range(self.executions, self.executions + executions):  # noqa: B020
            for step in self.steps:
                step()
        self.executions += executions

    def check(self, queue, memory):
        assert memory.keys() == self.memory.keys()
        for name, each in memory.items():
            np.testing.assert_array_equal(contents_of(queue, each), self.model[name], name)

    def _add(self, name, memory, model, root=None):
        self.memory[name], self.model[name], self.roots[name] = memory, model, root or name

    def _record(self, call, names, step, *arguments, **keywords):
        """Record a command that waits only for those which share an allocation with it."""
        roots = {self.roots[name] for name in names}
        waits = [self.last_use[root] for root in sorted(roots) if root in self.last_use]
        queue, label = self._one(self.queues), self._one([None, f"n\u00b0 {len(self.steps)}"])
        point = getattr(self.cb, call)(
            *arguments, wait_for=waits, queue=queue, label=label, **keywords
        )
        self.last_use |= dict.fromkeys(roots, point)
        self.steps.append(step)

    def _one(self, choices):
        return choices[self.random.integers(len(choices))]

    def _buffer(self, *others):
        names = "a", "b", "parent", "left", "right"
        return self._one([e for e in names if self.roots[e] not in map(self.roots.get, others)])

    def _value(self, limit, dtype=np.int64, scale=1):
        """Return a number or a Series to record, and a function that gives its present value."""
        values = self.random.integers(0, limit, EXECUTIONS).astype(dtype)
        if self.random.random() < 0.5:
            return (values * dtype(scale))[0], lambda: values[0]
        return cmdbuf.Series(values * dtype(scale)), lambda: values[self.execution]

    def _window(self, name):
        """Return a buffer or an Array within it, and the model of that."""
        if self.random.random() < 0.5 or self.roots[name] != name:
            return self.memory[name], self.model[name]
        whole = cla.Array(self.queues[0], ITEMS, u32, data=self.memory[name])
        return whole[24:400], self.model[name][24:400]

    def stir(self, name=None):
        name, (k, now) = name or self._buffer(), self._value(2**32, u32)
        model = self.model[name][3:67]

        def step():
            model[:] = model * u32(3) + now()

        launch = self.kernels.stir, (64,), None, self.memory[name], k
        self._record("nd_range_kernel", [name], step, *launch, global_offset=(3,))

    def svm_stir(self):
        self.stir("svm")

    def blend(self):
        names = [name := self._buffer(), self._buffer(name)]
        a, b = (self.model[each][:256] for each in names)
        launch = self.kernels.blend, (256,), (16,), *map(self.memory.get, names)
        self._record("nd_range_kernel", names, lambda: np.add(a * u32(5), b, a), *launch)

    def reverse(self):
        tiles = self.model[name := self._buffer()][:64].reshape(8, 8)
        launch = self.kernels.reverse, (64,), (8,), self.memory[name], cl.LocalMemory(32)
        self._record("nd_range_kernel", [name], lambda: np.copyto(tiles, tiles[:, ::-1]), *launch)

    def fill(self, name=None, call="fill_buffer", size="size"):
        memory, model = (self.memory[name], self.model[name]) if name else (None, None)
        if not name:
            memory, model = self._window(name := self._buffer())
        (pattern, value), (offset, at) = self._value(2**32, u32), self._value(200, scale=4)
        step = lambda: model[at() : at() + 9].fill(value())  # noqa: E731
        self._record(call, [name], step, memory, pattern, offset=offset, **{size: 36})

    def svm_fill(self):
        self.fill("svm", "svm_memfill", "byte_count")

    def _copy(self, call, names, dest, src, keys=("dst_offset", "src_offset")):
        offsets = {key: self._value(200, scale=4) for key in keys}
        to, at = (offsets.get(key, (0, int))[1] for key in ("dst_offset", "src_offset"))
        step = lambda: np.copyto(dest[1][to() :][:50], src[1][at() :][:50])  # noqa: E731
        given = {key: offset for key, (offset, _) in offsets.items()}
        self._record(call, names, step, dest[0], src[0], byte_count=200, **given)

    def _whole(self, name):
        return self.memory[name], self.model[name]

    def copy(self):
        names = [name := self._buffer(), self._buffer(name)]
        self._copy("copy_buffer", names, *map(self._window, names))

    def read(self):
        names = [self._one(["host", "tail"]), self._buffer()]
        self._copy(
            "read_buffer", names, self._whole(names[0]), self._window(names[1]), ["src_offset"]
        )

    def write(self):
        names = [self._buffer(), self._one(["host", "tail"])]
        self._copy(
            "write_buffer", names, self._window(names[0]), self._whole(names[1]), ["dst_offset"]
        )

    def svm_copy(self):
        names = self._one([["svm", "host"], ["tail", "svm"]])
        self._copy("svm_memcpy", names, *map(self._whole, names))

    def rect(self):
        names = self._one([["a", "b"], ["b", "parent"], ["parent", "a"]])
        (dest, to), (src, at) = map(self._window, names)
        step = partial(
            np.copyto, to[:96].reshape(8, 12)[3:7, 1:6], at[:128].reshape(8, 16)[1:5, 2:7]
        )
        box = (8, 1), (4, 3), (20, 4), (64,), (48,)
        self._record("copy_buffer_rect", names, step, dest, src, *box)

    def barrier(self):
        self.cb.barrier(queue=self._one(self.queues))

    def nest(self):
        model = self.model[name := self._buffer()][:64]
        with cmdbuf.CommandBuffer(self.queues[0]) as inner:
            for k in 1, 2:
                inner.nd_range_kernel(self.kernels.stir, (64,), None, self.memory[name], u32(k))
                inner.barrier()
            inner.finalize()
            self._record(
                "command_buffer", [name], lambda: np.add(model * u32(9), u32(5), model), inner
            )

    def _patch(self, name, x, y):
        return self.model[name].reshape(SIDE, SIDE, 4)[y : y + 2, x : x + 3]

    def fill_image(self):
        color = self.random.integers(0, 2**32, 4, u32)
        step = partial(np.copyto, self._patch("image", 1, 0), color)
        self._record("fill_image", ["image"], step, self.memory["image"], color, (1, 0), (3, 2))

    def copy_image(self):
        names = list(self.random.permutation(["image", "canvas"]))
        step = partial(np.copyto, self._patch(names[0], 2, 1), self._patch(names[1], 0, 0))
        self._record(
            "copy_image", names, step, *map(self.memory.get, names), (0, 0), (2, 1), (3, 2)
        )

    def pixels(self):
        names = [self._one(["image", "canvas"]), self._one(["a", "b"])]
        image, patch = self.memory[names[0]], self._patch(names[0], 4, 1)
        (buffer, model), (offset, at) = self._window(names[1]), self._value(40, scale=16)
        packed = lambda: model[4 * at() :][:24].reshape(2, 3, 4)  # noqa: E731
        place = {"offset": offset, "origin": (4, 1), "region": (3, 2)}
        if self.random.random() < 0.5:
            step = lambda: np.copyto(patch, packed())  # noqa: E731
            self._record("copy_buffer_to_image", names, step, image, buffer, **place)
        else:
            step = lambda: np.copyto(packed(), patch)  # noqa: E731
            self._record("copy_image_to_buffer", names, step, buffer, image, **place)

    def paint(self):
        names = [self._buffer(), "image"]
        a, row = self.model[names[0]][:12], self.model["image"].reshape(SIDE, SIDE, 4)[1, :, 1]
        modes = cl.addressing_mode.CLAMP_TO_EDGE, cl.filter_mode.NEAREST
        sampler = cl.Sampler(self.cb.context, False, *modes)
        launch = self.kernels.paint, (12,), None, *map(self.memory.get, names), sampler
        step = lambda: np.add(a, row[np.minimum(np.arange(12), SIDE - 1)], a)  # noqa: E731
        self._record("nd_range_kernel", names, step, *launch)


def entries_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_entries(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return path


def edited(source, target, edit):
    """Write a copy of a file, once `edit` has changed its manifest and its commands in place."""
    entries = entries_of(source)
    manifest = json.loads(entries["manifest.json"])
    commands = list(map(json.loads, entries["commands.jsonl"].splitlines()))
    edit(manifest, commands)
    entries["manifest.json"] = json.dumps(manifest)
    entries["commands.jsonl"] = "".join(json.dumps(each) + "\n" for each in commands)
    return write_entries(target, entries)
