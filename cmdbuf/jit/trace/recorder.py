"""The tape: all that the tracer asks of the world, done now and written down for replays.

Each step takes a template of Python, with a `{}` for each value. The tracer is a pure function of
the steps' answers. So when a guard fails after a part of a call has run, the tracer starts from
the top, is served the old answers, and reaches that place with nothing done twice.
"""

import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
import pyopencl as cl

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.ir import VARIABLE, Line, Role, Script, Spot
from cmdbuf.jit.passes.reuse import unseen_after
from cmdbuf.jit.profile import NUMBER_PATIENCE, ValueProfile, guard_for, patience_for, same
from cmdbuf.jit.runtime.fragment import BUILTINS, Raised, Remark, Stretch, compiled
from cmdbuf.jit.runtime.tracebacks import moved_to, raise_again
from cmdbuf.jit.trace.evaluation import can_fold, evaluated, execute, function_for, path_of
from cmdbuf.jit.trace.finalizers import Watch
from cmdbuf.jit.trace.lowering import spelled
from cmdbuf.jit.trace.packages import Visits
from cmdbuf.jit.trace.values import (
    NUMBERS,
    Constant,
    Value,
    Variable,
    concrete,
    is_data,
    is_fixed,
    is_host_array,
    is_plain_kind,
    variables_in,
)
from cmdbuf.opencl.queues import Queue

MAX_STEPS = 200_000
_STEPS_TO_PASS_ON = 3  # what a variable costs in each stretch that it lives through
_LONGEST_PATH = 80

_Step = TypeVar("_Step", bound=Callable[..., Any])


class _Named(NamedTuple):
    """A Variable among the answers, which must not keep its object alive."""

    name: str
    kind: type
    path: str
    is_plain: bool


class GoBack(BaseException):
    """Ends a trace, with none of the program's clean-up, since a replay goes on with the call.

    Its arguments are a stretch and its outputs.
    """


def step(method: _Step) -> _Step:
    """For a method of an object that has a `tape`. A step's own steps leave no answers."""

    @wraps(method)
    def answered(self: Any, *args: Any, **keywords: Any) -> Any:
        tape: Tape = self.tape
        if tape.old_answers:
            return tape.old_answer()
        if tape.due:
            error, tape.due = tape.due, None
            tape.abandon_for(error)
            raise error
        tape.depth += 1
        try:
            answer = method(self, *args, **keywords)
        except BaseException as error:  # no guard foresees it
            if tape.depth == 1:
                tape.abandon_for(error)
            raise
        finally:
            tape.depth -= 1
        if not tape.depth:
            tape.note_answer(answer)
        return answer

    return cast(_Step, answered)


class Tape:
    closes_loops = True

    def __init__(
        self, profile: ValueProfile, after: Stretch, outputs: list[Any], due: BaseException | None
    ) -> None:
        """It goes on from the end of `after`, which has run and given those outputs."""
        self.due = due  # for the first new step to raise
        self.has_cleanup = False
        self._callers_exception = sys.exception()
        self.visits, self.watch = Visits(), Watch()
        self.profile = profile
        self.line: SourceLine | None = None  # where the program is
        self.namespace: dict[str, Any] = {}  # its globals there
        self.abandoned: Remark | None = None  # why the rest of this call is not written down
        self.is_hopeless = False  # whether the next trace would end the same way
        self.voids_others = False  # whether it has shown a constant of theirs to be none
        self.written: list[Stretch] = []
        self.depth = self.hand_overs = self.pinned_numbers = 0
        self.alive: weakref.WeakValueDictionary[str, Variable] = weakref.WeakValueDictionary()
        self.old_answers: deque[Any] = deque()
        earlier: Stretch | None = after
        while earlier:
            self.old_answers.extendleft(reversed(earlier.answers))
            earlier = earlier.before
        self._resumed = dict(zip(after.outputs, outputs, strict=True))
        # The variables that a replay has made, unless each command had an event of its own.
        self.replayed = set(() if profile.keeps_events else after.outputs)
        outputs.clear()
        self.steps, self._variables = len(self.old_answers), after.variables
        self._begin(after)

    @property
    def tape(self) -> "Tape":
        return self

    def _begin(self, after: Stretch) -> None:
        self.stretch = Stretch((), before=after)
        self.script = Script(dict(BUILTINS))
        self.deferred: dict[str, Line] = {}  # lines that are written once their variable is used
        self._lines = self.script.guarded
        self._known: dict[str, Any] = {}  # within a stretch, nothing that it reads changes
        self._constant_names: dict[int, str] = {}

    def abandon(self, reason: str, *, is_hopeless: bool = False) -> None:
        if not self.abandoned:
            self.abandoned, self.is_hopeless = Remark(reason, self.line), is_hopeless
            self.forget()

    def abandon_for(self, error: BaseException) -> None:
        self.abandon(f"{type(error).__name__} was raised within it")

    def has_room_for(self, steps: int) -> bool:
        return self.steps + steps <= MAX_STEPS

    def argument(self, name: str, kind: type) -> Variable:
        return self._thawed(_Named(name, kind, name, False))

    def old_answer(self) -> Any:
        answer = self.old_answers.popleft()
        answer = self._thawed(answer) if type(answer) is _Named else answer
        if not self.old_answers:
            self._resumed.clear()
        return answer

    def _thawed(self, named: _Named) -> Variable:
        return self.alive.setdefault(named.name, Variable(*named, self._resumed.get(named.name)))

    def note_answer(self, answer: Any) -> None:
        if self.abandoned:
            return
        if type(answer) is Variable:
            answer = _Named(answer.name, answer.kind, answer.path, answer.is_plain)
        elif type(answer) is Constant and answer.kind is cl.Kernel:
            with suppress(cl.LogicError):  # Intel's driver forgets a program that is released
                self.profile.programs.add(answer.now.program.int_ptr)
        self.stretch.answers.append(answer)
        self.steps += 1
        if self.steps > MAX_STEPS and self._lines is self.script.guarded:
            self.abandon(f"a call does more than {MAX_STEPS:,} operations", is_hopeless=True)

    # Writing. These are for steps only, since they are skipped along with those.

    def variable(self, now: Any, path: str) -> Variable:
        self._variables += 1
        is_plain = is_plain_kind(type(now)) or is_host_array(now)
        path = path if len(path) <= _LONGEST_PATH else f"...{path[3 - _LONGEST_PATH :]}"
        variable = Variable(f"v{self._variables}", type(now), path, is_plain, now)
        self.alive[variable.name], self.script.kinds[variable.name] = variable, variable.kind
        return variable

    def write(self, line: Line) -> None:
        if not self.abandoned:
            self._lines.append(line)

    def require(self, condition: str, meaning: str, role: Role = Role.GUARD, of: str = "") -> None:
        if not self.abandoned and self._known.setdefault(f"if {condition}", meaning) is meaning:
            assert self._lines is self.script.guarded
            self.write(Line(role, condition, of))
            self.stretch.guards.append(Remark(meaning, self.line))

    def name_of(self, thing: Any) -> str:
        if self.abandoned:
            return "None"
        if thing is None or type(thing) is bool:
            return f"({thing!r})"
        name = self._constant_names.setdefault(id(thing), f"k{len(self._constant_names)}")
        self.script.names[name] = thing
        return name

    def use(self, variable: Variable) -> str:
        if variable.name in self.deferred:
            self.write(self.deferred.pop(variable.name))
        return variable.name

    def text(self, value: Value) -> str:
        return spelled(value, self)

    def code(self, template: str, *values: Value) -> str:
        return template.format(*map(self.text, values))

    def _require_kind(self, variable: Variable) -> None:
        condition = f"type({variable.name}) is {self.name_of(variable.kind)}"
        if variable.kind is np.ndarray:
            condition += f" and {variable.name}.dtype.hasobject != {variable.is_plain}"
        meaning = f"`{variable.path}` is of type {variable.kind.__name__}"
        self.require(condition, meaning, Role.KIND, variable.name)

    def has_loaded(self, template: str, *values: Value) -> bool:
        return self.code(template, *values) in self._known

    def _remember(self, code: str, answer: Any) -> Any:
        if not self.abandoned:
            self._known[code] = answer
        return answer

    # Steps that change nothing.

    @step
    def fact(self, question: Callable[..., Any], *values: Value) -> Any:
        """An answer that follows from what has been guarded already."""
        return question(*map(concrete, values))

    @step
    def fold(self, template: str, *values: Value, path: str = "") -> Constant:
        return Constant(evaluated(template, values), path)

    @step
    def compute(
        self, template: str, *values: Value, path: str = "", is_typed: bool = False,
        role: Role = Role.COMPUTE,
    ) -> Value:  # fmt: skip
        """With `is_typed`, the types of the values settle that of the result."""
        if (code := self.code(template, *values)) in self._known:
            return self._known[code]
        function = function_for(template, len(values))
        if self.line:
            function = moved_to(self.line, self.namespace, function.__code__)
        now = function(*map(concrete, values))
        if is_data(now) and all(map(is_fixed, values)) and can_fold(template, values):
            return Constant(now)
        result, placed = self.variable(now, path or template.format(*map(path_of, values))), ""
        if isinstance(now, np.number | np.ndarray) and template != "{}[{}]":  # numpy may warn
            placed = f"{self.name_of(function)}({', '.join(map(self.text, values))})"
        self.write(Line(role if is_data(now) else Role.FRESH, code, result.name, None, placed))
        result.is_plain |= is_data(now)  # such as a tuple, whose items are then computed too
        if not is_typed:
            self._require_kind(result)
        return self._remember(code, result) if is_data(now) else result

    @step
    def load(
        self, template: str, *values: Value, path: str, patience: int | None = None,
        spot: Spot | None = None, by_identity: bool = False,
    ) -> Constant | Variable:  # fmt: skip
        """Read from the world: a guarded Constant, unless that place is known to change.

        With `by_identity`, an equal number, string or tuple does not count as the same.
        """
        if (code := self.code(template, *values)) in self._known:
            return self._known[code]
        now = evaluated(template, values)
        result = self.variable(now, path)
        self.write(Line(Role.LOAD, code, result.name, spot))
        natural = patience_for(now, path)
        patience = natural if patience is None or not natural else patience
        is_sole = now is None or now is NotImplemented
        by_identity &= patience == NUMBER_PATIENCE
        is_same = operator.is_ if by_identity else same
        if is_sole or (
            not self.abandoned and self.profile.is_steady(result.path, now, patience, is_same)
        ):
            self._pin(result, by_identity=by_identity)
            return self._remember(code, Constant(now, result.path))
        self._require_kind(result)
        return self._remember(code, result)

    def pin(self, value: Value) -> Constant:
        """Take it as constant, whatever that costs in traces."""
        return value if isinstance(value, Constant) else self._pin(value)

    @step
    def _pin(self, value: Value, *, by_identity: bool = False) -> Constant:
        now, path = concrete(value), path_of(value)
        self.pinned_numbers += self.depth == 1 and value.kind in NUMBERS  # and not by a load
        guard = "{} is {}" if by_identity else guard_for(now, path)
        condition = guard.format(self.text(value), self.name_of(now))
        shown = path_of(Constant(now)) if patience_for(now, path) else "..."
        meaning = f"`{path}` is {'the same' if shown == '...' else shown[:40]}"
        self.require(condition, meaning, Role.PIN)
        return Constant(now, path)

    @step
    def decide(self, template: str, *values: Value, meaning: str = "") -> Any:
        """The value of an expression that steers the function: a bool or an int."""
        answer = evaluated(template, values)
        meaning = meaning or f"`{template.format(*map(path_of, values))}` is {answer}"
        code = self.code("{}" if template == "bool({})" else template, *values)
        if type(answer) is bool:
            self.require(code if answer else f"not ({code})", meaning)
        else:
            self.require(f"({code}) == {answer}", meaning)
        return answer

    # Steps that end a stretch.

    def commit(self) -> None:
        """From here on nothing is guarded, and what is written may change the world."""
        self._lines = self.script.committed

    def forget(self) -> None:
        """So that `alive` has only what the function can still reach."""
        self._known.clear()

    @step
    def drop(self, names: Sequence[str]) -> None:
        for name in names:
            self.write(Line(Role.DROP, name))

    @step
    def make(self, role: Role, path: str, template: str, *values: Value) -> Variable:
        code = self.code(template, *values)
        result = self.variable(evaluated(template, values), path)
        self.write(Line(role, code, result.name))
        return result

    @step
    def do(
        self, role: Role, target: Value, template: str, *values: Value, spot: Spot | None = None
    ) -> None:
        """A statement."""
        self.write(Line(role, self.code(template, *values), self.text(target), spot))
        execute(template, values)

    def hand_over(
        self, what: str, template: str, *values: Value, on: Queue | None = None,
        held: Container[str] = (),
    ) -> Value:  # fmt: skip
        """End the stretch with a call that may do anything, or with a transfer `on` a queue."""
        self.hand_overs += 1
        self.watch.release_dead()  # those that it has since put into other objects
        if (handled := sys.exception()) and handled is not self._callers_exception:
            self.abandon_for(handled)  # a replay would have none for the call to find
        result = self.old_answer() if self.old_answers else self._seal(what, template, values, on)
        if type(result.now) is Raised and not self.old_answers:
            self.abandon_for(result.now.error)
            raise_again(_taken_from(result))
        due, self.due = self.due, None  # not before the function has the result, such as a lock
        checked = self._checked(result)
        del result
        self._watch_survivors(variables_in(*values), held)
        self.due = due
        return checked

    def look_after(self, variable: Variable) -> None:
        """Watch it, and let it die as soon as the function has no more use for it."""
        self._known = {code: each for code, each in self._known.items() if each is not variable}
        self.watch.add(variable)

    def _watch_survivors(self, given: list[Variable], held: Container[str]) -> None:
        """After a call, the function may have the last reference to anything that it still has."""
        watch = self.watch
        watch.examined.difference_update(each.name for each in given)
        watch.names = set(self.fact(lambda: watch.found_in(self.alive, held)))
        for variable in filter(None, map(self.alive.get, watch.names)):
            watch.add(variable)

    @step
    def _checked(self, result: Variable) -> Constant | Variable:
        if self.profile.originals.have_changed():
            self.abandon("it patches PyOpenCL", is_hopeless=True)
        checked = self.load("{}", result, path=result.path, patience=0)
        self._known.pop(result.name, None)  # so that it is seen to die, if the function drops it
        return checked

    def _seal(
        self, what: str, template: str, values: Sequence[Value], on: Queue | None
    ) -> Variable:
        code, result = self.code(template, *values), self.variable(None, what)
        failure = f"except BaseException as error: {result.name} = Raised(error)"
        del self.script.kinds[result.name]  # which is not known yet
        self.write(
            Line(Role.DEVICE if on else Role.OTHER, f"try: {result.name} = {code}\n{failure}")
        )
        self.script.calls_out = bool(what) and not on
        if on:
            for name in VARIABLE.findall(code):
                self.script.queues.setdefault(name, []).append(on)
        self.note_answer(result)
        self.stretch.call = Remark(what, self.line) if what else None
        self._end((*(name for name in self.alive if name != result.name), result.name))
        try:
            result.now = evaluated(template, values)
        except BaseException as error:
            result.now = Raised(error)
        return result

    @step
    def head(self) -> Stretch:
        """The stretch that has just paused, to go back to, with other buffers as its outputs."""
        assert self.stretch.before is not None
        self.stretch.before.unseen = {}
        return self.stretch.before

    def go_back(self, head: Stretch, names: list[str]) -> NoReturn:
        """Its last output is the pause's result."""
        self.stretch.goes_back_to, self.stretch.answers = head, []
        self._end((*names, "None"))
        raise GoBack(head, [*(self.alive[name].now for name in names), None])

    def finish(self, result: Value) -> None:
        self.stretch.is_last, self.stretch.answers = True, []
        self._end((self.text(result),))

    def _end(self, outputs: tuple[str, ...]) -> None:
        stretch, before = self.stretch, self.stretch.before
        assert before is not None and self._lines is self.script.committed
        if not self.abandoned:
            for name, unseen in unseen_after(self.script, before.unseen).items():
                if name not in outputs:
                    free_list = self.name_of(unseen.allocation.free_list)
                    self.write(Line(Role.OTHER, f"{free_list}.give_back({name})"))
                else:
                    stretch.unseen[name] = unseen
            self.write(Line(Role.OTHER, f"return [{', '.join(outputs)}]"))
            self.script.names["stretch"] = weakref.ref(stretch)
            stretch.run = compiled(before.outputs, self.script)
            stretch.script = self.script if stretch.is_last and not before.before else None
            stretch.outputs, stretch.variables = outputs, self._variables
            self.written.append(stretch)
            self.steps += len(outputs) * _STEPS_TO_PASS_ON
        self._begin(before if self.abandoned else stretch)


def _taken_from(result: Variable) -> BaseException:
    """With no cycle left through the frame that raises it."""
    error, result.now = result.now.error, None
    return error
