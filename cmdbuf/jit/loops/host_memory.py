"""Guards that keep a loop from being batched if it looks into an array that the device writes.

A plan looks into arrays ahead of all the waits. Drivers for CPUs let a kernel's stores show in a
mapped array, and in the array behind a buffer, with no transfer.
"""

from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.jit.data import module_of
from cmdbuf.jit.ir import Block, Const, Effect, Op, Opcode, Var
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.read_targets import looks_into
from cmdbuf.jit.runtime.fragment import Fragment


def guards_on_host_arrays(block: Block, fragments: list[Fragment], late: set[Var]) -> list[Op]:
    """Return the guards that no array which a step looks into is mapped. Raises Irregular."""
    if not (block.find(Opcode.WAIT) or block.find(Opcode.TRANSFER)):
        return []
    used = (each for op in block.guarded if looks_into(op) for each in op.uses)
    arrays = [each for each in dict.fromkeys(used) if each.type is np.ndarray and each not in late]
    values = (each for one in fragments if one.recording for each in one.recording.values.values())
    if arrays and any(getattr(each, "flags", 0) & cl.mem_flags.USE_HOST_PTR for each in values):
        raise Irregular("it waits, and looks into an array that may be a buffer's memory")
    return [Op.of(Effect.GUARD, Opcode.CALL(Const(_is_unmapped), each)) for each in arrays]


def _is_unmapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return array is None or not module_of(type(array)).startswith("pyopencl")
