"""Build options and the preprocessor: from a program as written to plain OpenCL C."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import attrs
import pcpp
import pyopencl as cl

from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import STARTED
from cmdbuf.optimize import Unproved

# These mean the same in a merged program. Any other may let the compiler round differently there.
_CARRIED = (
    *("-cl-std=", "-cl-denorms-are-zero", "-cl-single-precision-constant", "-cl-opt-disable"),
    "-cl-fp32-correctly-rounded-divide-sqrt",
)
_IDLE = ("-w", "-Werror", "-g", "-cl-kernel-arg-info", "-cl-uniform-work-group-size")
_OPERATORS = set("+-*/%&|^<>=!")

Question = tuple[str, bool]  # a macro, and whether its value is needed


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

    def __init__(self, options: Options, answers: dict[Question, int | None]) -> None:
        super().__init__()
        self.expand_linemacro = self.expand_filemacro = self.expand_countermacro = False
        self.questions: set[Question] = set()
        self.faults: list[str] = []
        self._answers = answers
        self._undefined: set[str] = set()
        for name in ("__PCPP__", "__FILE__", "__DATE__", "__TIME__"):
            self.undef(name)
        for folder in options.include_path:
            self.add_path(folder)
        for definition in options.definitions:
            self.define(definition)

    def text(self, source: str) -> str:
        """With a space wherever an expansion has put two tokens side by side that could fuse."""
        self.parse(source)
        tokens = list(iter(self.token, None))
        words = [token.value for token in tokens[:1]]
        for before, token in pairwise(tokens):
            are_names = before.type == token.type == self.t_ID
            are_operators = before.value[-1:] in _OPERATORS and token.value[:1] in _OPERATORS
            is_one_operator = before.value + token.value == "^="  # which pcpp cuts in two
            words.append(" " * (are_names or (are_operators and not is_one_operator)) + token.value)
        return "".join(words)

    def _answer(self, question: Question) -> int | None:
        if question[0] in self._undefined:
            return None
        self.questions.add(question)
        return self._answers.get(question)

    def on_unknown_macro_in_defined_expr(self, token: Any) -> bool:
        return self._answer((token.value, False)) is not None

    def on_unknown_macro_in_expr(self, name: str) -> int:
        return self._answer((name, True)) or 0

    def on_directive_handle(self, directive: Any, tokens: Any, *rest: Any) -> Any:
        if directive.value == "undef":
            self._undefined.add(tokens[0].value)
        return super().on_directive_handle(directive, tokens, *rest)

    def on_file_open(self, is_system: bool, path: str) -> Any:
        if os.path.getmtime(path) > STARTED:
            self.faults.append(f"{path} has changed while this program ran")
        return super().on_file_open(is_system, path)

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
    answers: dict[Question, int | None] = {}
    while True:
        try:
            preprocessor = _Preprocessor(options, answers)
            text = preprocessor.text(source)
        except Exception as error:  # pcpp raises all kinds on input that it does not expect
            raise Unproved(f"its source cannot be preprocessed: {error!r}") from None
        if not (unasked := preprocessor.questions - answers.keys()):
            break
        answers |= _ask(sorted(unasked), options, device)
    if preprocessor.faults:
        raise Unproved(f"its source cannot be preprocessed: {preprocessor.faults[0]}")
    return text


def _ask(questions: list[Question], options: Options, device: Device) -> dict[Question, int | None]:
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
    pairs = list(zip(questions, values, strict=True))
    for (name, _), value in pairs:
        if value != undefined and not 0 <= value < 2**31:  # then its type would matter too
            raise Unproved(f"a condition depends on the driver's macro {name}")
    return {question: None if value == undefined else value for question, value in pairs}
