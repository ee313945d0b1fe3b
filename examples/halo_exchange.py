"""A rod split among MPI ranks, with one command buffer for each: mpiexec -n 2 python THIS_FILE.

A step uploads the neighbours' cells, diffuses, and downloads its own end cells. Rank 0 then
solves the whole rod alone, and compares.
"""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from mpi4py import MPI

import cmdbuf

CELLS, STEPS = 240, 300
SOURCE = """
kernel void diffuse(global float *next, global const float *now) {
    int i = get_global_id(0);
    next[i] = 0.25f * (now[i] + now[i + 2]) + 0.5f * now[i + 1];
}
"""

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
program = cl.Program(context, SOURCE).build()
diffuse = program.diffuse
rod = np.random.default_rng(0).random(CELLS, np.float32)


def solve(ranks):
    own = np.array_split(rod, ranks.size)[ranks.rank]
    now, new = cl_array.to_device(queue, np.pad(own, 1)), cl_array.to_device(queue, own)
    ends, halos = own[[0, -1]], np.zeros(2, np.float32)

    cb = cmdbuf.CommandBuffer(queue)
    cb.write_buffer(now[:1], halos[:1])
    cb.write_buffer(now[-1:], halos[1:])
    cb.nd_range_kernel(diffuse, own.shape, None, new, now)
    cb.copy_buffer(now[1:-1], new)
    cb.read_buffer(ends[:1], new[:1])
    cb.read_buffer(ends[1:], new[-1:])
    cb.finalize()

    left, right = ranks.Create_cart([ranks.size]).Shift(0, 1)
    for _ in range(STEPS):
        ranks.Sendrecv(ends[:1], left, recvbuf=halos[1:], source=right)
        ranks.Sendrecv(ends[1:], right, recvbuf=halos[:1], source=left)
        cb.enqueue().wait()
    return np.concatenate(ranks.allgather(new.get()))


shared = solve(MPI.COMM_WORLD)
if MPI.COMM_WORLD.rank == 0:
    np.testing.assert_array_equal(shared, solve(MPI.COMM_SELF))
    assert shared.std() < rod.std() / 2
    print(f"{MPI.COMM_WORLD.size} ranks give the same rod as one.")
