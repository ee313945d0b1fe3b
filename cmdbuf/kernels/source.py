"""A kernel's source is parsed here, read into trees, and summarized."""

import re
import weakref
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from clang.cindex import CursorKind

from cmdbuf.kernels import Unproved, compiler, disk_cache
from cmdbuf.kernels.effects import Effects
from cmdbuf.kernels.macros import expand
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.reader import MAX_DEPTH, Reader
from cmdbuf.kernels.tree import AstFunction, AstKind, AstNode
from cmdbuf.opencl import background
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.programs import makers_options

MAX_CHARACTERS = 2_000_000  # of a program, before and after its macros are expanded
_FLAGS = ["-Xclang", "-fdeclare-opencl-builtins", "-include", str(compiler.HEADER)]
_COMPILERS_MACRO = re.compile(r"\b(__[A-Z]\w*__|__func__|overloadable)\b")


class Kernel:
    """A kernel and the functions that it reaches, each after those that it calls."""

    def __init__(self, name: str, text: str, options: BuildOptions, address_bits: int = 64) -> None:
        """Read the kernel of this name from a program's `text`, whose macros are expanded."""
        self.name, self.text, self.options = name, text, options
        self.functions: dict[str, AstFunction] = {}
        standard = (each for each in options.carried if each.startswith(("-cl-std=", "-cl-single")))
        program = _program(text, ("-target", "spir64" if address_bits == 64 else "spir", *standard))
        self.declarations, self.names = program.declarations, program.names
        self._read(name, program, Reader(text), ())
        self.parameters = self.functions[name].parameters
        summaries: dict[str, Effects] = {}
        for each in self.functions.values():
            summaries[each.name] = Effects(each, summaries, text, is_entry=each.name == name)
        self.effects = summaries[name]
        self.kinds = {node.kind for node in self.nodes()}

    def nodes(self) -> Iterator[AstNode]:
        for function in self.functions.values():
            yield from function.parameters
            yield from function.body.walk()

    @cached_property
    def changing_variables(self) -> set[int | None]:
        """The variables that may be changed after their declaration."""
        targets = (n.children[0] for n in self.nodes() if n.kind is AstKind.ASSIGN)
        return {each.variable() for each in targets} | self.variables_in_memory

    @cached_property
    def variables_in_memory(self) -> set[int | None]:
        """The variables that may be changed through a pointer, or as an array's element."""
        found, indexed = set[int | None](), set[AstNode | None]()
        for node in self.nodes():  # which come before their children
            if node.kind in (AstKind.ADDRESS, AstKind.ASSIGN):
                place = node.children[0]
                while place.kind in (AstKind.MEMBER, AstKind.COMPONENT):
                    place = place.children[0]
                if node.kind is AstKind.ADDRESS or place.array():
                    found.add((place.array() or place).variable())
            if not node.type.is_array:
                indexed.add(node.array())
            elif node.kind is not AstKind.DECLARE and node not in indexed:
                found.add(node.variable())
        return found

    def _read(
        self, name: str, program: "_Program", reader: Reader, callers: tuple[str, ...]
    ) -> None:
        if name in callers or len(callers) > MAX_DEPTH:
            raise RecursionError
        function = reader.definition(program.definition(name))
        for node in function.body.walk():
            if node.kind is AstKind.CALL and node.name not in self.functions:
                self._read(node.name, program, reader, (*callers, name))
        self.functions[name] = function


class _Program:
    """A parsed program. An error in one of its functions does not keep the others from use."""

    def __init__(self, text: str, flags: tuple[str, ...]) -> None:
        unit = compiler.parse(text, [*_FLAGS, *flags])
        own = list(filter(_is_own, unit.cursor.get_children()))
        self.names = {name for cursor in own for name in _declared_names(cursor)}
        self._definitions: dict[str, Any] = {}
        self._faults: dict[str, str] = {}
        faults = [(compiler.offset(each.location), each.spelling) for each in compiler.errors(unit)]
        faults += ((m.start(), f"it uses {m[0]}") for m in _COMPILERS_MACRO.finditer(text))
        faults.sort(reverse=True)
        between, end = [], 0
        for cursor in (each for each in own if each.kind == CursorKind.FUNCTION_DECL):
            span = compiler.span(cursor)
            while faults and span.start <= faults[-1][0] < span.stop:
                self._faults.setdefault(cursor.spelling, faults.pop()[1])
            if cursor.is_definition():
                self._definitions[cursor.spelling] = cursor
            between.append(text[end : span.start])
            end = span.stop
        self._fault = faults[-1][1] if faults else None
        self.declarations = re.sub(r";[; ]*", ";", ";".join([*between, text[end:]]))

    def definition(self, name: str) -> Any:
        if fault := self._faults.get(name, self._fault):
            raise Unproved(f"its source cannot be read: {fault}")
        if name not in self._definitions:
            raise Unproved("its definition was not found in its program's source")
        return self._definitions[name]


_program = lru_cache(maxsize=4)(_Program)


def _is_own(cursor: Any) -> bool:
    return str(cursor.location.file) == compiler.MAIN


def _declared_names(cursor: Any) -> Iterator[str]:
    """Yield the names that a declaration adds at file scope, with its tags and enumerators."""
    is_new = cursor.kind != CursorKind.FIELD_DECL and _is_own(cursor.canonical)
    if is_new and cursor.spelling.isidentifier():
        yield cursor.spelling
    if cursor.kind in (CursorKind.STRUCT_DECL, CursorKind.UNION_DECL, CursorKind.ENUM_DECL):
        for member in cursor.get_children():
            yield from _declared_names(member) if member.kind.is_declaration() else ()


_known: weakref.WeakKeyDictionary[Function, dict[int, Kernel | str]] = weakref.WeakKeyDictionary()


def kernel_of(function: Function, device: Device) -> Kernel:
    """Return the analysed source of a kernel, or raise Unproved with why it cannot be read."""
    by_device = _known.setdefault(function, {})
    if device.handle not in by_device:
        background.stop_if_unwanted()
        try:
            by_device[device.handle] = compiler.isolated(lambda: _kernel(function, device))
        except Unproved as reason:
            by_device[device.handle] = str(reason)
        except RecursionError:
            by_device[device.handle] = "its source is nested too deeply to follow"
        except Exception as error:  # the binding raises on a kind of node that it does not know
            by_device[device.handle] = f"its source cannot be read: {error!r}"
    if isinstance(kernel := by_device[device.handle], str):
        raise Unproved(kernel)
    return kernel


def _kernel(function: Function, device: Device) -> Kernel:
    words, text = function.options(device), function.source
    if not text:
        raise Unproved("its program was made from a binary, so there is no source to read")
    if words is None and (words := makers_options(text, device.context)) is None:
        raise Unproved(
            "the driver has lost its build options. Import cmdbuf before its program is built"
        )
    options = BuildOptions.parse(words)
    if len(text) > MAX_CHARACTERS or len(text := expand(text, options, device)) > MAX_CHARACTERS:
        raise Unproved(f"its program has more than {MAX_CHARACTERS:,} characters")
    given = function.name, text, options, device.cl.address_bits
    kernel = disk_cache.cached(given, lambda: Kernel(*given))
    if len(kernel.parameters) != function.argument_count:
        raise Unproved("its source does not match the kernel that was built")
    return kernel
