"""A program's macros are expanded here as the driver did, with clang's preprocessor.

libclang has no call that gives preprocessed text. So the code between directives is made the
argument of a macro that expands it, and then turns it into a string. The driver's own macros, such
as M_PI, stay as names; the driver is asked about those that a condition tests.
"""

import ast
import re
from functools import cache
from pathlib import Path

import pyopencl as cl

from cmdbuf.kernels import Unproved, compiler
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import STARTED

TOKEN = re.compile(
    r"""//.*|/\*[\s\S]*?\*/|(?<=include)\s*<[^<>\s]*>|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'"""
    r"""|["'].*|\.?\d([eEpP][+-]|[\w.])*|\w+|\.\.\.|<<=?|>>=?|[-+*/%&|^<>=!]=|->|\+\+|--|&&|\|\||##|\S"""
)
_TESTED = re.compile(r"\b(?:(?:el)?ifn?def|defined)[\s(]+(\w+)")
_TRIGRAPH = re.compile(r"\?\?[=/'()!<>-]|(?:^|\n)\s*%:")
_QUOTING = """
#define CMDBUF_STRING(...) #__VA_ARGS__
#define CMDBUF_QUOTE(...) CMDBUF_STRING(__VA_ARGS__) " "
__constant char cmdbuf_text[] =
"""
_CLANGS_OWN = (
    "__OPENCL_C_VERSION__ __ENDIAN_LITTLE__ __LINE__ __FILE__ __COUNTER__ __DATE__ __TIME__ "
    "CL_VERSION_1_0 CL_VERSION_1_1 CL_VERSION_1_2 CL_VERSION_2_0 CL_VERSION_3_0 "
    "__has_attribute __has_builtin __has_extension __has_feature __has_include"
)
_FLAGS = ["-undef", "-Wundef", *(f"-U{name}" for name in _CLANGS_OWN.split())]
_HARMLESS_PRAGMA = re.compile(r"(no)?unroll\b|OPENCL EXTENSION\b|(GCC|clang) diagnostic\b")
_UNDEFINED, _DEFINED, _UNUSABLE = -1, -2, -3

# By device and options: what the driver said of a macro, and of "defined(macro)".
_answers: dict[object, dict[str, int]] = {}


def expand(source: str, options: BuildOptions, device: Device | None) -> str:
    """Return a program's text with its headers included and its macros expanded."""
    if clash := _standard_macros() & {name for name, _ in options.definitions}:
        raise Unproved(f"its option -D {min(clash)} redefines a macro of OpenCL C")
    definitions = "".join(f"#define {name} {body}\n" for name, body in options.definitions)
    main, headers, queries = _quoted(definitions + source), dict[str, str](), set[str]()
    flags = [*_FLAGS, *(f"-I{folder}" for folder in options.include_path)]
    while True:
        known = len(headers), len(queries)
        tested = re.findall(_TESTED, "".join([main, *headers.values()]))
        queries.update(f"defined({name})" for name in tested)
        prelude = _drivers_macros(queries, options, device) if queries else ""
        unit = compiler.parse(f"{prelude}{_QUOTING}{main};", flags, headers)
        queries.update(d.spelling.split("'")[1] for d in unit.diagnostics if d.option == "-Wundef")
        for path in {each.include.name for each in unit.get_includes()} - headers.keys():
            options.check_header(path, STARTED)
            headers[path] = _quoted(Path(path).read_text("utf-8-sig", "replace"))
        if known == (len(headers), len(queries)):
            break
    if faults := compiler.errors(unit):
        raise Unproved(f"clang cannot expand its macros: {faults[0].spelling}")
    *_, literal = unit.cursor.walk_preorder()
    text = ast.literal_eval("b" + literal.spelling).decode("ascii", "backslashreplace")
    return re.sub(r'CMDBUF_PRAGMA (.*?) ?CMDBUF_END|_Pragma ?\( ?"(.*?)" ?\)', _pragma, text)


def _quoted(source: str) -> str:
    """Wrap the code between a source's directives in the macro that makes a string of it."""

    def spaced(token: re.Match[str]) -> str:
        """Put a space before a token, or `-X` would be quoted as `--x`, where X is `-x`."""
        return " " * (token[0] != "(") + _uncommented(token)

    source = re.sub(r"\\[ \t]*\n", "", re.sub(r"\r\n?", "\n", source))
    if re.search(r"\?\?/\s*\n", source) or _TRIGRAPH.search(TOKEN.sub(_uncommented, source)):
        raise Unproved("its source has a trigraph or a digraph")
    lines = TOKEN.sub(spaced, source).split("\n")
    for number, line in enumerate(lines):
        match line.replace("(", " (").split():
            case ["#", "pragma", *words] if words != ["once"]:
                lines[number] = f" CMDBUF_PRAGMA {' '.join(words)} CMDBUF_END"
            case ["#", "define" | "undef" | "include" | "pragma", *_]:
                lines[number] = f")\n{line}\nCMDBUF_QUOTE("
    return "\n".join(["CMDBUF_QUOTE(", *lines, ")\n"])


def _uncommented(token: re.Match[str]) -> str:
    return " " if token[0][:2] in ("//", "/*") else token[0]


def _pragma(match: re.Match[str]) -> str:
    words = match[1] or match[2] or ""
    if not _HARMLESS_PRAGMA.match(words):
        raise Unproved(f"its program has #pragma {words}, which may change results")
    return " " if words.endswith("disable") or "diagnostic" in words else f"\n#pragma {words}\n"


@cache
def _standard_macros() -> set[str]:
    return set(re.findall(r"#define (\w+)", compiler.HEADER.read_text()))


def _drivers_macros(queries: set[str], options: BuildOptions, device: Device | None) -> str:
    """Ask the driver about some macros, and return directives that define them as it does."""
    assert device is not None
    answers = _answers.setdefault((device.handle, options.carried), {})
    if unasked := sorted(queries - answers.keys()):
        try:
            values = programs.evaluate(
                device, "", options.carried, list(map(_query_source, unasked))
            )
        except cl.Error:
            values = [_UNUSABLE] * len(unasked)
        answers.update(zip(unasked, values, strict=True))
    macros = {}
    for query in sorted(queries, key=str.isidentifier):  # a value has the last word
        name, answer = query.removeprefix("defined(").rstrip(")"), answers[query]
        if answer == _UNUSABLE or name in ("__LINE__", "__COUNTER__"):
            raise Unproved(f"a condition in its source depends on the driver's macro {name}")
        macros[name] = {_UNDEFINED: "", _DEFINED: f"#define {name} {name}\n"}.get(
            answer, f"#define {name} {answer}\n"
        )
    return "".join(f"#undef {name}\n{definition}" for name, definition in macros.items())


def _query_source(text: str) -> str:
    if not text.isidentifier():
        return f"#if {text}\n{_DEFINED}\n#else\n{_UNDEFINED}\n#endif"
    return (
        f"#ifndef {text}\n{_UNDEFINED}\n"
        f"#elif {text} - {text} - 1 > 0 || {text} < 0 || {text} > 0x7FFFFFFF\n{_UNUSABLE}\n"
        f"#else\n{text}\n#endif"
    )
