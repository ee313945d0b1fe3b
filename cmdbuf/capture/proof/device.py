"""The device work of a step that is being proved. It runs at once, and the capture records it."""

from collections.abc import Callable

import pyopencl as cl

from cmdbuf.capture.proof.dataflow import Scalar, Sink
from cmdbuf.capture.proof.recorder import ProofRecorder
from cmdbuf.capture.tracking import notes_of
from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph
from cmdbuf.jit.ir import Expr
from cmdbuf.jit.trace.arguments import Arguments
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.evaluation import call_of
from cmdbuf.jit.trace.resume import logged
from cmdbuf.jit.trace.values import Constant, Value, Variable
from cmdbuf.opencl import optional


class ProofDevice(DeviceWork):
    """Notes each command's operands as uses. It never has a segment."""

    recorder: ProofRecorder
    memory_types = (cl.MemoryObjectHolder, optional.SVMPointer)
    is_replayed = False

    def __init__(self, recorder: ProofRecorder, graph: Graph) -> None:
        super().__init__(recorder, optimize=False)
        self._graph = graph

    @logged
    def allocate(self, maker: Constant | Variable, *arguments: Constant) -> Variable:
        self.recorder.state.use(self.recorder.node_of(maker), "an allocation")
        return self.recorder.variable(self.recorder.run(call_of(maker, arguments)), "a new buffer")

    @logged
    def set_arguments(self, call: Expr, kernel: cl.Kernel, arguments: Arguments) -> None:
        self.recorder.run(call)
        self._note_set(kernel, arguments)

    def _note_set(self, kernel: cl.Kernel, arguments: Arguments) -> None:
        for index, value in arguments.items():
            self.recorder.state.write(notes_of(kernel), index, self.recorder.node_of(value))

    @logged
    def launch(
        self, enqueue: Expr, queue: Constant, waits: list[Value], kernel: cl.Kernel,
        sizes: Constant, passed: Arguments | None, is_visible: bool, preset: Arguments | None,
    ) -> Variable | None:  # fmt: skip
        given = (each for each in sizes.example[:2] if each is not None)
        if not all(isinstance(each, tuple) and all(each) for each in given):
            return None  # PyOpenCL may skip an empty launch, so its own code is followed
        recorder, count = self.recorder, len(self._graph.nodes)
        event = self._enqueue(enqueue, waits)
        self._note_set(kernel, passed or {})
        nodes = self._graph.nodes[count:]
        arguments = getattr(nodes[-1].command, "arguments", ()) if nodes else ()
        for index, node in enumerate(recorder.arguments_of(kernel)):
            is_scalar = index < len(arguments) and type(arguments[index]) is bytes
            scalar = Scalar(len(self._graph.nodes) - 1, index, kernel.function_name)
            what = f"argument {index} of {kernel.function_name}"
            recorder.state.uses.append(
                Sink(node, what, recorder.state.line, scalar if is_scalar else None)
            )
        return event

    @logged
    def transfer(
        self, enqueue: Expr, queue: Constant, waits: list[Value],
        command: Callable[..., Command], *operands: Constant | Variable,
    ) -> Variable | None:  # fmt: skip
        self.recorder.state.use(self.recorder.node_of(*operands), "a copy or a fill")
        return self._enqueue(enqueue, waits)

    def _enqueue(self, enqueue: Expr, waits: list[Value]) -> Variable:
        self.recorder.state.use(self.recorder.node_of(*waits), "a wait list")
        return self.recorder.variable(self.recorder.run(enqueue), "an event")
