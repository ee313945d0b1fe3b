"""A grid is the work-groups of a merged launch. This module writes the code by which they wait."""

from enum import IntEnum
from typing import NamedTuple

WARP = 32
# A launch's state has three counters: of groups that have started, of arrivals at barriers, and of
# groups that have ended. Its outcome follows: the passes made, and whether a flag stopped it.
# Straight-line code keeps its small temporaries after that.
STATE_BYTES = 32
OUTCOME_OFFSET = 12

# A wait this long, some minutes, is a fault. It ends in an error and not in a hang.
MOST_POLLS = 2**30
# These instructions exist from Volta on. An acquire also drops what the multiprocessor has cached.
MEMORY_ORDER = r"""
static inline uint cmdbuf_acquire(__global uint *at) {
    uint seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(at) : "memory");
    return seen;
}
static inline void cmdbuf_arrive(__global uint *at) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(at) : "memory");
}
#define cmdbuf_give_up() asm volatile("trap;")
"""
# Groups that have not started may be waiting for our place on the device, so a barrier among all of
# them could deadlock. Only those that register in time take part. The low half of the counter
# counts them, and its high half is set to close it.
_OCCUPANCY_DISCOVERY = """
__local uint discovered[2];
if (lane == 0) {
    const uint ticket = atomic_inc(state), launched = get_num_groups(0);
    uint seen = ticket + 1;
    for (int polls = 0; seen < launched; polls++) {
        if (polls >= 64) atomic_cmpxchg(state, seen, seen | seen << 16);
        seen = cmdbuf_acquire(state);
    }
    discovered[0] = ticket & 0xFFFF;
    discovered[1] = seen >> 16 ? seen >> 16 : launched;
}
barrier(CLK_LOCAL_MEM_FENCE);
const int rank = discovered[0], active_groups = discovered[1];
uint arrivals = 0;
if (rank >= active_groups) batch = 0;
"""
_GROUP_BARRIER = "barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);"
_GRID_BARRIER = """{group}
arrivals += active_groups;
if (lane == 0) {{
    cmdbuf_arrive(state + 1);
    for (uint polls = 0; (int)(cmdbuf_acquire(state + 1) - arrivals) < 0; polls++)
        if (polls == {polls}u) cmdbuf_give_up();
}}
{group}"""
_RESET_STATE = """
if (lane == 0 && atomic_inc(state + 2) == get_num_groups(0) - 1) state[0] = state[1] = state[2] = 0;
"""
# A kernel's barrier is for its own work-group, which is a part of ours.
_NAMED_BARRIER = r"""
static inline void cmdbuf_await(uint name, uint lanes) {
    if (lanes <= 32) asm volatile("bar.warp.sync %0;" :: "r"(~0u >> (32 - lanes)) : "memory");
    else asm volatile("barrier.sync %0, %1;" :: "r"(name), "r"(lanes) : "memory");
}
#define cmdbuf_barrier(item) cmdbuf_await(item.barrier, item.lanes)
"""


class BarrierScope(IntEnum):
    """The work-items that must have finished what came before a barrier."""

    NONE = 0
    GROUP = 1
    GRID = 2


class Grid(NamedTuple):
    """The kind of grid that a merged kernel is written for.

    Its size is left to the launch, so that one program serves any.
    """

    lanes: int
    is_tiled: bool  # each group keeps to its own items, and so never waits
    is_persistent: bool  # its groups stay on the device together, and wait for each other
    is_nvidia: bool
    has_virtual_groups: bool = False  # a group runs several of a kernel's work-groups side by side

    def prelude(self) -> str:
        """Return the helpers that go ahead of the routines."""
        plain = f"#define cmdbuf_barrier(item) {_GROUP_BARRIER[:-1]}\n"
        return (
            _NAMED_BARRIER if self.has_virtual_groups else plain
        ) + MEMORY_ORDER * self.is_persistent

    def opening(self) -> str:
        """Return the kernel's first statements, which share out the work-items.

        A lane takes the items from `first + lane`, `grid_stride` apart.
        """
        lane = f"const int lane = {'get_local_id(0)' if self.lanes > 1 else 0};"
        if self.is_persistent:
            spread = f"first = rank * {self.lanes}, grid_stride = active_groups * {self.lanes}"
            return f"{lane}{_OCCUPANCY_DISCOVERY}const int {spread};"
        rank = "get_group_id(0)" if self.is_tiled else "0"
        if self.is_tiled and self.lanes > 1:  # so that it begins with what is still in the cache
            rank = f"execution & 1 ? get_num_groups(0) - 1 - {rank} : {rank}"
        spread = f"active_groups = 1, first = rank * tile, grid_stride = {self.lanes}"
        return f"{lane} const int rank = {rank}, {spread};"

    def closing(self) -> str:
        """Return the kernel's last statements, which reset the counters for the next launch."""
        return _RESET_STATE * self.is_persistent

    def barrier(self, scope: BarrierScope) -> str:
        """Return the code of a barrier, which is empty if this grid needs none."""
        if scope is BarrierScope.GRID and self.is_persistent:
            return _GRID_BARRIER.format(group=_GROUP_BARRIER, polls=MOST_POLLS)
        return _GROUP_BARRIER if scope and self.lanes > 1 else ""
