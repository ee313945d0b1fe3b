"""The interpreter for a function whose source is not to be had, which runs its instructions.

Such code is mostly generated, as loopy's is, or typed at a prompt. Only the plain part of the
language is known here: no handlers, inner functions or comprehensions.
"""

import ast
import dis
import opcode
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from cmdbuf.jit.interpret.source import READ_THE_FRAME, Definition, binder
from cmdbuf.jit.interpret.statements import Frame
from cmdbuf.jit.models.python import builtins
from cmdbuf.jit.models.python.attributes import get_attribute, set_attribute
from cmdbuf.jit.models.python.containers import contents_of, get_item, iterate, set_item
from cmdbuf.jit.models.python.operators import (
    BINARY,
    UNARY,
    binary_op,
    contains,
    inplace_op,
    is_same,
    truth_of,
    unary_op,
)
from cmdbuf.jit.trace.resume import StopTracing
from cmdbuf.jit.trace.values import NONE, Constant, Value, Virtual, sequence_of, tuple_of

_NEWEST = 3, 15  # a later Python may give an instruction another meaning
_NULL: Any = None  # beside a function that has no `self`, and beside a loop's items
_BINARY = {each.symbol: each for each in BINARY.values()}
_UNARY = {"UNARY_NEGATIVE": UNARY[ast.USub], "UNARY_INVERT": UNARY[ast.Invert]}
_CONVERSIONS = None, str, repr, ascii

# Takes the frame and the instruction, and returns True to jump.
Rule = Callable[["BytecodeFrame", dis.Instruction], bool | None]
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@lru_cache(maxsize=1024)
def definition_of(code: CodeType, _file: str) -> Definition | None:
    """Return the definition of some code, or None unless all its instructions are known.

    The file is in the cache's key, since code compares equal to the same in another file.
    """
    reads_frame = {*READ_THE_FRAME, "vars", "dir", "super"} & {*code.co_names}
    if sys.version_info[:2] > _NEWEST or code.co_exceptiontable or reads_frame:
        return None
    if not all(each.opname in _RULES for each in dis.get_instructions(code)):
        return None
    return Definition(code, [], frozenset(code.co_varnames), frozenset(), {}, binder(code)[0])


class BytecodeFrame(Frame):
    """One inlined call, with a stack of values and a rule for each instruction."""

    def run(self) -> Value:
        instructions = list(dis.get_instructions(self.definition.code))
        places = {each.offset: at for at, each in enumerate(instructions)}
        self._stack: list[Any] = []
        self._names: tuple[str, ...] = ()  # of the next call's last arguments
        at, line = 0, 0
        try:
            while True:
                it = instructions[at]
                if it.positions and it.positions.lineno not in (None, line):
                    self._move_to_line(line := it.positions.lineno or line)
                jumps = _RULES[it.opname](self, it)
                if it.opname.startswith("RETURN_"):
                    self.clear()
                    return self._stack.pop()
                self.ctx.lifetimes.let_go()
                at = places[it.argval] if jumps else at + 1
        except StopTracing:
            raise
        except BaseException as error:
            self._blame(error, line)
            self._leave(error)
            raise
        finally:
            self._stack.clear()

    def _take(self, count: int | None) -> list[Any]:
        """Pop some values, and return them in the order in which they were pushed."""
        start = len(self._stack) - (count or 0)
        taken, self._stack[start:] = self._stack[start:], []
        return taken

    def _give(self, it: dis.Instruction, value: Any, taken: int, *, jump: bool = False) -> None:
        """Push a value, with as many nulls below it as this version of Python has."""
        count = taken + dis.stack_effect(it.opcode, it.arg, jump=jump)
        self._stack += [*[_NULL] * (count - 1), value][:count]

    # The stack, and names.

    @_rule("RESUME NOP NOT_TAKEN EXTENDED_ARG PRECALL COPY_FREE_VARS RETURN_VALUE")
    def _nothing(self, it: dis.Instruction) -> None:
        pass

    @_rule("POP_TOP END_FOR POP_ITER")
    def _drop(self, it: dis.Instruction) -> None:
        self._take(-dis.stack_effect(it.opcode, it.arg))

    @_rule("PUSH_NULL")
    def _null(self, it: dis.Instruction) -> None:
        self._stack.append(_NULL)

    @_rule("COPY")
    def _copy(self, it: dis.Instruction) -> None:
        self._stack.append(self._stack[-it.argval])

    @_rule("SWAP")
    def _swap(self, it: dis.Instruction) -> None:
        stack = self._stack
        stack[-1], stack[-it.argval] = stack[-it.argval], stack[-1]

    @_rule("LOAD_CONST LOAD_SMALL_INT RETURN_CONST")
    def _load_constant(self, it: dis.Instruction) -> None:
        self._stack.append(Constant(it.argval))

    @_rule("LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT")
    def _load_common(self, it: dis.Instruction) -> None:
        common = getattr(opcode, "_common_constants", [AssertionError])
        self._stack.append(Constant(common[it.arg or 0]))

    @_rule("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_DEREF LOAD_GLOBAL")
    def _load(self, it: dis.Instruction) -> None:
        self._give(it, self.name(it.argval), 0)

    @_rule("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")
    def _load_two(self, it: dis.Instruction) -> None:
        self._stack += map(self.name, it.argval)

    @_rule("STORE_FAST STORE_DEREF STORE_GLOBAL")
    def _store(self, it: dis.Instruction) -> None:
        self.set_name(it.argval, self._stack.pop())

    @_rule("STORE_FAST_STORE_FAST STORE_FAST_LOAD_FAST")
    def _store_and_more(self, it: dis.Instruction) -> None:
        self.set_name(it.argval[0], self._stack.pop())
        if it.opname.endswith("LOAD_FAST"):
            self._stack.append(self.name(it.argval[1]))
        else:
            self.set_name(it.argval[1], self._stack.pop())

    @_rule("DELETE_FAST")
    def _delete(self, it: dis.Instruction) -> None:
        self.name(it.argval)
        self._unbind(it.argval)

    # Objects and operators.

    @_rule("LOAD_ATTR LOAD_METHOD")
    def _load_attribute(self, it: dis.Instruction) -> None:
        self._give(it, get_attribute(self.ctx, self._stack.pop(), it.argval), 1)

    @_rule("STORE_ATTR")
    def _store_attribute(self, it: dis.Instruction) -> None:
        set_attribute(self.ctx, self._stack.pop(), it.argval, self._stack.pop())

    @_rule("BINARY_SUBSCR BINARY_SLICE STORE_SUBSCR STORE_SLICE")
    def _item(self, it: dis.Instruction) -> None:
        is_slice = it.opname.endswith("SLICE")
        key = builtins.slice_of([*self._take(2), NONE]) if is_slice else self._stack.pop()
        if it.opname.startswith("STORE"):
            set_item(self.ctx, self._stack.pop(), key, self._stack.pop())
        else:
            self._stack.append(get_item(self.ctx, self._stack.pop(), key))

    @_rule("BINARY_OP")
    def _operate(self, it: dis.Instruction) -> None:
        if it.argrepr == "[]":
            return self._item(it)  # type: ignore[return-value]
        apply = (
            partial(inplace_op, self.ctx)
            if it.argrepr.endswith("=")
            else partial(binary_op, self.ctx)
        )
        return self._stack.append(apply(_BINARY[it.argrepr.removesuffix("=")], *self._take(2)))

    @_rule("COMPARE_OP")
    def _compare_two(self, it: dis.Instruction) -> None:
        self._stack.append(binary_op(self.ctx, _BINARY[it.argval], *self._take(2)))
        if it.argrepr.startswith("bool"):
            self._truth(it)

    @_rule("IS_OP CONTAINS_OP")
    def _relate(self, it: dis.Instruction) -> None:
        holds = partial(is_same, self.ctx) if it.opname == "IS_OP" else partial(contains, self.ctx)
        self._stack.append(Constant(holds(*reversed(self._take(2))) != bool(it.arg)))

    @_rule("TO_BOOL UNARY_NOT")
    def _truth(self, it: dis.Instruction) -> None:
        is_true = truth_of(self.ctx, self._stack.pop())
        self._stack.append(Constant(is_true != (it.opname == "UNARY_NOT")))

    @_rule(" ".join(_UNARY))
    def _unary(self, it: dis.Instruction) -> None:
        self._stack.append(unary_op(self.ctx, _UNARY[it.opname], self._stack.pop()))

    # Building, and taking apart.

    @_rule("BUILD_TUPLE BUILD_LIST")
    def _sequence(self, it: dis.Instruction) -> None:
        kind = list if it.opname == "BUILD_LIST" else tuple
        self._stack.append(sequence_of(kind, self._take(it.arg)))

    @_rule("BUILD_SLICE")
    def _build_slice(self, it: dis.Instruction) -> None:
        self._stack.append(builtins.slice_of([*self._take(it.arg), NONE][:3]))

    @_rule("BUILD_MAP BUILD_CONST_KEY_MAP")
    def _mapping(self, it: dis.Instruction) -> None:
        if it.opname == "BUILD_MAP":
            flat = self._take(2 * it.argval)
            keys, values = flat[::2], flat[1::2]
        else:
            keys, values = list(iterate(self.ctx, self._stack.pop())), self._take(it.arg)
        self._stack.append(made := Virtual(dict, {}))
        for key, value in zip(keys, values, strict=True):
            set_item(self.ctx, made, key, value)

    @_rule("LIST_APPEND LIST_EXTEND")
    def _grow(self, it: dis.Instruction) -> None:
        more = self._stack.pop()
        is_one = it.opname == "LIST_APPEND"
        self._stack[-it.argval].parts += [more] if is_one else contents_of(self.ctx, more)

    @_rule("UNPACK_SEQUENCE")
    def _unpack(self, it: dis.Instruction) -> None:
        self._stack += reversed(self.exactly(it.argval, self.unpackable(self._stack.pop())))

    @_rule("FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC")
    def _format(self, it: dis.Instruction) -> None:
        spec = self._take(-dis.stack_effect(it.opcode, it.arg))
        self._convert(it)
        self._stack.append(self.ctx.call(Constant(format), [self._stack.pop(), *spec]))

    @_rule("CONVERT_VALUE")
    def _convert(self, it: dis.Instruction) -> None:
        if conversion := _CONVERSIONS[(it.arg or 0) & 3]:
            self._stack.append(self.ctx.call(Constant(conversion), self._take(1)))

    @_rule("BUILD_STRING")
    def _join(self, it: dis.Instruction) -> None:
        parts = tuple_of(self._take(it.arg))
        self._stack.append(self.ctx.call(Constant(str.join), [Constant(""), parts]))

    # Calls and control.

    @_rule("KW_NAMES")
    def _name_arguments(self, it: dis.Instruction) -> None:
        self._names = self.definition.code.co_consts[it.arg or 0]

    @_rule("CALL CALL_KW")
    def _call_function(self, it: dis.Instruction) -> None:
        names, self._names = (
            self._stack.pop().example if it.opname == "CALL_KW" else self._names,
            (),
        )
        keywords = dict(zip(names, self._take(len(names)), strict=True))
        parts = [each for each in self._take(it.argval - len(names) + 2) if each is not _NULL]
        self._stack.append(self.call_giving_up(parts, keywords))

    @_rule("RAISE_VARARGS")
    def _raise_error(self, it: dis.Instruction) -> None:
        self._raise(self._take(it.arg))

    @_rule("JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT")
    def _jump(self, it: dis.Instruction) -> bool:
        if it.argval < it.offset:
            self.ctx.deliver_signals()
        return True

    @_rule(" ".join(name for name in dis.opmap if name.startswith(("POP_JUMP_", "JUMP_IF_"))))
    def _branch(self, it: dis.Instruction) -> bool:
        if it.opname.endswith("_NONE"):
            jumps = is_same(self.ctx, self._stack[-1], NONE) != ("_NOT_" in it.opname)
        else:
            jumps = truth_of(self.ctx, self._stack[-1]) == ("_TRUE" in it.opname)
        self._take(-dis.stack_effect(it.opcode, it.arg, jump=jumps))
        return jumps and bool(self._jump(it))

    @_rule("GET_ITER")
    def _begin_loop(self, it: dis.Instruction) -> None:
        self._give(it, iterate(self.ctx, self._stack.pop()), 1)

    @_rule("FOR_ITER")
    def _next_item(self, it: dis.Instruction) -> bool:
        if each := next(self._stack[-1], None):
            self._stack.append(each)
        else:
            self._give(it, self._stack.pop(), 1, jump=True)
        return not each
