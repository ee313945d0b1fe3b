"""Preprocessed OpenCL C as tokens: picking out one kernel, and turning it into a function.

Rewriting is done on tokens so that every expression reaches the compiler exactly as written.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

import attrs

from cmdbuf.optimize import Unproved

Tokens = list[str]

_TOKEN = re.compile(
    r"""\#[^\n]*                              # a pragma
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | \.?\d(?:[eEpP][+-]|[\w.])*
    | \w+ | \+\+ | -- | -> | && | \|\| | <<=? | >>=? | [-+*/%&|^<>=!]= | \.\.\. | \S""",
    re.VERBOSE,
)
_KEYWORDS = ("kernel", "global", "local", "constant", "private", "generic")
_SPELLINGS = {
    **{word: f"__{word}" for word in _KEYWORDS},
    "__attribute": "__attribute__",
    "__inline": "inline",
    "__inline__": "inline",
    "__const": "const",
}
_PROMISES = {"restrict", "__restrict", "__restrict__"}  # which hold for one launch only
_OPENERS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
WORK_ITEM_FUNCTIONS = {
    *("get_global_id", "get_global_size", "get_global_offset", "get_work_dim"),
    *("get_local_id", "get_local_size", "get_group_id", "get_num_groups"),
}


@attrs.frozen
class Declaration:
    """One declaration or definition at file scope."""

    tokens: Tokens
    function: str | None

    @property
    def is_pragma(self) -> bool:
        return self.tokens[0].startswith("#")


def closer(tokens: Tokens, at: int) -> int:
    """Where the bracket that opens at `at` closes."""
    depth = 0
    for index in range(at, len(tokens)):
        depth += _OPENERS.get(tokens[index], 0)
        if not depth:
            return index
    raise Unproved("its source has unbalanced brackets")


def split(tokens: Tokens, separator: str) -> list[Tokens]:
    parts: list[Tokens] = [[]]
    depth = 0
    for token in tokens:
        depth += _OPENERS.get(token, 0)
        if token == separator and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def without_attributes(tokens: Tokens) -> Tokens:
    kept, at = [], 0
    while at < len(tokens):
        if tokens[at] == "__attribute__":
            at = closer(tokens, at + 1)
        else:
            kept.append(tokens[at])
        at += 1
    return kept


@lru_cache(maxsize=8)
def declarations(text: str) -> list[Declaration]:
    words = (_SPELLINGS.get(word, word) for word in _TOKEN.findall(text))
    tokens = [word for word in words if word not in _PROMISES]
    if "_Pragma" in tokens:
        raise Unproved("its program uses _Pragma. Write #pragma")
    found, start, at = [], 0, 0
    while at < len(tokens):
        token = tokens[at]
        is_body = token == "{" and _function_name(tokens[start:at]) is not None
        if token in _OPENERS:
            at = closer(tokens, at)
        at += 1
        if is_body or token == ";" or (token.startswith("#") and at == start + 1):
            found.append(Declaration(tokens[start:at], _function_name(tokens[start:at])))
            start = at
    return found


def _function_name(tokens: Tokens) -> str | None:
    plain = without_attributes(tokens)
    for at, token in enumerate(plain):
        if token in ("typedef", "=", "{", "["):
            return None
        if token == "(":
            return plain[at - 1]
    return None


def needed_by(kernel: str, everything: list[Declaration]) -> list[Declaration]:
    """The kernel and whatever it may refer to, so that the rest need not even parse."""
    if not any(each.function == kernel for each in everything):
        raise Unproved("its definition was not found in its program's source")
    offers = []
    for each in everything:
        names = {token for token in without_attributes(each.tokens) if token.isidentifier()}
        offers.append({each.function} if each.function else names - _LANGUAGE)
    wanted, chosen = {kernel}, {at for at, each in enumerate(everything) if each.is_pragma}
    while fresh := {at for at, names in enumerate(offers) if names & wanted} - chosen:
        chosen |= fresh
        wanted.update(*(everything[at].tokens for at in fresh))
    return [everything[at] for at in sorted(chosen)]


_LANGUAGE = {
    *("typedef", "struct", "union", "enum", "const", "static", "unsigned", "signed", "sizeof"),
    *("char", "short", "int", "long", "float", "double", "uchar", "ushort", "uint", "ulong"),
    *("__constant", "__global", "void"),
}


@attrs.frozen
class Entry:
    """The parts of a kernel's definition."""

    parameters: list[Tokens]
    statements: list[Tokens]  # of its body, cut at each top-level semicolon

    @classmethod
    def of(cls, definition: Declaration) -> "Entry":
        tokens = definition.tokens
        opening = tokens.index(str(definition.function)) + 1
        closing = closer(tokens, opening)
        parameters = [each for each in split(tokens[opening + 1 : closing], ",") if each[1:]]
        return cls(parameters, split(tokens[tokens.index("{", closing) + 1 : -1], ";"))


def is_local_variable(statement: Tokens) -> bool:
    head = split(statement, "=")[0]
    head = head[: head.index("[")] if "[" in head else head
    return "__local" in head and not {"*", "(", "{"} & set(without_attributes(head))


def run_once(body: Tokens) -> Tokens:
    """With the loop that ends it cut down to the first pass, which lets a compiler vectorize it."""
    keyword = body.index("for")
    closing = closer(body, keyword + 1)
    start = split(body[keyword + 2 : closing], ";")[0]
    return [*body[:keyword], "{", *start, "; do {", *body[closing + 1 :], "} while (0); }"]


def rewritten(
    tokens: Tokens,
    prefix: str,
    names: Collection[str],
    functions: Collection[str],
    *,
    in_body: bool,
) -> str:
    """File-scope names get the prefix, and every function is handed the work-item's ids."""

    def words() -> Iterator[str]:
        depth, at = int(in_body), 0
        while at < len(tokens):
            token, at = tokens[at], at + 1
            depth += {"{": 1, "}": -1}.get(token, 0)
            if token in WORK_ITEM_FUNCTIONS:
                yield f"cmdbuf_{token}"
            elif token.startswith("#"):
                yield f"\n{token}\n"
            elif token != "__kernel":
                yield prefix + token if token in names else token
            if token in functions and tokens[at : at + 1] == ["("]:
                at += 2 if tokens[at + 1 : at + 3] == ["void", ")"] else 1
                yield "(cmdbuf_item" if depth else "(cmdbuf_ids cmdbuf_item"
                yield "" if tokens[at] == ")" else ","

    return " ".join(words())
