"""The OpenCL C that evaluates a formula for one item.

Its variables hold bits, so that a copy can pass on a float. Where rounding.py finds the need, one
is mixed with a zero that the compiler cannot see through.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, product

from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize import calls
from cmdbuf.optimize.formulas import Formula, Place, Step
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
_OVER_A_CHUNK = """
#pragma unroll
for (int within = 0; within < {}; within++) {{ const int v = chunk * {} + within; {} }}"""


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
        self._apart = _with_products_of_their_own(formula)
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

    # A chunk is `width` consecutive items. These parts expect its number as `chunk`, and as `round`
    # its place among those that are loaded together.

    def chunk_arrays(self, width: int, rounds: int) -> str:
        named = *self.loads.items(), *self.results.items()
        return " ".join(f"{WORDS[at.size]} all_{name}[{rounds}][{width}];" for at, name in named)

    def chunk_loads(self, width: int, given: Mapping[Place, list[str]]) -> Iterator[str]:
        """Yield the loads of all but the `given` elements, as vectors wherever that is possible."""
        item, values = f"chunk * {width}", dict[Place, str]()
        for place, texts in given.items():
            values |= zip(_elements(place, width), texts, strict=True)
        needed = dict.fromkeys(e for place in self.loads for e in _elements(place, width))
        for first in needed:
            parts, name = _elements(first, width), f"loaded{len(values)}"
            if _is_vector(first, width) and all(e in needed and e not in values for e in parts):
                vector = self.element(first, item, width)
                yield f"const {WORDS[first.size]}{width} {name} = {vector};"
                values |= {each: f"{name}.s{at}" for at, each in enumerate(parts)}
        for place, name in self.loads.items():
            for at, each in enumerate(_elements(place, width)):
                yield f"all_{name}[round][{at}] = {values.get(each) or self.element(each, item)};"

    def chunk_steps(self, width: int) -> str:
        body = [self.evaluation(lambda place: f"all_{self.loads[place]}[round][within]")]
        body += (f"all_{name}[round][within] = {name};" for name in self.results.values())
        return _OVER_A_CHUNK.format(width, width, " ".join(body))

    def chunk_stores(self, width: int) -> str:
        statements, item = list[str](), f"chunk * {width}"
        for place, name in self.results.items():
            values = [f"all_{name}[round][{at}]" for at in range(width)]
            if _is_vector(place, width):
                vector = f"({WORDS[place.size]}{width})({', '.join(values)})"
                statements.append(f"{self.element(place, item, width)} = {vector};")
            else:
                pairs = zip(_elements(place, width), values, strict=True)
                statements += (f"{self.element(each, item)} = {value};" for each, value in pairs)
        return " ".join(statements)

    def _step(self, step: Step) -> str:
        """Return a step's statements, or add them to `variables` if all items share its result."""
        task, routine, parameters = step.task, step.task.routine, self._parameters
        # Plain scalars take fewer registers. On NVIDIA the fences keep products apart.
        hides_scalars = not self._grid.is_nvidia and step.result not in self._apart
        given = list(parameters.arguments(task, hides_scalars=hides_scalars))
        self.variables += given
        variant = Variant.promoting(routine, tuple(task.promoted))
        self.routines += routine.source(True, variant)
        # Without a fence, what is the same for all items could be multiplied ahead of the loop.
        varying = _ZERO_OF_ITEM if step.scale and not self._grid.is_nvidia else "zero"
        copies = []
        for index, element in task.promoted.items():
            bits, operand = "0", step.operands.get(index)
            if operand is not None:
                bits, is_uniform = self._names[operand], operand in self._uniform
                if not self._grid.is_nvidia and (is_uniform or routine.may_share_a_product):
                    bits += f" ^ (uint){parameters.zero(varying if is_uniform else 'zero')}"
            value = f"as_{element.type}(({WORDS[element.size]})({bits}))"
            copies.append(f"{element.type} e{index} = {value};")
            if self._grid.is_nvidia and element.type in _ORDERING_FENCE:
                copies.append(_ORDERING_FENCE[element.type].format(f"e{index}"))
        arguments = [*(each.name for each in given), *(f"&e{index}" for index in task.promoted)]
        dimensions = len(task.geometry.global_size)
        call = calls.call(routine, routine.entry(True, variant), task.axes, arguments)
        word, name = WORDS[task.promoted[routine.written].size], self._names[step.result]
        result = f"as_{word}(e{routine.written})"
        if self._uniform.issuperset(step.operands.values()):
            result += f" ^ (uint){parameters.zero(varying)}"
        elif not routine.stores_a_sum:
            result += f" ^ (uint){parameters.zero('zero')}"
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


def _with_products_of_their_own(formula: Formula) -> set[int]:
    """Return the results of the steps whose products of a scalar no other step can have too.

    Values are numbered as a compiler might, which can also reuse one from the item before.
    """
    numbers = defaultdict[object, int](count().__next__)
    values = {variable: numbers[place.buffer] for place, variable in formula.loads.items()}
    products = {}
    for task, _, _, operands, result in formula.steps:
        given = [values[each] for each in operands.values()]
        factors = [task.arguments[at] for at in task.routine.coefficients]
        values[result] = numbers[frozenset(given), frozenset(factors)]
        if factors and not task.gathers:
            products[result] = list(product(factors, given))
    counts = Counter(pair for pairs in products.values() for pair in pairs)
    return {result for result, pairs in products.items() if all(counts[e] == 1 for e in pairs)}


def _elements(place: Place, count: int) -> list[Place]:
    """Return the places that item v has for those of so many items from v on."""
    return [place._replace(offset=place.offset + at * place.size) for at in range(count)]


def _is_vector(place: Place, width: int) -> bool:
    """Say whether a chunk's elements are an aligned vector. SVM may begin anywhere."""
    is_buffer = type(place.buffer.value) is Memory
    return width > 1 and is_buffer and place.offset % (width * place.size) == 0
