"""Make a program's source stand alone, with each header in the place of its #include."""

import re
from pathlib import Path

import pyopencl as cl

from cmdbuf.archive.container import require_within
from cmdbuf.archive.format import MAX_NESTING, MAX_TEXT_BYTES
from cmdbuf.errors import Code, Error
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function

_COMMENT = r"/\*[\s\S]*?\*/|//(?:\\\n|.)*"
_LITERAL = r""""(?:\\[\s\S]|[^"\\\n])*"|'(?:\\[\s\S]|[^'\\\n])*'"""
# Comments and literals are matched too, so that nothing within one is taken for a directive.
_DIRECTIVE = re.compile(
    rf"^(?:[ \t]|/\*(?:(?!\*/).)*\*/)*#[ \t]*(\w+)((?:{_COMMENT}|{_LITERAL}|\\\n|.)*)"
    rf"|{_COMMENT}|{_LITERAL}",
    re.MULTILINE,
)
_HEADER_NAME = re.compile(r'\s*(?:"([^"\n]*)"|<([^>\n]*)>)')
_GUARD = re.compile(
    r"#\s*(?:pragma\s+once|(?:ifndef|if\s*!\s*defined)[\s(]*(\w+)[\s\S]*#\s*define\s+\1\b)"
)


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
    inliner = _Inliner(function, folders)
    source = inliner.inlined(source, ())
    if inliner.doubts:  # they may all be in branches that the preprocessor skips
        try:
            programs.build(device, source, options, cached=False)
        except cl.Error as error:
            met = (doubt for mark, doubt in inliner.doubts.items() if mark in str(error))
            raise _refusal(next(met, f"it does not build with its headers: {error}")) from None
    return source, options


def _refusal(reason: str) -> Error:
    return Error(Code.INVALID_OPERATION, reason)


class _Inliner:
    """Replace each #include, in every branch, since another driver may take another."""

    def __init__(self, function: Function, folders: list[Path]) -> None:
        self.doubts: dict[str, str] = {}  # by the text of the #error that stands for each
        self._build, self._folders = function.build, folders
        self._numbers: dict[Path, int] = {}
        self._size = 0

    def inlined(self, text: str, within: tuple[Path, ...]) -> str:
        """Return a text with its headers. `within` has the headers that lead to it, and itself."""
        self._size += len(text)
        require_within(self._size, MAX_TEXT_BYTES, "bytes of source")
        text = text.replace("\r\n", "\n")
        directives = [each for each in _DIRECTIVE.finditer(text) if each[1]]
        if not within and not any(each[1] == "include" for each in directives):
            return text
        pieces, end, line, is_once = [], 0, 1, False
        for directive in directives:
            name, operand = directive[1], re.sub(_COMMENT, " ", directive[2]).strip()
            pieces.append(text[end : directive.start()])
            line += text.count("\n", end, end := directive.end())
            if within and (name, operand) == ("pragma", "once"):
                is_once = True
                continue
            pieces.append(self._header(directive[2], within) if name == "include" else directive[0])
            if name in ("include", "elif", "else", "endif"):  # so that __LINE__ keeps its values
                pieces.append(f"\n#line {line + 1} {_quoted_name(within)}")
        text = "".join([f"#line 1 {_quoted_name(within)}\n", *pieces, text[end:], "\n"])
        if not is_once:
            return text
        guard = f"CMDBUF_HEADER_{self._numbers.setdefault(within[-1], len(self._numbers))}"
        return f"#ifndef {guard}\n#define {guard}\n{text}#endif\n"

    def _header(self, operand: str, within: tuple[Path, ...]) -> str:
        """Return the text that takes the place of one #include."""
        if not (match := _HEADER_NAME.match(operand)):
            return self._doubt(f"its #include {operand.strip()} takes its name from a macro")
        name = match[1] or match[2] or ""
        beside = [within[-1].parent / name] if within and match[1] else []
        in_folders = [folder / name for folder in self._folders]
        in_working_folder = self._build.folder / name
        path = next(filter(Path.is_file, [*beside, *in_folders, in_working_folder]), None)
        if path is None:
            return self._doubt(f"its header {name} cannot be found")
        status, data = path.stat(), path.read_bytes()
        if max(status.st_mtime, status.st_ctime) > self._build.time:
            return self._doubt(f"its header {path} has changed since the program was built")
        # Drivers differ in whether they look there first.
        if (
            path not in beside
            and in_working_folder.is_file()
            and in_working_folder.read_bytes() != data
        ):
            return self._doubt(f"its header {name} may be {path} or {in_working_folder}")
        text = data.decode("utf-8-sig", "replace")
        if (path := path.resolve()) in within and _GUARD.search(text):
            return ""
        if path in within or len(within) >= MAX_NESTING:
            return self._doubt(f"its header {name} includes itself, or is nested too deeply")
        return self.inlined(text, (*within, path))

    def _doubt(self, reason: str) -> str:
        mark = f"header {len(self.doubts)} was not saved"
        self.doubts[mark] = reason
        return f"#error {mark}"


def _quoted_name(within: tuple[Path, ...]) -> str:
    name = re.sub(r"[^\w.-]", "_", within[-1].name, flags=re.ASCII) if within else "program.cl"
    return f'"{name}"'
