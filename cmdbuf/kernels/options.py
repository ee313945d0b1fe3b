"""A program's build options are parsed here, and those that rule out a merge are refused."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

from cmdbuf.kernels import Unproved

# These mean the same in a merged program. Any other may let the compiler round differently there.
_CARRIED = (
    *("-cl-std=", "-cl-denorms-are-zero", "-cl-single-precision-constant", "-cl-opt-disable"),
    "-cl-fp32-correctly-rounded-divide-sqrt",
)
BEFORE_1_2 = frozenset({"-cl-std=CL1.0", "-cl-std=CL1.1"})
_HARMLESS = ("-w", "-Werror", "-g", "-cl-kernel-arg-info", "-cl-uniform-work-group-size")


class BuildOptions(NamedTuple):
    """The options that a merged program carries over, and those that the preprocessor needs."""

    carried: tuple[str, ...] = ()
    definitions: tuple[tuple[str, str], ...] = ()
    include_path: tuple[str, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Sort the words of an option string, or raise Unproved for one that is not safe."""
        carried, definitions, include_path = [], [], []
        rest = iter(words)
        for word in rest:
            if word.startswith("-I"):
                include_path.append((word[2:] or next(rest, "")).strip('"'))
            elif word.startswith("-D"):
                name, equals, body = (word[2:] or next(rest, "")).partition("=")
                if {'"', "'", "\\"} & {*name, *body}:
                    raise Unproved(f"drivers read the quotes in its option -D {name} differently")
                definitions.append((name, body if equals else "1"))
            elif word.startswith(_CARRIED):
                carried.append(word)
            elif word not in _HARMLESS:
                raise Unproved(f"it is built with {word}, under which merging may change results")
        return cls(tuple(carried), tuple(definitions), tuple(include_path))

    def check_header(self, path: str, started: float) -> None:
        """Raise Unproved unless a header is surely the file that the driver read."""
        status, name = os.stat(path), os.path.basename(path)
        if max(status.st_mtime, status.st_ctime) > started:
            raise Unproved(f"{path} has changed since cmdbuf was imported")
        is_shadowed = os.path.exists(name) and not os.path.samefile(name, path)
        if is_shadowed or not all(map(os.path.isabs, self.include_path)):
            raise Unproved(f"which {name} it includes depends on the working directory")
