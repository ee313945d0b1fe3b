"""A tape that builds the dataflow graph of a step, and writes no code."""

import gc
from collections.abc import Container
from types import FunctionType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.capture.live import LiveArrays
from cmdbuf.capture.proof.assumptions import signature
from cmdbuf.capture.proof.dataflow import Node, Typing
from cmdbuf.capture.proof.memory import HostMemory, is_host_memory
from cmdbuf.capture.proof.state import (
    CONTAINERS,
    EVERYTHING,
    STRUCTURE,
    HostState,
    holder_of,
    owner_of_memory,
)
from cmdbuf.capture.tracking import ArgumentWatch, notes_of
from cmdbuf.ir.sourceline import SourceLine, is_library, user_line
from cmdbuf.jit.ir import Line, Role, Spot
from cmdbuf.jit.profile import NUMBER_PATIENCE, ValueProfile, patience_for
from cmdbuf.jit.runtime.fragment import Stretch
from cmdbuf.jit.runtime.tracebacks import moved_to
from cmdbuf.jit.trace.effects import Place
from cmdbuf.jit.trace.evaluation import evaluated, execute, function_for, path_of
from cmdbuf.jit.trace.recorder import Tape, step
from cmdbuf.jit.trace.values import (
    NUMBERS,
    Built,
    Constant,
    Value,
    Variable,
    concrete,
    is_data,
    is_fixed,
    variables_in,
)
from cmdbuf.opencl.queues import Queue

MAX_STEPS = 2_000_000
_BRANCH, _OBJECT = "a branch, a size or an index", "the choice of an object"
_BY_IDENTITY = ("{} is {}", "id({}) == id({})")
_DIVISIONS = (" / ", " // ", " % ")
_LAYOUT_ONLY = (len, np.ndim, np.shape, np.empty_like, np.ones_like, np.zeros_like)
_VALUES = (
    tuple,
    memoryview,
    np.generic,
    np.dtype,
    type(np.empty(0).flags),
)  # with no attribute to set


class ProofTape(Tape):
    """No number is taken as constant, so that it can be followed to where it is used."""

    closes_loops = False

    def __init__(self, live: LiveArrays) -> None:
        self.state = HostState()
        self.state.line = user_line()
        self.memory = HostMemory(self.state, live)
        self.tracer: Any = None
        self.abandoned_at: SourceLine | None = None  # in the program
        self.watches: dict[cl.Kernel, ArgumentWatch] = {}
        self._nodes: dict[str, Node] = {}  # by variable
        super().__init__(ValueProfile(), Stretch(("args", "keywords")), [(), {}], None)
        for name in "args", "keywords":
            self._nodes[name] = Node()

    @property
    def line(self) -> SourceLine | None:
        return self._line

    @line.setter
    def line(self, line: SourceLine | None) -> None:
        self._line = line
        if line and not is_library(line.file):
            self.state.line = line

    def node_of(self, *values: Value) -> Node:
        """Return the node for the values themselves, as against what they hold."""
        given = [each for each in values if not (isinstance(each, Built) and each.escaped)]
        given += [each.escaped for each in values if isinstance(each, Built) and each.escaped]
        return Node(*(self._nodes.get(each.name) for each in variables_in(*given)))

    def assign(self, variable: Variable, node: Node, *, keeps_length: bool = False) -> Variable:
        """Give a variable its node. A tuple's length goes by the values of its inputs, or not."""
        is_free = variable.kind is tuple and not keeps_length
        self._nodes[variable.name] = Node(node, typing=Typing.BY_VALUES) if is_free else node
        return variable

    def as_key(self, key: Value) -> Variable:
        """Return a dict's key, with a node for all that the step has made it of."""
        node, parts = self.node_of(key), [concrete(key)]
        seen = {id(parts[0])}
        for part in parts:  # which grows
            node.inputs.append(self.state.made_of(part))
            if self.state.is_new(part) or type(part) in (tuple, frozenset, dict):
                parts += (e for e in gc.get_referents(part) if id(e) not in seen)
                seen.update(map(id, parts[len(seen) :]))
        return self.assign(self.variable(parts[0], path_of(key)), node)

    def run(self, template: str, *values: Value) -> Any:
        """Evaluate it from the program's line, which a recorded command then has as its own."""
        function = function_for(template, len(values))
        if self.state.line:
            function = moved_to(self.state.line, self.namespace, function.__code__)
        return function(*map(concrete, values))

    def may_raise(self, node: Node) -> None:
        """Note an operation that may fail at a later step. If that is caught, it is a branch."""
        if self.tracer.may_catch():
            self.state.use(node, "an operation whose exception would be caught")

    # What the tracer asks.

    def abandon(self, reason: str, *, is_hopeless: bool = False) -> None:
        self.abandoned_at = self.abandoned_at or self.state.line
        super().abandon(reason)

    def note_answer(self, answer: Any) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            self.abandon(f"it does more than {MAX_STEPS:,} operations")

    def write(self, line: Line) -> None:
        pass

    @step
    def load(
        self, template: str, *values: Value, path: str, patience: int | None = None,
        spot: Spot | None = None, by_identity: bool = False,
    ) -> Constant | Variable:  # fmt: skip
        """Read a value from the host's state. Only objects and layouts become constants."""
        result = self.variable(now := evaluated(template, values), path)
        if spot and not spot.is_attribute and self.tracer.may_catch():
            self.may_raise(self._read_structure(f"({template}, True)[1]", values, _named(result)))
        if spot:
            node = self._read_at(template, values, spot, now, _named(result))
        elif template in ("len({})", "tuple({})"):
            node = self._read_structure(template, values, _named(result))
        elif self.tracer.in_library and isinstance(now, np.dtype):
            node = Node()  # which PyOpenCL picks by the types of its operands
        else:
            node = self.node_of(*values)
        if spot and isinstance(now, np.ndarray) and not self.state.is_new(owner_of_memory(now)):
            node = Node(node, self.state.read_layout(now, f"the shape of `{path}`"))
        self.assign(
            result, node, keeps_length=bool(spot) and not is_host_memory(concrete(values[0]))
        )
        natural = patience_for(now, path)
        is_layout = spot is not None and issubclass(values[0].kind, Array)
        is_lasting = natural and (is_layout or (patience or natural) > NUMBER_PATIENCE)
        return self.pin(result) if is_lasting or now is None or now is NotImplemented else result

    def _read_at(
        self, template: str, values: tuple[Value, ...], spot: Spot, found: Any, path: str
    ) -> Node:
        """Return the node for an attribute or an item, which is `found`."""
        state, operands = self.state, list(map(concrete, values))
        owner, given = operands[0], self.node_of(*values)
        if isinstance(owner, np.number):
            return given if spot.key in ("real", "imag") else Node()
        if isinstance(owner, _VALUES) or (isinstance(owner, np.ndarray) and is_host_memory(owner)):
            if isinstance(owner, tuple) and values[1:]:
                state.note_taken(owner, path, self.node_of(values[1]), signature(found))
            return given
        state.use(self.node_of(values[0]), _OBJECT)
        if spot.is_attribute and spot.key == "events" and isinstance(owner, Array):
            state.ignore(found)
            return Node()
        if spot.is_attribute:
            holder = holder_of(owner, spot.key)
            return Node(given, state.read(holder, spot.key, template, operands, path))
        key = _position(owner, operands[1])
        node = Node(given, state.read(owner, key, template, operands, path))
        if type(owner) is list and operands[1] < 0:
            node.inputs.append(state.read(owner, STRUCTURE, "len({})", [owner], path))
        state.note_taken(owner, _named(values[0]), self.node_of(values[1]), signature(found))
        return node

    def _read_structure(self, template: str, values: tuple[Value, ...], path: str) -> Node:
        """Return the node for a question about lengths, keys, or which attributes there are."""
        state, operands, node = self.state, list(map(concrete, values)), self.node_of(*values)
        for value, thing in zip(values, operands, strict=True):
            if is_host_memory(thing):
                if template == "bool({})":  # any other question is about its layout
                    node.inputs.append(self.memory.read(thing, _named(value)))
            elif template not in _BY_IDENTITY and not _is_immutable(value, thing):
                is_holder = type(thing) in CONTAINERS or isinstance(thing, type)
                holder = thing if is_holder else holder_of(thing, "")
                node.inputs.append(state.read(holder, STRUCTURE, template, operands, path))
        return node

    @step
    def _pin(self, value: Value, *, by_identity: bool = False) -> Constant:
        self.state.use(self.node_of(value), _BRANCH if is_data(concrete(value)) else _OBJECT)
        return Constant(concrete(value), path_of(value))

    @step
    def decide(self, template: str, *values: Value, meaning: str = "") -> Any:
        answer = evaluated(template, values)
        if template == "len({})" and values[0].kind is tuple:
            self.state.use_type(self.node_of(*values))
            return answer
        meaning = meaning or f"`{template.format(*map(path_of, values))}` is {answer}"
        node = self._read_structure(template, values, f"the fact that {meaning}")
        # PyOpenCL takes a short cut for a scalar such as 0 or 1. Its kernel is right for those too.
        tests_scalar = template == "bool({})" and values[0].kind in (bool, int, np.bool_)
        if not (self.tracer.in_library and tests_scalar and answer is False):
            self.state.use(node, _BRANCH)
        return answer

    @step
    def compute(
        self, template: str, *values: Value, path: str = "", is_typed: bool = False,
        role: Role = Role.COMPUTE,
    ) -> Value:  # fmt: skip
        now = self.run(template, *values)
        if is_data(now) and all(map(is_fixed, values)):
            return Constant(now)
        result = self.variable(now, path or template.format(*map(path_of, values)))
        result.is_plain |= is_data(now)
        node, is_view = self._read_operands(values, now)
        node.typing = _typing(template, values)
        is_item, is_call = template == "{}[{}]", template.startswith("{}(")
        picks = is_item and values[0].kind is tuple and values[1].kind is not slice
        if picks:
            self.state.note_taken(concrete(values[0]), "", self.node_of(values[1]), signature(now))
        divides = any(each in template for each in _DIVISIONS)
        if is_item or divides or not ((is_typed and not is_call) or type(now) is str):
            self.may_raise(node)
        if not is_data(now) and not is_view:
            self.state.note_new(owner_of_memory(now), node)
        keeps_length = picks or concrete(values[0]) is divmod
        return self.assign(result, Node() if type(now) is list else node, keeps_length=keeps_length)

    def _read_operands(self, values: tuple[Value, ...], result: Any) -> tuple[Node, bool]:
        """Return the node for all that a computation reads, and whether its result is a view."""
        node, is_view = self.node_of(*values), False
        reads_layout = any(concrete(values[0]) is each for each in _LAYOUT_ONLY)
        owner = owner_of_memory(result) if is_host_memory(result) else None
        for each in variables_in(*values):
            if each.kind in CONTAINERS:
                path = f"what {_named(each)} holds"
                node.inputs.append(self.state.read_all(each.now, each.now, path))
            elif is_host_memory(each.now) and owner_of_memory(each.now) is owner:
                is_view = True
            elif is_host_memory(each.now) and not reads_layout:
                node.inputs.append(self.memory.read(each.now, _named(each)))
        return node, is_view

    @step
    def make(self, role: Role, path: str, template: str, *values: Value) -> Variable:
        result, parts = self.variable(evaluated(template, values), path), self.node_of(*values)
        if issubclass(result.kind, tuple | slice):
            return self.assign(result, parts, keeps_length=True)
        self.state.note_new(result.now, parts)
        return result

    @step
    def do(
        self, role: Role, target: Value, template: str, *values: Value, spot: Spot | None = None
    ) -> None:
        """Fill an object that has just been made."""
        execute(template, values)
        made = concrete(target)
        for holder in made, holder_of(made, ""):
            so_far = self.state.made_of(holder)
            self.state.note_new(holder, Node(so_far, self.node_of(*values[1:])))

    @step
    def store(self, place: Place, value: Value, path: str, *, is_result: bool) -> None:
        """Do a store at once. A value that `is_result` has device memory in it."""
        state, owner, key = self.state, place.owner, place.key
        thing, stored = concrete(owner), self.node_of(value)
        holder = holder_of(thing, "") if place.is_attribute else thing
        state.use(self.node_of(owner), _OBJECT)
        state.before_writing(holder, f"what {_named(owner)} holds")
        if key is None:
            state.write(holder, EVERYTHING, stored)
            thing.append(concrete(value))
            return
        at, choice = _position(holder, concrete(key)), self.node_of(key)
        if place.is_attribute:
            holder = holder if type(holder) is dict and holder_of(thing, at) is not thing else thing
        if isinstance(holder, dict) and at not in holder:
            state.write(holder, EVERYTHING, Node(stored, choice))
        else:
            state.write(holder, at, stored, choice)
        self.may_raise(choice)
        if is_result:
            state.use(choice, "the place of a result")
        template, *operands = place.load
        execute(f"{template} = {{}}", [*operands, value])
        if is_result and not state.is_new(holder):
            state.note_read(template, map(concrete, operands), path).is_result = True

    def hand_over(
        self, what: str, template: str, *values: Value, on: Queue | None = None,
        held: Container[str] = (),
    ) -> Value:  # fmt: skip
        """Make a call. The tracer gives its result a node."""
        self.hand_overs += 1
        self._begin(self.stretch.before or self.stretch)
        return self.variable(self.run(template, *values), what)

    def arguments_of(self, kernel: cl.Kernel) -> list[Node]:
        """Return the nodes for what has been set on a kernel, in this step or before it."""
        notes, nodes = notes_of(kernel), []
        for index in range(kernel.num_args):
            path = f"argument {index} of {kernel.function_name}"
            count = len(self.state.reads)
            nodes.append(self.state.read(notes, index, "{}.get({})", (notes, index), path))
            if len(self.state.reads) > count and kernel not in self.watches:
                self.watches[kernel] = ArgumentWatch(kernel)
        return nodes


def _named(value: Value) -> str:
    return f"`{path_of(value)}`"


def _typing(template: str, values: tuple[Value, ...]) -> Typing:
    """Return what decides the type of a computation's result."""
    function, kinds = concrete(values[0]), [each.kind for each in values]
    if any(function is each for each in NUMBERS):
        return Typing.FIXED
    if function is max or function is min:
        is_one_type = len(kinds) > 2 and len({*kinds[1:]}) == 1
        return Typing.BY_TYPES if is_one_type or kinds[1] is np.ndarray else Typing.BY_VALUES
    if function is pow or " ** " in template:  # 2 ** -1 is a float, and (-1) ** 0.5 is complex
        is_whole = kinds[-1] is int and (kinds[-2] is not int or isinstance(values[-1], Constant))
        return (
            Typing.BY_VALUES if {*kinds[-2:]} <= {int, float} and not is_whole else Typing.BY_TYPES
        )
    return Typing.BY_TYPES


def _position(container: Any, key: Any) -> Any:
    return key % len(container) if type(container) is list and -len(container) <= key < 0 else key


def _is_immutable(value: Value, thing: Any) -> bool:
    is_function = type(thing) is FunctionType and isinstance(value, Constant)
    is_virtual = isinstance(value, Built) and not value.escaped
    return is_data(thing) or type(thing) is tuple or is_function or is_virtual
