"""The tracer. It decides whether each call is modelled, inlined, or left as a residual call."""

import dis
import sys
import time
import warnings
from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import pyopencl as cl

from cmdbuf.ir.sourceline import SourceLine, is_library, user_line
from cmdbuf.jit.data import module_of
from cmdbuf.jit.interpret import bytecode
from cmdbuf.jit.interpret.binding import (
    bound_arguments,
    built_ins_of,
    closure_of,
    outer_arguments,
    outer_function,
)
from cmdbuf.jit.interpret.outlining import OutlinedLoop
from cmdbuf.jit.interpret.source import Definition, Untraceable, definition_of
from cmdbuf.jit.interpret.statements import Frame
from cmdbuf.jit.interpret.unrolling import COST_OF_A_CALL
from cmdbuf.jit.ir import Expr
from cmdbuf.jit.models.dispatch import call_model
from cmdbuf.jit.models.pyopencl import library
from cmdbuf.jit.models.pyopencl.summaries import new_array
from cmdbuf.jit.models.python import builtins
from cmdbuf.jit.models.python.attributes import get_attribute
from cmdbuf.jit.models.python.classes import is_ordinary, special_method
from cmdbuf.jit.models.python.containers import iterate, keywords_of
from cmdbuf.jit.profile import Wrapper
from cmdbuf.jit.runtime.callers import READS_LOCALS, Caller, Variables, warn_further_out
from cmdbuf.jit.runtime.fragment import Reason
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.trace import packages
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.effects import SideEffects
from cmdbuf.jit.trace.evaluation import call_of
from cmdbuf.jit.trace.events import EventLists
from cmdbuf.jit.trace.lifetimes import Lifetimes
from cmdbuf.jit.trace.objects import Materializer
from cmdbuf.jit.trace.resume import StopTracing, logged, skipped_on_resume
from cmdbuf.jit.trace.stack import PROGRAM, PYOPENCL, CallStack
from cmdbuf.jit.trace.values import (
    Constant,
    Keywords,
    Method,
    Value,
    Variable,
    Virtual,
    concrete,
    current,
    is_plain,
    path_of,
    variables_in,
)

_MAX_DEPTH, _MAX_RECURSION = 24, 6  # a call that is inlined takes about twenty of Python's frames
_FRAMES_TO_SPARE = 150
_BREAKS_WORTH_A_CALL = 3  # in a helper that launches nothing
# These need no frame to be called from, since they neither warn nor take long.
_CLOCKS = {id(each) for each in (time.time, time.perf_counter, time.monotonic, time.process_time)}
_JUMPS_BACK = {number for name, number in dis.opmap.items() if "JUMP_BACKWARD" in name}
_OWN_STEPS = ("cmdbuf.jit.scan.steps", "cmdbuf.jit.scan.stacks")


class LocalsFound(StopTracing):
    """The tracer has been led to a residual call. The argument has the caller's variables."""


def has_stack_to_trace() -> bool:
    """Return whether one more function can be inlined without reaching the recursion limit."""
    try:
        sys._getframe(max(sys.getrecursionlimit() - _FRAMES_TO_SPARE, 0))
    except ValueError:
        return True
    return False


def _name_of(code: CodeType) -> str:
    return f"{code.co_qualname}() of line {code.co_firstlineno}"


class Tracer:
    """Holds the parts of one trace, and is the context of its frames and models."""

    # The proof of a captured step has parts of its own.
    objects_type, effects_type, lifetimes_type = Materializer, SideEffects, Lifetimes

    def __init__(
        self, device: DeviceWork, package: str, signals: DeferredSignals,
        find_locals: Callable[[], Variables] = dict,
        find_loop: Callable[[OutlinedLoop, bool], Callable[..., Any]] | None = None,
    ) -> None:  # fmt: skip
        """Functions of `package` are inlined even if it is installed.

        A replay calls `find_locals` if a residual call reads its caller's variables.
        `find_loop` gives the driver of a loop, and is told whether that launches nothing.
        """
        self._find_loop = find_loop
        self.recorder, self.device, self.stack = device.recorder, device, CallStack()
        self.objects = self.objects_type(self.recorder)
        self.effects = self.effects_type(self.recorder, device, self.objects, self.stack)
        self.lifetimes = self.lifetimes_type(self.recorder, self.effects, self.stack)
        self.events = EventLists(device, self.effects, self.objects, self.stack)
        self.frames: list[Frame] = []
        self._call_lines: list[SourceLine | None] = []  # from which each of those was called
        self.refusal: Reason | None = None  # why the latest function was not inlined
        self.stops_for_locals = False  # at the last call in the resume log
        self._package, self._signals, self._find_locals = package, signals, find_locals

    def run(self, function: Callable[..., Any]) -> Value:
        """Trace a whole call, and return its result."""
        callee = outer_function(self, function) if self.device.is_replayed else Constant(function)
        result = self.call(callee, *outer_arguments(self, function))
        self.effects.commit()
        self.recorder.finish(result := self.objects.materialize(result))
        return result

    @skipped_on_resume
    def finish_stores(self) -> None:
        """Do the deferred stores of a call that has raised, which still count."""
        self.effects.end_fragment()

    @skipped_on_resume
    def deliver_signals(self) -> None:
        self._signals.deliver()

    def graph_break(self, what: str, expr: Expr) -> Value:
        return self.effects.graph_break(what, expr)

    @logged
    def loop_for(self, outlined: OutlinedLoop, *, launches_nothing: bool) -> Constant:
        assert self._find_loop is not None
        self.recorder.profile.loop_callers.update(self.stack.codes)
        return Constant(self._find_loop(outlined, launches_nothing), "the loop")

    def call(
        self, function: Value, args: Sequence[Value], keywords: Keywords | None = None
    ) -> Value:
        return self.call_giving_up(function, [*args], dict(keywords or {}))

    def call_giving_up(self, function: Value, args: list[Value], keywords: Keywords) -> Value:
        function, args[:] = current(function), map(current, args)
        if isinstance(function, Method):
            return self.call(function.function, [function.owner, *args], keywords)
        is_followed = (
            not self.recorder.aborted
            or self._may_loop(function)
            or self._may_finalize(function, args, keywords)
        )
        result = self._traced(function, args, keywords) if is_followed else None
        return result or self.residual_call(function, args, keywords)

    def _may_loop(self, function: Value) -> bool:
        """Return whether a callee of an aborted trace may have a loop, which can still gain."""
        is_real = isinstance(function, Constant | Variable) and self.device.is_replayed
        callee = concrete(function) if is_real else None
        callee = callee.__func__ if type(callee) is MethodType else callee
        if type(callee) is not FunctionType or not self.stack.rules.is_observable:
            return False
        code = callee.__code__
        has_loop = not is_library(code.co_filename) and not _JUMPS_BACK.isdisjoint(
            code.co_code[::2]
        )
        return has_loop or code in self.recorder.profile.loop_callers

    def _may_finalize(self, function: Value, args: list[Value], keywords: Keywords) -> bool:
        """Return whether a callee may drop an object with a finalizer, which a call would delay."""
        watched = self.recorder.watch.watched
        given = variables_in(function, *args, *keywords.values()) if watched else ()
        is_python = function.type in (FunctionType, MethodType)
        return is_python and any(each.var in watched for each in given)

    def _traced(self, function: Value, args: list[Value], keywords: Keywords) -> Value | None:
        """Return the result of a call that can be modelled or inlined, and else None."""
        kind, attribute = function.type, partial(get_attribute, self, function)
        if result := call_model(self, function, args, keywords):
            return result
        if issubclass(kind, Wrapper):
            return self.call(attribute("__wrapped__"), args, keywords)
        if kind is FunctionType:
            return self._inline(function, args, keywords)
        if kind is MethodType:
            return self.call(attribute("__func__"), [attribute("__self__"), *args], keywords)
        if kind is partial:
            inner, first, preset = map(attribute, ("func", "args", "keywords"))
            given = list(iterate(self, first))
            if not any(module_of(each.type) == "functools" for each in given):  # a Placeholder
                return self.call(inner, [*given, *args], keywords_of(self, preset) | keywords)
        if isinstance(function, Constant) and kind in (type, ABCMeta):
            construct = partial(self._construct, function.example, args, keywords)
            is_replayed = self.device.is_replayed
            return (
                new_array(self, function.example, args, keywords, construct)
                if is_replayed
                else construct()
            )
        if not issubclass(kind, type) and (method := special_method(self, function, "__call__")):
            return self.call(method, [function, *args], keywords)
        return None

    def _construct(self, kind: type, args: list[Value], keywords: Keywords) -> Value | None:
        """Return a virtual instance of an ordinary class, or None for any other class."""
        for model in builtins.named_tuple, builtins.data_class:
            if result := model(self, kind, args, keywords):
                return result
        if not self.recorder.query(lambda: is_ordinary(kind)):
            return None
        if initialize := special_method(self, instance := Virtual(kind, {}), "__init__"):
            self.call(initialize, [instance, *args], keywords)
        return initialize and instance

    # Residual calls.

    def residual_call(self, function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
        recorder, objects = self.recorder, self.objects
        what, line = f"{path_of(function)}()", recorder.line
        if not self.frames or (self.refusal and not self._is_inside):
            no_function = Reason("it is not a Python function that fits its arguments", user_line())
            text, recorder.line = self.refusal or no_function
            recorder.abort(text, is_permanent=bool(self.refusal))
        if self.refusal:
            what, self.refusal = f"{what}, since {self.refusal}", None
        level = self._stack_level(function, keywords)
        self.effects.commit()
        on = library.queue_in(args) if library.blocks(function, keywords) else None
        give = objects.show if library.is_own(function) else objects.materialize
        give = objects.lend if library.only_borrows(function) else give
        args, keywords = [*map(give, args)], {key: give(each) for key, each in keywords.items()}
        function, caller = objects.show(function), None
        is_clock = isinstance(function, Constant) and id(function.example) in _CLOCKS
        if line and self.frames and self.stack.rules.is_observable and not is_clock:
            caller = self._caller_at(line)
            if level > 1:
                caller, level = self._further_out(caller, level)
                function, keywords["stacklevel"] = Constant(warn_further_out), Constant(level)
            function, args = Constant(caller), [function, *args]
        try:
            result = recorder.graph_break(what, call_of(function, args, keywords))
        finally:
            if caller:
                caller.find_locals = self._find_locals
        if on and on.in_order and isinstance(result, Variable):
            self.events.queues[result.var] = on
        return result

    def _caller_at(self, line: SourceLine) -> Caller:
        """Return the frame from which a residual call is about to be made."""
        frame = self.frames[-1]
        if self.stops_for_locals and self.recorder.is_at_last_logged_call:
            raise LocalsFound({name: concrete(each) for name, each in frame.variables().items()})

        def real_locals() -> Variables:
            self.recorder.abort(READS_LOCALS, is_permanent=True)
            return {name: frame.real(each) for name, each in frame.variables().items()}

        return Caller(line, frame.definition.code.co_name, frame.globals.example, real_locals)

    def _stack_level(self, function: Value, keywords: Keywords) -> int:
        """Return the `stacklevel` of a call of `warnings.warn`, or 1 for any other call."""
        is_warning = isinstance(function, Constant) and function.example is warnings.warn
        given = keywords.get("stacklevel") if is_warning else None
        return self.recorder.specialize(given).example if given and given.type is int else 1

    def _further_out(self, caller: Caller, level: int) -> tuple[Caller, int]:
        """Return the frame of the inlined call at a warning's level, and the level from there."""
        for frame, line in zip(self.frames[-2::-1], self._call_lines[::-1], strict=False):
            if level > 1 and line and frame.globals.example.get("__name__") not in _OWN_STEPS:
                name, namespace = frame.definition.code.co_name, frame.globals.example
                level, caller = level - 1, Caller(line, name, namespace, dict)
        return caller, level

    # Inlining.

    def _inline(self, function: Value, args: list[Value], keywords: Keywords) -> Value | None:
        """Run a Python function in a frame of its own. Returns None if it is not to be inlined."""
        recorder = self.recorder
        if len(self.frames) >= _MAX_DEPTH or not recorder.query(has_stack_to_trace):
            return None
        if isinstance(function, Constant):
            namespace = Constant(function.example.__globals__)
            rules = PYOPENCL if library.is_inlined(function.example) else PROGRAM
        else:
            namespace = recorder.specialize(get_attribute(self, function, "__globals__"))
            rules = self.stack.rules if isinstance(function, Virtual) else PROGRAM
        package = None if rules is PYOPENCL else self._installed_package(namespace.example)
        if package and not self._is_worth_inlining(package, args):
            return None
        outer = recorder.line, recorder.namespace
        try:
            with self.stack.under(rules):
                frame = self._frame_for(function, namespace, args, keywords)
                return self._run_frame(frame, package) if frame else None
        finally:
            recorder.line, recorder.namespace = outer

    def _frame_for(
        self, function: Value, namespace: Constant, args: list[Value], keywords: Keywords
    ) -> Frame | None:
        """Return a frame that has taken over the arguments, or None if there can be none."""
        code = self.recorder.specialize(get_attribute(self, function, "__code__")).example
        if sum(each is code for each in self.stack.codes) >= _MAX_RECURSION:
            return None
        is_helper = self.stack.rules.is_observable and self._is_inside
        if is_helper and self.recorder.query(
            lambda: _name_of(code) in self.recorder.profile.unprofitable
        ):
            return None
        definition = self._definition(code, namespace.example)
        if isinstance(definition, Reason):
            self.refusal = definition
            return None
        if (bound := bound_arguments(self, function, definition, args, keywords)) is None:
            return None
        closure, built_ins = closure_of(self, function, definition), built_ins_of(self, function)
        library.before_inlining(self, function, bound)
        args.clear()
        keywords.clear()
        kind = Frame if definition.body else bytecode.BytecodeFrame
        return kind(self, definition, namespace, bound, closure, built_ins)

    def _run_frame(self, frame: Frame, package: str | None) -> Value:
        recorder = self.recorder
        self.frames.append(frame)
        self._call_lines.append(recorder.line)
        self.stack.codes.append(frame.definition.code)
        try:
            if package is None:
                return self._run_helper(frame)
            with recorder.inlining.of(package, lambda: recorder.graph_breaks):
                return frame.run()
        finally:
            self.frames.pop()
            self._call_lines.pop()
            self.stack.codes.pop()

    def _run_helper(self, frame: Frame) -> Value:
        """Run a frame, and note if it launches nothing and would be quicker to call."""
        recorder = self.recorder
        before = recorder.device_calls, recorder.graph_breaks, recorder.loads_and_guards
        result = frame.run()
        is_helper = self.stack.rules.is_observable and self._depth_in_program > 1
        if is_helper and recorder.has_budget and recorder.device_calls == before[0]:
            graph_breaks, work = (
                recorder.graph_breaks - before[1],
                recorder.loads_and_guards - before[2],
            )
            is_slow = graph_breaks >= _BREAKS_WORTH_A_CALL or work > 2 * COST_OF_A_CALL
            if is_slow and is_plain(result):  # any other result might be needed as a constant
                recorder.inlining.losses[_name_of(frame.definition.code)] += 1
        return result

    @property
    def _depth_in_program(self) -> int:
        return sum(each.globals.example.get("__name__") not in _OWN_STEPS for each in self.frames)

    @property
    def _is_inside(self) -> bool:
        """Return whether the program's own function has been entered."""
        return self._depth_in_program > 0

    def _installed_package(self, namespace: dict[str, Any]) -> str | None:
        """Return the package of a function, or None for the program's, which is always inlined."""
        file, name = namespace.get("__file__"), str(namespace.get("__name__"))
        package = name.partition(".")[0]
        if name in _OWN_STEPS or not (self._is_inside or package in packages.NEVER):
            return None
        is_standard = package in sys.stdlib_module_names and package != self._package
        is_installed = is_standard or package in packages.NEVER or (file and is_library(file))
        return package if is_installed else None

    def _is_worth_inlining(self, package: str, args: list[Value]) -> bool:
        if package in packages.NEVER or package in sys.stdlib_module_names:
            return False
        recorder, has_queue = self.recorder, any(each.type is cl.CommandQueue for each in args)
        is_called_for = package == self._package or recorder.inlining.is_within

        def is_worth_it() -> bool:
            if package in recorder.profile.unprofitable:
                return False
            return is_called_for or packages.uses_pyopencl(package, has_queue)

        return bool(recorder.query(is_worth_it))

    @logged
    def _definition(self, code: Any, namespace: dict[str, Any]) -> Definition | Reason:
        """Return what a frame needs to know of some code, or why it cannot be inlined."""
        if type(namespace) is not dict:
            line = SourceLine(code.co_filename, code.co_firstlineno)
            return Reason(f"its globals are a {type(namespace).__name__}, and no plain dict", line)
        try:
            return definition_of(code, namespace)
        except Untraceable as error:
            return bytecode.definition_of(code, code.co_filename) or Reason(*error.args)
