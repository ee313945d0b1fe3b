"""A merged program, and the launch by which it stands for a run."""

import struct
import weakref
from collections.abc import Sequence

import pyopencl as cl

from cmdbuf.ir.arguments import Argument, Counter, Local
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function, function_of
from cmdbuf.opencl.holds import hold
from cmdbuf.optimize.generator import Style, source_of
from cmdbuf.optimize.runs import MAX_SCALARS, Case, Run
from cmdbuf.optimize.tape import tape_of

# Merging again after an update or a rebind finds the program that is in use.
_in_use: weakref.WeakValueDictionary[object, Function] = weakref.WeakValueDictionary()


def style_of(run: Run) -> Style:
    return Style(run.options or (), run.lanes, run.is_elementwise, any(run.scalars.values()))


class MergedProgram:
    def __init__(self, cases: Sequence[Case], style: Style, buffers: int, device: Device) -> None:
        self._cases, self._style, self._device = cases, style, device
        self._buffers = max(4, 1 << (buffers - 1).bit_length())
        source = source_of(cases, style, self._buffers)
        self._function = built(source, "merged", style.options, device)

    def launch(self, run: Run) -> Launch:
        """It takes the recording's own slots, so it follows them when they are bound anew."""
        tape, arena = tape_of(run, self._cases)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        memory = hold(cl.Buffer(self._device.context, flags, hostbuf=tape), self._device)
        lanes, items = self._style.lanes, run.items
        tile = run.machine.tile(items, lanes) if run.is_elementwise else items
        arguments: list[Argument] = [Pointer(Slot(memory))]
        arguments += (struct.pack("i", number) for number in (len(run.tasks), tile, 0))
        arguments += Counter.EXECUTION, Counter.BATCH, Local(arena)
        arguments += [*run.buffers.values(), *[None] * self._buffers][: self._buffers]
        for size, slots in run.scalars.items() if self._style.has_scalars else ():
            arguments += [*slots, *[bytes(size)] * MAX_SCALARS][:MAX_SCALARS]
        geometry = Geometry((-(-items // tile) * lanes,), (lanes,))
        launch = Launch(self._function, geometry, tuple(arguments))
        launch.check(self._device)
        return launch


def built(source: str, name: str, options: tuple[str, ...], device: Device) -> Function:
    key = (source, options, device.context_handle, device.handle)
    if (function := _in_use.get(key)) is None:
        program = programs.build(device, source, [*options, "-w"])
        function = _in_use[key] = function_of(cl.Kernel(program, name), device)
    return function
