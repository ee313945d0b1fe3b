"""The trace recorder. It does each operation that the tracer asks for, and adds it to the IR."""

import math
import operator
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.codegen.fragment import compile_fragment
from cmdbuf.jit.codegen.spelling import as_function
from cmdbuf.jit.data import has_nan, is_data, is_data_type, is_host_array, same
from cmdbuf.jit.ir import (
    Block,
    Const,
    Effect,
    Expr,
    Item,
    Location,
    Op,
    Opcode,
    Operand,
    Var,
    abbreviated,
    attribute_of,
    infix,
    leaves,
    variables,
)
from cmdbuf.jit.profile import NUMBER_LIMIT, SIZE_ATTRIBUTES, ValueProfile, limit_for
from cmdbuf.jit.runtime.fragment import Fragment, Raised, Reason
from cmdbuf.jit.runtime.tracebacks import moved_to, raise_again
from cmdbuf.jit.trace.clock import TraceClock
from cmdbuf.jit.trace.evaluation import can_fold, described, evaluated, lowered
from cmdbuf.jit.trace.finalizers import FinalizerWatch
from cmdbuf.jit.trace.host_arrays import HostArrays
from cmdbuf.jit.trace.packages import InliningCost
from cmdbuf.jit.trace.resume import (
    Diverged,
    ResumeLog,
    as_logged,
    logged,
    skipped_on_resume,
)
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Value,
    Variable,
    concrete,
    is_fixed,
    path_of,
    variables_in,
)
from cmdbuf.opencl import user_events

MAX_OPERATIONS = 200_000
_COST_OF_AN_OUTPUT = 3  # in operations, for each fragment that a variable lives through
_SECONDS_FOR_AN_OPERATION = 1e-5
_LONGEST_PATH = 80
_NARROW = np.float16, np.float32, np.ndarray  # to which a number may overflow, to be compared
_GRAPH_BREAK = "graph_break", None  # as a question in the resume log


class TraceRecorder:
    """Records one trace. Its expressions have the tracer's values as their operands."""

    calls_long_loops = True  # whether Python is left to go through many numbers

    def __init__(
        self, profile: ValueProfile, after: Fragment, outputs: list[Any], due: BaseException | None,
        allowance: float = math.inf,
    ) -> None:  # fmt: skip
        """Go on from the end of `after`, which has run and given those outputs.

        The trace is abandoned once it has lost an `allowance` of seconds.
        """
        self.clock, self.has_overrun = TraceClock(allowance), False
        self.has_budget = allowance < math.inf  # which is so for all of a function's traces or none
        self.profile, self.log = profile, ResumeLog(after, outputs, self.clock.count_all)
        self.live = self.log.live  # the variables that the function can still reach
        self.inlining, self.watch = InliningCost(), FinalizerWatch()
        self.host_arrays = HostArrays()
        self.line: SourceLine | None = None  # where the program is
        self.namespace: dict[str, Any] = {}  # its globals there
        self.aborted: Reason | None = None  # why the rest of this call is not recorded
        self.is_permanent = False  # whether the next trace would be aborted in the same way
        self.has_cleanup = False  # whether it has met a `try` or a `with`
        self.has_local_class = False  # whether it has met one that a function has defined
        self.voids_others = False  # whether it has shown a constant of other traces to be none
        self.failed_subject: str | None = None  # the expression whose guard has failed, if one has
        self.found_value = ""  # what that is now, as text
        self.fragments: list[Fragment] = []  # that it has finished
        self.operations, self.graph_breaks = len(self.log.entries), 0
        # These steer the tracer, so they are counted outside logged methods.
        self.loads_and_guards = self.device_calls = 0
        # The variables that a replay has made, unless each command had an event of its own.
        self.replayed = set(() if profile.keeps_events else after.outputs)
        self._due = due  # for the first new operation to raise
        self._callers_exception = sys.exception()
        self._depth, self._variable_count = 0, after.variable_count
        outputs.clear()
        self._begin(after)

    @property
    def recorder(self) -> "TraceRecorder":
        return self

    def _begin(self, after: Fragment) -> None:
        self.block = Block(after.outputs)
        self.fragment = Fragment((), before=after, block=self.block)
        self.deferred: dict[Var, Op] = {}  # operations that are added once their result is used
        self._ops = self.block.guarded
        self._results: dict[Operand, Any] = {}  # within a block, nothing that it reads changes
        self._guards: set[Operand] = set()
        self.quiet_period = user_events.quiet_period()  # in which the block began

    # The state of the trace.

    def abort(self, reason: str, *, is_permanent: bool = False) -> None:
        """Stop recording. The tracer still runs the call to its end."""
        if not self.aborted:
            self.aborted, self.is_permanent = Reason(reason, self.line), is_permanent
            self.forget()

    def abort_for(self, error: BaseException) -> None:
        self.abort(f"{type(error).__name__} was raised within it")

    def has_room_for(self, operations: int) -> bool:
        """Return whether that many more fit in this trace, and in time for a second like it."""
        left = self.clock.allowance - self.clock.lost
        is_in_time = 2 * operations * _SECONDS_FOR_AN_OPERATION < left
        return is_in_time and self.operations + operations <= MAX_OPERATIONS

    @property
    def is_about_to_raise(self) -> bool:
        """Return whether the next logged method will raise the error that stopped a replay."""
        return bool(self._due and not self.log.entries)

    @property
    def is_at_last_logged_call(self) -> bool:
        """Return whether a resumption has only one graph break left to pass."""
        return len(self.log.entries) == 1

    def argument(self, var: Var) -> Variable:
        """Return the tuple or the dict of the call's arguments, or the function."""
        return self.log.variable(var, var.name, False)

    def ask(
        self, question: object, method: Callable[..., Any], args: Sequence[Any], keywords: Any
    ) -> Any:
        """Call a logged method, and add its answer to the log."""
        if self._due:
            error, self._due = self._due, None
            self.abort_for(error)
            raise error
        self._depth += 1
        try:
            answer = method(*args, **keywords)
        except BaseException as error:  # no guard foresees it
            if self._depth == 1:
                self.abort_for(error)
            raise
        finally:
            self._depth -= 1
        if not self._depth:
            self.note_answer(question, answer)
        return answer

    def note_answer(self, question: object, answer: Any) -> None:
        if self.clock.count_operation() and not self.aborted and self._ops is self.block.guarded:
            self.has_overrun = True
            self.abort("it ran out of budget")
        if self.aborted:
            return
        if type(answer) is Constant and answer.type is cl.Kernel:
            with suppress(cl.LogicError):  # Intel's driver forgets a program that is released
                self.profile.programs.add(answer.example.program.int_ptr)
        self.fragment.questions.append(question)
        self.fragment.answers.append(as_logged(answer))
        self.operations += 1
        if self.operations > MAX_OPERATIONS and self._ops is self.block.guarded:
            self.abort(f"a call does more than {MAX_OPERATIONS:,} operations", is_permanent=True)

    # Building the IR. These are for logged methods only, since a resumption has to skip them.

    def variable(self, example: Any, path: str) -> Variable:
        """Return a new variable."""
        self._variable_count += 1
        var = Var(f"v{self._variable_count}", type(example))
        if var.type is np.ndarray and example.size == 1:
            var.item = Item(example.shape, example.dtype)
        kind = example if issubclass(var.type, type) else var.type
        self.has_local_class |= "<locals>" in type.__getattribute__(kind, "__qualname__")
        path = path if len(path) <= _LONGEST_PATH else f"...{path[3 - _LONGEST_PATH :]}"
        if path == self.failed_subject and not self.found_value:
            self.found_value = abbreviated(example) or f"another {var.type.__name__}"
        is_plain = is_data_type(var.type) or is_host_array(example)
        variable = self.live[var] = Variable(var, path, is_plain, example)
        return variable

    def lower(self, value: Any) -> Any:
        """Return the IR's operand for a value or an expression, which then counts as used."""
        return lowered(value, self.use)

    def use(self, variable: Variable) -> Var:
        if variable.var in self.deferred:
            self.undefer(variable.var)
        return variable.var

    def undefer(self, var: Var) -> None:
        """Add the operation that gives a variable, if that has been put off."""
        if (op := self.deferred.pop(var, None)) and not self.aborted:
            self._ops.append(op)

    def emit(self, effect: Effect, expr: Expr, *results: Var, **details: Any) -> None:
        """Add an operation to the block."""
        self._append(effect, self.lower(expr), results, **details)

    def _append(self, effect: Effect, expr: Expr, results: tuple[Var, ...], **details: Any) -> None:
        if not self.aborted:
            details.setdefault("line", self.line)
            self._ops.append(Op(expr.opcode, expr.args, results, effect, **details))

    def require(self, condition: Expr, meaning: str) -> None:
        """Add a guard, unless the block has it already."""
        condition = self.lower(condition)
        if not self.aborted and condition not in self._guards:
            assert self._ops is self.block.guarded
            self._guards.add(condition)
            self._append(Effect.GUARD, condition, ())
            self.fragment.guards.append(Reason(meaning, self.line))

    def require_first(self, condition: Expr, meaning: str) -> None:
        """Add a guard that comes before all that the block reads."""
        count = len(self.fragment.guards)
        self.require(condition, meaning)
        if len(self.fragment.guards) > count:
            self._ops.insert(0, self._ops.pop())
            self.fragment.guards.insert(0, self.fragment.guards.pop())

    def _require_type(self, variable: Variable) -> None:
        meaning = f"`{variable.path}` is of type {variable.type.__name__}"
        self.require(Opcode.HAS_TYPE(variable, Const(variable.type)), meaning)
        if variable.type is np.ndarray:
            has_objects = attribute_of(attribute_of(variable, "dtype"), "hasobject")
            self.require(Opcode.NOT(has_objects) if variable.is_plain else has_objects, meaning)

    def has_loaded(self, expr: Expr) -> bool:
        return self.lower(expr) in self._results

    def _remember(self, key: Operand, answer: Any) -> Any:
        if not self.aborted:
            self._results[key] = answer
        return answer

    def run_at_line(self, expr: Expr, line: SourceLine | None) -> Any:
        """Evaluate an expression so that it seems to run at a line of the program."""
        function, given = as_function(expr)
        function = moved_to(line, self.namespace, function.__code__) if line else function
        return function(*map(concrete, given))

    # Operations that change nothing.

    @logged
    def query(self, question: Callable[..., Any], *values: Value) -> Any:
        """Return an answer that follows from what has been guarded already, and record nothing."""
        return question(*map(concrete, values))

    @logged
    def fold(self, expr: Expr, path: str = "") -> Constant:
        """Return the result of an expression that every call would get."""
        return Constant(evaluated(expr), path)

    def compute(self, expr: Expr, path: str = "", *, is_typed: bool = False) -> Value:
        """Record a pure computation. If it `is_typed`, its operands' types settle its own."""
        self.host_arrays.before(expr)
        self.host_arrays.after(expr, result := self._compute(expr, path, is_typed))
        self.loads_and_guards += type(result) is Variable
        return result

    @logged
    def _compute(self, expr: Expr, path: str, is_typed: bool) -> Value:
        if (key := self.lower(expr)) in self._results:
            return self._results[key]
        example = self.run_at_line(expr, self.line)
        if is_data(example) and all(map(is_fixed, leaves(expr))) and can_fold(expr):
            return Constant(example)
        result = self.variable(example, path or described(expr))
        may_warn = isinstance(example, np.number | np.ndarray) or (
            isinstance(example, np.bool_) and any(e.type in _NARROW for e in leaves(expr))
        )
        may_warn &= expr.opcode is not Opcode.GET_ITEM
        effect = Effect.PURE if is_data(example) else Effect.NEW_DATA
        self._append(effect, key, (result.var,), warns_in=self.namespace if may_warn else None)
        result.is_plain |= is_data(example)  # such as a tuple, whose items are then computed too
        if not is_typed:
            self._require_type(result)
        return self._remember(key, result) if is_data(example) else result

    @logged
    def load(
        self, expr: Expr, path: str, *, limit: int | None = None, location: Location | None = None,
        by_identity: bool = False,
    ) -> Constant | Variable:  # fmt: skip
        """Record a read, and specialize on its result unless the value profile says otherwise.

        With `by_identity`, an equal number, string or tuple does not count as the same.
        """
        if (key := self.lower(expr)) in self._results:
            return self._results[key]
        result = self.variable(example := evaluated(expr), path)
        self._append(Effect.READ, key, (result.var,), location=location)
        is_size = expr.opcode is Opcode.GET_ATTR and expr.args[1] in SIZE_ATTRIBUTES
        natural = limit_for(example, is_size=is_size)
        limit = natural if limit is None or not natural else limit
        by_identity &= limit == NUMBER_LIMIT
        is_sole, is_same = example is None or example is NotImplemented, operator.is_
        is_same = is_same if by_identity else same
        if is_sole or (
            not self.aborted and self.profile.is_steady(result.path, example, limit, is_same)
        ):
            is_shape = is_size and result.type is tuple and {*map(type, example)} <= {int}
            test = Opcode.IS if by_identity else Opcode.HAS_SHAPE if is_shape else Opcode.HAS_VALUE
            return self._remember(key, self._guard_value(result, test))
        self._require_type(result)
        return self._remember(key, result)

    @logged
    def load_fixed(self, expr: Expr, path: str) -> Variable:
        """Record a read that cannot fail, of an object whose type is settled and that lives on."""
        result = self.variable(evaluated(expr), path)
        self.emit(Effect.READ, expr, result.var)
        return result

    def specialize(self, value: Value) -> Constant:
        """Take a value as constant, whatever that costs in traces."""
        return value if isinstance(value, Constant) else self._specialize(value)

    @logged
    def _specialize(self, value: Value) -> Constant:
        return self._guard_value(value, Opcode.IS if has_nan(concrete(value)) else Opcode.HAS_VALUE)

    def _guard_value(self, value: Value, test: Opcode) -> Constant:
        example, path = concrete(value), path_of(value)
        shown = path_of(Constant(example)) if limit_for(example) else "..."
        meaning = f"`{path}` is {'the same' if shown == '...' else shown[:40]}"
        self.require(test(value, Const(example)), meaning)
        return Constant(example, path)

    def guard(self, expr: Expr, meaning: str = "") -> Any:
        """Return a bool or an int that steers the function, and guard that it stays the same."""
        if not self._depth:
            self.host_arrays.before(expr)
            self.loads_and_guards += 1
        return self._guard(expr, meaning)

    @logged
    def _guard(self, expr: Expr, meaning: str) -> Any:
        answer = evaluated(expr)
        meaning = meaning or f"`{described(expr)}` is {answer}"
        if type(answer) is bool:
            self.require(expr if answer else Opcode.NOT(expr), meaning)
        else:
            self.require(infix(expr, "==", Const(answer)), meaning)
        return answer

    @skipped_on_resume
    def check(self, expr: Expr) -> None:
        """Evaluate an expression for the error that it may raise, and record nothing."""
        evaluated(expr)

    @skipped_on_resume
    def rely_on(self, owner: Any, name: str) -> None:
        """Take a member of a class or a module of PyOpenCL's as constant, unless it is patched."""
        check = self.profile.patch_check
        if check.note(owner, name) if type(owner) is dict else check.note_attribute(owner, name):
            self.abort(f"PyOpenCL's `{name}` has been patched", is_permanent=True)

    @skipped_on_resume
    def rely_on_callees(self, function: Constant) -> None:
        """Take what a function of PyOpenCL's calls as constant, unless that is patched."""
        if self.profile.patch_check.note_callees(function.example):
            self.abort(f"what {path_of(function)} calls is patched", is_permanent=True)

    # Operations that end a fragment.

    def commit(self) -> None:
        """End the guarded part of the block. What is recorded from here on may change the world."""
        self._ops = self.block.committed

    def forget(self) -> None:
        """Drop the remembered results, so that `live` has only what the function can reach."""
        self._results.clear()

    @logged
    def keep_alive(self, dead: Sequence[Var]) -> None:
        """Make this the last use of some variables, whose finalizers may then run."""
        for each in dead:
            self.emit(Effect.ANY, Opcode.KEEP_ALIVE(each))

    @logged
    def make(self, expr: Expr, effect: Effect, path: str) -> Variable:
        """Record the making of an object."""
        operand = self.lower(expr)
        result = self.variable(evaluated(expr), path)
        self._append(effect, operand, (result.var,))
        return result

    @logged
    def do(self, expr: Expr, effect: Effect, location: Location | None = None) -> None:
        """Record an operation that has no result."""
        self.emit(effect, expr, location=location)
        evaluated(expr)

    def graph_break(
        self, what: str, expr: Expr | None, *, held: Container[Var] = (), kept: Sequence[Var] = ()
    ) -> Value:
        """End the fragment: with a call that may do anything, or with nothing.

        Something besides the function is known to refer to the variables in `held`. Those that
        are `kept` go on to the next fragment, even if the function has no more use for them.
        """
        self.graph_breaks += 1
        self.watch.release_dead()  # those that it has since put into other objects
        if (handled := sys.exception()) and handled is not self._callers_exception:
            self.abort_for(handled)  # a replay would have none for the call to find
        log = self.log
        result = log.answer(_GRAPH_BREAK) if log.entries else self._end_with(what, expr, kept)
        if type(result.example) is Raised and not log.entries:
            self.abort_for(result.example.error)
            raise_again(_taken_from(result))
        due, self._due = self._due, None  # not before the function has the result, such as a lock
        checked = self._checked(result) if expr else NONE
        del result
        self._watch_survivors(variables_in(*leaves(expr)) if expr else [], held)
        self._due = due
        return checked

    def _end_with(self, what: str, expr: Expr | None, kept: Sequence[Var]) -> Variable:
        call, result = self.lower(expr or Opcode.VALUE(NONE)), self.variable(None, what)
        result.var.type = object  # until the next block guards it
        if expr is None:
            self.emit(Effect.PURE, call, result.var)
        else:
            self.emit(Effect.ANY, Opcode.CATCH(call), result.var)
        self.note_answer(_GRAPH_BREAK, result)
        self.fragment.call = Reason(what, self.line) if expr else None
        outputs = dict.fromkeys([*self.live, *kept])
        self._end([*(each for each in outputs if each is not result.var), result.var])
        try:
            result.example = evaluated(expr) if expr else None
        except BaseException as error:
            result.example = Raised(error)
        self.clock.count_none()
        return result

    def watch_for_finalizer(self, variable: Variable) -> None:
        """Watch a variable, and let it die as soon as the function has no more use for it."""
        self._results = {key: each for key, each in self._results.items() if each is not variable}
        self.watch.add(variable)

    def _watch_survivors(self, given: list[Variable], held: Container[Var]) -> None:
        """Look at all that lives through a call, since the function may now have it alone."""
        watch = self.watch
        watch.examined.difference_update(each.var for each in given)
        watch.watched = set(self.query(lambda: watch.found_in(self.live, held)))
        for variable in filter(None, map(self.live.get, watch.watched)):
            watch.add(variable)

    @logged
    def _checked(self, result: Variable) -> Constant | Variable:
        """Return the result of a graph break, with a guard on its type."""
        if self.profile.patch_check.has_changed():
            self.abort("it patches PyOpenCL", is_permanent=True)
        checked = self.load(Opcode.VALUE(result), result.path, limit=0)
        self._results.pop(Opcode.VALUE(result.var), None)  # so that it is seen to die
        return checked

    def finish(self, result: Value) -> None:
        """End the trace with the function's result."""
        if self.log.entries:
            raise Diverged("the function has returned before its place of resumption")
        self.fragment.is_last = True
        self._end([self.lower(result)])

    def _end(self, outputs: list[Operand]) -> None:
        fragment, before = self.fragment, self.fragment.before
        assert before is not None and self._ops is self.block.committed
        if fragment.is_last:  # so no trace resumes after it
            fragment.questions, fragment.answers = [], []
        if not self.aborted:
            self.emit(Effect.ANY, Opcode.RETURN(*outputs))
            fragment.run = compile_fragment(fragment.block, fragment)
            fragment.outputs = tuple(variables(*outputs))
            fragment.variable_count = self._variable_count
            self.fragments.append(fragment)
            self.operations += len(outputs) * _COST_OF_AN_OUTPUT
            self.clock.count_all()
        self._begin(before if self.aborted else fragment)


def _taken_from(result: Variable) -> BaseException:
    """Return the error in a result, and leave no cycle through the frame that raises it."""
    error, result.example = result.example.error, None
    return error
