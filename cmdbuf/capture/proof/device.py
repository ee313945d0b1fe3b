"""The device work of a step that is being proved. It runs at once, and the capture records it."""

from collections.abc import Callable

import pyopencl as cl

from cmdbuf.capture.proof.dataflow import Scalar, Use
from cmdbuf.capture.proof.recorder import ProofTape
from cmdbuf.capture.tracking import notes_of
from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph
from cmdbuf.jit.trace.device import Arguments, DeviceWork, Enqueue
from cmdbuf.jit.trace.recorder import step
from cmdbuf.jit.trace.values import Constant, Value, Variable
from cmdbuf.opencl import optional


class ProofDevice(DeviceWork):
    """Notes each command's operands as uses. It never has a segment."""

    tape: ProofTape
    memory_kinds = (cl.MemoryObjectHolder, optional.SVMPointer)

    def __init__(self, tape: ProofTape, graph: Graph) -> None:
        super().__init__(tape, optimize=False)
        self._graph = graph

    @step
    def allocate(self, maker: Constant | Variable, *arguments: Constant) -> Variable:
        self.tape.state.use(self.tape.node_of(maker), "an allocation")
        call = f"{{}}({', '.join(['{}'] * len(arguments))})"
        return self.tape.variable(self.tape.run(call, maker, *arguments), "a new buffer")

    @step
    def set_arguments(self, call: Enqueue, kernel: cl.Kernel, arguments: Arguments) -> None:
        self.tape.run(*call)
        self._note_set(kernel, arguments)

    def _note_set(self, kernel: cl.Kernel, arguments: Arguments) -> None:
        for index, value in arguments.items():
            self.tape.state.write(notes_of(kernel), index, self.tape.node_of(value))

    @step
    def launch(
        self, enqueue: Enqueue, queue: Constant, waits: list[Value], kernel: cl.Kernel,
        sizes: Constant, passed: Arguments | None, is_visible: bool,
    ) -> Variable | None:  # fmt: skip
        given = (each for each in sizes.now[:2] if each is not None)
        if not all(isinstance(each, tuple) and all(each) for each in given):
            return None  # PyOpenCL may skip an empty launch, so its own code is followed
        tape, count = self.tape, len(self._graph.nodes)
        event = self._enqueue(enqueue, waits)
        self._note_set(kernel, passed or {})
        nodes = self._graph.nodes[count:]
        arguments = getattr(nodes[-1].command, "arguments", ()) if nodes else ()
        for index, node in enumerate(tape.arguments_of(kernel)):
            is_scalar = index < len(arguments) and type(arguments[index]) is bytes
            scalar = Scalar(len(self._graph.nodes) - 1, index, kernel.function_name)
            what = f"argument {index} of {kernel.function_name}"
            tape.state.uses.append(Use(node, what, tape.state.line, scalar if is_scalar else None))
        return event

    @step
    def transfer(
        self, enqueue: Enqueue, queue: Constant, waits: list[Value],
        command: Callable[..., Command], *operands: Constant | Variable,
    ) -> Variable | None:  # fmt: skip
        self.tape.state.use(self.tape.node_of(*operands), "a copy or a fill")
        return self._enqueue(enqueue, waits)

    def _enqueue(self, enqueue: Enqueue, waits: list[Value]) -> Variable:
        self.tape.state.use(self.tape.node_of(*waits), "a wait list")
        return self.tape.variable(self.tape.run(*enqueue), "an event")
