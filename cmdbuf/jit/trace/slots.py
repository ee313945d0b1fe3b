"""The slots of a fragment's commands, with the guards that let a replay bind others to them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from cmdbuf.ir.arguments import Argument
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.jit.ir import Const, Effect, Opcode, Var, infix
from cmdbuf.jit.profile import SIZE_LIMIT
from cmdbuf.jit.runtime.memory import signature_of
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.values import Constant, Variable
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import queue_of


class Unrecordable(Exception):
    """A command cannot be recorded, so it is left to PyOpenCL."""


class Slots(NamedTuple):
    """The slots of a fragment that has ended."""

    memory: dict[Var, Slot[Any]]
    temporaries: list[Slot[Any]]  # for memory that a replay does not allocate
    scalars: dict[Var, Slot[bytes]]
    aliases: dict[Var, Slot[Any]]  # other variables for some of the memory


class SlotTable:
    """Gives a slot to each buffer and each changing scalar of one fragment."""

    def __init__(self, recorder: TraceRecorder) -> None:
        self._recorder = recorder
        self.fresh: dict[Var, Slot[Any]] = {}  # buffers that this fragment allocates
        self.released: list[Var] = []  # of those
        self._given: dict[Var, Slot[Any]] = {}  # the other buffers
        self._aliases: dict[Var, Slot[Any]] = {}  # those of them that repeat another, once closed
        self._by_handle: dict[int, Variable] = {}  # the first of those with each handle
        self._by_space: dict[int, Variable] = {}
        self.used: set[Var] = set()  # of both kinds
        self._scalars: dict[Var, Slot[bytes]] = {}

    def argument(self, given: Variable, queue: Constant) -> Argument:
        """Return an argument for bytes, or for a buffer on this queue. Raises Unrecordable."""
        if given.type is bytes:
            return self._scalars.setdefault(given.var, Slot(given.example))
        if given.var in self.released:
            raise Unrecordable
        self.used.add(given.var)
        if given.var not in self.fresh and given.var not in self._given:
            self._given[given.var] = self._guarded_slot(given, queue)
        return Pointer(self.fresh.get(given.var) or self._given[given.var])

    def _guarded_slot(self, memory: Variable, queue: Constant) -> Slot[Any]:
        """Return a slot for any memory with the same traits, which overlaps others as this does."""
        recorder, (traits, handle, space) = self._recorder, signature_of(memory.example)
        if not recorder.profile.is_steady(f"{memory.path} at {recorder.line}", traits, SIZE_LIMIT):
            raise Unrecordable
        recorder.emit(Effect.READ, Opcode.DESCRIBE(memory, Const(queue_of(queue.example).cl)))
        meaning = f"`{memory.path}` has {memory.example.size:,} bytes, and the same flags"
        recorder.require(infix(Opcode.TRAITS(memory), "==", Const(traits)), meaning)
        for part, first in (
            (Opcode.HANDLE, self._by_handle.setdefault(handle, memory := memory.twin())),
            (Opcode.SPACE, self._by_space.setdefault(space, memory)),
        ):
            if first is not memory:
                meaning = f"`{memory.path}` shares memory with `{first.path}`"
                recorder.require(infix(part(memory), "==", part(first)), meaning)
            if first is not memory and part is Opcode.HANDLE:
                return self._given[first.var]
        overlapped = self._given.get(first.var)
        return Slot(Memory(memory.example).placeholder(overlapped.value if overlapped else None))

    def close(self) -> None:
        """Guard that the buffers overlap no more than they do now, and let go of them."""
        recorder = self._recorder
        for part, firsts in (Opcode.HANDLE, self._by_handle), (Opcode.SPACE, self._by_space):
            if len(firsts) > 1 and (part is Opcode.SPACE or len(firsts) > len(self._by_space)):
                distinct = Opcode.LEN(Opcode.SET(*map(part, firsts.values())))
                condition = infix(distinct, "==", Const(len(firsts)))
                recorder.require(condition, "no more buffers share memory")
        self._aliases = self._given
        self._given = {each.var: self._aliases.pop(each.var) for each in self._by_handle.values()}
        self._by_handle, self._by_space = {}, {}

    def settled(self, by_segment: Iterable[set[Slot[Any]]]) -> Slots:
        """Return the slots. Only a new buffer that one segment alone uses can be a temporary."""
        recorder, counts = self._recorder, Counter(slot for each in by_segment for slot in each)
        for var, slot in self.fresh.items():
            if counts[slot] > 1:
                recorder.undefer(var)
        allocated = {var: slot for var, slot in self.fresh.items() if var not in recorder.deferred}
        temporaries = [slot for var, slot in self.fresh.items() if var not in allocated]
        return Slots(self._given | allocated, temporaries, self._scalars, self._aliases)
