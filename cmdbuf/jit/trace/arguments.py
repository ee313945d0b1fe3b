"""The arguments that a fragment sets on the program's kernels, or takes from them."""

from collections.abc import Iterator

import pyopencl as cl

from cmdbuf.jit.ir import Const, Effect, Expr, Opcode, Operand, Var, variables
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.values import Constant, Variable
from cmdbuf.opencl.presets import leaving

Arguments = dict[int, Constant | Variable]


class KernelArguments:
    """Lets a replay launch copies of the kernels, and leave each as the program would."""

    def __init__(self, recorder: TraceRecorder) -> None:
        self._recorder = recorder
        self.pending: dict[cl.Kernel, Arguments] = {}  # for a launch that passes none
        self._called: set[cl.Kernel] = set()  # with their arguments
        self._left: dict[cl.Kernel, dict[int, Var | Const]] = {}  # which keep no buffer alive
        self._taken: dict[cl.Kernel, set[int]] = {}  # the indices of those from before

    def note_set(self, kernel: cl.Kernel, arguments: Arguments) -> None:
        self.pending.setdefault(kernel, {}).update(arguments)
        self._leave(kernel, arguments)

    def note_passed(self, kernel: cl.Kernel, arguments: Arguments, *, is_visible: bool) -> None:
        """Note a call of a kernel. One that `is_visible` to the program keeps its arguments."""
        self.pending.pop(kernel, None)
        self._called.add(kernel)
        if is_visible or kernel in self._left:
            self._leave(kernel, arguments)

    def note_taken(self, kernel: cl.Kernel, indices: set[int]) -> None:
        """Note that a launch has used arguments that were set beforehand."""
        if indices:
            self._taken.setdefault(kernel, set()).update(indices)

    def _leave(self, kernel: cl.Kernel, arguments: Arguments) -> None:
        self._left.setdefault(kernel, {}).update(
            (index, each.var if isinstance(each, Variable) else Const(each.example))
            for index, each in arguments.items()
        )

    def is_left(self, buffer: Var) -> bool:
        return any(buffer in each.values() for each in self._left.values())

    def unset_indices(self, kernel: cl.Kernel) -> tuple[int, ...] | None:
        """Return which arguments a launch would take from before this fragment.

        None says that it would take some that an earlier call in this fragment was given.
        """
        indices = tuple(sorted(set(range(kernel.num_args)) - self.pending.get(kernel, {}).keys()))
        return None if indices and kernel in self._called else indices

    def setting_now(self, kernel: cl.Kernel) -> list[Expr]:
        """Return the calls that bring a kernel up to date, for a launch of that very kernel."""
        given = self._left.pop(kernel, {})
        for each in variables(*given.values()):
            self._recorder.undefer(each)
        self._recorder.block.changes_presets |= bool(given)
        return list(self._setters(kernel, given))

    def emit(self) -> None:
        """Leave the kernels with their arguments: the program may launch them as they are."""
        block = self._recorder.block
        block.reads_presets = bool(self._taken)
        for kernel, given in self._left.items():
            block.changes_presets |= not given.keys().isdisjoint(self._taken.get(kernel, ()))
            for each in self._setters(kernel, given):
                self._recorder.emit(Effect.DEVICE, each)

    def _setters(self, kernel: cl.Kernel, given: dict[int, Var | Const]) -> Iterator[Expr]:
        constants, memory, scalars = {}, list[Operand](), list[Operand]()
        for index, each in given.items():
            if isinstance(each, Const):
                constants[index] = each.value
            elif each not in self._recorder.deferred:
                (scalars if each.type is bytes else memory).extend([Const(index), each])
        if constants or memory or scalars:
            setter = Const(leaving(kernel, constants))
            yield Opcode.SET_ARGUMENTS(setter, Opcode.TUPLE(*memory), Opcode.TUPLE(*scalars))
