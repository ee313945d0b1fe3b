"""A kernel is made into a function that a merged kernel can call, by edits at nodes of its tree."""

import hashlib
import re
import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from cmdbuf.kernels import Unproved, builtins, compiler, math_library
from cmdbuf.kernels.dataflow import Dataflow
from cmdbuf.kernels.divergence import Divergence
from cmdbuf.kernels.effects import ANY
from cmdbuf.kernels.macros import TOKEN
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel, kernel_of
from cmdbuf.kernels.tree import FLOATS, AstFunction, AstKind, AstNode, Space
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function
from cmdbuf.optimize import accessors, rounding, traits, unrolling
from cmdbuf.optimize.contraction import FmaContraction
from cmdbuf.optimize.edits import Edit, edited
from cmdbuf.optimize.folding import ConstantFolding

LOCAL_ALIGNMENT = 128
_BRANCHES = (AstKind.CHOICE, AstKind.SWITCH)
_COMPONENTS = re.compile(r"[xyzw]+|[rgba]+|[sS][0-9a-fA-F]+|lo|hi|even|odd")
WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}


def aligned(size: int, alignment: int = LOCAL_ALIGNMENT) -> int:
    """Round a size up to a multiple of the alignment."""
    return -(-size // alignment) * alignment


class Variant(NamedTuple):
    """A change to a routine's function: more parameters, and edits of its body that use them."""

    name: str = ""
    parameters: str = ""
    edits: tuple[Edit, ...] = ()

    @classmethod
    def promoting(cls, routine: "Routine", promoted: tuple[int, ...]) -> "Variant":
        """Return the variant that takes a pointer to a variable for each of these parameters."""
        edits = (
            (node.span.start, node.span.stop, f"(*cmdbuf_promoted{parameter})")
            for node, parameter, _ in routine.kernel.effects.places
            if parameter in promoted
        )
        added = "".join(f", {routine.promotable_types[n]} *cmdbuf_promoted{n}" for n in promoted)
        return cls("_".join(map(str, promoted)), added, tuple(edits))


_AS_WRITTEN = Variant()


class Routine:
    """A kernel as a function, with the facts about it that decide how it may merge.

    Making one raises Unproved if the kernel can never merge.
    """

    def __init__(
        self, kernel: Kernel, *, is_transfer: bool = False, may_hide_ids: bool = False
    ) -> None:
        self.kernel, self.name, self.is_transfer = kernel, kernel.name, is_transfer
        self.options = None if is_transfer else kernel.options.carried  # None: any will do
        self.is_strided = kernel.effects.stride is not None
        spaces = (each.type.target.space for each in kernel.parameters if each.type.target)
        self._takes_constant = Space.CONSTANT in spaces
        digest = hashlib.sha256(kernel.text.encode()).hexdigest()
        self._prefix = f"cmdbuf_{digest[:12]}{'c' * self._takes_constant}_"
        nodes = list(kernel.nodes())
        calls = {node.name for node in nodes if node.kind is AstKind.BUILTIN}
        traits.check(kernel, calls)
        may_hide_ids &= not ("get_local_size" in calls and "reqd_work_group" in kernel.text)
        try:
            (folding := ConstantFolding(kernel, hides_ids=False)).check()
            self.hides_ids = may_hide_ids and folding.may_fold_quotient  # which costs some speed
        except Unproved:
            if not may_hide_ids:
                raise
            self.hides_ids = True
            ConstantFolding(kernel, hides_ids=True).check()
        self.local_bytes, self._local_offsets = 0, dict[int | None, int]()
        for node in filter(_is_local_variable, nodes):
            self._local_offsets[node.number] = self.local_bytes
            self.local_bytes += aligned(node.type.size)
        targets = {node.type.target.space for node in nodes if node.type.target}
        self.is_cooperative = bool(calls & builtins.BARRIERS or self.local_bytes)
        self.is_cooperative |= Space.LOCAL in targets
        if calls & builtins.BARRIERS:
            Divergence(kernel).check()
        self.sees_groups = bool(calls & builtins.GROUP_FUNCTIONS) or self.is_cooperative
        self.accumulates = traits.accumulates(kernel)
        # Items in one vector would share what is private to each.
        self.may_be_vectorized = not (targets & {Space.PRIVATE, Space.GENERIC} or self.accumulates)
        self.calls_after_branching = traits.calls_after_branching(kernel)
        self.takes_images = any(each.type.is_opaque for each in kernel.parameters)
        self.library_calls = sorted(filter(builtins.LIBRARY.fullmatch, calls))
        loops = sum(node.kind in (AstKind.FOR, AstKind.LOOP) for node in nodes)
        self.has_loops = loops > self.is_strided
        self.has_branches = not kernel.kinds.isdisjoint(_BRANCHES)
        places = kernel.effects.places
        self.reads = {parameter for _, parameter, writes in places if not writes}
        self.written = places[-1][1] if places else ANY  # if it has `promotable_types`

    @cached_property
    def contraction(self) -> FmaContraction:
        return FmaContraction(self.kernel)

    @cached_property
    def dataflow(self) -> Dataflow:
        return Dataflow(self.kernel)

    @cached_property
    def may_hold_floats(self) -> set[int]:
        """The parameters that point to floats, or are used as if they did. A copy's may."""
        if self.is_transfer:
            return {0} if self.name == "copy" else set()
        types = [(at, each.type.target) for at, each in enumerate(self.kernel.parameters)]
        types += ((at, node.type) for node, at, _ in self.kernel.effects.places if at != ANY)
        return {at for at, each in types if each and each.scalars & {*FLOATS, "void"}}

    @cached_property
    def promotable_types(self) -> dict[int, str]:
        """The type of each parameter whose element may be kept in a variable."""
        is_plain = not (
            self.has_loops or self.is_cooperative or self.contraction.has_uniform_arithmetic
        )
        types = traits.promotable_types(self.kernel) if is_plain else {}
        branches = (each for each in self.kernel.nodes() if each.kind in _BRANCHES)
        may_skip = types and any(self.kernel.effects.places[-1][0] in e.walk() for e in branches)
        return {} if may_skip else types

    @cached_property
    def follows_data(self) -> bool:
        """Whether what it loads may decide where, or whether, it touches memory."""
        steering = self.dataflow.critical | self.dataflow.predicates
        return any(self.kernel.parameters[at].type.target for at in steering)

    @cached_property
    def loaded_sizes(self) -> dict[int, int]:
        return accessors.loaded_sizes(self.kernel)

    @cached_property
    def breaking_loops(self) -> list[unrolling.BreakingLoop]:
        return list(unrolling.breaking_loops(self.kernel)) if self._may_unroll else []

    @cached_property
    def may_be_literals(self) -> set[int]:
        """The integer parameters whose values the compiler may know, if they are not 0 or -1.

        It may take a division by zero for unreachable, so a divisor must be the parameter itself.
        """
        integers = {n for n, e in enumerate(self.kernel.parameters) if e.type.is_signed is not None}
        return integers if self._may_unroll and rounding.has_plain_divisors(self.kernel) else set()

    @cached_property
    def _may_unroll(self) -> bool:
        return rounding.rounds_alike_unrolled(self.kernel)

    @cached_property
    def stores_once(self) -> bool:
        """Whether each work-item makes no more than one store to global memory."""
        stores = [each for each in self.kernel.effects.touches if each.writes]
        places = [node for node, _, writes in self.kernel.effects.places if writes]
        return len(stores) == len(places) == 1 and not stores[0].loops and not self.is_strided

    @cached_property
    def arithmetic(self) -> int:
        return rounding.arithmetic(self.kernel)

    @cached_property
    def stores_a_sum(self) -> bool:
        return rounding.stores_a_sum(self.kernel)

    @cached_property
    def coefficients(self) -> set[int]:
        return (
            rounding.coefficients(self.kernel)
            if self.promotable_types and self.stores_a_sum
            else set()
        )

    @cached_property
    def may_share_a_product(self) -> bool:
        return rounding.may_share_a_product(self.kernel)

    def renamed(self, text: str) -> str:
        """Prefix the program's own names in some text, so that no other program has them."""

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

    def source(self, unrolls_stride: bool, variant: Variant = _AS_WRITTEN) -> Iterator[str]:
        """Yield the routine's source in parts, some of which other routines of its program share.

        The last part is the function that `entry` names.
        """
        yield self.renamed(self.kernel.declarations)
        for function in self.kernel.functions.values():
            edits = list(self._body_edits(function.body))
            if function.name == self.name:
                for edit in self._entry_edits(function, unrolls_stride, variant):
                    edits = [each for each in edits if not edit[0] <= each[0] < edit[1]] + [edit]
            else:
                edits += self._head_edits(function)
            whole = slice(function.head.start, function.body.span.stop)
            text = edited(self.kernel.text, whole, edits)
            yield self.renamed(TOKEN.sub(self._requalified, text))

    def entry(self, unrolls_stride: bool, variant: Variant = _AS_WRITTEN) -> str:
        """Return the name of the function that stands for the kernel."""
        return f"{self._prefix}{self.name}_entry{unrolls_stride:d}_{variant.name}"

    def _requalified(self, token: re.Match[str]) -> str:
        """Drop `restrict` from a token, and turn `constant` into `global const`.

        What an earlier task wrote must not be read through a cache that is not kept coherent.
        """
        if self._takes_constant and token[0] in ("constant", "__constant"):
            return "__global const"
        return "" if token[0] in ("restrict", "__restrict", "__restrict__") else token[0]

    def _entry_edits(
        self, function: AstFunction, unrolls_stride: bool, variant: Variant
    ) -> Iterator[Edit]:
        entry, text = self.entry(unrolls_stride, variant), self.kernel.text
        yield (
            function.head.start,
            text.index("(", function.head.stop),
            f"static inline void {entry}",
        )
        yield self._item_parameter(function)
        end = text.rindex(")", 0, function.body.span.start)
        yield end, end, variant.parameters
        yield from variant.edits
        if unrolls_stride and self.kernel.effects.stride:
            loop = self.kernel.effects.stride[1]
            yield loop.span.start, loop.span.start, "int cmdbuf_once = 1; "
            yield *_ends(*loop.children[1:3]), "cmdbuf_once; cmdbuf_once = 0"

    def _head_edits(self, function: AstFunction) -> Iterator[Edit]:
        if function.is_kernel:
            yield function.head.start, function.head.stop, "static void "
        yield self._item_parameter(function)

    def _item_parameter(self, function: AstFunction) -> Edit:
        """Return the edit that hands a function the ids of the work-item that it stands for."""
        opening = self.kernel.text.index("(", function.head.stop) + 1
        if function.parameters:
            return opening, opening, "cmdbuf_ids cmdbuf_item, "
        return opening, self.kernel.text.index(")", opening), "cmdbuf_ids cmdbuf_item"

    def _body_edits(self, node: AstNode) -> Iterator[Edit]:
        start, stop = node.span.start, node.span.stop
        if node.kind is AstKind.DECLARATIONS and any(map(_is_local_variable, node.children)):
            if not all(map(_is_local_variable, node.children)):
                raise Unproved("it declares a __local variable and a pointer in one statement")
            yield start, stop, ";"  # only a kernel may declare them, so they go in the arena
            return
        if node.kind is AstKind.BUILTIN and node.name in builtins.BARRIERS:
            yield start, stop, "cmdbuf_barrier(cmdbuf_item)"
            return
        if node.kind is AstKind.VARIABLE and node.number in self._local_offsets:
            place = f"cmdbuf_item.arena + {self._local_offsets[node.number]}"
            yield start, stop, f"(*(__typeof__({node.type.text}) *)({place}))"
        elif node.kind is AstKind.CALL or (
            node.kind is AstKind.BUILTIN and node.name in builtins.WORK_ITEM_FUNCTIONS
        ):
            callee = "cmdbuf_" * (node.kind is AstKind.BUILTIN) + node.name
            opening = self.kernel.text.index("(", start) + 1
            yield start, opening, f"{callee}(cmdbuf_item" + ", " * bool(node.children)
        for child in node.children:
            yield from self._body_edits(child)


def _ends(first: AstNode, last: AstNode) -> tuple[int, int]:
    return first.span.start, last.span.stop


def _is_local_variable(node: AstNode) -> bool:
    return node.kind is AstKind.DECLARE and node.type.space is Space.LOCAL


_routines: weakref.WeakKeyDictionary[Function, dict[int, Routine]] = weakref.WeakKeyDictionary()


def routine_of(function: Function, device: Device) -> Routine:
    """Return a kernel's routine for a device, or raise Unproved if it cannot merge there."""
    by_device = _routines.setdefault(function, {})
    if device.handle not in by_device:
        kernel = kernel_of(function, device)
        if device.compiler.miscompiles_switches and AstKind.SWITCH in kernel.kinds:
            raise Unproved("it has a switch, which this driver may miscompile in a merged kernel")
        copied = [*kernel.parameters, *(n for n in kernel.nodes() if n.kind is AstKind.CAST)]
        if device.compiler.crashes_on_struct_copies and any(each.type.is_record for each in copied):
            raise Unproved("it copies a struct, which this driver may crash on in a merged kernel")
        may_hide_ids = device.compiler.compiles_for_any_size
        routine = Routine(kernel, may_hide_ids=may_hide_ids)
        math_library.check(kernel, device)
        by_device[device.handle] = routine
    return by_device[device.handle]


@cache
def transfer_routine(name: str, size: int) -> Routine:
    """Return a fill or a copy as a routine that moves `size` bytes for each work-item."""
    word = WORDS[size]
    source, value = (f"{word} v", "v") if name == "fill" else (f"global {word} *v", "v[i]")
    text = (
        f"kernel void {name}(global {word} *to, {source})"
        f"{{ size_t i = get_global_id(0); to[i] = {value}; }}"
    )
    return Routine(compiler.isolated(lambda: Kernel(name, text, BuildOptions())), is_transfer=True)
