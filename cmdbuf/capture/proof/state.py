"""The host's mutable objects during one step: what is read and written where."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.capture.proof.assumptions import Read, is_unchanged, signature
from cmdbuf.capture.proof.dataflow import Sink, ValueNode, ancestors, causes, type_deciders
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.ir import Const, Expr, Opcode, attribute_of, infix, substituted
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import Constant, concrete

CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
STRUCTURE, EVERYTHING = object(), object()  # in the place of a key: the keys alone; all the items
OTHER_TYPE = "code that goes by its type, which may be another at a later step"
_HAVE_A_BASE = (np.ndarray, np.void, type(np.lib.stride_tricks.as_strided(np.empty(0)).base))
_LARGEST_COPY = 1 << 24  # bytes. A larger array that the step writes simply counts as changing


def contents(thing: Any) -> tuple[Any, ...]:
    """Return a snapshot of a container's items, or of host memory."""
    if isinstance(thing, dict):
        return tuple(chain.from_iterable(dict.items(thing)))
    if isinstance(thing, CONTAINERS):
        return tuple(thing)
    array = np.asarray(thing if isinstance(thing, np.ndarray) else memoryview(thing))
    return array.shape, array.dtype, array.tobytes()


def signatures_in(container: Any) -> set[object]:
    items = container.values() if isinstance(container, dict) else container
    kinds: set[object] = set(map(type, items))
    return set(map(signature, items)) if tuple in kinds else kinds


def owner_of_memory(array: Any) -> Any:
    """Return the object that has the memory of which this may be a view."""
    while True:
        is_array = issubclass(type(array), _HAVE_A_BASE)
        base = array.base if is_array else array.obj if type(array) is memoryview else None
        if base is None:
            return array
        array = base


def holder_of(owner: Any, name: str) -> Any:
    """Return the dict, class or object in which an attribute is kept."""
    is_class, own = issubclass(type(owner), type), owner
    if not is_class and type(owner).__dictoffset__:
        with suppress(AttributeError):
            own = object.__getattribute__(owner, "__dict__")
    if isinstance(own, dict) and name in own:
        return own
    defining = (each for each in (owner if is_class else type(owner)).__mro__ if name in vars(each))
    found = next(defining, None)
    return own if found is None or hasattr(type(vars(found)[name]), "__set__") else found


@attrs.define(eq=False)
class _Object:
    thing: Any = None  # None if the step has made it, so that it can die as usual
    start: ValueNode | None = None  # all its contents, from before any write
    by_key: dict[Any, ValueNode] = attrs.Factory(dict)  # the latest write to each key
    anywhere: ValueNode | None = None  # all that may have been written at any key
    is_known: bool = True  # whether a key that has no write is as it was when the step began
    reads: dict[object, tuple[Any, Read]] = attrs.Factory(dict)  # each with its key
    choices: list[ValueNode] = attrs.Factory(list)  # what has decided which of its items was taken
    taken: set[object] = attrs.Factory(set)  # the signatures of those
    picked_at: tuple[str, SourceLine | None] = ("", None)  # with its name there


class HostState:
    """Notes the reads, the writes and the sinks of one step.

    A holder is what has some locations: a container, an instance's dict, or host memory.
    """

    def __init__(self) -> None:
        self.line: SourceLine | None = None  # where the step is
        self.reads: list[Read] = []
        self.uses: list[Sink] = []
        self._type_uses: list[Sink] = []
        self._objects: dict[int, _Object] = {}
        self._layouts: dict[int, Read] = {}
        self._ignored: dict[int, object] = {}

    def use(self, node: ValueNode, what: str) -> None:
        if node.inputs or node.cause or type(node) is Read:
            self.uses.append(Sink(node, what, self.line))

    def use_type(self, node: ValueNode) -> None:
        self._type_uses.append(Sink(node, OTHER_TYPE, self.line))

    def note_new(self, holder: Any, made_of: ValueNode) -> None:
        self._objects[id(holder)] = _Object(None, anywhere=made_of, is_known=False)

    def is_new(self, holder: Any) -> bool:
        return id(holder) in self._objects and self._objects[id(holder)].thing is None

    def made_of(self, holder: Any) -> ValueNode:
        """Return the node for what the step has put into an object that it has made."""
        return (
            self.read(holder, EVERYTHING, Opcode.TUPLE(), "")
            if self.is_new(holder)
            else ValueNode()
        )

    def ignore(self, events: object) -> None:
        """Leave out an array's list of events. Each enqueue follows those for itself."""
        self._ignored[id(events)] = events

    def read(self, holder: Any, key: Any, expr: Expr, path: str) -> ValueNode:
        """Return the node for what an expression reads at a key, STRUCTURE or EVERYTHING."""
        if id(holder) in self._ignored:
            return ValueNode()
        about = self._about(holder)
        if key is EVERYTHING and (about.by_key or not about.is_known):
            return ValueNode(about.start, about.anywhere, *about.by_key.values())
        if key in about.by_key or not about.is_known:
            return ValueNode(about.anywhere, about.by_key.get(key))
        identity = key, (expr := _on_objects(expr))
        if identity not in about.reads:
            about.reads[identity] = key, self.note_read(expr, path)
        return about.reads[identity][1]

    def note_read(self, expr: Expr, path: str) -> Read:
        self.reads.append(read := Read(_on_objects(expr), path, self.line))
        return read

    def read_all(self, holder: Any, part: Any, path: str) -> ValueNode:
        """Return the node for the contents of a container, or of a view of host memory."""
        node = self.read(holder, EVERYTHING, applied(contents, Constant(part)), path)
        if isinstance(node, Read):
            node.is_snapshot = True
        return node

    def read_layout(self, array: Any, path: str) -> Read:
        """Return the node for a numpy array's shape and type, which no write to it changes."""
        if id(array) not in self._layouts:
            parts = (attribute_of(Const(array), name) for name in ("shape", "strides", "dtype"))
            self._layouts[id(array)] = self.note_read(Opcode.TUPLE(*parts), path)
        return self._layouts[id(array)]

    def note_taken(self, container: Any, path: str, choice: ValueNode, *signatures: object) -> None:
        """Note that an item was picked. Where that changes, all have to be of its type."""
        about = self._about(container)
        about.choices.append(choice)
        about.taken.update(signatures)
        about.picked_at = path, self.line
        if about.thing is None and len(about.taken | signatures_in(container)) > 1:
            self.use(choice, OTHER_TYPE)

    def reads_of_item_types(self) -> Iterator[Read]:
        """Yield a check of each container from which later steps would pick other items."""
        picked = [e for e in self._objects.values() if e.choices and type(e.thing) in CONTAINERS]
        changing = causes(ancestors(node for about in picked for node in about.choices))
        for about in picked:
            if not changing.keys().isdisjoint(about.choices):
                path, line = about.picked_at
                allowed = Const(about.taken | signatures_in(about.thing))
                found = Opcode.CALL(Const(signatures_in), Const(about.thing))
                yield Read(infix(found, "<=", allowed), f"the type of the items of {path}", line)

    def before_writing(self, holder: Any, path: str) -> None:
        """Take a snapshot of its contents, to compare with those at the end of the step."""
        if id(holder) in self._ignored or (about := self._about(holder)).thing is None:
            return
        if about.start is None and _can_copy(holder):
            about.start = self.read_all(holder, holder, path)
        about.start = about.start or ValueNode(cause=f"{path} is written at each step")

    def write(
        self, holder: Any, key: Any, value: ValueNode, choice: ValueNode | None = None
    ) -> None:
        """Note a write to one key that exists, or with EVERYTHING to any. Call `before_writing`."""
        if id(holder) in self._ignored:
            return
        about = self._about(holder)
        if key is EVERYTHING:
            about.anywhere = ValueNode(about.anywhere, about.start, value, *about.by_key.values())
            about.is_known = False
        else:
            about.by_key[key] = value
            about.anywhere = ValueNode(about.anywhere, choice) if choice else about.anywhere

    def close(self) -> None:
        """Find the reads that change, and join each to the writes that the next step will see."""
        for about in self._objects.values():
            for key, read in about.reads.values():
                written = about.by_key.values() if key is EVERYTHING else [about.by_key.get(key)]
                read.inputs += filter(None, [about.anywhere, *written])
            is_container = about.choices and type(about.thing) in CONTAINERS
            if is_container and len(about.taken | signatures_in(about.thing)) > 1:
                self.use(ValueNode(about.anywhere, *about.choices), OTHER_TYPE)
        for read in (each for each in self.reads if not each.is_result):
            old, read.value = read.value, read.again()
            # A replay follows the one before it, so it need not wait for that one's events.
            if not is_unchanged(old, read.value) and not _are_events(old, read.value):
                read.cause = f"{read.path} changes from step to step"
                if not read.is_snapshot and signature(old) != signature(read.value):
                    self.uses.append(Sink(read, OTHER_TYPE, read.line))
        seen = set[ValueNode]()
        for use in self._type_uses:
            self.uses += (use._replace(node=each) for each in type_deciders(use.node, seen))

    def _about(self, holder: Any) -> _Object:
        if id(holder) not in self._objects:
            self._objects[id(holder)] = _Object(holder)
        return self._objects[id(holder)]


def _on_objects(expr: Expr) -> Expr:
    """Return an expression with this step's objects as constants in the place of its values."""
    return substituted(expr, lambda each: Const(concrete(each)))


def _can_copy(holder: Any) -> bool:
    try:
        size = holder.nbytes if isinstance(holder, np.ndarray) else memoryview(holder).nbytes
    except (TypeError, ValueError):
        return isinstance(holder, CONTAINERS)
    return bool(size <= _LARGEST_COPY)


def _are_events(old: Any, new: Any) -> bool:
    """Return whether both are events, or wait lists of one length."""
    if type(old) is type(new) in (list, tuple) and len(old) == len(new) > 0:
        return all(map(_are_events, old, new))
    return issubclass(type(old), cl.Event) and issubclass(type(new), cl.Event)
