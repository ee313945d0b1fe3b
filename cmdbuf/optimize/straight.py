"""A short run becomes straight-line code: its stages, within a loop over executions."""

import math
import struct
from typing import Any

from cmdbuf.ir.scalars import ReadScalar
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.optimize import calls, scalars
from cmdbuf.optimize.grids import OUTCOME_OFFSET, BarrierScope
from cmdbuf.optimize.machines import LaunchConfig
from cmdbuf.optimize.parameters import Flag, Parameters, StreamSignature
from cmdbuf.optimize.placement import placed
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.scalars import Ports, ScalarCode
from cmdbuf.optimize.stage_code import StageCode
from cmdbuf.optimize.stages import Stage, barriers_for
from cmdbuf.optimize.tasks import BufferUse

# This store never runs. It keeps the stages in order, though they may alias under other types.
_FENCE = "if (zero) ((__global char *)state)[zero] = 0;"
_NEXT_ROW = """{barrier}
for (int at = lane; at < {count}; at += {lanes}) {{
    const ulong word = rows[taken * {count} + at];
    if (at < {buffers}) stream_buffers[at] = pool[word]; else stream_words[at] = word;
}}
{barrier}"""


class StraightLineKernel:
    """The source of one run's merged kernel, with the arguments for its parameters."""

    def __init__(
        self, run: Run, config: LaunchConfig, signature: StreamSignature, ports: Ports | None = None
    ) -> None:
        """Write the source. Raise Unproved if it needs a barrier that this grid cannot have."""
        self._run, self._grid, self._signature = run, config.grid, signature
        self.parameters = Parameters(run, config.grid, signature)
        self._code = StageCode(self.parameters, config, run.machine)
        body = self._passes_with_scalars(ports) if ports else self._passes()
        declarations = [declaration for declaration, _ in self.parameters.declared.values()]
        if signature.buffers or signature.scalars:
            declarations.append("__global const ulong *rows")
            declarations += (f"__global char *p{n}" for n in range(signature.pool))
        routines = [*[scalars.PRELUDE] * bool(ports), *self._code.routines]
        self.source = calls.program(self._grid, routines, declarations, self._code.opening() + body)

    def _stages(self) -> list[tuple[int, Stage, str]]:
        """Return each stage with its code, and the number of the task that it comes before."""
        fusion = self._run.fusion
        parts = placed(fusion.stages, self._grid, self.parameters.streamed)
        pairs = zip(fusion.positions, map(self._code.write, parts), strict=True)
        return [(at, stage, f"{{ {text} }} {_FENCE}") for at, (stage, text) in pairs]

    def _passes(self) -> str:
        """Return the kernel's body: a loop that makes one pass over the run for each execution."""
        run, grid, flag = self._run, self._grid, self._signature.flag
        written = self._stages()
        stages, rotating = [stage for _, stage, _ in written], self.parameters.streamed
        periods = len(run.tasks) // len(run.period)
        before, before_flag = barriers_for(stages, grid, rotating), BarrierScope.NONE
        if flag:  # it is read after the last period, and not between one and the next
            reading = self._reading(flag.pointer.slot)
            *around_flag, before_flag = barriers_for([*stages, reading], grid, rotating)
            before = around_flag if periods == 1 else list(map(max, before, around_flag))
        if grid.is_tiled and BarrierScope.GRID in (*before, before_flag):
            raise Unproved("a tile would need what another did in the same launch")
        body = "\n".join(
            f"{grid.barrier(scope)} {text}"
            for scope, (*_, text) in zip(before, written, strict=True)
        )
        if periods > 1:
            times = self.parameters.constant(struct.pack("Q", periods))
            body = f"for (int period = 0; period < (int){times}; period++) {{ {body} }}"
        arrays, next_row = self._streaming()
        test, outcome = self._stopping(flag, before_flag) if flag else ("", "")
        return (
            f"{arrays} uint taken = 0, has_stopped = 0;"
            " for (; batch && !has_stopped; batch--, execution++, taken++)"
            f" {{ {next_row} {body} {test} }} {outcome}"
        )

    def _passes_with_scalars(self, ports: Ports) -> str:
        """Return the body for a run with scalar commands, which may end the loop between stages."""
        run, grid, parameters = self._run, self._grid, self.parameters
        results = parameters.named(ports.results, "__global ulong *", Pointer(ports.results))
        commands = [command for _, command in run.scalar_commands]
        code = ScalarCode(commands, ports, parameters.word, parameters.buffer, results)
        parameters.computed = code.computed
        parts = self._stages()
        for at, command in run.scalar_commands:
            is_read = isinstance(command, ReadScalar)
            if isinstance(command, ReadScalar) and command.offset % command.dtype.itemsize:
                raise Unproved("it reads a number that is not aligned")
            stage = self._reading(*command.slots()) if is_read else Stage(frozenset(), math.inf)
            parts.append((at, stage, code.statements(command)))
        parts.sort(key=lambda part: part[0])
        before = barriers_for([stage for _, stage, _ in parts], grid, parameters.streamed)
        # After a `break`, or a test that it can turn into one, PoCL 7 runs a stage twice.
        body = "\n".join(
            f"if (!(exit_taken | zero)) {{ {grid.barrier(scope)} {text} }}"
            for scope, (*_, text) in zip(before, parts, strict=True)
        )
        arrays, next_row = self._streaming()
        return (
            f"{arrays} {code.opening()} uint taken = 0;"
            " for (; batch && !exit_taken; batch--, execution++, taken += !exit_taken)"
            f" {{ {next_row} {code.logging_carried()} {body} }} {code.closing()}"
        )

    def _streaming(self) -> tuple[str, str]:
        """Return the arrays that hold a row of the stream, and the code that loads the next."""
        grid, buffers = self._grid, len(self._signature.buffers)
        if not (width := buffers + len(self._signature.scalars)):
            return "", ""
        space, pool = "__local" * (grid.lanes > 1), [f"p{n}" for n in range(self._signature.pool)]
        arrays = calls.parameter_array(grid, "__global char *", "pool", pool)
        arrays += (
            f"__global char *{space} stream_buffers[{width}]; {space} ulong stream_words[{width}];"
        )
        barrier = grid.barrier(BarrierScope.GROUP)
        row = _NEXT_ROW.format(barrier=barrier, count=width, lanes=grid.lanes, buffers=buffers)
        return arrays, row

    def _reading(self, source: Slot[Any]) -> Stage:
        """Return a stage in which every lane reads a flag or a scalar."""
        handle = self._run.handles.get(source)
        extents = [
            use.extent._replace(writes=False) for use in self._run.uses() if use.handle == handle
        ]
        if handle is None or not extents:
            raise Unproved("it never touches what is read")
        return Stage(
            frozenset([BufferUse(extents[0], handle, extents[0])]),
            math.inf,
            False,
            steers_the_grid=True,
        )

    def _stopping(self, flag: Flag, scope: BarrierScope) -> tuple[str, str]:
        """Return the code that tests the flag, and the code that stores the outcome.

        Every lane reads the flag, so all of them stop together.
        """
        start = f"{self.parameters.buffer(flag.pointer.slot)} + {flag.pointer.offset}"
        bits = " | ".join(f"({start})[{at}] & {mask}" for at, mask in enumerate(flag.mask))
        test = (
            f"{self._grid.barrier(scope)} has_stopped = {'!' if flag.goes_on_if else '!!'}({bits});"
        )
        outcome = f"vstore2((uint2)(taken, has_stopped), 0, state + {OUTCOME_OFFSET // 4});"
        return test, f"if (rank == 0 && lane == 0) {outcome}"
