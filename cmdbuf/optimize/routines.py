"""A kernel made into a function that a merged kernel can call, by edits at nodes of its tree."""

import hashlib
import re
import weakref
from collections.abc import Iterator
from functools import cache, cached_property

from cmdbuf.kernels import Unproved, builtins, compiler
from cmdbuf.kernels.macros import TOKEN
from cmdbuf.kernels.options import Options
from cmdbuf.kernels.source import Kernel, kernel_of
from cmdbuf.kernels.tree import Definition, Kind, Node, Space
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function
from cmdbuf.optimize.folding import Folding
from cmdbuf.optimize.fusion import Fusion

Edit = tuple[int, int, str]  # what takes the place of a span of the text

LOCAL_ALIGNMENT = 128
_COMPONENTS = re.compile(r"[xyzw]+|[rgba]+|[sS][0-9a-fA-F]+|lo|hi|even|odd")
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}


def aligned(size: int, alignment: int = LOCAL_ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class Routine:
    def __init__(self, kernel: Kernel, *, is_transfer: bool = False) -> None:
        self.kernel, self.name, self.is_transfer = kernel, kernel.name, is_transfer
        self.options = None if is_transfer else kernel.options.carried  # None: any will do
        self._prefix = f"cmdbuf_{hashlib.sha256(kernel.text.encode()).hexdigest()[:12]}_"
        nodes = list(kernel.nodes())
        calls = {node.name for node in nodes if node.kind is Kind.BUILTIN}
        _check(kernel, calls)
        Folding(kernel).check()
        self.local_bytes, self._local_offsets = 0, dict[int | None, int]()
        for node in filter(_is_local_variable, nodes):
            self._local_offsets[node.number] = self.local_bytes
            self.local_bytes += aligned(node.type.size)
        targets = {node.type.target.space for node in nodes if node.type.target}
        self.is_cooperative = bool(calls & builtins.BARRIERS or self.local_bytes)
        self.is_cooperative |= Space.LOCAL in targets
        self.sees_groups = bool(calls & builtins.GROUP_FUNCTIONS) or self.is_cooperative
        self.has_private_memory = bool(targets & {Space.PRIVATE, Space.GENERIC})
        self.library_calls = sorted(filter(builtins.LIBRARY.fullmatch, calls))
        loops = sum(node.kind in (Kind.FOR, Kind.LOOP) for node in nodes)
        self.has_loops = loops > (kernel.effects.stride is not None)

    @cached_property
    def ambiguous_sum(self) -> str | None:
        return Fusion(self.kernel).ambiguous

    def renamed(self, text: str) -> str:
        """With the program's own names set apart from those of other programs."""

        def rename(token: re.Match[str]) -> str:
            if token[0] not in self.kernel.names:
                return token[0]
            is_member = (
                text[max(token.start() - 4, 0) : token.start()].rstrip().endswith((".", "->"))
            )
            return (
                token[0]
                if is_member and _COMPONENTS.fullmatch(token[0])
                else self._prefix + token[0]
            )

        return TOKEN.sub(rename, text)

    def source(self, *, unrolls_stride: bool) -> Iterator[str]:
        """In parts, some of which other routines of its program have too. The last is `entry`."""
        yield self.renamed(self.kernel.declarations)
        for function in self.kernel.functions.values():
            edits = [*self._head_edits(function), *self._body_edits(function.body)]
            if unrolls_stride and function.name == self.name and self.kernel.effects.stride:
                loop = self.kernel.effects.stride[1]
                first, start, stop = loop.span.start, *_ends(*loop.children[1:3])
                edits = [each for each in edits if not start <= each[0] < stop]
                edits.append((first, first, "int cmdbuf_once = 1; "))
                edits.append((start, stop, "cmdbuf_once; cmdbuf_once = 0"))
            text, end = list[str](), function.head.start
            for start, stop, new in sorted(edits):
                text += self.kernel.text[end:start], new
                end = stop
            yield self.renamed("".join([*text, self.kernel.text[end : function.body.span.stop]]))

    @property
    def entry(self) -> str:
        return f"{self._prefix}{self.name}_entry"

    def _head_edits(self, function: Definition) -> Iterator[Edit]:
        """Every function is also handed the work-item that it is to stand for."""
        opening = self.kernel.text.index("(", function.head.stop) + 1
        if function.name == self.name:
            yield function.head.start, opening, f"static inline void {self.entry}("
        elif function.is_kernel:
            yield function.head.start, function.head.stop, "static void "
        if function.parameters:
            yield opening, opening, "cmdbuf_ids cmdbuf_item, "
        else:
            yield opening, self.kernel.text.index(")", opening), "cmdbuf_ids cmdbuf_item"

    def _body_edits(self, node: Node) -> Iterator[Edit]:
        start, stop = node.span.start, node.span.stop
        if node.kind is Kind.DECLARATIONS and any(map(_is_local_variable, node.children)):
            if not all(map(_is_local_variable, node.children)):
                raise Unproved("it declares a __local variable and a pointer in one statement")
            yield start, stop, ";"  # only a kernel may declare them, so the merged one lends room
            return
        if node.kind is Kind.VARIABLE and node.number in self._local_offsets:
            place = f"cmdbuf_item.arena + {self._local_offsets[node.number]}"
            yield start, stop, f"(*(__typeof__({node.type.text}) *)({place}))"
        elif node.kind is Kind.CALL or (
            node.kind is Kind.BUILTIN and node.name in builtins.WORK_ITEM_FUNCTIONS
        ):
            callee = "cmdbuf_" * (node.kind is Kind.BUILTIN) + node.name
            opening = self.kernel.text.index("(", start) + 1
            yield start, opening, f"{callee}(cmdbuf_item" + ", " * bool(node.children)
        for child in node.children:
            yield from self._body_edits(child)


def _ends(first: Node, last: Node) -> tuple[int, int]:
    return first.span.start, last.span.stop


def _is_local_variable(node: Node) -> bool:
    return node.kind is Kind.DECLARE and node.type.space is Space.LOCAL


def _check(kernel: Kernel, calls: set[str]) -> None:
    for name in sorted(calls):
        if name.startswith("atom"):
            raise Unproved("it uses atomics, whose order a merge would change")
        if not builtins.is_known(name):
            raise Unproved(f"it calls {name}, which is not known to be safe to merge")
    if any(node.type.is_volatile for node in kernel.nodes()):
        raise Unproved("it uses volatile memory")
    for attributes in re.findall(r"__attribute__ ?\( ?\((.*?)\) ?\)", kernel.text):
        if shadowed := kernel.names.intersection(re.findall(r"(?:^|,) ?(\w+)", attributes)):
            raise Unproved(f"its program defines {min(shadowed)}, which is also an attribute")
    if clash := [n for n in kernel.functions if n != kernel.name and builtins.is_known(n)]:
        raise Unproved(f"its program defines {clash[0]}, which is also a built-in function")
    if any(
        each.type.target and each.type.target.space is Space.CONSTANT for each in kernel.parameters
    ):
        raise Unproved("it has a __constant parameter. Declare that as const __global")


_routines: weakref.WeakKeyDictionary[Function, dict[int, Routine]] = weakref.WeakKeyDictionary()


def routine_of(function: Function, device: Device) -> Routine:
    by_device = _routines.setdefault(function, {})
    if device.handle not in by_device:
        kernel = kernel_of(function, device)
        if device.quirks.miscompiles_switches and Kind.SWITCH in kernel.kinds:
            raise Unproved("it has a switch, which this driver miscompiles in a merged kernel")
        copied = [*kernel.parameters, *(n for n in kernel.nodes() if n.kind is Kind.CAST)]
        if device.quirks.crashes_on_struct_copies and any(each.type.is_record for each in copied):
            raise Unproved("it copies a struct, which this driver cannot build in a merged kernel")
        by_device[device.handle] = Routine(kernel)
    return by_device[device.handle]


@cache
def transfer_routine(name: str, size: int) -> Routine:
    """A fill or a copy as a kernel that moves `size` bytes for each work-item."""
    word = _WORDS[size]
    source, value = (f"{word} v", "v") if name == "fill" else (f"global {word} *v", "v[i]")
    text = (
        f"kernel void {name}(global {word} *to, {source})"
        f"{{ size_t i = get_global_id(0); to[i] = {value}; }}"
    )
    return Routine(compiler.isolated(lambda: Kernel(name, text, Options())), is_transfer=True)
