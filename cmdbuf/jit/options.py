"""The options of `jit`, `scan` and `while_loop`."""

from typing import Any, NamedTuple

from cmdbuf.kernels import require_compiler
from cmdbuf.validation import flag


class Options(NamedTuple):
    """The options of a jitted function or a loop, checked."""

    optimize: bool | None
    strict: bool

    @classmethod
    def of(cls, optimize: Any, strict: Any) -> "Options":
        if optimize is not None and (optimize := flag(optimize, "optimize")):
            require_compiler("optimize=True")
        return cls(optimize, flag(strict, "strict"))

    def or_else(self, other: "Options") -> "Options":
        optimize = other.optimize if self.optimize is None else self.optimize
        return Options(optimize, self.strict or other.strict)
