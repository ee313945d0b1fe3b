"""The OpenCL C that evaluates a formula for one item.

Its variables hold bits, so that a copy can pass on a float. Where rounding.py finds the need, one
is mixed with a zero that the compiler cannot see through.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from cmdbuf.optimize import calls
from cmdbuf.optimize.fusion import Formula, Place, Step
from cmdbuf.optimize.grids import Grid
from cmdbuf.optimize.parameters import Parameters, Variable
from cmdbuf.optimize.routines import WORDS, Variant
from cmdbuf.optimize.tasks import Task

# NVIDIA's compiler fuses the product whose factors came first, so promoted elements must come in
# the order that loads would. Nor does it see that two calls have the same operand.
_ORDERING_FENCE = {
    "float": 'asm volatile("" : "+f"({}));',
    "double": 'asm volatile("" : "+d"({}));',
}
_ZERO_OF_ITEM = "(v + (int)execution) & zero"
_ACCESSOR = """
static inline {word} {name}(const {closure} closure, __global const void *address) {{
    {variables}
    __local char *const local_base = 0;
    const int virtual_group = 0, span = 0;
    const uint distance = (__global const char *)address - (__global const char *){base} - {offset};
    const int v = min(distance, {last}u) / {size}, opaque_zero = {zero};
    {body}
    return {result};
}}"""


class FormulaCode:
    """The parts of a formula's code. All but `variables` expect the item as `v`."""

    def __init__(
        self, formula: Formula, parameters: Parameters, grid: Grid, rows_of: Task | None = None
    ) -> None:
        """Write the code. A loop that goes through the `rows_of` a task has its ids already."""
        self.formula, self._parameters, self._grid = formula, parameters, grid
        self._rows = rows_of and rows_of.geometry.global_size
        self.routines: list[str] = []
        self._names = defaultdict[int, str](lambda: parameters.new_name("c"))
        buffers = dict.fromkeys(place.buffer for place in (*formula.loads, *formula.results))
        self._pointers = {each: parameters.new_name("b") for each in buffers}
        self.variables = [  # all that is the same for every item
            Variable.of("__global char *", name, parameters.buffer(each))
            for each, name in self._pointers.items()
        ]
        self._uniform = {number for place, number in formula.loads.items() if not place.stride}
        self.loads = {place: self._names[n] for place, n in formula.loads.items() if place.stride}
        self.results = {place: self._names[number] for place, number in formula.results.items()}
        for place, number in formula.loads.items():
            if not place.stride:
                load = self.element(place, "0")
                self.variables.append(Variable.of(WORDS[place.size], self._names[number], load))
        self.steps = " ".join(map(self._step, formula.steps))

    def element(self, place: Place, item: str, width: int = 1) -> str:
        """Spell an item's element in memory, or a vector of that many from there on."""
        kind = f"cmdbuf_any_{WORDS[place.size]}{width if width > 1 else ''}"
        offset = f"{place.offset} + (long)({item}) * {place.stride}"
        return f"*(__global {kind} *)({self._pointers[place.buffer]} + ({offset}))"

    def evaluation(self, load: Callable[[Place], str] | None = None) -> str:
        """Return the statements that give each result its value."""
        load = load or partial(self.element, item="v")
        values = (f"const {WORDS[at.size]} {name} = {load(at)};" for at, name in self.loads.items())
        return " ".join([*values, self.steps])

    def stores(self) -> str:
        return " ".join(f"{self.element(at, 'v')} = {name};" for at, name in self.results.items())

    def accessor(self, name: str, closure: str, base: Variable, shared: Iterable[Variable]) -> str:
        """Return a function from an address behind `base` to the one result for that item.

        An address outside the formula's items counts as the last.
        """
        ((place, result),) = self.results.items()
        variables = [*self.variables, *shared, base]
        return _ACCESSOR.format(
            word=WORDS[place.size],
            name=name,
            closure=closure,
            variables=" ".join(f"{e.type} {e.name} = closure.{e.name};" for e in variables),
            base=base.name,
            offset=place.offset,
            last=self.formula.items[-1] * place.size,
            size=place.size,
            zero=_ZERO_OF_ITEM,
            body=self.evaluation(),
            result=result,
        )

    def _step(self, step: Step) -> str:
        """Return a step's statements, or add them to `variables` if all items share its result."""
        task, routine, parameters = step.task, step.task.routine, self._parameters
        # NVIDIA's scalars cost no register as long as they are plain.
        given = list(parameters.arguments(task, hides_scalars=not self._grid.is_nvidia))
        self.variables += given
        variant = Variant.promoting(routine, tuple(task.promoted))
        self.routines += routine.source(True, variant)
        # What is the same for all items could be multiplied ahead of the loop.
        varying = _ZERO_OF_ITEM if step.scale and self._grid.lanes == 1 else "opaque_zero"
        copies = []
        for index, element in task.promoted.items():
            bits, operand = "0", step.operands.get(index)
            if operand is not None:
                bits, is_uniform = self._names[operand], operand in self._uniform
                if not self._grid.is_nvidia and (is_uniform or routine.may_share_a_product):
                    bits += f" ^ (uint){parameters.zero(varying if is_uniform else 'opaque_zero')}"
            value = f"as_{element.type}(({WORDS[element.size]})({bits}))"
            copies.append(f"{element.type} e{index} = {value};")
            if self._grid.is_nvidia and element.type in _ORDERING_FENCE:
                copies.append(_ORDERING_FENCE[element.type].format(f"e{index}"))
        arguments = [*(each.name for each in given), *(f"&e{index}" for index in task.promoted)]
        dimensions = len(task.geometry.global_size)
        call = calls.call(routine, routine.entry(True, variant), dimensions, arguments)
        word, name = WORDS[task.promoted[routine.written].size], self._names[step.result]
        result = f"as_{word}(e{routine.written})"
        if self._uniform.issuperset(step.operands.values()):
            result += f" ^ (uint){parameters.zero(varying)}"
        elif not routine.stores_a_sum:
            result += f" ^ (uint){parameters.zero()}"
        has_ids = (task.geometry.global_size, step.scale, step.shift) == (self._rows, 1, 0)
        ids = "" if has_ids else f"const int v = item; {calls.position(dimensions)}"
        text = (
            f"{word} {name}; {{ const int item = {'v + ' * step.scale}{step.shift};"
            f" {{ {calls.shape(task)} {ids} {' '.join(copies)} {call} {name} = {result}; }} }}"
        )
        if step.scale:
            return text
        self._uniform.add(step.result)
        self.variables.append(Variable(word, name, text))
        return ""
