"""Make a program's source stand alone, with each header in the place of its #include."""

import re
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from cmdbuf.archive.container import require_within
from cmdbuf.archive.format import MAX_NESTING, MAX_SOURCE_BYTES
from cmdbuf.errors import Code, Error
from cmdbuf.opencl import programs
from cmdbuf.opencl.build_options import Build
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function

_BLOCK_COMMENT = r"/\*(?:(?!\*/)[\s\S])*\*/"
_COMMENT = rf"{_BLOCK_COMMENT}|//(?:\\\n|.)*"
_LITERAL = r""""(?:\\[\s\S]|[^"\\\n])*"|'(?:\\[\s\S]|[^'\\\n])*'"""
_BLANKS = rf"(?:[ \t]|\\\n|{_BLOCK_COMMENT})*"
# Comments and literals are matched too, so that nothing within one is taken for a directive.
_DIRECTIVE = re.compile(
    rf"^{_BLANKS}#{_BLANKS}(\w+)((?:{_COMMENT}|{_LITERAL}|\\\n|.)*)|{_COMMENT}|{_LITERAL}",
    re.MULTILINE,
)
_HEADER_NAME = r'(?:"([^"\n]*)"|<([^>\n]*)>)'
_ONCE = "pragma", "once"
_ASKS_FOR_A_HEADER = re.compile(r"__has_include(_next)?\s*\(")
_HAS_INCLUDE = re.compile(rf"\b__has_include\s*\(\s*{_HEADER_NAME}\s*\)")
_OPENING, _ALTERNATIVE = ("if", "ifdef", "ifndef"), ("elif", "elifdef", "elifndef", "else")


def standalone_source(function: Function, device: Device) -> tuple[str, list[str]]:
    """Return the source and the options that build a kernel's program with no other file."""
    if not (source := function.source):
        raise _refusal("its program has no source. It was made from a binary, or linked")
    words = function.options(device)
    if words is None and (words := programs.makers_options(source, device.context)) is None:
        raise _refusal("the driver has lost its build options. Import cmdbuf before it is built")
    options, folders, rest = [], [], iter(words)
    for word in rest:
        if word.startswith("-I"):
            folders.append(function.build.folder / (word[2:] or next(rest, "")).strip("\"'"))
        elif word.startswith(("-include", "-isystem", "-imacros")):
            raise _refusal(f"its option {word} names a file. Use #include and -I")
        else:
            options.append(word)
    inliner = _Inliner(function.build, folders, " ".join(options))
    if (whole := inliner.inlined(source, ())) != source or "include" in source:
        try:  # a header in doubt does no harm in a branch that the preprocessor skips
            programs.build(device, whole, options, cached=False)
        except cl.Error as error:
            met = (doubt for mark, doubt in inliner.doubts.items() if mark in str(error))
            raise _refusal(next(met, f"it does not build with its headers: {error}")) from None
    return whole, options


def _refusal(reason: str) -> Error:
    return Error(Code.INVALID_OPERATION, reason)


class _Directive(NamedTuple):
    name: str
    operand: str  # without comments
    match: re.Match[str]


def _directives(text: str) -> list[_Directive]:
    def plain(operand: str) -> str:
        kept = re.sub(rf"({_LITERAL}|<[^>\s]*>)|{_COMMENT}", lambda m: m[1] or " ", operand)
        return kept.replace("\\\n", "").strip()

    return [_Directive(m[1], plain(m[2]), m) for m in _DIRECTIVE.finditer(text) if m[1]]


def _guard_of(text: str, directives: list[_Directive]) -> str | None:
    """Return the macro by which all of a header is skipped the second time, if there is one."""
    if len(directives) < 3:
        return None
    first, second, last = directives[0], directives[1], directives[-1]
    tested = re.fullmatch(
        r"(?:ifndef|if\s*!\s*defined)[\s(]+(\w+)[\s)]*", f"{first.name} {first.operand}"
    )
    outside = re.sub(_COMMENT, "", text[: first.match.start()] + text[last.match.end() :])
    if (
        not tested
        or outside.strip()
        or (second.name, *second.operand.split()[:1]) != ("define", tested[1])
    ):
        return None
    depth = 1
    for each in directives[1:-1]:
        depth += (each.name in _OPENING) - (each.name == "endif")
        if not depth or (depth == 1 and each.name in _ALTERNATIVE):
            return None
    return tested[1]


def _is_surely_once(directives: list[_Directive]) -> bool:
    """Return whether there is a `#pragma once` that no condition is around."""
    depths = accumulate((each.name in _OPENING) - (each.name == "endif") for each in directives)
    return any(e[:2] == _ONCE and not depth for e, depth in zip(directives, depths, strict=True))


class _Inliner:
    """Replace each #include, in every branch, since another driver may take another."""

    def __init__(self, build: Build, folders: list[Path], options: str) -> None:
        self.doubts: dict[str, str] = {}  # by the text of the #error that stands for each
        self._build, self._folders = build, folders
        self._guards: dict[Path, str] = {}  # those that stand for `#pragma once`
        # For each open branch, the guards that are surely defined. Their headers are left out, or
        # those that include one another would take exponential room.
        self._defined: list[set[str]] = [set()]
        self._macros = set(re.findall(r"-D\s*(\w+)", options))  # that may be defined otherwise
        self._size = 0

    def inlined(self, text: str, within: tuple[Path, ...]) -> str:
        """Return a text with its headers. `within` has the headers that lead to it, and itself."""
        given, text = text, text.removeprefix("\ufeff").replace("\r\n", "\n")
        directives = _directives(text)
        if not within and not any("include" in each.name + each.operand for each in directives):
            return given
        guard = _guard_of(text, directives) if within else None
        if within and _is_surely_once(directives[2:-1] if guard else directives):
            once = self._guards.setdefault(
                within[-1].resolve(), f"CMDBUF_HEADER_{len(self._guards)}"
            )
            if any(once in each for each in self._defined):
                return ""
            self._defined[-1].add(once)
            body = self._rewritten(text, directives, within)
            return f"#ifndef {once}\n#define {once}\n{body}#endif\n"
        if guard is None:
            return self._rewritten(text, directives, within)
        if any(guard in each for each in self._defined):
            return ""
        self._defined[-1].add(guard)
        # If something else may have defined the guard, what the header includes is not sure.
        return self._rewritten(
            text, directives if guard in self._macros else directives[2:-1], within
        )

    def _rewritten(self, text: str, directives: list[_Directive], within: tuple[Path, ...]) -> str:
        """Return a text in which these directives need no file, and __LINE__ has its values."""
        self._size += len(text)
        require_within(self._size, MAX_SOURCE_BYTES, "bytes of source")
        file = re.sub(r"[^\w.-]", "_", within[-1].name, flags=re.ASCII) if within else "program.cl"
        pieces, end, line = [f'#line 1 "{file}"\n'], 0, 1
        for directive in directives:
            name, operand, match = directive
            pieces += text[end : match.start()], self._replacement(directive, within)
            line += text.count("\n", end, end := match.end())
            if name == "line" and (number := re.match(r"\d+", operand)):
                line = int(number[0]) - 1
            elif pieces[-1] != match[0] or name in (*_ALTERNATIVE, "endif"):
                pieces.append(f'\n#line {line + 1} "{file}"')
        return "".join([*pieces, text[end:], "\n"])

    def _replacement(self, directive: _Directive, within: tuple[Path, ...]) -> str:
        """Return the text that takes a directive's place, and note what it does to the guards."""
        name, operand, match = directive
        if name in (*_ALTERNATIVE, "endif") and len(self._defined) > 1:
            self._defined.pop()
        if name in (*_OPENING, *_ALTERNATIVE):
            self._defined.append(set())
        if name in ("define", "undef") and (macro := re.match(r"\w+", operand)):
            self._macros.add(macro[0])
            for each in self._defined if name == "undef" else ():
                each.discard(macro[0])
        if name == "include":
            return self._header(operand, within)
        if name in ("include_next", "import"):
            return self._doubt(f"it has #{name} {operand}. Use #include")
        if name == "pragma" and operand.startswith("pop_macro"):
            for each in self._defined:
                each.difference_update(re.findall(r"\w+", operand))
        if (name, operand) == _ONCE:
            is_handled = not within or within[-1].resolve() in self._guards
            return "" if is_handled else self._doubt("it has a #pragma once under a condition")
        answered = _HAS_INCLUDE.sub(lambda m: str(int(bool(self._places(m, within)))), operand)
        if _ASKS_FOR_A_HEADER.search(answered, pos=name == "define"):  # which may define it
            return self._doubt(f"its #{name} {operand} takes a header's name from a macro")
        return match[0] if answered == operand else f"#{name} {answered}"

    def _places(self, name: re.Match[str], within: tuple[Path, ...]) -> list[Path]:
        """Return the files that a header's name may stand for. Drivers differ if there are two."""
        text = name[1] or name[2] or ""
        if within and name[1] and (beside := within[-1].parent / text).is_file():
            return [beside]
        on_path = [path for folder in self._folders if (path := folder / text).is_file()]
        return [each for each in (*on_path[:1], self._build.folder / text) if each.is_file()]

    def _header(self, operand: str, within: tuple[Path, ...]) -> str:
        """Return the text that takes the place of one #include."""
        if not (name := re.match(_HEADER_NAME, operand)):
            return self._doubt(f"its #include {operand} takes its name from a macro")
        if not (paths := self._places(name, within)):
            return self._doubt(f"its header {name[1] or name[2]} cannot be found")
        path, status, data = paths[0], paths[0].stat(), paths[0].read_bytes()
        if max(status.st_mtime, status.st_ctime) > self._build.time:
            return self._doubt(f"its header {path} has been modified since the program was built")
        if paths[-1].read_bytes() != data:
            return self._doubt(f"its header may be {path} or {paths[-1]}")
        if "\ufffd" in re.sub(_COMMENT, "", text := data.decode(errors="replace")):
            return self._doubt(f"its header {path} is not UTF-8")
        if within.count(path) > 1 or len(within) >= MAX_NESTING:
            return self._doubt(f"its header {path} includes itself, or is nested too deeply")
        return self.inlined(text, (*within, path))

    def _doubt(self, reason: str) -> str:
        mark = f"header {len(self.doubts)} was not saved"
        self.doubts[mark] = reason
        return f"#error {mark}"
