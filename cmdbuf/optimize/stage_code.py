"""The OpenCL C of each stage of straight-line code: a loop over items, or over work-groups.

On a GPU, a long loop runs at the memory's speed only if each lane has many bytes in flight. So a
lane takes a *chunk* of consecutive items with wide loads, and loads several chunks before it
uses any.
"""

import math
from functools import partial

from cmdbuf.optimize import calls, unrolling
from cmdbuf.optimize.closures import Closure
from cmdbuf.optimize.edits import Edit
from cmdbuf.optimize.formula_code import FormulaCode
from cmdbuf.optimize.formulas import Call, Formula, Loop
from cmdbuf.optimize.grids import WARP
from cmdbuf.optimize.machines import LaunchConfig, Machine
from cmdbuf.optimize.parameters import Parameters
from cmdbuf.optimize.routines import Variant, aligned
from cmdbuf.optimize.stages import Stage
from cmdbuf.optimize.tasks import Task

_WIDEST_LOAD, _WIDEST_CHUNK = 16, 4  # bytes, and items
_BYTES_IN_FLIGHT, _MOST_IN_FLIGHT = 128, 8  # for each lane; the second is in chunks
_MOST_UNROLLED_STEPS = 256
_FEWEST_VECTORIZED = 16  # items
# A lane past the end takes the last chunk again, so that no branch keeps its loads apart.
_CHUNKS = """
#pragma unroll 1
for (int next = {start}; next < {end}; next += {rounds} * grid_stride) {{ {arrays} {phases} }}"""
_ROUNDS = """
#pragma unroll
for (int round = 0; round < {rounds}; round++) {{
    const int number = next + round * grid_stride, own = {chunk};
    const int chunk = clamp(own, {low}, {high} - 1);
    const bool is_own = number < {end} && own == chunk;
    {body}
}}"""


class StageCode:
    """Writes the stages of one merged kernel, and collects the functions that they call."""

    def __init__(self, parameters: Parameters, config: LaunchConfig, machine: Machine) -> None:
        self.routines: list[str] = []
        self._parameters, self._config, self._machine = parameters, config, machine
        self._grid, self._sweeps = config.grid, 0

    def opening(self) -> str:
        """Return what goes ahead of the stages that have been written."""
        return f"uint sweeps = execution * {self._sweeps};"

    def write(self, part: Loop | Call) -> tuple[Stage, str]:
        """Return a stage as it will run, and its code."""
        stage, text = (
            self._loop(*part) if isinstance(part, Loop) else (part.stage, self._call(part))
        )
        if stage.is_replicated:
            text = f"const int rank = 0, active_groups = 1; {text}"
        if first_lane := stage.first_lane:
            moved = f"const int moved = lane - {first_lane};"
            text = f"{moved} if (moved >= 0) {{ const int lane = moved; {text} }}"
        return stage, text

    def _direction(self) -> str:
        """Declare whether a long stage goes backwards.

        Every other one does, and so begins with what the last has left in the cache.
        """
        self._sweeps += 1
        return "const bool is_backwards = sweeps++ & 1;"

    # Formulas.

    def _loop(self, formula: Formula, stage: Stage) -> tuple[Stage, str]:
        grid, items = self._grid, formula.items
        whole = (e.task for e in formula.steps if (e.scale, e.shift) == (1, 0))
        planes = (each for each in whole if len(each.geometry.global_size) > 1)
        rows_of = next((each for each in planes if range(each.geometry.items) == items), None)
        rows_of = rows_of if grid.lanes == 1 else None
        code = FormulaCode(formula, self._parameters, grid, rows_of)
        self.routines += code.routines
        width, rounds = self._chunking(formula)
        chunks = range(-(-items.start // width), items.stop // width)
        head, loops, edges = "", [], [items]
        if width * rounds > 1:
            is_sweep = width > 1 and grid.is_persistent
            head = self._direction() if is_sweep else ""
            loops.append(self._over_chunks(code, chunks, width, rounds, is_sweep=is_sweep))
            edges = [
                range(items.start, chunks.start * width),
                range(chunks.stop * width, items.stop),
            ]
        loops += (self._over_items(code, each, rows_of) for each in edges if each)
        variables = " ".join(each.declaration for each in code.variables)
        # A lane with no item may have passed no barrier, so it must not load what all items share.
        guard = f"if (first + lane < {items.stop})"
        text = f"{head} {guard} {{ {calls.opaque_zero('0')} {variables} {' '.join(loops)} }}"
        return stage._replace(is_in_order=width == 1), text

    def _chunking(self, formula: Formula) -> tuple[int, int]:
        """Return the items in a chunk, and the chunks that a lane loads together."""
        if self._machine.max_lanes == 1:
            return 1, 1
        grid, groups, tile = self._config
        for_a_group = (
            min(tile, len(formula.items)) if grid.is_tiled else len(formula.items) / groups
        )
        for_a_lane = math.ceil(for_a_group / grid.lanes)
        places = [each for each in (*formula.loads, *formula.results) if each.stride]
        width = min(_WIDEST_CHUNK, _WIDEST_LOAD // max(each.size for each in places))
        is_aligned = all(each.offset % (width * each.size) == 0 for each in formula.results)
        # Other stages then need a barrier to see its items, which in a tile costs little.
        is_long = for_a_lane >= (width if grid.is_tiled else _WIDEST_CHUNK)
        width = width if is_aligned and is_long else 1
        rounds = min(
            -(-for_a_lane // width),
            _BYTES_IN_FLIGHT // (width * formula.loaded_bytes or math.inf),
            _MOST_IN_FLIGHT,
            _MOST_UNROLLED_STEPS // (width * len(formula.steps)),
        )
        return width, max(1, int(rounds))

    def _over_items(self, code: FormulaCode, items: range, rows_of: Task | None) -> str:
        routines = [step.task.routine for step in code.formula.steps if step.scale]
        hint = calls.hint_for(routines, self._machine.compiler, is_straight=True)
        loop = calls.for_each_item(
            self._grid,
            len(rows_of.geometry.global_size) if rows_of else 1,
            "",
            f"{code.evaluation()} {code.stores()}",
            hint if len(items) >= _FEWEST_VECTORIZED else "",
            start=items.start,
        )
        shape = calls.shape(rows_of) if rows_of else ""
        return f"{{ const int items = {items.stop}; {shape} {loop} }}"

    def _over_chunks(
        self, code: FormulaCode, chunks: range, width: int, rounds: int, *, is_sweep: bool
    ) -> str:
        top = aligned(chunks.stop, WARP)  # so that a warp's loads stay aligned either way
        start, end = "first + lane", str(top)
        if self._grid.is_tiled:
            start, end = f"first / {width} + lane", f"min((first + tile) / {width}, {top})"
        loads, stores = " ".join(code.chunk_loads(width, {})), code.chunk_stores(width)
        phases = [loads, f"if (is_own) {{ {code.chunk_steps(width)} {stores} }}"]
        # If its steps make all the loads, they go ahead of the stores. A lane past the end then
        # computes with what another lane is changing, which must reach no address.
        if not (code.loads or any(e.task.routine.follows_data for e in code.formula.steps)):
            phases = [loads, code.chunk_steps(width), f"if (is_own) {{ {stores} }}"]
        chunk = f"is_backwards ? {top - 1} - number : number" if is_sweep else "number"
        over = partial(
            _ROUNDS.format, rounds=rounds, chunk=chunk, low=chunks.start, high=chunks.stop, end=end
        )
        text = "".join(over(body=each) for each in phases)
        arrays = code.chunk_arrays(width, rounds)
        return _CHUNKS.format(start=start, end=end, rounds=rounds, arrays=arrays, phases=text)

    # Other tasks.

    def _call(self, part: Call) -> str:
        task, routine, grid = part.task, part.task.routine, self._grid
        given = list(self._parameters.arguments(task, hides_scalars=True))
        arguments, names = [each.declaration for each in given], [each.name for each in given]
        functions, parameters, edits = dict[int, str](), "", list[Edit]()
        if part.computed or part.epilogue:
            closure = Closure(part, given, self._parameters, grid)
            functions, parameters, edits = closure.accessors, closure.parameter, closure.edits
            self.routines += closure.routines
            arguments.append(closure.making)
            names.append("closure")
        for each in routine.breaking_loops if self._machine.max_lanes > 1 else ():
            edits += unrolling.unrolled(routine.kernel, each, _blocks(part), functions)
        variant = Variant(self._parameters.new_name("") if edits else "", parameters, tuple(edits))
        is_unrolled = grid.lanes == 1
        self.routines += routine.source(is_unrolled, variant)
        call = calls.call(routine, routine.entry(is_unrolled, variant), task.axes, names)
        head = f"const int items = {task.geometry.items}; {calls.shape(task)}"
        if not routine.is_cooperative:
            hint = calls.hint_for([routine], self._machine.compiler, is_straight=True)
            loop = calls.for_each_item(grid, len(task.axes), " ".join(arguments), call, hint)
            return head + loop
        virtual_groups, size, _ = calls.LocalMemoryPlan.of(task, grid)
        head += f"const int virtual_groups = {virtual_groups}, local_bytes = {size};"
        at_once = virtual_groups * self._config.groups
        is_sweep = grid.is_persistent and task.geometry.groups > at_once
        head += self._direction() if is_sweep else ""
        loop = calls.for_each_group(grid, " ".join(arguments), call, is_sweep=is_sweep)
        return head + loop


def _blocks(call: Call) -> list[int]:
    """Return the lengths of the blocks into which to cut a task's loop."""
    task = call.task
    loaded = {task.arguments[at].slot: task.routine.loaded_sizes[at] for at in task.reads}
    loaded |= {task.arguments[at].slot: each.loaded_bytes for at, each in call.computed.items()}
    steps = sum(len(each.steps) for each in call.computed.values())
    most = _BYTES_IN_FLIGHT // max(sum(loaded.values()), 4), _MOST_UNROLLED_STEPS // max(steps, 1)
    longest = max(min(task.passes, *most), 1)
    return [each for each in (longest, task.passes % longest) if each > 1]
