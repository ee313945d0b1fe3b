"""A trace recorder that builds the dataflow graph of a step, and no IR."""

import gc
from collections.abc import Callable, Container, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.capture.live import LiveArrays
from cmdbuf.capture.proof.assumptions import signature
from cmdbuf.capture.proof.computations import callee_of, may_fail, typing_of
from cmdbuf.capture.proof.dataflow import Typing, ValueNode
from cmdbuf.capture.proof.memory import HostAccesses, is_host_memory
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
from cmdbuf.jit.data import is_data
from cmdbuf.jit.ir import (
    ARGS,
    KEYWORDS,
    Const,
    Effect,
    Expr,
    Location,
    Opcode,
    Var,
    leaves,
    method_call,
)
from cmdbuf.jit.profile import NUMBER_LIMIT, SIZE_ATTRIBUTES, ValueProfile, limit_for
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.evaluation import described, evaluated
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import logged
from cmdbuf.jit.trace.stack import PYOPENCL, CallStack
from cmdbuf.jit.trace.values import (
    Constant,
    Value,
    Variable,
    Virtual,
    concrete,
    is_fixed,
    path_of,
    variables_in,
)
from cmdbuf.opencl.heap import walk

MAX_OPERATIONS = 2_000_000
_BRANCH, _OBJECT = "a branch, a size or an index", "the choice of an object"
_LAYOUT_ONLY = (len, np.ndim, np.shape, np.empty_like, np.ones_like, np.zeros_like)
_WITHOUT_STATE = (tuple, memoryview, np.generic, np.dtype, type(np.empty(0).flags))


class ProofRecorder(TraceRecorder):
    """Specializes on no number, so that each can be followed to where it is used."""

    calls_long_loops = False

    def __init__(self, live: LiveArrays) -> None:
        self.state = HostState()
        self.state.line = user_line()
        self.memory = HostAccesses(self.state, live)
        self.stack = CallStack()  # the tracer puts its own here
        self.may_catch: Callable[[], bool] = bool  # whether the step may catch an exception here
        self.aborted_at: SourceLine | None = None  # in the program
        self.watches: dict[cl.Kernel, ArgumentWatch] = {}
        self._nodes: dict[Var, ValueNode] = {}
        super().__init__(ValueProfile(), Fragment((ARGS, KEYWORDS)), [(), {}], None)

    @property
    def line(self) -> SourceLine | None:
        return self._line

    @line.setter
    def line(self, line: SourceLine | None) -> None:
        self._line = line
        if line and not is_library(line.file):
            self.state.line = line

    def node_of(self, *values: Value) -> ValueNode:
        """Return the node for some values themselves, as against what they hold."""
        given = (getattr(each, "materialized", None) or each for each in values)
        return ValueNode(*(self._nodes.get(each.var) for each in variables_in(*given)))

    def assign(
        self, variable: Variable, node: ValueNode, *, keeps_length: bool = False
    ) -> Variable:
        """Give a variable its node. A tuple's length goes by its inputs' values, or it keeps it."""
        is_free = variable.type is tuple and not keeps_length
        self._nodes[variable.var] = ValueNode(node, typing=Typing.BY_VALUES) if is_free else node
        return variable

    def as_key(self, key: Value) -> Variable:
        """Return a dict's key, with a node for all that the step has made it of."""

        def parts_of(thing: Any) -> list[Any]:
            may_be_new = self.state.is_new(thing) or type(thing) in (tuple, frozenset, dict)
            return gc.get_referents(thing) if may_be_new else []

        parts = map(self.state.made_of, walk([concrete(key)], parts_of))
        node = ValueNode(self.node_of(key), *parts)
        return self.assign(self.variable(concrete(key), path_of(key)), node)

    def run(self, expr: Expr) -> Any:
        """Evaluate an expression at the program's line, which a command then has as its own."""
        return self.run_at_line(expr, self.state.line)

    def may_raise(self, node: ValueNode) -> None:
        """Note an operation that may fail at a later step. If that is caught, it is a branch."""
        if self.may_catch():
            self.state.use(node, "an operation whose exception would be caught")

    # What the tracer asks.

    def abort(self, reason: str, *, is_permanent: bool = False) -> None:
        self.aborted_at = self.aborted_at or self.state.line
        super().abort(reason)

    def note_answer(self, question: object, answer: Any) -> None:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            self.abort(f"it does more than {MAX_OPERATIONS:,} operations")

    @logged
    def load(
        self, expr: Expr, path: str, *, limit: int | None = None, location: Location | None = None,
        by_identity: bool = False,
    ) -> Constant | Variable:  # fmt: skip
        """Read a value from the host's state. Only objects and layouts become constants."""
        result, values = self.variable(found := evaluated(expr), path), leaves(expr)
        if location:
            node = self._read_at(expr, location, found, _named(result))
        elif expr.opcode in (Opcode.LEN, Opcode.KEYS):
            node = self._read_structure(expr, _named(result))
        elif self.stack.rules is PYOPENCL and isinstance(found, np.dtype):
            node = ValueNode()  # which PyOpenCL picks by the types of its operands
        else:
            node = self.node_of(*values)
        if location and not location.is_attribute and self.may_catch():
            succeeds = Opcode.GET_ITEM(Opcode.TUPLE(expr, Const(True)), Const(1))
            self.may_raise(self._read_structure(succeeds, _named(result)))
        if (
            location
            and isinstance(found, np.ndarray)
            and not self.state.is_new(owner_of_memory(found))
        ):
            node = ValueNode(node, self.state.read_layout(found, f"the shape of `{path}`"))
        keeps_length = bool(location) and not is_host_memory(concrete(values[0]))
        self.assign(result, node, keeps_length=keeps_length)
        is_size = expr.opcode is Opcode.GET_ATTR and expr.args[1] in SIZE_ATTRIBUTES
        natural = limit_for(found, is_size=is_size)
        is_layout = location is not None and issubclass(values[0].type, Array)
        is_lasting = natural and (is_layout or (limit or natural) > NUMBER_LIMIT)
        is_sole = found is None or found is NotImplemented
        return self.specialize(result) if is_lasting or is_sole else result

    def _read_at(self, expr: Expr, location: Location, found: Any, path: str) -> ValueNode:
        """Return the node for an attribute or an item, which is `found`."""
        state, (whole, *key) = self.state, leaves(expr)
        owner, given = concrete(whole), self.node_of(whole, *key)
        if isinstance(owner, np.number):
            return given if location.key in ("real", "imag") else ValueNode()
        is_array = isinstance(owner, np.ndarray) and is_host_memory(owner)
        if is_array or isinstance(owner, _WITHOUT_STATE):
            if isinstance(owner, tuple) and key:
                state.note_taken(owner, path, self.node_of(*key), signature(found))
            return given
        state.use(self.node_of(whole), _OBJECT)
        if location.is_attribute and location.key == "events" and isinstance(owner, Array):
            state.ignore(found)
            return ValueNode()
        if location.is_attribute:
            holder = holder_of(owner, location.key)
            return ValueNode(given, state.read(holder, location.key, expr, path))
        index = concrete(key[0])
        node = ValueNode(given, state.read(owner, _position(owner, index), expr, path))
        if type(owner) is list and index < 0:
            node.inputs.append(state.read(owner, STRUCTURE, Opcode.LEN(whole), path))
        state.note_taken(owner, _named(whole), self.node_of(*key), signature(found))
        return node

    def _read_structure(self, expr: Expr, path: str) -> ValueNode:
        """Return the node for a question about lengths, keys, or which attributes there are."""
        values = [each for each in leaves(expr) if type(each) is not Const]
        node = self.node_of(*values)
        for value, thing in zip(values, map(concrete, values), strict=True):
            if is_host_memory(thing):
                if expr.opcode is Opcode.BOOL:  # any other question is about its layout
                    node.inputs.append(self.memory.read(thing, _named(value)))
            elif expr.opcode is not Opcode.IS and not _is_immutable(value, thing):
                is_holder = type(thing) in CONTAINERS or isinstance(thing, type)
                holder = thing if is_holder else holder_of(thing, "")
                node.inputs.append(self.state.read(holder, STRUCTURE, expr, path))
        return node

    @logged
    def _specialize(self, value: Value) -> Constant:
        self.state.use(self.node_of(value), _BRANCH if is_data(concrete(value)) else _OBJECT)
        return Constant(concrete(value), path_of(value))

    @logged
    def guard(self, expr: Expr, meaning: str = "") -> Any:
        answer, first = evaluated(expr), leaves(expr)[0]
        if expr.opcode is Opcode.LEN and first.type is tuple:
            self.state.use_type(self.node_of(first))
            return answer
        meaning = meaning or f"`{described(expr)}` is {answer}"
        node = self._read_structure(expr, f"the fact that {meaning}")
        # PyOpenCL takes a short cut for a scalar such as 0 or 1. Its kernel is right for those too.
        tests_scalar = expr.opcode is Opcode.BOOL and first.type in (bool, int, np.bool_)
        if not (self.stack.rules is PYOPENCL and tests_scalar and answer is False):
            self.state.use(node, _BRANCH)
        return answer

    @logged
    def compute(self, expr: Expr, path: str = "", *, is_typed: bool = False) -> Value:
        found, values = self.run(expr), leaves(expr)
        if is_data(found) and all(map(is_fixed, values)):
            return Constant(found)
        result = self.variable(found, path or described(expr))
        result.is_plain |= is_data(found)
        node, is_view = self._read_operands(expr, found)
        node.typing = typing_of(expr)
        is_item = expr.opcode is Opcode.GET_ITEM
        picks = is_item and values[0].type is tuple and values[1].type is not slice
        if picks:
            self.state.note_taken(
                concrete(values[0]), "", self.node_of(values[1]), signature(found)
            )
        if may_fail(expr, found, is_typed=is_typed):
            self.may_raise(node)
        if not is_data(found) and not is_view:
            self.state.note_new(owner_of_memory(found), node)
        keeps_length = picks or callee_of(expr) is divmod
        node = ValueNode() if type(found) is list else node
        return self.assign(result, node, keeps_length=keeps_length)

    def _read_operands(self, expr: Expr, result: Any) -> tuple[ValueNode, bool]:
        """Return the node for all that a computation reads, and whether its result is a view."""
        values = leaves(expr)
        node, is_view = self.node_of(*values), False
        reads_layout = any(callee_of(expr) is each for each in _LAYOUT_ONLY)
        owner = owner_of_memory(result) if is_host_memory(result) else None
        for each in variables_in(*values):
            thing = each.example
            if each.type in CONTAINERS:
                node.inputs.append(self.state.read_all(thing, thing, f"what {_named(each)} holds"))
            elif is_host_memory(thing) and owner_of_memory(thing) is owner:
                is_view = True
            elif is_host_memory(thing) and not reads_layout:
                node.inputs.append(self.memory.read(thing, _named(each)))
        return node, is_view

    @logged
    def make(self, expr: Expr, effect: Effect, path: str) -> Variable:
        result, parts = self.variable(evaluated(expr), path), self.node_of(*leaves(expr))
        if issubclass(result.type, tuple | slice):
            return self.assign(result, parts, keeps_length=True)
        self.state.note_new(result.example, parts)
        return result

    @logged
    def do(self, expr: Expr, effect: Effect, location: Location | None = None) -> None:
        """Initialize an object that has just been made."""
        evaluated(expr)
        made, *parts = leaves(expr)
        # Its dict may be new, and have the address of a dead object's. So that is not asked.
        made_of = ValueNode(self.state.made_of(made.example), self.node_of(*parts))
        for holder in made.example, holder_of(made.example, ""):
            self.state.note_new(holder, made_of)

    @logged
    def store(self, target: Reference, value: Value, *, is_result: bool) -> None:
        """Do a store at once. A value that `is_result` has device memory in it."""
        state, owner, key = self.state, target.owner, target.key
        thing, stored = concrete(owner), self.node_of(value)
        holder = holder_of(thing, "") if target.is_attribute else thing
        state.use(self.node_of(owner), _OBJECT)
        state.before_writing(holder, f"what {_named(owner)} holds")
        if key is None:
            state.write(holder, EVERYTHING, stored)
            evaluated(target.store(value))
            return
        at, choice = _position(holder, concrete(key)), self.node_of(key)
        if target.is_attribute:
            holder = holder if type(holder) is dict and holder_of(thing, at) is not thing else thing
        if isinstance(holder, dict) and at not in holder:
            state.write(holder, EVERYTHING, ValueNode(stored, choice))
        else:
            state.write(holder, at, stored, choice)
        self.may_raise(choice)
        if is_result:
            state.use(choice, "the place of a result")
        evaluated(target.store(value))
        if is_result and not state.is_new(holder):
            state.note_read(target.load, f"`{target.path}`").is_result = True

    def graph_break(
        self, what: str, expr: Expr | None, *, held: Container[Var] = (), kept: Sequence[Var] = ()
    ) -> Value:
        """Evaluate an expression. The tracer gives its result a node."""
        self.graph_breaks += 1
        self._begin(self.fragment.before or self.fragment)
        return self.variable(expr and self.run(expr), what)

    def arguments_of(self, kernel: cl.Kernel) -> list[ValueNode]:
        """Return the nodes for what has been set on a kernel, in this step or before it."""
        notes, nodes = notes_of(kernel), []
        for index in range(kernel.num_args):
            path = f"argument {index} of {kernel.function_name}"
            count, read = len(self.state.reads), method_call(Const(notes), "get", Const(index))
            nodes.append(self.state.read(notes, index, read, path))
            if len(self.state.reads) > count and kernel not in self.watches:
                self.watches[kernel] = ArgumentWatch(kernel)
        return nodes


def _named(value: Value) -> str:
    return f"`{path_of(value)}`"


def _position(container: Any, key: Any) -> Any:
    """Return a key, but for a list's index from the end the same one from the start."""
    return key % len(container) if type(container) is list and -len(container) <= key < 0 else key


def _is_immutable(value: Value, thing: Any) -> bool:
    is_function = type(thing) in (FunctionType, BuiltinFunctionType) and isinstance(value, Constant)
    is_virtual = isinstance(value, Virtual) and not value.materialized
    return is_data(thing) or type(thing) is tuple or is_function or is_virtual
