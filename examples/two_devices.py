"""Tiles of a fractal shared between two devices: whichever is done takes the next.

With PoCL, POCL_DEVICES="pthread pthread" gives two devices. With one, it gets two queues.
"""

import time

import numpy as np
import pyopencl as cl

import cmdbuf

SIDE, ROWS = 128, 8
SOURCE = """
/* The Mandelbrot set in fixed point, so that every device agrees with numpy exactly. */
kernel void escape(global int *tile, int top) {
    int column = get_global_id(0), row = get_global_id(1), x = 0, y = 0, count = 0;
    for (; count < 50 && x * x + y * y < 4 << 20; count++) {
        int next = ((x * x - y * y) >> 10) + column * 24 - 2048;
        y = (x * y >> 9) + (top + row) * 24 - 1536;
        x = next;
    }
    tile[row * get_global_size(0) + column] = count;
}
"""

devices = cl.choose_devices(interactive=False)[0].platform.get_devices()[:2]
context = cl.Context(devices)
program = cl.Program(context, SOURCE).build()
escape = program.escape


class Worker:
    def __init__(self, device):
        self.tile, self.tiles_done = np.empty((ROWS, SIDE), np.int32), 0
        memory = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, self.tile.nbytes)
        self.cb = cmdbuf.CommandBuffer(cl.CommandQueue(context, device), mutable=True)
        self.launch = self.cb.nd_range_kernel(escape, (SIDE, ROWS), None, memory, cmdbuf.UNSET)
        self.cb.read_buffer(self.tile, memory)
        self.cb.finalize()

    def begin(self, top):
        self.cb.update(self.launch, args={1: np.int32(top)})
        self.top, self.submission = top, self.cb.enqueue()


picture, waiting = np.zeros((SIDE, SIDE), np.int32), list(range(0, SIDE, ROWS))
workers = [Worker(devices[0]), Worker(devices[-1])]
for worker in workers:
    worker.begin(waiting.pop())
busy = list(workers)
while busy:
    time.sleep(1e-4)
    for worker in [each for each in busy if each.submission.done]:
        picture[worker.top : worker.top + ROWS] = worker.tile
        worker.tiles_done += 1
        if waiting:
            worker.begin(waiting.pop())
        else:
            busy.remove(worker)

rows, columns = np.mgrid[:SIDE, :SIDE]
x, y, expected = 0 * rows, 0 * rows, 0 * rows
for _ in range(50):
    inside = x * x + y * y < 4 << 20
    moved = ((x * x - y * y) >> 10) + columns * 24 - 2048, (x * y >> 9) + rows * 24 - 1536
    x, y = np.where(inside, moved, (x, y))
    expected += inside
np.testing.assert_array_equal(picture, expected)
print(f"{len(devices)} device(s) took {[each.tiles_done for each in workers]} tiles; numpy agrees.")
