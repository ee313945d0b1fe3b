"""Side effects: the stores of a fragment, which are put off until its guards have passed."""

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

from pyopencl.array import Array

from cmdbuf.jit.data import DICTS
from cmdbuf.jit.ir import (
    AnyKey,
    Effect,
    Expr,
    Location,
    Opcode,
    Precedes,
    Symbol,
    Var,
    attribute_of,
    infix,
    substituted,
)
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.evaluation import lowered
from cmdbuf.jit.trace.objects import Materializer
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import skipped_on_resume
from cmdbuf.jit.trace.stack import CallStack
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Value,
    Variable,
    Virtual,
    concrete,
    current,
    is_plain,
    path_of,
    variables_in,
)

# Limits on deferred stores. Each read scans them, and needs an alias guard for each with its key.
_MOST_STORES, _MOST_ALIASES = 512, 64


class Reference(NamedTuple):
    """An attribute, an item, or with no key the end of a list."""

    owner: Value
    key: Value | None
    is_attribute: bool = False

    @property
    def is_in_dict(self) -> bool:
        """Return whether it is kept in the owner's `__dict__`, whose items are the same things."""
        return self.is_attribute and bool(self.owner.type.__dictoffset__)

    @property
    def holder(self) -> Any:
        return attribute_of(self.owner, "__dict__") if self.is_in_dict else self.owner

    @property
    def holder_type(self) -> type:
        return dict if self.is_in_dict or self.owner.type in DICTS else self.owner.type

    @property
    def path(self) -> str:
        key = self.key or NONE
        suffix = f".{concrete(key)}" if self.is_attribute else f"[{path_of(key)}]"
        return path_of(self.owner) + suffix

    @property
    def load(self) -> Expr:
        """Return the expression that reads it."""
        if self.is_attribute:
            return attribute_of(self.owner, concrete(self.key or NONE))
        return Opcode.GET_ITEM(self.owner, self.key)

    def store(self, value: Value) -> Expr:
        """Return the expression that writes a value to it."""
        if self.key is None:
            return Opcode.APPEND(self.owner, value)
        if self.is_attribute:
            return Opcode.SET_ATTR(self.owner, Symbol(concrete(self.key)), value)
        return Opcode.SET_ITEM(self.owner, self.key, value)


class Store(NamedTuple):
    target: Reference
    value: Value
    resizes: bool
    # How many of the fragment's commands came before it, and before the first that it replaces.
    position: int
    first_position: int


class SideEffects:
    """Defers stores, answers reads from them, and does them when a fragment ends."""

    def __init__(
        self, recorder: TraceRecorder, device: DeviceWork, objects: Materializer, stack: CallStack
    ) -> None:
        self.recorder, self._device, self._objects, self._stack = recorder, device, objects, stack
        self.stores: list[Store] = []
        self.distinct_cells: set[Var] = set()  # of the jitted function
        # What trusted code has read, by the id of its owner and its name.
        self.trusted_attributes: dict[tuple[int, str], tuple[Value, Value]] = {}  # since a store
        self.trusted_globals: dict[tuple[int, str], Constant] = {}
        self.summaries: dict[Hashable, tuple[Any, object]] = {}  # of its calls, with their operands
        self.trusted_classes: dict[tuple[type, str], tuple[Any, set[str]]] = {}  # PyOpenCL's

    def store(self, target: Reference, value: Value, *, resizes: bool = False) -> None:
        """Defer a store. It replaces an earlier one there, whose value may then never be made."""
        if target.is_attribute or target.owner.type in DICTS:
            self.trusted_attributes.clear()
        if isinstance(target.owner, Variable) and self._stack.rules.is_observable:
            target = target._replace(owner=target.owner.twin())
        at = self._latest_alias(target) if target.key else None
        position = self._device.command_count
        if at is not None and self._is_same_key(self.stores[at].target.key, target.key):
            old = self.stores[at]
            self.stores[at] = Store(
                target, value, resizes or old.resizes, position, old.first_position
            )
        else:
            self.stores.append(Store(target, value, resizes, position, position))
            aliases = self._may_alias(target) if target.key else ()
            is_full = len(self.stores) >= _MOST_STORES or len(aliases) >= _MOST_ALIASES
            if is_full or self.recorder.aborted:  # a traceback may then have finalizers, unwatched
                self.end_fragment()

    def drop_new_array(self, cell: Value) -> None:
        """Have a cell that nothing will read get None, if it is to get an array with new memory.

        That memory can then be scratch, and no finalizer can tell.
        """
        for at, store in enumerate(self.stores):
            array = current(store.value)
            if not (_is_one(store.target.owner, cell) and isinstance(array, Virtual)):
                continue
            if array.type is Array and self._device.is_unshared(array.parts["base_data"]):
                self.stores[at] = store._replace(value=NONE)

    def stored_at(self, target: Reference) -> Value | None:
        """Return what a deferred store has put there. If that is unclear, do the stores first."""
        if (at := self._latest_alias(target)) is None:
            self._note_read(target, AnyKey.ITEM)
            return None
        if self._is_same_key(self.stores[at].target.key, target.key):
            return self.stores[at].value
        self.end_fragment()
        return None

    def read(self, source: Reference, path: str) -> Value:
        """Return the value of an attribute or an item."""
        if stored := self.stored_at(source):
            return stored
        self.recorder.loads_and_guards += 1
        is_observable, location = self._stack.rules.is_observable, self.location_of(source)
        return self.recorder.load(source.load, path, location=location, by_identity=is_observable)

    def exact_reference(self, owner: Value, key: Value) -> Reference | None:
        """Return a reference to an item that needs none of the usual guards. A replay has none."""
        return None

    def adds_key(self, target: Reference) -> bool:
        """Return whether a dict lacks the key, or a list the index."""
        owner, key = target.owner, target.key
        length = Opcode.LEN(owner)
        lowest = Opcode.UNARY(Symbol("-"), length)
        is_within = Opcode.AND(infix(lowest, "<=", key), infix(key, "<", length))
        exists = Opcode.CONTAINS(key, owner) if owner.type in DICTS else is_within
        return not self.recorder.guard(exists)

    def location_of(self, reference: Reference, otherwise: AnyKey = AnyKey.ITEM) -> Location:
        """Return the IR's location for a reference."""
        key = reference.key.example if isinstance(reference.key, Constant) else otherwise
        owner, holder = map(self._without_use, (reference.owner, reference.holder))
        return Location(owner, key, reference.is_attribute, holder, reference.holder_type)

    def before_sizing(self, container: Value) -> None:
        """Prepare for a read of a container's length or keys."""
        self.finish_stores(container, only_resizing=True)
        if container.type in (list, *DICTS):
            self._note_read(Reference(container, None), AnyKey.SIZE)

    def finish_stores(self, container: Value, *, only_resizing: bool = False) -> None:
        """End the fragment if a deferred store may be to this container."""
        targets = (each.target for each in self.stores if each.resizes or not only_resizing)
        if not all(self._is_apart(each, Reference(container, None)) for each in targets):
            self.end_fragment()

    def end_fragment(self, held: Container[Var] = ()) -> None:
        """Bring the world up to date, by a graph break that calls nothing."""
        self.commit()
        self.recorder.graph_break("", None, held=held)

    def catch_up(self) -> None:
        """End the fragment, so that the host has waited and has read.

        The stores are kept for later, which lets the fragments be joined.
        """
        recorder = self.recorder
        if recorder.watch.watched or recorder.aborted:
            self.end_fragment()
            return
        # Those are like a `finally`: no signal may come between them and the work before them.
        recorder.has_cleanup |= bool(self.stores) and not self._device.is_step
        self._submit()
        self.stores = [each._replace(position=0, first_position=0) for each in self.stores]
        owners = [each.var for each in variables_in(*(s.target.owner for s in self.stores))]
        recorder.graph_break("", None, held=recorder.live, kept=owners)

    def _submit(self) -> None:
        self.recorder.block.distinct = set(self.distinct_cells)
        self.trusted_attributes.clear()
        self.recorder.host_arrays.clear()
        self._objects.shared_events.update(self._device.submit())

    def graph_break(self, what: str, expr: Expr) -> Value:
        """Bring the world up to date, and leave an expression to Python at every replay."""
        self.commit()
        return self.recorder.graph_break(what, substituted(expr, self._objects.materialize))

    def commit(self) -> None:
        """Submit the device's work, and do the stores."""
        recorder, objects, watch = self.recorder, self._objects, self.recorder.watch
        commands = self._device.command_count
        self._submit()
        dead = recorder.query(watch.dead) if watch.watched else ()
        # What these give once their dict has changed depends on CPython's table, so it has to tell.
        for iterator in objects.open_dict_iterators():
            objects.materialize(iterator)
        stores, self.stores = self.stores, []
        values = [objects.materialize(store.value) for store in stores]
        for each, value in zip(stores, values, strict=True):
            recorder.do(each.target.store(value), Effect.WRITE, self.location_of(each.target))
            self._note_order(each, commands)
        if dead:
            recorder.keep_alive(dead)
            watch.watched.difference_update(dead)
            watch.release_dead()

    @skipped_on_resume
    def _note_order(self, store: Store, commands: int) -> None:
        """Note where the program has the latest store, among that many commands."""
        is_exposed = not (self.recorder.aborted or self._device.is_step)  # to signals
        if is_exposed and store.first_position < commands:
            self.recorder.block.committed[-1].precedes = (
                Precedes.SOME if store.position else Precedes.ALL
            )

    @skipped_on_resume
    def _note_read(self, source: Reference, otherwise: AnyKey) -> None:
        self.recorder.block.reads.append(self.location_of(source, otherwise))

    @staticmethod
    def _without_use(value: Any) -> Any:
        return lowered(value, lambda variable: variable.var)

    def _latest_alias(self, reference: Reference) -> int | None:
        """Return the position of the last deferred store that may be to the same place."""
        for at in reversed(self._may_alias(reference)):
            other = self.stores[at].target
            is_near = not self._is_apart(other, reference)
            if is_near and self._is_same_key(other.key, reference.key) is not False:
                return at
        return None

    def _may_alias(self, reference: Reference) -> list[int]:
        """Return the positions of the deferred stores that no constant key tells from it."""
        if not isinstance(key := reference.key, Constant):
            return list(range(len(self.stores)))
        keys = enumerate(each.target.key for each in self.stores)
        return [at for at, e in keys if not isinstance(e, Constant) or e.example == key.example]

    def _is_same_key(self, a: Value | None, b: Value | None) -> bool | None:
        """Return whether two keys are the same, or None if that is unclear."""
        if a is None or b is None:
            return None
        if isinstance(a, Constant) and isinstance(b, Constant):
            return bool(a.example == b.example)  # a list's constant keys are never negative
        if a is b or (is_plain(a) and is_plain(b)):
            return a is b or None
        return a.type is b.type and bool(self.recorder.guard(Opcode.IS(a, b)))

    def _is_apart(self, a: Reference, b: Reference) -> bool:
        """Return whether two references have different holders."""
        if a.holder_type is not b.holder_type:
            return True
        if _is_one(a.owner, b.owner) and a.is_in_dict == b.is_in_dict:
            return False
        if all(getattr(each.owner, "var", None) in self.distinct_cells for each in (a, b)):
            return True
        return not self.recorder.guard(Opcode.IS(a.holder, b.holder))


def _is_one(a: Value, b: Value) -> bool:
    return a.var is b.var if isinstance(a, Variable) and isinstance(b, Variable) else a is b
