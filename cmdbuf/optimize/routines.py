"""A kernel made ready to be called from a merged one."""

import weakref
from collections.abc import Sequence
from functools import lru_cache

import pyopencl as cl

from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function
from cmdbuf.optimize import Unproved, syntax, tokens
from cmdbuf.optimize.effects import Effects
from cmdbuf.optimize.preprocess import Options, preprocess
from cmdbuf.optimize.tokens import Entry, Tokens

_GROUP_FUNCTIONS = {"get_local_id", "get_local_size", "get_group_id", "get_num_groups"}


class Routine:
    def __init__(
        self, name: str, text: str, options: Sequence[str] | None, device: Device | None
    ) -> None:
        """`text` is preprocessed. With `options` of None, it means the same under any."""
        self.name = name
        self.options = None if options is None else tuple(options)
        self._declarations = tokens.needed_by(name, tokens.declarations(text))

        def measure(kind: str) -> int:
            assert device is not None
            try:
                return programs.evaluate(device, text, options or (), [f"sizeof({kind})"])[0]
            except cl.Error:
                raise Unproved(f"the driver gave no size for {kind}") from None

        program = syntax.Program(self._declarations, measure)
        if name not in program.functions:
            raise Unproved("its definition was not found in its program's source")
        self.effects = Effects(program, name)
        self._names = program.file_scope_names()
        self._functions = set(program.functions)
        self._definition = next(
            each for each in self._declarations if each.function == name and each.tokens[-1] == "}"
        )
        self._entry = Entry.of(self._definition)
        self._locals = list(filter(tokens.is_local_variable, self._entry.statements))
        self.parameter_types = list(map(_type_of, self._entry.parameters))
        parameters = getattr(program.functions[name].decl.type.args, "params", ())
        self.unsigned = {
            index
            for index, each in enumerate(parameters)
            if str(program.scalar_name(each.type)).startswith("u")
        }
        calls = {call for each in program.functions.values() for call in syntax.called(each)}
        words = {token for each in self._declarations for token in each.tokens}
        self.is_cooperative = bool(calls & syntax.BARRIERS or "__local" in words)
        self.sees_groups = bool(calls & _GROUP_FUNCTIONS) or self.is_cooperative
        self.library_calls = sorted(filter(syntax.is_library_function, calls - self._functions))
        loops = sum(
            token in ("for", "while") for each in self._declarations for token in each.tokens
        )
        self.has_loops = loops > (self.effects.stride_bound is not None)
        self.has_branches = self.has_loops or bool(words & {"if", "switch", "?", "&&", "||"})

    @property
    def has_local_variables(self) -> bool:
        return bool(self._locals)

    def spell(self, words: Tokens, prefix: str, *, in_body: bool = True) -> str:
        return tokens.rewritten(words, prefix, self._names, self._functions, in_body=in_body)

    def source(self, prefix: str, *, unrolls_stride: bool) -> str:
        """Its declarations, with the kernel as the function `prefix + "_run"`."""
        parts = []
        for each in self._declarations:
            if each is self._definition:
                parts.append(self._function(prefix, unrolls_stride))
            elif each.function != self.name:
                parts.append(self.spell(_as_helper(each.tokens), prefix, in_body=False))
        return "\n".join(parts)

    def _function(self, prefix: str, unrolls_stride: bool) -> str:
        statements = [each for each in self._entry.statements if each not in self._locals]
        body = [token for each in statements for token in (*each, ";")]
        if unrolls_stride and self.effects.stride_bound is not None:
            body = tokens.run_once(body)
        parameters = ["cmdbuf_ids cmdbuf_item"]
        parameters += [self.spell(each, prefix) for each in self._entry.parameters]
        before, after = [], []
        if self._locals:  # only a kernel may declare them, so the merged one lends a struct
            fields = [
                token for each in self._locals for token in (*each, ";") if token != "__local"
            ]
            before.append(f"typedef struct {{ {self.spell(fields, prefix)} }} {prefix}_locals;")
            parameters.append(f"__local {prefix}_locals *cmdbuf_locals")
            for name in (self.spell([name], prefix) for name in _declared(self._locals)):
                before.append(f"#define {name} (cmdbuf_locals->{name})")
                after.append(f"#undef {name}")
        head = f"static inline void {prefix}_run({', '.join(parameters)})"
        return "\n".join([*before, f"{head} {{ {self.spell(body, prefix)} }}", *after])


def _type_of(parameter: Tokens) -> Tokens:
    if "__constant" in parameter:
        raise Unproved("it has a __constant parameter. Declare that as const __global")
    return [token for token in tokens.without_attributes(parameter)[:-1] if token != "__private"]


def _as_helper(declaration: Tokens) -> Tokens:
    return tokens.without_attributes(declaration) if "__kernel" in declaration else declaration


def _declared(statements: list[Tokens]) -> list[str]:
    declarators = (
        part for each in statements for part in tokens.split(tokens.without_attributes(each), ",")
    )
    return [each[each.index("[") - 1] if "[" in each else each[-1] for each in declarators]


_known: weakref.WeakKeyDictionary[Function, dict[int, Routine | str]] = weakref.WeakKeyDictionary()


def routine_of(function: Function, device: Device) -> Routine:
    by_device = _known.setdefault(function, {})
    if device.handle not in by_device:
        try:
            by_device[device.handle] = _read(function, device)
        except Unproved as reason:
            by_device[device.handle] = str(reason)
        except RecursionError:
            by_device[device.handle] = "its source is nested too deeply to follow"
    if isinstance(routine := by_device[device.handle], str):
        raise Unproved(routine)
    return routine


def _read(function: Function, device: Device) -> Routine:
    words = function.options(device)
    if not function.source:
        raise Unproved("its program was made from a binary, so there is no source to merge")
    if words is None:
        remedy = "Keep its Program alive" if function.program is None else "Set PYOPENCL_NO_CACHE=1"
        raise Unproved(f"the driver has lost its build options. {remedy}")
    options = Options.parse(words)
    routine = Routine(
        function.name, preprocess(function.source, options, device), options.carried, device
    )
    if len(routine.parameter_types) != function.argument_count:
        raise Unproved("its source does not match the kernel that was built")
    return routine


_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}


@lru_cache
def transfer_routine(name: str, size: int) -> Routine:
    """A fill or a copy as a kernel that moves `size` bytes for each work-item."""
    word = _WORDS[size]
    source, value = (f"{word} v", "v") if name == "fill" else (f"global {word} *v", "v[i]")
    text = (
        f"kernel void {name}(global {word} *to, {source})"
        f"{{ size_t i = get_global_id(0); to[i] = {value}; }}"
    )
    return Routine(name, text, None, None)
