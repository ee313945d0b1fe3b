"""The interpreter for the statements of an inlined call."""

import ast
import operator
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from types import FrameType
from typing import NoReturn

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.data import MISSING
from cmdbuf.jit.interpret.expressions import Expressions, rules_in
from cmdbuf.jit.interpret.iteration import Stopped
from cmdbuf.jit.interpret.outlining import (
    LoopNode,
    OutlinedLoop,
    function_for,
    leaves_early,
    outlined_loop,
)
from cmdbuf.jit.interpret.unrolling import Unrolling, is_open_ended, may_outline
from cmdbuf.jit.ir import Opcode
from cmdbuf.jit.models.python.attributes import get_attribute, set_attribute
from cmdbuf.jit.models.python.classes import class_attribute
from cmdbuf.jit.models.python.containers import get_item, length_of, set_item
from cmdbuf.jit.models.python.operators import BINARY, inplace_op, truth_of
from cmdbuf.jit.patches import REAL_BUILTINS
from cmdbuf.jit.profile import holds_number, loop_name
from cmdbuf.jit.runtime.tracebacks import leave_at, put_at, raise_again
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.resume import StopTracing
from cmdbuf.jit.trace.values import NONE, Constant, Value, concrete

# The tracer raises these itself where a guard says that Python would. No signal or driver does.
_FORESEEN = KeyError, IndexError, AttributeError, StopIteration


class _Jump(Enum):
    BREAK = auto()
    CONTINUE = auto()


# How a statement ended: None to go on, or the value that the function returns.
Outcome = Value | _Jump | None


class Frame(Expressions):
    """One inlined call. The method `_do_x` runs a statement of the type `ast.X`."""

    _blamed = 0  # the id of the latest error that has been given its line

    def run(self) -> Value:
        """Run the function's body, and return its result."""
        try:
            outcome = self._block(self.definition.body)
        except BaseException as error:
            self._leave(error)
            raise
        for name in sorted(self.definition.dead):
            self.ctx.effects.drop_new_array(self.cells[name])
        self.clear()
        return NONE if outcome is None or isinstance(outcome, _Jump) else outcome

    def _leave(self, error: BaseException) -> None:
        """Give the traceback this call's last line and its variables, for a post-mortem."""
        last, clean_ups = self.ctx.recorder.line, self.ctx.stack.errors.clean_ups
        if last and self._blamed == id(error):
            frame = leave_at(error, self.definition.code, last.number, {*self.locals, *self.cells})
            clean_ups += [partial(self._show_variables, frame)] if frame else []
        clean_ups.append(self.clear)  # a traceback keeps them until then

    def _show_variables(self, frame: FrameType) -> None:
        if self.ctx.recorder.aborted:  # or else the error was caught, and had no name
            for name, value in self.variables().items():
                with suppress(RecursionError):  # a virtual object contains itself
                    frame.f_locals[name] = concrete(value)

    def _block(self, statements: Sequence[ast.stmt]) -> Outcome:
        for statement in statements:
            try:
                if outcome := self._do(statement):
                    return outcome
            except StopTracing:
                raise
            except BaseException as error:
                self._blame(error, statement.lineno)
                raise
        return None

    def _do(self, statement: ast.stmt) -> Outcome:
        if self.ctx.stack.rules.is_observable:
            self._move_to(statement)
        try:
            return _RULES[type(statement)](self, statement)
        except Stopped as stopped:
            (error,) = stopped.args
        return raise_again(error)

    def _blame(self, error: BaseException, number: int) -> None:
        if type(error) not in _FORESEEN:
            self.ctx.recorder.abort_for(error)
        self.ctx.stack.errors.drop_own_frames(error)
        if self._blamed != id(error):
            self._blamed = id(error)
            put_at(error, self.definition.code, number, self.globals.example)

    def _move_to(self, statement: ast.stmt) -> None:
        if self.ctx.stack.rules.is_observable:
            self._move_to_line(statement.lineno)
            self.ctx.recorder.has_cleanup |= _cleans_up(statement)
            if isinstance(statement, ast.For | ast.While):
                self.ctx.deliver_signals()  # at the head of a loop, as in Python

    def _move_to_line(self, number: int) -> None:
        if (ctx := self.ctx).stack.rules.is_observable:
            ctx.lifetimes.let_go()
            ctx.recorder.line = SourceLine(self.definition.code.co_filename, number)
            ctx.recorder.namespace = self.globals.example

    def _do_pass(self, node: ast.stmt) -> Outcome:
        return None

    _do_global = _do_nonlocal = _do_pass

    def _do_expr(self, node: ast.Expr) -> None:
        self.value(node.value, {})

    def _do_return(self, node: ast.Return) -> Outcome:
        return self.value(node.value, {}) if node.value else NONE

    def _do_break(self, node: ast.Break) -> Outcome:
        return _Jump.BREAK

    def _do_continue(self, node: ast.Continue) -> Outcome:
        return _Jump.CONTINUE

    def _do_assign(self, node: ast.Assign) -> None:
        if isinstance(node.value, ast.GeneratorExp):
            assert isinstance(node.targets[0], ast.Tuple | ast.List)
            self.unpack(node.targets[0].elts, self.items(node.value, {}), {})
            return
        value = self.value(node.value, {})
        for target in node.targets:
            self.assign(target, value, {})

    def _do_annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value, {}), {})

    def _do_augassign(self, node: ast.AugAssign) -> None:
        ctx, target = self.ctx, node.target

        def updated(old: Value) -> Value:
            return inplace_op(ctx, BINARY[type(node.op)], old, self.value(node.value, {}))

        if isinstance(target, ast.Name):
            self.set_name(target.id, updated(self.name(target.id)))
        elif isinstance(target, ast.Attribute):
            owner = self.value(target.value, {})
            set_attribute(ctx, owner, target.attr, updated(get_attribute(ctx, owner, target.attr)))
        else:
            owner, key = self.value(target.value, {}), self.value(target.slice, {})
            set_item(ctx, owner, key, updated(get_item(ctx, owner, key)))

    def _do_delete(self, node: ast.Delete | ast.Tuple | ast.List) -> None:
        for target in node.targets if isinstance(node, ast.Delete) else node.elts:
            match target:
                case ast.Name():
                    self.name(target.id)
                    self._unbind(target.id)
                case ast.Attribute():
                    owner = self.value(target.value, {})
                    self.ctx.graph_break("del", applied(delattr, owner, Constant(target.attr)))
                case ast.Subscript():
                    operands = self.value(target.value, {}), self.value(target.slice, {})
                    self.ctx.residual_call(Constant(operator.delitem), operands, {})
                case ast.Tuple() | ast.List():
                    self._do_delete(target)

    def _unbind(self, name: str) -> None:
        if name in self.cells:
            contents = Constant("cell_contents")
            self.ctx.graph_break("del", applied(delattr, self.cells[name], contents))
        elif name in self.definition.locals:
            self.locals.pop(name, None)
        else:
            self.ctx.graph_break("del", applied(dict.pop, self.globals, Constant(name)))

    def _do_if(self, node: ast.If) -> Outcome:
        return self._block(node.body if self.test(node.test, {}) else node.orelse)

    def _do_while(self, node: ast.While) -> Outcome:
        unrolling = Unrolling(self.ctx, None, may_stop=True)
        if may_outline(self.ctx) and is_open_ended(node.test, self.locals):
            unrolling.expect_long(loop_name(self.definition.code, node.lineno))
        while not (unrolling.has_ended() and (loop := self._outlined(node))):
            if not self.test(node.test, {}):
                return self._block(node.orelse)
            if (outcome := self._block(node.body)) not in (None, _Jump.CONTINUE):
                return None if outcome is _Jump.BREAK else outcome
            self._move_to(node)
            unrolling.iterations += 1
        return self._drive(loop, [NONE], node, unrolling)

    def _do_for(self, node: ast.For) -> Outcome:
        ctx, (items, source) = self.ctx, self.iteration(node.iter, {})
        unrolling = Unrolling(ctx, source, may_stop=leaves_early(node))
        is_real = source and source.can_be_handed_over
        while True:
            has_ended = (is_real or ctx.recorder.aborted) and unrolling.has_ended()
            if has_ended and (loop := self._outlined(node)):
                break
            if not (each := next(items, None)):
                del items, source, unrolling  # and with them the iterator
                return self._block(node.orelse)
            self.assign(node.target, each, {})
            del each
            if (outcome := self._block(node.body)) not in (None, _Jump.CONTINUE):
                return None if outcome is _Jump.BREAK else outcome
            self._move_to(node)
            unrolling.iterations += 1
        done = unrolling.iterations
        rest = [self.rest_of(source, done) if source and is_real else self.real_items(items)]
        del items, source
        return self._drive(loop, rest, node, unrolling)

    def _outlined(self, node: LoopNode) -> OutlinedLoop | None:
        """Return the code for the rest of a loop, or None if that would not do the same yet."""
        loop = outlined_loop(node, self.definition)
        return loop if loop and all(map(self.has_value, sorted(loop.needed))) else None

    def _drive(
        self, outlined: OutlinedLoop, items: list[Value], node: LoopNode, unrolling: Unrolling
    ) -> Outcome:
        """Leave the rest of a loop to its driver, which takes the iterator out of `items`.

        The variables that the loop assigns stay in their cells for the rest of the call.
        """
        ctx, cells = self.ctx, self.cells_for(outlined.step.co_freevars)
        loop = ctx.loop_for(outlined, launches_nothing=unrolling.launches_nothing)
        ctx.recorder.device_calls += not unrolling.launches_nothing
        unrolling.close()
        for name in outlined.assigned & outlined.private:
            self.cells[name] = cells[name]
            self.locals.pop(name, None)
        call = Opcode.CALL(loop, function_for(outlined.step, self.globals, cells), items.pop())
        del cells
        try:
            result = ctx.graph_break(f"the loop at line {node.lineno}", call)
        except BaseException as error:
            codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
            if any(each.co_name == outlined.step.co_name for each in codes):
                self._blamed = id(error)  # its traceback has a frame for this function already
            raise
        finally:
            del call
        for name in outlined.assigned:
            self._expect_other_number(name)
        if result.type is not tuple:
            return self._block(node.orelse)
        return get_item(ctx, result, Constant(0)) if length_of(ctx, result) else None

    def _expect_other_number(self, name: str) -> None:
        """Never take a variable as constant, if a loop has left a number in it."""
        recorder = self.ctx.recorder
        if name in self.cells and recorder.query(holds_number, self.cells[name]):
            recorder.profile.expect_change(name)

    def _do_functiondef(self, node: ast.FunctionDef) -> None:
        decorators = [self.value(each, {}) for each in node.decorator_list]
        function = self.function(node, {})
        for decorator in reversed(decorators):
            function = self.ctx.call(decorator, [function])
        self.set_name(node.name, function)

    def _do_import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = self._imported(alias.name, (), 0)
            for part in alias.name.split(".")[1:] if alias.asname else ():
                module = get_attribute(self.ctx, module, part)
            self.set_name(alias.asname or alias.name.partition(".")[0], module)

    def _do_importfrom(self, node: ast.ImportFrom) -> None:
        module = self._imported(node.module or "", tuple(a.name for a in node.names), node.level)
        for alias in node.names:
            has_it = self.ctx.recorder.query(hasattr, module, Constant(alias.name))
            if not has_it:
                raise ImportError(f"cannot import name {alias.name!r} from {node.module!r}")
            self.set_name(alias.asname or alias.name, get_attribute(self.ctx, module, alias.name))

    def _imported(self, name: str, wanted: tuple[str, ...], level: int) -> Value:
        given = Constant(name), self.globals, NONE, Constant(wanted), Constant(level)
        return self.ctx.recorder.fold(applied(REAL_BUILTINS["__import__"], *given), name)

    def _do_assert(self, node: ast.Assert) -> None:
        if __debug__ and not self.test(node.test, {}):
            self.ctx.recorder.abort("an assertion failed")
            raise AssertionError(*[self.real(self.value(node.msg, {}))] if node.msg else [])

    def _do_raise(self, node: ast.Raise) -> None:
        self._raise(self.value(each, {}) for each in (node.exc, node.cause) if each)

    def _raise(self, operands: Iterable[Value]) -> NoReturn:
        self.ctx.recorder.abort("it raised an exception")
        match list(map(self.real, operands)):
            case [error, cause]:
                raise error from cause
            case [error]:
                raise error
        raise

    def _do_try(self, node: ast.Try) -> Outcome:
        try:
            outcome = self._handled(node)
            self.ctx.stack.errors.clear()
        except StopTracing:
            raise
        except BaseException:
            if outcome := self._block(node.finalbody):
                return outcome
            raise
        return self._block(node.finalbody) or outcome

    def _handled(self, node: ast.Try) -> Outcome:
        try:
            outcome = self._tried(node.body) if node.handlers else self._block(node.body)
        except StopTracing:
            raise
        except BaseException as error:
            self.ctx.stack.errors.drop_own_frames(error)
            for handler in node.handlers:
                self._move_to_line(handler.lineno)
                if not handler.type or self._matches(error, handler.type):
                    return self._handle(handler, error)
            raise
        return outcome or self._block(node.orelse)

    def _tried(self, body: list[ast.stmt]) -> Outcome:
        self.ctx.stack.try_depth += 1
        try:
            return self._block(body)
        finally:
            self.ctx.stack.try_depth -= 1

    def _matches(self, error: BaseException, kinds: ast.expr) -> bool:
        """Let Python match the error, which it does not by `isinstance`."""
        value = self.value(kinds, {})
        caught = value.example if isinstance(value, Constant) else self.real(value)
        try:
            raise_again(error)
        except caught:
            return True
        except BaseException:
            return False
        finally:
            self.ctx.stack.errors.drop_own_frames(error)

    def _handle(self, handler: ast.ExceptHandler, error: BaseException) -> Outcome:
        if not handler.name:
            return self._block(handler.body)
        self.ctx.recorder.abort_for(error)
        self.set_name(handler.name, self.ctx.recorder.variable(error, handler.name))
        try:
            return self._block(handler.body)
        finally:
            self._unbind(handler.name)

    def _do_with(self, node: ast.With, at: int = 0) -> Outcome:
        if at == len(node.items):
            return self._block(node.body)
        ctx, item = self.ctx, node.items[at]
        manager = self.value(item.context_expr, {})
        if any(
            class_attribute(ctx, manager.type, name) is MISSING
            for name in ("__enter__", "__exit__")
        ):
            raise TypeError(
                f"'{manager.type.__name__}' object does not support the context manager protocol"
            )
        leave = get_attribute(ctx, manager, "__exit__")
        entered = ctx.call(get_attribute(ctx, manager, "__enter__"), [])
        try:
            if item.optional_vars:
                self.assign(item.optional_vars, entered, {})
            del entered
            self.exits.append(leave)
            try:
                outcome = self._do_with(node, at + 1)
            finally:
                self.exits.pop()
        except StopTracing:
            raise
        except BaseException as error:
            ctx.recorder.abort("it raised an exception")
            ctx.stack.errors.drop_own_frames(error)
            self._move_to_line(node.lineno)
            details = [ctx.recorder.variable(each, "the exception") for each in sys.exc_info()]
            if not truth_of(ctx, ctx.call(leave, details)):
                raise
        else:
            self._move_to_line(node.lineno)
            ctx.call(leave, [NONE] * 3)
            return outcome
        del details
        ctx.stack.errors.clear()
        return None


def _cleans_up(statement: ast.stmt) -> bool:
    """Return whether a statement may act on an error from a signal's handler or the driver."""
    if not isinstance(statement, ast.Try):
        return isinstance(statement, ast.With)
    kinds = (one for each in statement.handlers for one in getattr(each.type, "elts", [each.type]))
    names = {getattr(each, "id", None) for each in kinds}
    return bool(statement.finalbody or names - {each.__name__ for each in _FORESEEN})


_RULES = rules_in(Frame, "_do_", ast.stmt)
