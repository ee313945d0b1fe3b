"""The IR of a trace: blocks of operations on typed variables, each of which is assigned once.

An operand is a variable, a constant, a symbol, or an expression that is computed in place.
codegen/ turns a block into Python, and passes/ analyses and rewrites it.
"""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import attrs

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.data import is_data


class Item(NamedTuple):
    """The layout of a numpy array that has one item."""

    shape: tuple[int, ...]
    dtype: Any


class Var:
    """A variable. Its type is known from how it is computed, or is checked by a guard."""

    __slots__ = ("item", "name", "type")

    def __init__(self, name: str, kind: type = object) -> None:
        self.name, self.type = name, kind
        self.item: Item | None = None  # if it was such an array when it was traced. No guard checks

    def __repr__(self) -> str:
        return self.name


# The inputs of a call's first block.
INPUTS = ARGS, KEYWORDS, FUNCTION = Var("args", tuple), Var("keywords", dict), Var("function")


class Const:
    """An object that is the same at every replay. Two are equal if they have the very same one."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def type(self) -> Any:
        return type(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return abbreviated(self.value) or f"<{self.type.__name__}>"


class Symbol(str):
    """The name of an attribute, or the sign of an operator."""

    __slots__ = ()
    __repr__ = str.__str__


class Opcode(Enum):
    """What an operation or an expression computes. Call one to make an expression of it."""

    VALUE = auto()  # x
    GET_ATTR = auto()  # owner, symbol
    GET_ITEM = auto()  # owner, key
    CALL = auto()  # function, *arguments
    BINARY = auto()  # left, symbol, right
    UNARY = auto()  # symbol, x
    LEN = auto()  # x
    KEYS = auto()  # dict. The result is a tuple
    TYPE = auto()  # x
    # Conditions.
    BOOL = auto()  # x
    NOT = auto()  # x
    AND = auto()  # left, right
    IS = auto()  # left, right
    CONTAINS = auto()  # part, whole
    HAS_TYPE = auto()  # x, type
    HAS_VALUE = auto()  # x, constant. See data.same
    HAS_SHAPE = auto()  # x, a constant tuple of ints
    # Displays, and their parts.
    TUPLE = auto()  # *items
    LIST = auto()  # *items
    SET = auto()  # *items
    DICT = auto()  # key, value, key, value, ...
    STAR = auto()  # iterable
    DOUBLE_STAR = auto()  # mapping
    # Stores.
    SET_ATTR = auto()  # owner, symbol, value
    SET_ITEM = auto()  # owner, key, value
    APPEND = auto()  # list, value
    # Device memory. Only a buffer that was described or allocated has traits, a handle or a space.
    DESCRIBE = auto()  # buffer, the queue that will use it. That revokes a lease for any other
    ALLOCATE = auto()  # allocation, allocator
    TRAITS = auto()  # buffer
    HANDLE = auto()  # buffer
    SPACE = auto()  # buffer
    # Device work.
    SUBMIT = auto()  # function, row, *lists of events to wait for. Each result is the last event
    TRANSFER = auto()  # function, its arguments. A read or an upload, whose result is its event
    WAIT = auto()  # the call that waits, *events to keep until then
    OWN_EVENTS = auto()  # table, *events. Gives each its own command's event, if the table has it
    NOTE_EVENT = auto()  # function, event, an array's list of events
    SET_ARGUMENTS = auto()  # function, and tuples of indices and values: memory, and bytes
    # Control, and the lifetimes of variables.
    CATCH = auto()  # x. If that raises, the result is a Raised
    KEEP_ALIVE = auto()  # variable, up to here
    DELETE = auto()  # *variables
    DEFER_SIGNALS = auto()
    RESUME_SIGNALS = auto()
    RETURN = auto()  # *outputs

    __hash__ = object.__hash__  # Enum's own is written in Python, and tracing hashes many

    def __call__(self, *args: Any) -> "Expr":
        return tuple.__new__(Expr, (self, args))  # which is quicker than Expr()


DRIVER_CALLS = Opcode.SUBMIT, Opcode.TRANSFER, Opcode.WAIT  # in which the device gets its work


class Expr(NamedTuple):
    """An opcode with its operands. Until it is recorded, those may be the tracer's own values."""

    opcode: Opcode
    args: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.opcode.name.lower()}({', '.join(map(repr, self.args))})"


Operand: TypeAlias = Var | Const | Symbol | Expr


def attribute_of(owner: Any, name: str) -> Expr:
    return tuple.__new__(Expr, (Opcode.GET_ATTR, (owner, Symbol(name))))


def method_call(owner: Any, name: str, *args: Any) -> Expr:
    return Expr(Opcode.CALL, (attribute_of(owner, name), *args))


def infix(left: Any, sign: str, right: Any) -> Expr:
    return Expr(Opcode.BINARY, (left, Symbol(sign), right))


def leaves(*operands: Any) -> list[Any]:
    """Return the operands within some expressions, from left to right and without the symbols."""
    found = []
    for each in operands:
        if type(each) is Expr:
            found += leaves(*each.args)
        elif type(each) is not Symbol:
            found.append(each)
    return found


def variables(*operands: Any) -> list[Var]:
    """Return the variables that some operands use, each once."""
    return list(dict.fromkeys(each for each in leaves(*operands) if type(each) is Var))


def substituted(operand: Any, replace: Callable[[Any], Any]) -> Any:
    """Return a copy of an operand in which each leaf has been replaced."""
    if type(operand) is Expr:
        return Expr(operand.opcode, tuple([substituted(each, replace) for each in operand.args]))
    return operand if type(operand) is Symbol else replace(operand)


class Effect(Enum):
    """What an operation does besides giving its results."""

    GUARD = auto()  # leaves the block, with nothing changed, if it is false
    READ = auto()  # an attribute, an item or a length
    PURE = auto()  # computes something immutable, from all that its operands hold
    NEW_DATA = auto()  # the same, but its result is a new list, set or numpy array
    NEW_OBJECT = auto()  # which only refers to its operands
    INITIALIZE = auto()  # its first variable, which is a new object
    WRITE = auto()  # its last operand to its location
    DEVICE = auto()  # hands its operands to the driver alone
    ANY = auto()


class AnyKey(Enum):
    """Stands in a location for a key that is not constant."""

    ITEM = auto()
    SIZE = auto()  # only the length or the keys are read


class Precedes(Enum):
    """Which of its block's commands a store comes before in the program."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


class Location(NamedTuple):
    """An attribute or an item that a block reads or writes."""

    owner: Operand
    key: Any
    is_attribute: bool
    holder: Operand  # the owner, or its __dict__
    holder_type: type


@attrs.define(eq=False)
class Op:
    """One operation of a block."""

    opcode: Opcode
    args: tuple[Operand, ...]
    results: tuple[Var, ...]
    effect: Effect
    line: SourceLine | None = None
    location: Location | None = None  # of a read or a write
    precedes: Precedes = Precedes.NONE  # of a write
    warns_in: dict[str, Any] | None = None  # the globals at its line, if numpy may warn there

    @classmethod
    def of(cls, effect: Effect, expr: Expr, *results: Var, **details: Any) -> "Op":
        return cls(expr.opcode, expr.args, results, effect, **details)

    @property
    def expr(self) -> Expr:
        return Expr(self.opcode, self.args)

    @property
    def uses(self) -> list[Var]:
        return variables(*self.args)

    def __str__(self) -> str:
        results = ", ".join(f"{each}: {each.type.__name__}" for each in self.results)
        text = f"{results} = {self.expr!r}" if results else repr(self.expr)
        return f"{self.effect.name.lower():11}{text}"


@attrs.define(eq=False)
class Block:
    """The IR of one fragment of a trace. A failed guard leaves nothing to undo."""

    inputs: tuple[Var, ...]
    guarded: list[Op] = attrs.Factory(list)  # these change nothing
    committed: list[Op] = attrs.Factory(list)  # and these have no guards
    reads: list[Location] = attrs.Factory(list)  # with those of which only a guard asks
    # What each new object is made of, by whether a key is an attribute's, and the key.
    fields: dict[Var, dict[tuple[bool, Any], Operand]] = attrs.Factory(dict)
    event_lists: list[Var] = attrs.Factory(list)  # of the new arrays
    distinct: set[Var] = attrs.Factory(set)  # cells that are known to be different ones
    reads_presets: bool = False  # a launch has arguments from before it, which may be any buffers
    changes_presets: bool = False  # it leaves other arguments in the place of some of those
    gives_event: bool = False  # to the program

    @property
    def ops(self) -> list[Op]:
        return [*self.guarded, *self.committed]

    def find(self, opcode: Opcode) -> list[Op]:
        return [each for each in self.ops if each.opcode is opcode]

    def loads(self) -> dict[Var, Expr]:
        """Return the variables that are read from an attribute or an item, with their reads."""
        return {each.results[0]: each.expr for each in self.guarded if each.location}

    def derived_from(self, sources: Iterable[Var]) -> set[Var]:
        """Return some variables, and all that are loaded or computed from them."""
        found = set(sources)
        for op in self.guarded:
            if op.results and op.opcode is not Opcode.ALLOCATE and not found.isdisjoint(op.uses):
                found.update(op.results)
        return found

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"block({', '.join(map(repr, self.inputs))}):"
        line = None
        for op in self.ops:
            if op.line not in (None, line):
                yield f"  # {(line := op.line)}"
            yield f"  {op}"


class _Abbreviations(reprlib.Repr):
    """Shows data briefly, and survives a `repr` that raises, as that of a very large int does."""

    repr_int = reprlib.Repr.repr_instance


_abbreviations = _Abbreviations()
_abbreviations.maxother = _abbreviations.maxstring = 80


def abbreviated(thing: Any) -> str:
    """Return a short text for data, or the name of a function or a class. Others have none."""
    is_shown = is_data(thing) and type(thing) is not type
    return _abbreviations.repr(thing) if is_shown else getattr(thing, "__name__", "")
