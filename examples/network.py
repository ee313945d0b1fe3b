"""A deep network, recorded by a library that respects the capacity of whatever it is given."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

import cmdbuf

WIDTH, DEPTH = 16, 1500
SOURCE = """
kernel void dense(global float *y, global const float *x, global const float *weights, int layer) {
    int row = get_global_id(0), width = get_global_size(0);
    float sum = 0;
    for (int k = 0; k < width; k++) sum += weights[(layer * width + row) * width + k] * x[k];
    y[row] = sum;
}
kernel void residual(global float *x, global const float *y) {
    x[get_global_id(0)] += 0.01f * tanh(y[get_global_id(0)]);
}
"""


class Network:
    """The library: it knows nothing of its caller's limits, so it asks."""

    def __init__(self, queue, weights):
        self.program = cl.Program(queue.context, SOURCE).build()
        self.kernels = self.program.dense, self.program.residual
        self.weights = cl_array.to_device(queue, weights)
        self.hidden = cl_array.empty(queue, WIDTH, np.float32)

    def record_layer(self, recorder, x, layer):
        dense, residual = self.kernels
        recorder.nd_range_kernel(
            dense, (WIDTH,), None, self.hidden, x, self.weights, np.int32(layer)
        )
        recorder.nd_range_kernel(residual, (WIDTH,), None, x, self.hidden)

    def record_what_fits(self, cb, x, layer):
        """Record whole layers from `layer` on. Returns the first that did not fit."""
        size = sum(map(cmdbuf.command_bytes, self.kernels))
        while layer < DEPTH and cb.can_record(commands=2, bytes=size):
            with cb.reserve(commands=2, bytes=size):
                self.record_layer(cb, x, layer)
            layer += 1
        return layer


random = np.random.default_rng(0)
weights = random.normal(0, WIDTH**-0.5, (DEPTH, WIDTH, WIDTH)).astype(np.float32)
given = random.normal(size=WIDTH).astype(np.float32)
expected = given.astype(np.float64)
for matrix in weights:
    expected += 0.01 * np.tanh(matrix @ expected)

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
network, x = Network(queue, weights), cl_array.to_device(queue, given)

# The application hands out small buffers, and the library fills each as far as it can.
layer, buffers = 0, 0
while layer < DEPTH:
    with cmdbuf.CommandBuffer(queue, max_commands=1001) as cb:
        layer = network.record_what_fits(cb, x, layer)
        cb.finalize()
        cb.enqueue()
    buffers += 1
np.testing.assert_allclose(x.get(), expected, atol=1e-3)
print(f"{DEPTH} layers went into {buffers} buffers of 1,001 commands")

# Or a chain does the cutting, and nobody has to ask.
x.set(given)
with cmdbuf.CommandChain(queue, max_bytes=100_000) as chain:
    for layer in range(DEPTH):
        network.record_layer(chain, x, layer)
    chain.finalize()
    chain.enqueue().wait()
np.testing.assert_allclose(x.get(), expected, atol=1e-3)
print(f"A chain cut them into {len(chain.buffers)} buffers of 100 kB. Both match numpy.")
