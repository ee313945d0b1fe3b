"""The tracer: it decides, for each call, whether to follow it, compute it, or hand it over."""

import sys
from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.ir.sourceline import SourceLine, is_library, user_line
from cmdbuf.jit.interpret import bytecode
from cmdbuf.jit.interpret.source import Definition, Untraceable, definition_of
from cmdbuf.jit.interpret.statements import Frame
from cmdbuf.jit.models.pyopencl import library
from cmdbuf.jit.models.python import builtins, iterables, pure
from cmdbuf.jit.models.python.attributes import is_ordinary
from cmdbuf.jit.models.python.operators import Operators
from cmdbuf.jit.profile import Lasting
from cmdbuf.jit.runtime.callers import READS_LOCALS, Caller, Variables
from cmdbuf.jit.runtime.fragment import Remark
from cmdbuf.jit.runtime.signals import Postponed
from cmdbuf.jit.trace import packages
from cmdbuf.jit.trace.effects import Place
from cmdbuf.jit.trace.evaluation import call_template, can_fold, path_of
from cmdbuf.jit.trace.recorder import GoBack, Tape, step
from cmdbuf.jit.trace.values import (
    DICTS,
    MISSING,
    NUMBERS,
    Built,
    Constant,
    Keywords,
    Method,
    Value,
    Variable,
    concrete,
    current,
    is_fixed,
    module_of,
    tuple_of,
)

_MAX_DEPTH, _MAX_RECURSION = 24, 6  # a call that is followed takes about twenty of Python's frames
_FRAMES_TO_SPARE = 150
_OWN_STEPS = ("cmdbuf.jit.loops.steps", "cmdbuf.jit.loops.stacks")


def has_stack_to_trace() -> bool:
    """Return whether one more function can be followed without reaching the recursion limit."""
    try:
        sys._getframe(max(sys.getrecursionlimit() - _FRAMES_TO_SPARE, 0))
    except ValueError:
        return True
    return False


class Tracer(Operators):
    def __init__(
        self, tape: Tape, optimize: bool | None, package: str, interrupts: Postponed,
        find_locals: Callable[[], Variables] = dict,
    ) -> None:  # fmt: skip
        """Functions of `package` are followed even if it is installed.

        A replay calls `find_locals` if a call that it hands over reads its caller's variables.
        """
        super().__init__(tape, optimize)
        self.frames: list[Frame] = []
        self.refusal: Remark | None = None  # why the latest function was not followed
        self.interrupts = interrupts
        self.stops_for_locals = False  # at the last call among the old answers
        self._package, self._find_locals = package, find_locals

    def run(self, function: Callable[..., Any]) -> Value:
        """Trace a whole call, and return its result."""
        result = self.call(Constant(function), *self._arguments(function))
        self.commit()
        self.tape.finish(result := self.escape(result))
        return result

    def stop(self, error: BaseException) -> None:
        """The call has raised. The stores before that still count."""
        self.tape.abandon_for(error)
        if not self.tape.old_answers:
            self.pause()

    def _arguments(self, function: Any) -> tuple[list[Value], Keywords]:
        tape = self.tape
        given, by_keyword = tape.argument("args", tuple), tape.argument("keywords", dict)
        code = getattr(function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        names = names[1:] if isinstance(function, MethodType) else names

        def loaded(holder: Value, key: int | str, name: str) -> Value:
            if tape.fact(lambda all: isinstance(all[key], float | np.floating), holder):
                tape.profile.expect_change(name)  # it is usually the time
            return self.read(Place(holder, Constant(key)), name)

        numbers = range(self.length(given))
        args = [loaded(given, n, names[n] if n < len(names) else f"args[{n}]") for n in numbers]
        keys = (
            [tape.pin(key).now for key in self.items(by_keyword)] if self.truth(by_keyword) else []
        )
        return args, {key: loaded(by_keyword, key, key) for key in keys}

    def call(
        self, function: Value, args: Sequence[Value], keywords: Keywords | None = None
    ) -> Value:
        return self.call_giving_up(function, [*args], dict(keywords or {}))

    def call_giving_up(self, function: Value, args: list[Value], keywords: Keywords) -> Value:
        """A function that is followed takes the arguments out of their list and their dict.

        A model, or `_follow`, returns None for a call that it leaves to the next.
        """
        function, args[:] = current(function), map(current, args)
        if isinstance(function, Method):
            return self.call(function.function, [function.owner, *args], keywords)
        result = None if self.tape.abandoned else self._traced(function, args, keywords)
        return result or self.call_out(function, args, keywords)

    def _traced(self, function: Value, args: list[Value], keywords: Keywords) -> Value | None:
        kind = function.kind
        if result := library.allocate(self, function, args, keywords):
            return result
        if isinstance(function, Constant):
            if result := library.call(self, function, args, keywords):
                return result
            for models in builtins, iterables:
                if result := models.call(self, function.now, args, keywords):
                    return result
            if result := self.compute(function, args, keywords):
                return result
        if issubclass(kind, Lasting):
            return self.call(self.attribute(function, "__wrapped__"), args, keywords)
        if kind is FunctionType:
            return self._follow(function, args, keywords)
        if kind is MethodType:
            unbound, owner = (self.attribute(function, name) for name in ("__func__", "__self__"))
            return self.call(unbound, [owner, *args], keywords)
        if kind is partial:
            inner, first, preset = (
                self.attribute(function, n) for n in ("func", "args", "keywords")
            )
            given = list(self.items(first))
            if not any(module_of(each.kind) == "functools" for each in given):  # a Placeholder
                return self.call(inner, [*given, *args], self.keywords(preset) | keywords)
        if isinstance(function, Constant) and kind in (type, ABCMeta):
            return self._construct(function.now, args, keywords)
        if not issubclass(kind, type) and (method := self.special_method(function, "__call__")):
            return self.call(method, [function, *args], keywords)
        return None

    def keywords(self, mapping: Value) -> Keywords:
        if mapping.kind not in DICTS:
            mapping = self.hand_over(f"**{path_of(mapping)}", "dict(**{})", mapping)
        return {self.tape.pin(key).now: self.item(mapping, key) for key in self.items(mapping)}

    def compute(self, function: Constant, args: list[Value], keywords: Keywords) -> Value | None:
        if not pure.is_candidate(function.now):
            return None
        args = list(map(self.unpacked, args))
        keywords = {key: self.unpacked(each) for key, each in keywords.items()}
        if not pure.is_pure(function.now, args, keywords):
            return None
        template, *values = call_template(function, args, keywords)
        is_constant = (
            self.in_library and function.now is not np.empty and all(map(is_fixed, values))
        )
        if is_constant and self.tape.fact(lambda: can_fold(template, values)):
            return self.tape.fold(template, *values)  # PyOpenCL writes to no other array it makes
        path = f"{path_of(function)}({', '.join(map(path_of, args))})"
        if self.in_library and function.now is np.empty and self.tape.line:
            path = f"<read at line {self.tape.line.number}>"
        if function.now in NUMBERS and not keywords and [e.kind for e in args] == [function.now]:
            return args[0]
        is_typed = pure.is_typed(function.now, args, keywords)
        return self.tape.compute(template, *values, path=path, is_typed=is_typed)

    def call_out(self, function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
        what, line = f"{path_of(function)}()", self.tape.line
        if not self.frames or (self.refusal and not self._is_inside):
            reason = self.refusal or Remark(
                "it is not a Python function that fits its arguments", user_line()
            )
            self.tape.line = reason.line
            self.tape.abandon(reason.text, is_hopeless=bool(self.refusal))
        if self.refusal:
            what, self.refusal = f"{what}, since {self.refusal}", None
        self.commit()
        is_over = library.blocks(function, keywords)
        on = library.queue_in(args) if is_over else None
        give = self.show if library.is_own(function) else self.escape
        give = self.lend if library.only_borrows(function) else give
        args, keywords = [*map(give, args)], {key: give(each) for key, each in keywords.items()}
        function, caller = self.show(function), None
        if line and self.frames and not self.in_library:
            caller = self._caller_at(line)
            function, args = Constant(caller), [function, *args]
        try:
            result = self.tape.hand_over(what, *call_template(function, args, keywords), on=on)
        finally:
            if caller:
                caller.find_locals = self._find_locals
        if on and on.in_order and isinstance(result, Variable):
            self.event_queues[result.name] = on
        return result

    def _caller_at(self, line: SourceLine) -> Caller:
        """Return the frame for a call that is about to be handed over."""
        frame = self.frames[-1]
        if self.stops_for_locals and len(self.tape.old_answers) == 1:
            raise GoBack({name: concrete(each) for name, each in frame.variables().items()})

        def real_locals() -> Variables:
            self.tape.abandon(READS_LOCALS, is_hopeless=True)
            return {name: frame.real(each) for name, each in frame.variables().items()}

        return Caller(line, frame.definition.code.co_name, frame.globals.now, real_locals)

    def _construct(self, kind: type, args: list[Value], keywords: Keywords) -> Value | None:
        """An instance of an ordinary class is only built."""
        for model in builtins.named_tuple, builtins.data_class:
            if result := model(self, kind, args, keywords):
                return result
        is_built = self.tape.fact(lambda: is_ordinary(kind))
        if not is_built or not (initialize := self.special_method(Built(kind, {}), "__init__")):
            return None
        self.call(initialize, [instance := Built(kind, {}), *args], keywords)
        return instance

    def _follow(self, function: Value, args: list[Value], keywords: Keywords) -> Value | None:
        tape = self.tape
        if len(self.frames) >= _MAX_DEPTH or not tape.fact(has_stack_to_trace):
            return None
        is_library = isinstance(function, Constant) and library.is_followed(function.now)
        if isinstance(function, Constant):
            namespace = Constant(function.now.__globals__)
        else:
            namespace = tape.pin(self.attribute(function, "__globals__"))
            is_library = self.in_library and isinstance(function, Built)
        package = None if is_library else self._installed_package(namespace.now)
        if package and not self._is_worth_entering(package, args):
            return None
        outer = self.in_library, tape.line, tape.namespace
        try:
            self.in_library = is_library
            code = tape.pin(self.attribute(function, "__code__"))
            if sum(each.definition.code is code.now for each in self.frames) >= _MAX_RECURSION:
                return None
            definition = self._definition(code.now, namespace.now)
            if isinstance(definition, Remark):
                self.refusal = definition
                return None
            if (bound := self._bound(function, definition, args, keywords)) is None:
                return None
            closure = self._closure(function, definition)
            built_ins = self._built_ins_of(function)
            library.before_entering(self, function, bound)
            args.clear()
            keywords.clear()
            kind = Frame if definition.body else bytecode.BytecodeFrame
            self.frames.append(
                frame := kind(self, definition, namespace, bound, closure, built_ins)
            )
            try:
                if package is None:
                    return frame.run()
                with tape.visits.to(package, lambda: tape.hand_overs):
                    return frame.run()
            finally:
                self.frames.pop()
        finally:
            self.in_library, tape.line, tape.namespace = outer

    @property
    def _is_inside(self) -> bool:
        """Whether the program's own function has been entered."""
        return any(each.globals.now.get("__name__") not in _OWN_STEPS for each in self.frames)

    def _installed_package(self, namespace: dict[str, Any]) -> str | None:
        """None for the program's own code, which is always followed."""
        file, name = namespace.get("__file__"), str(namespace.get("__name__"))
        package = name.partition(".")[0]
        if name in _OWN_STEPS or not (self._is_inside or package in packages.NEVER):
            return None
        is_standard = package in sys.stdlib_module_names and package != self._package
        return (
            package
            if is_standard or package in packages.NEVER or (file and is_library(file))
            else None
        )

    def _is_worth_entering(self, package: str, args: list[Value]) -> bool:
        if package in packages.NEVER or package in sys.stdlib_module_names:
            return False
        tape, has_queue = self.tape, any(each.kind is cl.CommandQueue for each in args)
        is_called_for = package == self._package or tape.visits.is_within
        return bool(
            tape.fact(
                lambda: (
                    package not in tape.profile.left_packages
                    and (is_called_for or packages.uses_pyopencl(package, has_queue))
                )
            )
        )

    @step
    def _definition(self, code: Any, namespace: dict[str, Any]) -> Definition | Remark:
        if type(namespace) is not dict:
            line = SourceLine(code.co_filename, code.co_firstlineno)
            return Remark(f"its globals are a {type(namespace).__name__}, and no plain dict", line)
        try:
            return definition_of(code, namespace)
        except Untraceable as error:
            return bytecode.definition_of(code, code.co_filename) or Remark(*error.args)

    def _bound(
        self, function: Value, definition: Definition, args: list[Value], keywords: Keywords
    ) -> Keywords | None:
        """None if the arguments do not fit, so that Python says why."""
        try:
            bound = definition.bind(*args, **keywords)
        except TypeError:
            return None
        positional = definition.code.co_varnames[: definition.code.co_argcount]
        for name, given in bound.items():
            if type(given) is tuple:
                bound[name] = tuple_of(list(given))
            elif type(given) is dict:
                bound[name] = Built(dict, given)
            elif given is MISSING and name in positional:
                defaults = self.attribute(function, "__defaults__")
                from_end = len(positional) - positional.index(name)
                if defaults.kind is not tuple or (count := self.length(defaults)) < from_end:
                    return None
                bound[name] = self.item(defaults, Constant(count - from_end))
            elif given is MISSING:
                defaults = self.attribute(function, "__kwdefaults__")
                if defaults.kind is not dict or not self.has_key(defaults, Constant(name)):
                    return None
                bound[name] = self.item(defaults, Constant(name))
        return bound

    def _built_ins_of(self, function: Value) -> Constant:
        """Return those that its globals had when it was made. `exec` may be given others."""
        if isinstance(function := current(function), Built):
            return function.parts["__builtins__"]
        return self.tape.fold("{}.__builtins__", function)

    def _closure(self, function: Value, definition: Definition) -> Keywords:
        if not (names := definition.code.co_freevars):
            return {}
        if isinstance(function, Constant):
            cells = function.now.__closure__
            return {name: Constant(cell, name) for name, cell in zip(names, cells, strict=True)}
        return dict(zip(names, self.items(self.attribute(function, "__closure__")), strict=True))
