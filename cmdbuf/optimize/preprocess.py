"""Build options and the preprocessor: from a program as written to plain OpenCL C."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import pcpp
import pyopencl as cl

from cmdbuf import programs
from cmdbuf.devices import Device
from cmdbuf.optimize import Unproved

# These mean the same in a merged program. Any other may let the compiler round differently there.
_CARRIED = (
    *("-cl-std=", "-cl-denorms-are-zero", "-cl-single-precision-constant", "-cl-opt-disable"),
    "-cl-fp32-correctly-rounded-divide-sqrt",
)
_IDLE = ("-w", "-Werror", "-g", "-cl-kernel-arg-info", "-cl-uniform-work-group-size")


@attrs.frozen
class Options:
    carried: tuple[str, ...] = ()
    definitions: tuple[str, ...] = ()
    include_path: tuple[str, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Options":
        carried, definitions, include_path = [], [], []
        rest: Iterator[str] = iter(words)
        for word in rest:
            if word.startswith(("-D", "-I")):
                value = word[2:] or next(rest, "")
                if word[1] == "I":
                    include_path.append(value.strip('"'))
                elif '"' in value or "'" in value:
                    raise Unproved(f"drivers read the quotes in its option -D {value} differently")
                else:
                    name, equals, body = value.partition("=")
                    definitions.append(f"{name} {body if equals else 1}")
            elif word.startswith(_CARRIED):
                carried.append(word)
            elif word not in _IDLE:
                raise Unproved(f"it is built with {word}, under which merging may change results")
        return cls(tuple(carried), tuple(definitions), tuple(include_path))


class _Preprocessor(pcpp.Preprocessor):
    """Notes each macro that a condition asks about and the source does not define."""

    def __init__(self) -> None:
        super().__init__()
        self.line_directive = None
        self.tested: set[str] = set()
        self.evaluated: set[str] = set()
        self.faults: list[str] = []

    def on_unknown_macro_in_defined_expr(self, token: Any) -> bool:
        self.tested.add(token.value)
        return False

    def on_unknown_macro_in_expr(self, name: str) -> int:
        self.evaluated.add(name)
        return 0

    def on_unknown_macro_function_in_expr(self, name: str) -> Any:
        self.faults.append(f"the unknown macro {name}")
        return lambda _: 0

    def on_error(self, file: str, line: int, message: str) -> None:
        self.faults.append(message)

    def on_directive_unknown(self, directive: Any, *_: Any) -> bool | None:
        if directive.value == "pragma":
            return None  # which keeps it
        if directive.value != "warning":
            self.faults.append(f"#{directive.value}")
        return True


def preprocess(source: str, options: Options, device: Device) -> str:
    """The driver's own macros are not guessed at: its compiler is asked for them."""
    answers: dict[tuple[str, bool], int | None] = {}
    while True:
        preprocessor = _Preprocessor()
        preprocessor.undef("__PCPP__")
        for folder in options.include_path:
            preprocessor.add_path(folder)
        for (name, needs_value), value in sorted(answers.items()):
            if value is not None:
                preprocessor.define(f"{name} {value if needs_value else name}")
        for definition in options.definitions:
            preprocessor.define(definition)
        text = io.StringIO()
        preprocessor.parse(source)
        preprocessor.write(text)
        questions = {(name, False) for name in preprocessor.tested}
        questions |= {(name, True) for name in preprocessor.evaluated}
        if not questions - answers.keys():
            break
        answers |= _ask(sorted(questions - answers.keys()), options, device)
    if preprocessor.faults:
        raise Unproved(f"its source cannot be preprocessed: {preprocessor.faults[0]}")
    return text.getvalue()


def _ask(
    questions: list[tuple[str, bool]], options: Options, device: Device
) -> dict[tuple[str, bool], int | None]:
    undefined = -(2**62)
    expressions = [
        f"#ifdef {name}\n{name if needs_value else 1}\n#else\n{undefined}L\n#endif"
        for name, needs_value in questions
    ]
    try:
        values = programs.evaluate(device, "", options.carried, expressions)
    except cl.Error:
        names = ", ".join(name for name, _ in questions)
        raise Unproved(f"the driver gave no value for one of the macros {names}") from None
    pairs = zip(questions, values, strict=True)
    return {question: None if value == undefined else value for question, value in pairs}
