"""What a call that the tracer does not follow reads and writes, given its effect."""

from collections.abc import Collection
from typing import Any

import pyopencl as cl
from pyopencl import tools

from cmdbuf.buffer import CommandBuffer, revision_of
from cmdbuf.capture.proof.assumptions import signature
from cmdbuf.capture.proof.callees import CallEffect
from cmdbuf.capture.proof.dataflow import ValueNode
from cmdbuf.capture.proof.memory import is_host_memory
from cmdbuf.capture.proof.operands import Operand, Operands, is_iterator, parts_of
from cmdbuf.capture.proof.recorder import ProofRecorder
from cmdbuf.capture.proof.state import (
    CONTAINERS,
    EVERYTHING,
    OTHER_TYPE,
    owner_of_memory,
    signatures_in,
)
from cmdbuf.jit.data import is_data
from cmdbuf.jit.models.pyopencl.enqueues import NATIVES
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import Constant
from cmdbuf.opencl import optional
from cmdbuf.opencl.holds import svm_allocation_behind

_DOWNLOADS = {id(each) for name, each in NATIVES.items() if name.startswith("read_")}
_PICKS = ("choice", "get", "getitem", "heappop", "max", "min", "next", "pop", "popleft")
_ONLY_READ_CONTAINERS = ("builtins", "itertools", "math", "numpy")  # the modules of functions
_OUTPUT = (CallEffect.REPORTS, CallEffect.OPENS)


class AccountedCall:
    """Notes what one call reads when it is made, and what it has written in `finish`."""

    def __init__(
        self, recorder: ProofRecorder, what: str, function: Any, effect: CallEffect,
        operands: list[Operand], given: ValueNode, keywords: Collection[str],
    ) -> None:  # fmt: skip
        """Note the reads, or raise Unseen. The last operands are passed by `keywords`.

        `given` is the node for the operands themselves, as against what they hold.
        """
        self._recorder, self._state, self._memory = recorder, recorder.state, recorder.memory
        self._what, self._function, self._effect = what, function, effect
        self._operands, self._keywords, self._node = operands, keywords, ValueNode(given)
        self._inputs = Operands(recorder.state, recorder.memory, effect, self._node)
        self._may_change = f"the result of {what} may change from step to step"
        self.picks = getattr(function, "__name__", "") in _PICKS  # its result among items
        self._writable: list[Operand] = []  # containers and host memory
        if effect in (*_OUTPUT, CallEffect.DRAWS):
            self._node.cause = self._may_change
        if effect is CallEffect.ENQUEUES:
            self._read_for_device()
        elif effect not in _OUTPUT:
            self._read_for_host()
        self._item_types = [signatures_in(each) for each, _ in self._inputs.containers]

    def finish(self, result: Any) -> ValueNode:
        """Note what the call has written, and return the node for its result."""
        node, state = self._node, self._state
        if self._effect is CallEffect.ENQUEUES:
            state.use(node, self._what)
            is_measured = self._operands and _tells_of_time(self._operands[0][0])
            return ValueNode(cause=self._may_change if is_measured and is_data(result) else None)
        for thing, path in self._written(result):
            if is_host_memory(thing):
                self._memory.write(thing, node, path)
            else:
                state.write(thing, EVERYTHING, node)
        for iterator in filter(state.is_new, self._inputs.iterators):
            state.write(iterator, EVERYTHING, node)
        if self.picks:
            self._require_one_type(result)
        self._note_new(result)
        return node

    def _read_for_host(self) -> None:
        operands = self._operands[:1] if self._effect is CallEffect.STORES else self._operands
        self._inputs.reached.update((id(thing), thing) for thing, _ in self._operands)
        for thing, path in operands:
            self._inputs.read(thing, path)
        if self._effect is CallEffect.FORMATS:
            return
        self._writable = self._inputs.mutables
        for thing, path in self._writable:
            if is_host_memory(thing):
                self._memory.before_writing(thing, path)
            else:
                self._state.before_writing(thing, f"what {path} holds")

    def _written(self, result: Any) -> list[Operand]:
        """Return the operands that the call may have written.

        A function without a result writes its first mutable operand, which keywords may give in any
        order. One of numpy's returns the arrays that it writes, and a container's own may write it.
        """
        if result is None:
            named = [each for each, _ in self._operands[: -len(self._keywords) - 1 : -1]]
            first = self._writable[:1]
            is_unclear = first and any(first[0][0] is each for each in named)
            return self._writable if is_unclear else first
        results = result if type(result) is tuple else [result]
        module = str(getattr(self._function, "__module__", "")).partition(".")[0]
        own = [] if module in _ONLY_READ_CONTAINERS else [each for each, _ in self._operands[:1]]
        return [
            (thing, path)
            for thing, path in self._writable
            if any(each is thing for each in (results if is_host_memory(thing) else own))
        ]

    def _read_for_device(self) -> None:
        function = self._function
        if function is optional.SVM:  # which only wraps its array
            return
        if function is NATIVES.get("svm_memcpy"):
            pointers = [each for each in self._operands if isinstance(each[0], optional.SVMPointer)]
            for is_source, (pointer, path) in enumerate(pointers):
                if svm_allocation_behind(pointer) is None and is_source:
                    self._inputs.read(pointer.mem, path)
                elif svm_allocation_behind(pointer) is None:
                    self._memory.download(pointer.mem)
        takes_arguments = function in (NATIVES["nd_range_kernel"], vars(cl.Kernel).get("clone"))
        for thing, path in self._operands:
            if takes_arguments and isinstance(thing, cl.Kernel):
                self._node.inputs += self._recorder.arguments_of(thing)
            elif id(function) in _DOWNLOADS and is_host_memory(thing):
                self._memory.download(thing)
            elif isinstance(thing, CommandBuffer):
                revision = self._state.note_read(applied(revision_of, Constant(thing)), path)
                self._node.inputs.append(revision)
            else:
                self._inputs.read(thing, path)

    def _require_one_type(self, result: Any) -> None:
        """Note that the tracer goes by the type of an item, which a later step has to have too."""
        wanted = signature(result)
        allowed = {wanted, *(wanted if type(wanted) is tuple else ())}  # as zip() gives them
        name, rest = self._function.__name__, self._operands[1:]
        is_of_dict = bool(self._operands) and isinstance(self._operands[0][0], dict)
        defaults = {"next": rest, "get": rest[1:] or [(None, "")], "pop": rest[1:] * is_of_dict}
        others = rest[-1:] if "default" in self._keywords else defaults.get(name, ())
        found = [*self._item_types, *({signature(each)} for each, _ in others)]
        # None is a constant to the tracer, so what tests for it makes no use of this node.
        if result is None or any(len(each) > 1 or each - allowed for each in found):
            self._state.use(self._node, OTHER_TYPE)
        for (container, path), kinds in zip(self._inputs.containers, self._item_types, strict=True):
            self._state.note_taken(container, path, self._node, *kinds)

    def _note_new(self, result: Any) -> None:
        if id(result) in self._inputs.reached or self._effect in _OUTPUT:
            return
        self._inputs.reached[id(result)] = result
        has_memory = is_host_memory(result) and owner_of_memory(result) is result
        if has_memory or issubclass(type(result), CONTAINERS) or is_iterator(result):
            self._state.note_new(result, self._node)
        for part in filter(is_iterator, parts_of(result) if is_iterator(result) else ()):
            self._note_new(part)


def _tells_of_time(thing: Any) -> bool:
    """Return whether PyOpenCL's answers about it differ from one step to the next."""
    is_named = type(thing).__name__ in ("ProfilingInfoGetter", "SVMPool")
    return is_named or isinstance(thing, cl.Event | tools.MemoryPool)
