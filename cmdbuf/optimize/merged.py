"""Merged programs are built here, with the launch by which each stands for a run."""

import struct
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.ir.arguments import Argument, Counter, Local
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.transfers import Copy
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.options import BEFORE_1_2
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function, function_of
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import HostMemory
from cmdbuf.optimize.calls import LocalMemoryPlan
from cmdbuf.optimize.command_table import command_table_of
from cmdbuf.optimize.grids import OUTCOME_OFFSET, STATE_BYTES
from cmdbuf.optimize.interpreter import ProgramVariant, source_of
from cmdbuf.optimize.machines import LaunchConfig
from cmdbuf.optimize.parameters import StreamSignature
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.runs import Case, Run
from cmdbuf.optimize.scalars import Ports
from cmdbuf.optimize.straight import StraightLineKernel

_COMMON_PARAMETERS = 7
_NO_STREAM = StreamSignature()
_PLAIN_FUNCTIONS = "#define static\n#define inline\n"

# Merging again after an update or a rebind finds the program that is in use.
_in_use: weakref.WeakValueDictionary[object, Function] = weakref.WeakValueDictionary()


def variant_of(run: Run) -> ProgramVariant:
    return ProgramVariant(
        run.options or (), run.launch_config().grid, aligned(max(map(len, run.scalars.values())), 8)
    )


class InterpreterProgram:
    """A built interpreter, which serves every run that needs no other cases."""

    def __init__(
        self, cases: Sequence[Case], variant: ProgramVariant, buffers: int, device: Device
    ) -> None:
        self._cases, self._style, self._device = cases, variant, device
        self._buffers = max(4, 1 << (buffers - 1).bit_length())
        source = source_of(cases, variant, self._buffers, device.compiler)
        self._function = built(source, "merged", variant.options, device)

    def launch(self, run: Run) -> Launch:
        """Upload a run's command table, and return the launch that stands for the run."""
        _, grid, scalars = self._style
        arguments: list[Argument] = [struct.pack("i", len(run.tasks))]
        arguments += [*run.buffers.values(), *[None] * self._buffers][: self._buffers]
        for size, slots in run.scalars.items():
            arguments += [*slots, *[bytes(size)] * scalars][:scalars]
        command_table = command_table_of(run, self._cases, grid, scalars)
        return _launch(
            self._function, run, run.launch_config(), command_table, arguments, self._device
        )


def straight_launch(
    run: Run,
    device: Device,
    signature: StreamSignature = _NO_STREAM,
    streamed: Sequence[Argument] = (),
    ports: Ports | None = None,
) -> Launch:
    """Build straight-line code for a run, and return the launch that stands for the run.

    `streamed` has the arguments for the rows and the pool, if the signature needs them. A run
    with scalar commands needs `ports`.
    """
    try:
        config = run.launch_config()
        code = StraightLineKernel(run, config, signature, ports)
    except Unproved:  # a flag, or buffers that change places, can make tiles depend on each other
        config = run.launch_config(may_tile=False)
        code = StraightLineKernel(run, config, signature, ports)
    arguments = [*(value for _, value in code.parameters.declared.values()), *streamed]
    if 8 * (_COMMON_PARAMETERS + len(arguments)) > device.cl.max_parameter_size:
        raise Unproved("it has more buffers and scalars than a kernel can take")
    function = built(code.source, "merged", run.options or (), device)
    command_table, state_bytes = code.parameters.command_table, code.parameters.state_bytes
    return _launch(function, run, config, command_table, arguments, device, state_bytes)


def _launch(
    function: Function,
    run: Run,
    config: LaunchConfig,
    command_table: bytearray,
    own: list[Argument],
    device: Device,
    state_bytes: int = STATE_BYTES,
) -> Launch:
    """Return a launch of a merged kernel, with the common arguments ahead of its `own`.

    It takes the recording's own slots, so it follows them when they are bound anew.
    """
    grid, groups, tile = config
    local_memory = (
        LocalMemoryPlan.of(task, grid) for task in run.tasks if task.routine.is_cooperative
    )
    arena = max([16, *(each.virtual_groups * each.size for each in local_memory)])
    arguments = (
        *(Pointer(uploaded(data, device)) for data in (command_table, bytes(state_bytes))),
        *(struct.pack("i", number) for number in (tile, 0)),
        *(Counter.EXECUTION, Counter.BATCH, Local(arena), *own),
    )
    launch = Launch(function, Geometry((groups * grid.lanes,), (grid.lanes,)), arguments)
    launch.check(device)
    return launch


def outcome_of(launch: Launch, into: np.ndarray[Any, Any]) -> Copy:
    """Return a command that reads a launch's count of passes, and whether its flag stopped it."""
    state = launch.arguments[1]
    assert type(state) is Pointer
    return Copy(Slot(HostMemory(into, "")), state.slot, into.nbytes, OUTCOME_OFFSET, 0)


def with_own_state(launch: Launch, device: Device) -> Launch:
    """Return a copy of a merged launch that may run while the original does."""
    command_table, state, *rest = launch.arguments
    assert type(state) is Pointer
    own = Pointer(uploaded(bytes(state.slot.value.size), device))
    return attrs.evolve(launch, arguments=(command_table, own, *rest))


def uploaded(data: bytes | bytearray, device: Device) -> Slot[Any]:
    """Return a slot that holds a new buffer with this data."""
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return Slot(hold(cl.Buffer(device.context, flags, hostbuf=data), device))


def built(source: str, name: str, options: tuple[str, ...], device: Device) -> Function:
    """Build a kernel from source, or return the same one if it is still in use."""
    key = (source, name, options, device.context_handle, device.handle)
    if (function := _in_use.get(key)) is None:
        # OpenCL C 1.1 has no `static`, and `inline` alone would leave a function undefined.
        head = "" if BEFORE_1_2.isdisjoint(options) else _PLAIN_FUNCTIONS
        program = programs.build(device, head + source, [*options, "-w"])
        function = _in_use[key] = function_of(cl.Kernel(program, name), device)
    return function
