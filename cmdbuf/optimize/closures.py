"""The functions through which a kernel evaluates formulas in the place of its loads and stores.

OpenCL C has no closures. So the values that the formulas need are handed down in a struct.
"""

from collections.abc import Iterator
from functools import partial

from cmdbuf.optimize import accessors, coverage
from cmdbuf.optimize.edits import Edit
from cmdbuf.optimize.formula_code import FormulaCode
from cmdbuf.optimize.formulas import Call, Epilogue
from cmdbuf.optimize.grids import Grid
from cmdbuf.optimize.parameters import Parameters, Variable
from cmdbuf.optimize.routines import WORDS

_FUNCTION = """
static inline {result} {name}(const {kind} closure, {parameters}) {{
    {variables}
    __local char *const local_base = 0;
    const int virtual_group = 0, span = 0, opaque_zero = zero;
    {body}
}}"""
_SHARED = [Variable("int", "zero", ""), Variable("ulong", "execution", "")]


class Closure:
    """The accessors and the epilogue of one call, whose arguments are `given`."""

    def __init__(
        self, call: Call, given: list[Variable], parameters: Parameters, grid: Grid
    ) -> None:
        self._kernel, self._given = call.task.routine.kernel, given
        self._kind = parameters.new_name("cmdbuf_closure")
        self.parameter = f", const {self._kind} cmdbuf_closure"
        self.accessors = {at: f"{self._kind}_{at}" for at in call.computed}
        formulas = call.computed | ({call.epilogue[0]: call.epilogue[1]} if call.epilogue else {})
        codes = {at: FormulaCode(each, parameters, grid) for at, each in formulas.items()}
        own = [variable for code in codes.values() for variable in code.variables]
        self._fields = [*own, *_SHARED, *(given[at] for at in codes)]
        making = [*(each.declaration for each in own), f"{self._kind} closure;"]
        making += (f"closure.{each.name} = {each.name};" for each in self._fields)
        self.making = " ".join(making)  # declares it as `closure`

        declarations = " ".join(f"{each.type} {each.name};" for each in self._fields)
        self.routines = [routine for code in codes.values() for routine in code.routines]
        self.routines.append(f"typedef struct {{ {declarations} }} {self._kind};")
        self.routines += (self._accessor(at, codes[at]) for at in call.computed)
        body = self._kernel.functions[self._kernel.name].body
        self.edits = list(accessors.calling(self._kernel, self.accessors, body.walk()))
        if call.epilogue:
            stores = coverage.stores_of(self._kernel, call.epilogue.parameter)
            code = codes[call.epilogue.parameter]
            self.routines += (self._epilogue(call.epilogue, code, n) for n in set(stores.values()))
            self.edits += self._storing(call.epilogue)

    def _function(self, result: str, name: str, parameters: str, body: str) -> str:
        variables = " ".join(f"{e.type} {e.name} = closure.{e.name};" for e in self._fields)
        return _FUNCTION.format(
            result=result, name=name, kind=self._kind, parameters=parameters, variables=variables,
            body=body,
        )  # fmt: skip

    def _element(self, parameter: int, word: str) -> str:
        """Spell the number of the element that `pointer` points to."""
        return f"((__global {word} *)pointer - (__global {word} *){self._given[parameter].name})"

    def _accessor(self, parameter: int, code: FormulaCode) -> str:
        formula, ((place, result),) = code.formula, code.results.items()
        word = WORDS[place.size]
        item = f"{self._element(parameter, word)} + index"
        # An element that no item has holds nothing of use, but must lead to no load out of bounds.
        every = range(place.buffer.value.size // place.size)
        spans = ((each.bytes_of(every), each.buffer.value.size) for each in code.loads)
        is_safe = all(span.start >= 0 and span.stop <= size for span, size in spans)
        if place.offset or not (every == formula.items or (is_safe and not formula.gathers)):
            item = f"min((uint)({item} - {place.offset // place.size}), {formula.items[-1]}u)"
        evaluation = code.evaluation(partial(code.element, item="at"))
        body = f"const long at = {item}; const int v = at; {evaluation} return {result};"
        parameters = "__global const void *pointer, long index"
        return self._function(word, self.accessors[parameter], parameters, body)

    def _epilogue(self, epilogue: Epilogue, code: FormulaCode, width: int) -> str:
        """Return the function that takes the place of a store of so many elements."""
        parameter, _, stored = epilogue
        target, word = self._kernel.parameters[parameter].type.target, WORDS[stored.size]
        assert target is not None
        parameters = f"__global void *pointer, {target.number} value"
        values, chunk = ["value"], self._element(parameter, word)
        if width > 1:
            parameters = f"{target.number}{width} value, size_t index, __global void *pointer"
            values, chunk = (
                [f"value.s{at}" for at in range(width)],
                f"(uint){chunk} / {width} + index",
            )
        given = {stored: [f"as_{word}({each}) ^ (uint)zero" for each in values]}
        parts = [code.chunk_arrays(width, 1), *code.chunk_loads(width, given)]
        parts += code.chunk_steps(width), code.chunk_stores(width)
        body = f"const int chunk = {chunk}, round = 0; {' '.join(parts)}"
        return self._function("void", f"{self._kind}_store{width}", parameters, body)

    def _storing(self, epilogue: Epilogue) -> Iterator[Edit]:
        """Yield the edits by which the kernel's stores call the epilogue."""
        text = self._kernel.text
        for node, width in coverage.stores_of(self._kernel, epilogue.parameter).items():
            start, call = node.span.start, f"{self._kind}_store{width}(cmdbuf_closure, "
            if width > 1:
                yield start, text.index("(", start) + 1, call
            else:
                sign = text.index("=", node.children[0].span.stop)
                yield from ((start, start, f"{call}&("), (sign, sign + 1, "), ("))
                yield node.span.stop, node.span.stop, "))"
