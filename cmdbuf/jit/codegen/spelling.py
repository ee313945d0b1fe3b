"""How each opcode is written in Python."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cmdbuf.jit.data import HANDLES, same
from cmdbuf.jit.ir import Const, Effect, Expr, Op, Opcode, Symbol, Var
from cmdbuf.jit.patches import REAL_BUILTINS
from cmdbuf.jit.runtime.allocation import allocate
from cmdbuf.jit.runtime.fragment import Raised
from cmdbuf.jit.runtime.memory import signature_of
from cmdbuf.jit.runtime.signals import DeferredSignals, is_from_handler
from cmdbuf.opencl._presets import note_use

Speller = Callable[[Any], str]  # of the leaves of an expression

_GLOBALS: dict[str, Any] = {
    each.__name__: each
    for each in (same, Raised, signature_of, note_use, allocate, is_from_handler, DeferredSignals)
} | {"__builtins__": REAL_BUILTINS}
_FORMATS = {
    Opcode.VALUE: "{}",
    Opcode.GET_ATTR: "{}.{}",
    Opcode.GET_ITEM: "{}[{}]",
    Opcode.BINARY: "({} {} {})",
    Opcode.UNARY: "({}{})",
    Opcode.NOT: "(not {})",
    Opcode.AND: "({} and {})",
    Opcode.IS: "({} is {})",
    Opcode.CONTAINS: "({} in {})",
    Opcode.HAS_TYPE: "type({}) is {}",
    Opcode.HAS_SHAPE: "type({0}) is tuple and {0} == {1}",
    Opcode.STAR: "*{}",
    Opcode.DOUBLE_STAR: "**{}",
    Opcode.SET_ATTR: "{}.{} = {}",
    Opcode.SET_ITEM: "{}[{}] = {}",
    Opcode.APPEND: "{}.append({})",
    Opcode.DESCRIBE: "note_use({0}, {1}); {0}_traits, {0}_handle, {0}_space = signature_of({0})",
    Opcode.TRAITS: "{}_traits",
    Opcode.HANDLE: "{}_handle",
    Opcode.SPACE: "{}_space",
    Opcode.SET_ARGUMENTS: "{}({}, {})",
    Opcode.KEEP_ALIVE: "{}",
    Opcode.WAIT: "{}",
}
# These take any number of operands: `first` is the first, and `rest` and `all` are lists of them.
_VARIADIC_FORMATS = {
    **dict.fromkeys(
        [Opcode.CALL, Opcode.SUBMIT, Opcode.TRANSFER, Opcode.NOTE_EVENT], "{first}({rest})"
    ),
    Opcode.OWN_EVENTS: "if {first}: [{rest}] = {first}.pop(id({second}), [{rest}])",
    Opcode.ALLOCATE: "allocate({all})",
    Opcode.LIST: "[{all}]",
    Opcode.SET: "{{{all}}}",
    Opcode.DELETE: "del {all}",
    Opcode.RETURN: "return [{all}]",
}
# These are spelled as constants, since they may run among the program's globals.
_FUNCTIONS = {Opcode.LEN: len, Opcode.KEYS: tuple, Opcode.TYPE: type, Opcode.BOOL: bool}
_STATEMENTS = Opcode.SET_ATTR, Opcode.SET_ITEM


def spelled(operand: Any, leaf: Speller) -> str:
    """Return the Python for an operand."""
    if type(operand) is not Expr:
        return operand if type(operand) is Symbol else leaf(operand)
    opcode, args = operand
    if opcode is Opcode.DICT:
        return _dict_display(dict(zip(args[::2], args[1::2], strict=True)), leaf)
    if opcode in _FUNCTIONS:
        opcode, args = Opcode.CALL, (Const(_FUNCTIONS[opcode]), *args)
    parts = [spelled(each, leaf) for each in args]
    if opcode in _FORMATS:
        return _FORMATS[opcode].format(*parts)
    if opcode is Opcode.HAS_VALUE:
        return _comparison_with(args[1].value).format(*parts)
    if opcode is Opcode.TUPLE:
        return f"({''.join(f'{each}, ' for each in parts)})"
    first, second, *_ = *parts, "", ""
    lists = {"rest": ", ".join(parts[1:]), "all": ", ".join(parts)}
    return _VARIADIC_FORMATS[opcode].format(first=first, second=second, **lists)


def _dict_display(items: dict[Any, Any], leaf: Speller) -> str:
    """Spell a dict as a copy of its constant items, which is quick, with the others put in."""
    others = {key: each for key, each in items.items() if type(each) is not Const}
    parts = [f"{leaf(key)}: {spelled(each, leaf)}" for key, each in others.items()]
    if len(others) < len(items):
        fixed = {key.value: None if key in others else each.value for key, each in items.items()}
        parts.insert(0, f"**{leaf(Const(fixed))}")
    return f"{{{', '.join(parts)}}}"


def _comparison_with(constant: Any) -> str:
    """Return the quickest format for `same({0}, {1})`, where the second is this constant."""
    kind = type(constant)
    if kind in (int, str) or (kind is float and constant and constant == constant):
        return f"type({{0}}) is {kind.__name__} and {{0}} == {{1}}"
    if kind is tuple and len(constant) <= 3 and {*map(type, constant)} == {int}:
        tests = "".join(f" and type({{0}}[{at}]) is int" for at in range(len(constant)))
        return f"type({{0}}) is tuple and len({{0}}) == {len(constant)}{tests} and {{0}} == {{1}}"
    if isinstance(constant, HANDLES):
        return "{0} is {1} or (type({0}) is type({1}) and {0} == {1})"
    return "same({0}, {1})" if kind is float else "{0} is {1} or same({0}, {1})"


def statement(op: Op, leaf: Speller, on_failure: str = "") -> str:
    """Return the Python for an operation. A guard that fails runs the statement `on_failure`."""
    if op.effect is Effect.GUARD:
        return f"if not ({spelled(_condition(op.expr), leaf)}): {on_failure}"
    targets = "".join(f"{leaf(each)} = " for each in op.results)
    if op.opcode is Opcode.ALLOCATE:
        targets = "{0}, {0}_handle = ".format(leaf(op.results[0]))
    if op.opcode is Opcode.CATCH:
        attempt = f"try: {targets}{spelled(op.args[0], leaf)}"
        return f"{attempt}\nexcept BaseException as error: {targets}Raised(error)"
    return targets + spelled(op.expr, leaf)


def _condition(operand: Any) -> Any:
    """Return a condition without the conversions to bool that Python does by itself."""
    if type(operand) is Expr and operand.opcode is Opcode.NOT:
        return Opcode.NOT(_condition(operand.args[0]))
    return operand.args[0] if type(operand) is Expr and operand.opcode is Opcode.BOOL else operand


class Globals:
    """The globals of some generated code. Call it to spell a leaf, which names its constant."""

    def __init__(self, **given: Any) -> None:
        self._globals, self._names = _GLOBALS | given, dict[int, str]()

    def __call__(self, leaf: Var | Const) -> str:
        if isinstance(leaf, Var):
            return leaf.name
        if leaf.value is None or type(leaf.value) is bool:
            return f"({leaf.value})"
        name = self._names.setdefault(id(leaf.value), f"k{len(self._names)}")
        self._globals[name] = leaf.value
        return name

    def compiled(self, source: str, file: str) -> Callable[..., Any]:
        """Return the function `run` that the source defines."""
        exec(compile(source, file, "exec"), self._globals)
        return self._globals.pop("run")


def as_function(expr: Expr) -> tuple[Callable[..., Any], list[Any]]:
    """Return a function that does one expression or store, and the leaves that it has to be given.

    It is one line of code, and uses no globals.
    """
    given: list[Any] = []
    return _function_for(_shape(expr, given)), given


def _shape(expr: Expr, given: list[Any]) -> tuple[Any, ...]:
    """Return the opcodes and symbols of an expression, and add its leaves to a list."""
    opcode, args = expr
    if opcode in _FUNCTIONS:
        opcode, args = Opcode.CALL, (Const(_FUNCTIONS[opcode]), *args)
    shape: list[Any] = [opcode]
    for each in args:
        if type(each) is Expr:
            shape.append(_shape(each, given))
        elif type(each) is Symbol:
            shape.append(each)
        else:
            shape.append(None)
            given.append(each)
    return tuple(shape)


@lru_cache(maxsize=4096)
def _function_for(shape: tuple[Any, ...]) -> Callable[..., Any]:
    parameters: list[Var] = []
    expr, names = _with_parameters(shape, parameters), Globals()
    body = "return " * (expr.opcode not in _STATEMENTS) + spelled(expr, names)
    return names.compiled(f"def run({', '.join(map(names, parameters))}): {body}", "<cmdbuf.jit>")


def _with_parameters(shape: Any, parameters: list[Var]) -> Any:
    """Return the expression of a shape, with a new parameter for each leaf."""
    if shape is None:
        parameters.append(Var(f"a{len(parameters)}"))
        return parameters[-1]
    if type(shape) is Symbol:
        return shape
    return shape[0](*[_with_parameters(each, parameters) for each in shape[1:]])
