"""One segment for a step that reads scalars: its commands, with the arithmetic between them."""

import struct
from collections.abc import Iterator
from typing import Any

import attrs

from cmdbuf.ir.graph import Node
from cmdbuf.ir.scalars import Evaluate, Output, ReadScalar
from cmdbuf.ir.slots import Slot
from cmdbuf.jit.ir import Const, Effect, Expr, Op, Opcode, Var, infix
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.joining import Joined
from cmdbuf.jit.passes.read_targets import is_like
from cmdbuf.jit.passes.scalars import ScalarProgram, Section, kind_of
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.segment import Segment, recorder_for
from cmdbuf.jit.trace.commands import HostTransfer, Recording


class JoinedRecording:
    """The joined commands, with new slots. Making one raises Irregular."""

    def __init__(self, fragments: list[Fragment], step: Joined, program: ScalarProgram) -> None:
        self._step, self._reads = step, enumerate(program.reads.items())
        self._memory: dict[Var, Slot[Any]] = {}
        self._scalars: dict[Var, Slot[bytes]] = {}  # early ones, for the commands
        self._inputs: dict[Var, Slot[bytes]] = {}  # early ones, for the arithmetic
        self._computed: dict[Var, Slot[bytes]] = {}
        self._temporaries: list[Slot[Any]] = []
        self._late = {each for section in program.sections for each in section.outputs}
        recordings = [each.recording for each in fragments]
        if len({each.queue for each in recordings if each}) != 1:
            raise Irregular("it uses several queues")
        parts = [list(self._commands(each)) if each else [] for each in recordings]
        nodes = [
            node
            for number, (section, part) in enumerate(
                zip(program.sections, [*parts, []], strict=True)
            )
            for node in (*self._evaluation(section, number), *part)
        ]
        self._distinct = list({slot: var for var, slot in self._memory.items()}.values())
        if not (like := next((each for fragment in fragments for each in fragment.segments), None)):
            raise Irregular("it only reads")
        (recorder := recorder_for(like.queue)).store(nodes)
        slots = [self._memory[each] for each in self._distinct]
        slots += *self._inputs.values(), *self._scalars.values()
        self.segment: Segment = like.for_other(recorder, slots, self._temporaries)

    @property
    def row(self) -> Expr:
        """The expression for the segment's row."""
        sizes = (f"{len(each.cell)}s" for each in self._scalars.values())
        layout = "N" * len(self._distinct) + "d" * len(self._inputs) + "".join(sizes)
        handles = map(Opcode.HANDLE, self._distinct)
        return Opcode.CALL(
            Const(struct.Struct(layout).pack), *handles, *self._inputs, *self._scalars
        )

    def guards(self, late: set[Var]) -> Iterator[Op]:
        """Yield the guards that no one fragment has: on all the buffers, and on the inputs."""
        new = {op.results[0] for op in self._step.block.find(Opcode.ALLOCATE)}
        if given := [each for each in self._distinct if each not in new]:
            count = Opcode.LEN(Opcode.SET(*map(Opcode.SPACE, given)))
            yield Op.of(Effect.GUARD, infix(count, "==", Const(len(given))))
        yield from self._step.kept_arrays.guards(late)
        for each in self._inputs:
            sort = Const(each.type), Const(each.item)
            if each.item:
                yield Op.of(Effect.GUARD, Opcode.CALL(Const(is_like), each, *sort))

    def _commands(self, recording: Recording) -> Iterator[Node]:
        slots = self._slots_for(recording)
        for item in recording.items:
            if isinstance(item, Node):
                yield attrs.evolve(item, command=item.command.with_slots(slots.__getitem__))
                continue
            if not isinstance(item, HostTransfer):
                raise Irregular("it launches a kernel whose arguments cmdbuf has not seen")
            (column, (read, register)), offset = next(self._reads), item.operands[-1]
            assert isinstance(offset, Const)
            yield Node(ReadScalar(slots[item.slot], offset.value, kind_of(read), register, column))

    def _slots_for(self, recording: Recording) -> dict[Slot[Any], Slot[Any]]:
        """Return a new slot for each of a fragment's. Fragments share those of one variable."""
        own, values, name = recording.slots, recording.values, self._step.operand
        slots = {each: Slot(values[each]) for each in own.temporaries}
        self._temporaries += slots.values()
        for var, old in own.scalars.items():
            table = self._computed if name(var) in self._late else self._scalars
            slots[old] = table.setdefault(name(var), Slot(values[old]))
        if len({values[each].space for each in own.memory.values()}) < len(own.memory):
            raise Irregular("it reads, and has buffers that are parts of one")
        for first, old in own.memory.items():
            names = [name(e) for e in (first, *(v for v, s in own.aliases.items() if s is old))]
            known = {self._memory[each] for each in names if each in self._memory}
            if len(known) > 1:
                raise Irregular("it reads, and has several names for one buffer")
            slots[old] = known.pop() if known else Slot(values[old])
            self._memory |= dict.fromkeys(names, slots[old])
        return slots

    def _evaluation(self, section: Section, number: int) -> Iterator[Node]:
        inputs = tuple(
            (register, self._inputs.setdefault(var, Slot(bytes(8))))
            for var, register in section.inputs.items()
        )
        outputs = tuple(
            Output(*value, self._computed[var])
            for var, value in section.outputs.items()
            if var in self._computed
        )
        if section.instructions or outputs:
            yield Node(Evaluate(inputs, tuple(section.instructions), outputs, exit=number + 1))
