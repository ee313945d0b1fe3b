"""The variables of an inlined call."""

import ast
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CellType

import pyopencl as cl

from cmdbuf.jit.interpret.context import FrameContext
from cmdbuf.jit.interpret.outlining import cell_with
from cmdbuf.jit.interpret.source import Definition
from cmdbuf.jit.interpret.unbound import unbound_local
from cmdbuf.jit.ir import infix
from cmdbuf.jit.models.python.attributes import (
    cell_contents,
    get_global,
    set_attribute,
)
from cmdbuf.jit.models.python.containers import (
    set_item,
)
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.values import (
    Constant,
    Keywords,
    Value,
    Virtual,
    concrete,
    current,
)

Scope = Keywords  # the variables of the comprehensions around an expression
_EMPTY = Constant(CellType())  # which equals any empty cell, and no other


class Variables:
    """The local, free and global variables that one call can name."""

    def __init__(
        self, ctx: FrameContext, definition: Definition, namespace: Constant, bound: Keywords,
        closure: Keywords, built_ins: Constant,
    ) -> None:  # fmt: skip
        self.ctx, self.definition, self.globals = ctx, definition, namespace
        self.built_ins, self._watch = built_ins, ctx.recorder.watch
        self.locals: Keywords = {}
        self.scope: Scope = {}  # of the call that it is making
        self.exits: list[Value] = []  # of the `with` blocks that it is in
        self._callee: ast.expr | None = None  # of the latest call
        self.is_kept = False  # by a generator, which may outlive the call
        self.cells = closure | {name: Virtual(CellType, {}) for name in definition.cells}
        if not self.cells and not ctx.stack.rules.is_observable:
            self.locals.update(bound)
            bound.clear()
        while bound:
            self.set_name(*bound.popitem())

    def name(self, name: str) -> Value:
        """Return the value of a local, a free or a global variable."""
        ctx = self.ctx
        if name in self.locals:
            return self.locals[name]
        if name in self.cells and (contents := cell_contents(ctx, self.cells[name], name)):
            return contents
        if name in self.definition.code.co_freevars:
            raise NameError(
                f"cannot access free variable '{name}' where it is not associated with a value in "
                "enclosing scope",
                name=name,
            )
        if name in self.definition.locals:
            raise unbound_local(name)
        return get_global(ctx, self.globals, self.built_ins, name)

    def has_value(self, name: str) -> bool:
        """Return whether a local variable has a value, and guard that."""
        if name not in self.cells:
            return name in self.locals
        if isinstance(cell := current(self.cells[name]), Virtual):
            return bool(cell.parts)
        contents = Reference(cell, Constant("cell_contents"), is_attribute=True)
        if self.ctx.effects.stored_at(contents):
            return True
        return bool(
            self.ctx.recorder.guard(infix(cell, "!=", _EMPTY), f"whether `{name}` has a value")
        )

    def variables(self) -> Keywords:
        """Return what `locals()` would hold."""
        found = dict(self.locals)
        for name, cell in self.cells.items():
            if not isinstance(cell := current(cell), Virtual):
                with suppress(ValueError):  # it is empty
                    found[name] = Constant(concrete(cell).cell_contents)
            elif cell.parts:
                found[name] = cell.parts["cell_contents"]
        return found | self.scope

    def clear(self) -> None:
        """Drop the variables in Python's order, which finalizers show."""
        if self.is_kept:
            return
        code = self.definition.code
        names = dict.fromkeys(code.co_varnames + code.co_cellvars)
        for name in reversed(names) if sys.version_info >= (3, 14) else names:
            self.locals.pop(name, None)
            self.cells.pop(name, None)
        self.locals.clear()

    def set_name(self, name: str, value: Value) -> None:
        """Assign a local, a free or a global variable."""
        if value.type is cl.Event and self.ctx.stack.rules.is_observable:
            self.ctx.device.note_named(value)
        if name in self.cells:
            set_attribute(self.ctx, self.cells[name], "cell_contents", value)
        elif name in self.definition.locals:
            self.locals[name] = value
        else:
            set_item(self.ctx, self.globals, Constant(name), value)

    def cells_for(self, names: Iterable[str]) -> Keywords:
        """Return the cell of each variable, or else a new one with its value."""
        return {name: self.cells.get(name) or cell_with(self.locals.get(name)) for name in names}
