"""The OpenCL C of each stage of straight-line code: a loop over items, or over work-groups.

On a GPU, a long loop runs at the memory's speed only if each lane has many bytes in flight. So a
lane takes a *chunk* of consecutive items with wide loads, and loads several chunks before it
uses any.
"""

import math
from collections.abc import Iterator

from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize import accessors, calls
from cmdbuf.optimize.formulas import FormulaCode
from cmdbuf.optimize.fusion import Call, Formula, Loop, Place
from cmdbuf.optimize.grids import WARP
from cmdbuf.optimize.machines import LaunchConfig, Machine
from cmdbuf.optimize.parameters import Parameters, Variable
from cmdbuf.optimize.routines import WORDS, Variant, aligned
from cmdbuf.optimize.stages import Stage
from cmdbuf.optimize.tasks import Task

_WIDEST_LOAD, _WIDEST_CHUNK = 16, 4  # bytes, and items
_BYTES_IN_FLIGHT, _MOST_IN_FLIGHT = 64, 8  # for each lane; the second is in loads of one buffer
_MOST_UNROLLED_STEPS = 256
_FEWEST_VECTORIZED = 16  # items
_CHUNKS = """
#pragma unroll 1
for (int next = {start}; next < {end}; next += {rounds} * grid_stride) {{
    {arrays}
#pragma unroll
    for (int round = 0; round < {rounds}; round++) {{
        const int number = next + round * grid_stride, chunk = clamp({chunk}, {low}, {high} - 1);
        {loads}
    }}
#pragma unroll
    for (int round = 0; round < {rounds}; round++) {{
        const int number = next + round * grid_stride, chunk = {chunk};
        if (number < {end} && chunk >= {low} && chunk < {high}) {{
#pragma unroll
            for (int within = 0; within < {width}; within++) {{
                const int v = chunk * {width} + within;
                {evaluation}
            }}
            {stores}
        }}
    }}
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
        return self._loop(*part) if isinstance(part, Loop) else (part.stage, self._call(part))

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
        are_buffers = all(type(each.buffer.value) is Memory for each in places)
        width = width if is_aligned and are_buffers and for_a_lane >= _WIDEST_CHUNK else 1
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
            items.start,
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
        arrays = [f"{WORDS[e.size]} all_{n}[{rounds}][{width}];" for e, n in code.loads.items()]
        arrays += (f"{WORDS[e.size]} all_{name}[{width}];" for e, name in code.results.items())
        evaluation = code.evaluation(lambda place: f"all_{code.loads[place]}[round][within]")
        kept = (f"all_{name}[within] = {name};" for name in code.results.values())
        stores = (
            f"{code.element(place, f'chunk * {width}', width)} = {_vector(place, name, width)};"
            for place, name in code.results.items()
        )
        return _CHUNKS.format(
            start=start,
            end=end,
            chunk=f"is_backwards ? {top - 1} - number : number" if is_sweep else "number",
            low=chunks.start,
            high=chunks.stop,
            rounds=rounds,
            width=width,
            arrays=" ".join(arrays),
            loads=" ".join(_chunk_loads(code, width)),
            evaluation=" ".join([calls.opaque_zero("number"), evaluation, *kept]),
            stores=" ".join(stores),
        )

    # Other tasks.

    def _call(self, part: Call) -> str:
        task, routine, grid = part.task, part.task.routine, self._grid
        given = list(self._parameters.arguments(task, hides_scalars=True))
        arguments, names = [each.declaration for each in given], [each.name for each in given]
        variant, closure = self._with_accessors(part, given)
        if closure:
            arguments.append(closure)
            names.append("closure")
        is_unrolled, dimensions = grid.lanes == 1, len(task.geometry.global_size)
        self.routines += routine.source(is_unrolled, variant)
        body = calls.call(routine, routine.entry(is_unrolled, variant), dimensions, names)
        head = f"const int items = {task.geometry.items}; {calls.shape(task)}"
        if not routine.is_cooperative:
            hint = calls.hint_for([routine], self._machine.compiler, is_straight=True)
            return head + calls.for_each_item(grid, dimensions, " ".join(arguments), body, hint)
        virtual_groups, size, _ = calls.LocalMemoryPlan.of(task, grid)
        head += f"const int virtual_groups = {virtual_groups}, local_bytes = {size};"
        is_sweep = (
            grid.is_persistent and task.geometry.groups > virtual_groups * self._config.groups
        )
        head += self._direction() if is_sweep else ""
        return head + calls.for_each_group(grid, " ".join(arguments), body, is_sweep=is_sweep)

    def _with_accessors(self, part: Call, given: list[Variable]) -> tuple[Variant, str]:
        """Write a task's accessors. Return its variant, and the code that makes their closure."""
        task, routine = part.task, part.task.routine
        loops = routine.breaking_loops if self._machine.max_lanes > 1 else []
        served = {at for loop in loops for at in loop.loads.values()}
        if not served <= part.loaded.keys():
            loops, served = [], set()
        formulas = {at: part.loaded[at] for at in sorted(served)} | part.computed
        if not formulas:
            return Variant(), ""
        closure = self._parameters.new_name("cmdbuf_closure")
        codes = {at: FormulaCode(e, self._parameters, self._grid) for at, e in formulas.items()}
        own = [variable for code in codes.values() for variable in code.variables]
        shared = [Variable("int", "zero", ""), Variable("ulong", "execution", "")]
        fields = [*own, *shared, *(given[at] for at in codes)]
        declarations = " ".join(f"{each.type} {each.name};" for each in fields)
        self.routines += (routine for code in codes.values() for routine in code.routines)
        self.routines.append(f"typedef struct {{ {declarations} }} {closure};")
        names = {at: f"{closure}_{at}" for at in codes}
        self.routines += (
            e.accessor(names[at], closure, given[at], shared) for at, e in codes.items()
        )
        passes = max((task.reads[at] / task.geometry.items for at in served), default=1)
        edits = accessors.edits(
            routine.kernel, names, loops, min(math.ceil(passes), _MOST_IN_FLIGHT)
        )
        making = [*(each.declaration for each in own), f"{closure} closure;"]
        making += (f"closure.{each.name} = {each.name};" for each in fields)
        return Variant(closure, f", const {closure} cmdbuf_closure", tuple(edits)), " ".join(making)


def _chunk_loads(code: FormulaCode, width: int) -> Iterator[str]:
    """Yield the loads of a chunk: each aligned vector that it needs whole, and else scalars."""
    item = f"chunk * {width}"
    cells = {
        (name, within): place._replace(offset=place.offset + within * place.size)
        for place, name in code.loads.items()
        for within in range(width)
    }
    needed, values = dict.fromkeys(cells.values()), dict[Place, str]()
    for cell in needed if width > 1 else ():
        parts = [cell._replace(offset=cell.offset + at * cell.size) for at in range(width)]
        if cell.offset % (width * cell.size) == 0 and all(each in needed for each in parts):
            name = f"loaded{len(values)}"
            yield f"const {WORDS[cell.size]}{width} {name} = {code.element(cell, item, width)};"
            values |= {each: f"{name}.s{at}" for at, each in enumerate(parts)}
    for (name, within), cell in cells.items():
        yield f"all_{name}[round][{within}] = {values.get(cell) or code.element(cell, item)};"


def _vector(place: Place, name: str, width: int) -> str:
    parts = ", ".join(f"all_{name}[{at}]" for at in range(width))
    return f"({WORDS[place.size]}{width})({parts})" if width > 1 else parts
