"""Variables that a captured block leaves naming other memory, as `x = x + 1` does.

A second pass over the block would read the new memory, but a replay reads the old.
"""

from collections import deque
from itertools import islice
from types import FrameType
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.frontends.capture.heap import attributes, is_ours, variables
from cmdbuf.frontends.capture.session import Session, memory_of
from cmdbuf.opencl import optional
from cmdbuf.opencl.holds import held
from cmdbuf.opencl.internals import WeakObject

_OBJECTS_SEARCHED = 2000
_ITEMS_SEARCHED = 64  # of one container
_PLAIN = (int, float, str, bytes, type(None))


def named_memory(frame: FrameType) -> dict[str, WeakObject]:
    """The memory that the frame's code can name, by expression, the shortest first."""
    used: dict[str, Any] = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    scope = used if frame.f_code.co_name == "<module>" else used | variables(frame)
    pending, visited, found = deque(scope.items()), set[int](), {}
    while pending:
        name, value = pending.popleft()
        value = value.base_data if issubclass(type(value), Array) else value
        if issubclass(type(value), cl.MemoryObjectHolder | optional.SVMPointer):
            found[name] = WeakObject(value)
        elif type(value) not in _PLAIN and id(value) not in visited:
            visited.add(id(value))
            pending += _members(name, value) if len(visited) < _OBJECTS_SEARCHED else ()
    return found


def check_names(session: Session, before: dict[str, WeakObject], frame: FrameType) -> None:
    recorded = memory_of(session.recorder.graph)
    after = {name: memory() for name, memory in named_memory(frame).items()}
    still_named = set(map(id, after.values()))
    for name, memory in before.items():
        old, new = memory(), after.get(name)
        if new is None or new is old or held(old) not in recorded:
            continue
        reason = (
            f"the block uses {name} and then rebinds it to other memory, but every replay uses "
            f"the old memory. If it is state, update it in place: {name}[:] = ..."
        )
        if session.temporaries.find(new) and id(old) not in still_named:
            session.findings.refuse(reason)
        elif session.temporaries.find(new) or held(new) in recorded:
            session.findings.doubt(reason)


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(islice(dict.items(value), _ITEMS_SEARCHED))
        return [(f"{name}[{key!r}]", item) for key, item in items if type(key) in _PLAIN]
    if kind in (list, deque) or issubclass(kind, tuple):
        return [(f"{name}[{at}]", item) for at, item in enumerate(islice(value, _ITEMS_SEARCHED))]
    fields = {} if is_ours(kind.__module__) else attributes(value)
    return [(f"{name}.{field}", item) for field, item in fields.items()]
