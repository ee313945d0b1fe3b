"""The program's objects, as a stretch sees them: its stores wait until its guards have passed."""

import weakref
from collections.abc import Container, Generator, Iterable
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.ir import Key, Role, Spot
from cmdbuf.jit.runtime.fragment import OWN_OBJECT
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.recorder import Tape
from cmdbuf.jit.trace.values import (
    DICTS,
    MAKERS,
    NONE,
    Built,
    Constant,
    Method,
    Value,
    Variable,
    concrete,
    current,
    is_plain,
)

# Limits on deferred stores. Each read scans them, and needs an alias guard for each with its key.
_MOST_STORES, _MOST_RIVALS = 512, 64

_Result = TypeVar("_Result")
Escaping = Generator[Value, Value, _Result]  # yields each part, and is sent it once it is made


class Place(NamedTuple):
    """An attribute, an item, or with no key the end of a list."""

    owner: Value
    key: Value | None
    is_attribute: bool = False

    @property
    def holder(self) -> str:
        """A template for what has the place. A module's attributes are also a dict's items."""
        return "{}.__dict__" if self.is_attribute and self.owner.kind.__dictoffset__ else "{}"

    @property
    def load(self) -> tuple[Any, ...]:
        """The template and the values that read it."""
        if self.is_attribute:
            return f"{{}}.{concrete(self.key or NONE)}", self.owner
        return "{}[{}]", self.owner, self.key

    @property
    def holder_kind(self) -> type:
        return dict if self.holder != "{}" or self.owner.kind in DICTS else self.owner.kind


class Store(NamedTuple):
    place: Place
    value: Value
    resizes: bool


class Heap:
    def __init__(self, tape: Tape, optimize: bool | None) -> None:
        self.tape = tape
        self.device = DeviceWork(tape, optimize)
        self._stores: list[Store] = []
        # What PyOpenCL's code has read since the last store, by the id of its owner and its name.
        self.members: dict[tuple[int, str], tuple[Value, Value]] = {}
        self.shared_kernels: dict[cl.Kernel, str] = {}  # from `program.name`, each with its site
        self.in_library = False  # whether the code is PyOpenCL's, whose constants need no guards
        self.dict_iterators: list[weakref.ref[Built]] = []
        self.shared_events: set[str] = set()  # for which a replay may give its segment's last
        self._made = 0

    def store(self, place: Place, value: Value, *, resizes: bool = False) -> None:
        """It replaces an earlier one to that place, whose value may then never be needed."""
        if place.is_attribute or place.owner.kind in DICTS:
            self.members.clear()
        if isinstance(place.owner, Variable) and not self.in_library:
            place = place._replace(owner=place.owner.twin())
        at = self._latest_near(place) if place.key else None
        self.tape.script.defers_store = True
        if at is not None and self._is_same_key(self._stores[at].place.key, place.key):
            self._stores[at] = Store(place, value, resizes or self._stores[at].resizes)
        else:
            self._stores.append(Store(place, value, resizes))
            rivals = self._rivals(place) if place.key else ()
            if len(self._stores) >= _MOST_STORES or len(rivals) >= _MOST_RIVALS:
                self.pause()

    def stored_at(self, place: Place) -> Value | None:
        """What a waiting store has put there. If that is unclear, the stores are done first."""
        if (at := self._latest_near(place)) is None:
            self.tape.script.reads.append(self._spot(place))
            return None
        if self._is_same_key(self._stores[at].place.key, place.key):
            return self._stores[at].value
        self.pause()
        return None

    def read(self, place: Place, path: str) -> Value:
        if stored := self.stored_at(place):
            return stored
        spot, is_programs = self._spot(place), not self.in_library
        return self.tape.load(*place.load, path=path, spot=spot, by_identity=is_programs)

    def _spot(self, place: Place, otherwise: Key = Key.ANY) -> Spot:
        owner = "" if self.tape.old_answers else self.tape.text(place.owner)
        key = place.key.now if isinstance(place.key, Constant) else otherwise
        return Spot(owner, key, place.is_attribute, place.holder.format(owner), place.holder_kind)

    def _latest_near(self, place: Place) -> int | None:
        """The last waiting store that may be to that place."""
        for at in reversed(self._rivals(place)):
            other = self._stores[at].place
            if (
                not self._is_apart(other, place)
                and self._is_same_key(other.key, place.key) is not False
            ):
                return at
        return None

    def _rivals(self, place: Place) -> list[int]:
        """The waiting stores that no constant key tells from that place."""
        if not isinstance(key := place.key, Constant):
            return list(range(len(self._stores)))
        keys = enumerate(each.place.key for each in self._stores)
        return [at for at, each in keys if not isinstance(each, Constant) or each.now == key.now]

    def _is_same_key(self, a: Value | None, b: Value | None) -> bool | None:
        """None if that is unclear. A list's constant keys are never negative."""
        if a is None or b is None:
            return None
        if isinstance(a, Constant) and isinstance(b, Constant):
            return bool(a.now == b.now)
        if a is b or (is_plain(a) and is_plain(b)):
            return a is b or None
        return a.kind is b.kind and bool(self.tape.decide("{} is {}", a, b))

    def before_sizing(self, container: Value) -> None:
        """Ahead of reading its length or its keys."""
        self.finish_stores(container, only_resizing=True)
        if container.kind in (list, *DICTS):
            self.tape.script.reads.append(self._spot(Place(container, None), Key.SIZE))

    def finish_stores(self, container: Value, *, only_resizing: bool = False) -> None:
        places = (each.place for each in self._stores if each.resizes or not only_resizing)
        if not all(self._is_apart(each, Place(container, None)) for each in places):
            self.pause()

    def _is_apart(self, a: Place, b: Place) -> bool:
        if a.holder_kind is not b.holder_kind:
            return True
        if _is_one(a.owner, b.owner) and a.holder == b.holder:
            return False
        return self.tape.decide(f"{a.holder} is not {b.holder}", a.owner, b.owner)

    def pause(self, held: Container[str] = ()) -> None:
        """End the stretch, so that the world is up to date."""
        self.commit()
        self.tape.hand_over("", "None", held=held)

    def commit(self) -> None:
        tape = self.tape
        self.members.clear()
        self.shared_events.update(self.device.submit())
        dead = tape.fact(tape.watch.dead) if tape.watch.names else ()
        # What these give once their dict has changed depends on CPython's table, so it has to tell.
        for iterator in self.open_dict_iterators():
            self.escape(iterator)
        stores, self._stores = self._stores, []
        values = [self.escape(store.value) for store in stores]
        tape.stretch.stores = 0 if tape.old_answers else len(stores)
        for (place, _, _), value in zip(stores, values, strict=True):
            owner, key, spot = place.owner, place.key, self._spot(place)
            if key is None:
                tape.do(Role.STORE, value, "{}.append({})", owner, value, spot=spot)
            elif place.is_attribute:
                tape.do(Role.STORE, value, f"{{}}.{spot.key} = {{}}", owner, value, spot=spot)
            else:
                tape.do(Role.STORE, value, "{}[{}] = {}", owner, key, value, spot=spot)
        if dead:
            tape.drop(dead)
            tape.watch.names.difference_update(dead)
            tape.watch.release_dead()

    def open_dict_iterators(self) -> list[Built]:
        """Return the iterators over dicts that are still only modelled, and have not ended."""
        living = (each() for each in self.dict_iterators)
        found = [e for e in living if e and not e.escaped and e.parts[1] is not NONE]
        self.dict_iterators = list(map(weakref.ref, found))
        return found

    def escape(self, value: Value) -> Value:
        """Make what has only been built so far, since others are about to have it.

        This keeps a stack of its own, since a linked structure may be deeper than Python's.
        """
        stack, made = [self._escaping(value)], None
        while stack:
            try:
                stack.append(self._escaping(stack[-1].send(made)))  # type: ignore[arg-type]
                made = None
            except StopIteration as end:
                stack.pop()
                made = end.value
        assert made is not None
        return made

    def _escaping(self, value: Value) -> Escaping[Value]:
        tape = self.tape
        if isinstance(value, Method):
            owner = yield value.owner
            if not value.made:
                value.made.append(self._make("{}.__get__({})", value.function, owner))
            return value.made[0]
        if isinstance(value, Constant):
            self._stop_sharing(value.now)
        if not isinstance(value, Built):
            if issubclass(value.kind, cl.Event):
                self.show_event(value)
            return value
        kind, parts = value.kind, value.parts
        if value.escaped:
            pass
        elif kind is FunctionType:
            yield from self._make_function(value)
        elif kind is slice or issubclass(kind, tuple):
            role = Role.COMPUTE if is_plain(value) else Role.MAKE
            made = Built(kind, (yield from _each(parts)))
            if not value.escaped:  # a part may lead back to it
                value.escaped = self._make("{}", made, role=role)
                self._note_parts(value.escaped, made)
        elif kind in MAKERS:
            made = Built(kind, (yield from _each(parts)))
            role = Role.FRESH if kind is set else Role.MAKE  # a loop's guards read a set's members
            value.escaped = value.escaped or self._make("{}", made, role=role)
        elif value.is_events:
            value.escaped = self._make("{}", value)
            tape.script.event_lists += [] if tape.old_answers else [value.escaped.name]
        elif kind is list and is_plain(value) and not any(isinstance(e, Built) for e in parts):
            value.escaped = self._make("{}", value, role=Role.FRESH)
            self._note_parts(value.escaped, value)
        else:
            yield from self._make_and_fill(value)
        assert value.escaped is not None
        if not issubclass(kind, tuple):
            value.parts = None
        return value.escaped

    def show_event(self, event: Value) -> None:
        """Note that the program gets an event, which therefore has to be its command's own."""
        tape = self.tape
        tape.script.gives_event |= not tape.old_answers
        if isinstance(event, Variable) and event.name in self.shared_events:
            tape.profile.keeps_events = True
            if event.name in tape.replayed and event.now is not None:
                # A replay has lost its own. This one is at least distinct, and ends no sooner.
                tape.replayed.remove(event.name)
                event.now = cl.enqueue_marker(event.now.command_queue, [event.now])

    def _stop_sharing(self, constant: Any) -> None:
        """Whoever gets a kernel may count on its arguments, so no other call may have that one."""
        if type(constant) is tuple and self.shared_kernels:
            for each in constant:
                self._stop_sharing(each)
        elif type(constant) is cl.Kernel and (site := self.shared_kernels.get(constant)):
            self.tape.profile.expect_change(site)
            self.tape.abandon(f"it keeps a new kernel, {site}")
            self.tape.voids_others = True

    def _make(self, template: str, *values: Value, role: Role = Role.MAKE) -> Variable:
        self._made += 1
        return self.tape.make(role, f"{OWN_OBJECT}object {self._made}>", template, *values)

    def _fill(self, made: Variable, template: str, value: Value) -> None:
        self.tape.do(Role.FILL, made, template, made, value)

    def _note_parts(self, made: Variable, escaped: Built) -> None:
        if self.tape.old_answers or made.kind is slice:
            return
        parts, is_attribute = escaped.parts, made.kind not in (escaped.kind, *DICTS)
        pairs: Any = parts.items() if escaped.kind is dict else enumerate(parts)
        noted = {(is_attribute, key): self.tape.text(each) for key, each in pairs}
        if issubclass(made.kind, tuple):
            fields = enumerate(getattr(made.kind, "_fields", ()))
            noted |= {(True, name): noted[False, at] for at, name in fields}
        self.tape.script.parts[made.name] = noted

    def _make_and_fill(self, value: Built) -> Escaping[None]:
        """In that order, since a part may lead back to it."""
        kind, parts = value.kind, value.parts
        maker = "{}()" if kind in (list, *DICTS, CellType) else "object.__new__({})"
        made = value.escaped = self._make(maker, Constant(kind))
        if issubclass(kind, Array) and isinstance(events := parts.get("events"), Built):
            events.is_events = events.kind is list
        if kind is list:
            filled = Built(list, (yield from _each(parts)))
        else:
            filled = Built(dict, dict(zip(parts, (yield from _each(parts.values())), strict=True)))
        self._note_parts(made, filled)
        if kind in (list, *DICTS):
            self._fill(made, "{}.extend({})" if kind is list else "{}.update({})", filled)
        elif kind is not CellType:
            is_frozen = kind.__setattr__ is not object.__setattr__  # type: ignore[comparison-overlap]
            self._fill(made, "{}.__dict__.update({})" if is_frozen else "{}.__dict__ = {}", filled)
        elif parts:
            self._fill(made, "{}.cell_contents = {}", filled.parts["cell_contents"])

    def _make_function(self, value: Built) -> Escaping[None]:
        names = "__code__", "__globals__", "__defaults__", "__closure__", "__kwdefaults__"
        parts = [value.parts[name] for name in names]  # first, since escaping it clears them
        *given, keyword_defaults = yield from _each(parts)
        if not value.escaped:  # it may be in a cell of its own
            made = self._make("{}({}, {}, None, {}, {})", Constant(FunctionType), *given)
            value.escaped = made
            if keyword_defaults is not NONE:
                self._fill(made, "{}.__kwdefaults__ = {}", keyword_defaults)

    def lend(self, value: Value) -> Value:
        """As `escape`, for a callee that keeps nothing, and changes no list."""
        value = current(value)
        if isinstance(value, Built) and value.kind is list:
            return Built(
                list, [e if isinstance(e, Variable) else self.escape(e) for e in value.parts]
            )
        return value if isinstance(value, Variable) else self.show(value)

    def show(self, value: Value) -> Value:
        """As `escape`, for a callee that keeps no kernel."""
        return value if isinstance(value, Constant) else self.escape(value)


def _each(parts: Iterable[Value]) -> Escaping[list[Value]]:
    made = []
    for part in parts:
        made.append((yield part))  # a comprehension cannot yield
    return made


def _is_one(a: Value, b: Value) -> bool:
    return a.name == b.name if isinstance(a, Variable) and isinstance(b, Variable) else a is b
