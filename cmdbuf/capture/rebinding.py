"""Refuse a captured block that leaves a variable naming other memory, as `x = x + 1` does.

A second pass over the block would read the new memory, but a replay reads the old.
"""

import sys
from contextlib import suppress
from itertools import filterfalse
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
from pyopencl.array import Array

from cmdbuf.capture.session import Session, memory_of
from cmdbuf.ir.graph import Node
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl import heap, optional
from cmdbuf.opencl.holds import held
from cmdbuf.opencl.internals import WeakObject
from cmdbuf.opencl.memory import MEMORY_TYPES, Storage

_OBJECTS_SEARCHED = 2000
_PLAIN = set(map(id, (int, float, str, bytes, type(None))))

_Named = tuple[str, Any]  # an expression, and its value


class Rebinding:
    """Compare the memory that a block's variables name before and after it."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._names = frame, dict[str, WeakObject]()
        self._first_uses: dict[Storage, SourceLine | None] = {}  # of older memory
        self._programs: set[Storage] = set()  # what the program itself had of that

    def note_names(self) -> None:
        """Note the memory that the block can name, before it runs."""
        self._names = _named_memory(self._frame)

    def note_use(self, session: Session, node: Node) -> None:
        """Note the memory of a command that is older than the block."""
        for memory in (slot.value for slot in node.command.slots()):
            if isinstance(memory, Storage) and not session.temporaries.behind(memory):
                self._first_uses.setdefault(memory, node.line)
                if _is_programs(memory):
                    self._programs.add(memory)

    def check(self, session: Session) -> None:
        """Refuse the block if it has rebound a variable, or seems to have."""
        if not _refuse_rebound_names(session, self._names, self._frame):
            self._refuse_replaced(session)

    def _refuse_replaced(self, session: Session) -> None:
        """Refuse a block that drops memory which it used, and keeps new memory of that size.

        This finds a rebound variable wherever it is, even if the block cannot name it.
        """
        recorded = memory_of(session.recorder.graph)
        kept_sizes = {memory.size for memory in recorded if session.temporaries.behind(memory)}
        kept_sizes |= {memory.size for memory in session.pools.taken}
        dropped = session.pools.given_back | set(filterfalse(_is_programs, self._programs))
        for memory, line in self._first_uses.items():
            if memory.size in kept_sizes and memory in dropped:
                session.diagnostics.refuse(
                    "the block uses memory here, then drops it and keeps new memory of its size, "
                    "but every replay uses the old memory. If it is state, update it in place",
                    line=line,
                )
                return


def _is_programs(memory: Storage) -> bool:
    """Return whether memory is a whole allocation, to which more than recordings refer."""
    if not memory.hold or memory.root != memory.handle:
        return False
    is_wrapper = isinstance(memory.hold.owner, optional.SVM)
    return not is_wrapper and sys.getrefcount(memory.hold.owner) > 2  # the hold, and this call


def _named_memory(frame: FrameType) -> dict[str, WeakObject]:
    """Return the memory that the frame's code can name, by expression, the shortest first."""
    used: dict[str, Any] = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    scope = used if frame.f_code.co_name == "<module>" else used | heap.variables(frame)
    found = {}
    for name, value in heap.walk(
        scope.items(),
        _named_parts,
        identity=lambda named: id(named[1]),
        max_opened=_OBJECTS_SEARCHED,
    ):
        memory = value.base_data if issubclass(type(value), Array) else value
        if issubclass(type(memory), MEMORY_TYPES):
            found[name] = WeakObject(memory)
    return found


def _refuse_rebound_names(
    session: Session, before: dict[str, WeakObject], frame: FrameType
) -> bool:
    """Refuse each name that has moved from recorded memory to other, and return whether any has."""
    recorded, reported = memory_of(session.recorder.graph), set[int]()
    after = {name: memory() for name, memory in _named_memory(frame).items()}
    for name, memory in before.items():
        old, new = memory(), after.get(name)
        if new is None or new is old or held(old) not in recorded or id(old) in reported:
            continue
        reason = (
            f"the block uses {name} and then rebinds it to other memory, but every replay uses "
            f"the old memory. If it is state, update it in place: {name}[:] = ..."
        )
        if session.temporaries.find(new) or held(new) in recorded:
            session.diagnostics.refuse(reason)
            reported.add(id(old))
    return bool(reported)


def _named_parts(named: _Named) -> list[_Named]:
    name, value = named
    kind = type(value)
    if id(kind) in _PLAIN or issubclass(kind, (Array, *MEMORY_TYPES)):
        return []
    if kind is MethodType:
        return [(f"{name}.__self__", value.__self__)]
    if kind is FunctionType:
        return [(f"{name}'s {each}", item) for each, item in _outer_variables(value).items()]
    indexed = f"{name}.flat" if kind is np.ndarray else name
    fields = {} if heap.is_ours(kind.__module__) else heap.attributes(value)
    return [
        *(
            (f"{indexed}[{key!r}]", item)
            for key, item in heap.items(value)
            if id(type(key)) in _PLAIN
        ),
        *((f"{name}.{field}", item) for field, item in fields.items()),
    ]


def _outer_variables(function: FunctionType) -> dict[str, Any]:
    """Return the globals and closure variables that a function of the program's names."""
    code, found = function.__code__, dict[str, Any]()
    if heap.is_ours(function.__module__):
        return found
    found.update((name, function.__globals__.get(name)) for name in code.co_names)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is unset
            found[name] = cell.cell_contents
    return found
