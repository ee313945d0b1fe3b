"""This module tests that a driver's math functions give the same bits for scalars and vectors.

Intel's compiler calls another variant of a function for each width of vector, and chooses the width
anew in a merged kernel. The variants are meant to agree, but it has a library for each instruction
set, and `rsqrt` shows that they need not. So each function is tried on the device itself.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from cmdbuf.kernels import Unproved, builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device

# The arguments of the functions that work on each component alone. The others, such as `dot`, `mix`
# and `native_recip`, are expanded in place, where their rounding may depend on the code around.
_ARGUMENTS = {
    r"a?(sin|cos|tan)(h|pi)?|exp(2|10|m1)?|r?sqrt|cbrt|log(2|10|1p|b)?|erfc?|[lt]gamma": "x",
    r"atan2(pi)?|powr?|hypot|fmod|remainder|fdim|nextafter|m(ax|in)mag": "x, y",
    r"pown|rootn|ldexp": "x, n",
    r"sincos|fract|modf": "x, &second",
}
_DTYPES: dict[str, type[np.floating]] = {"float": np.float32, "double": np.float64}
_WIDTHS = (1, 2, 4, 8, 16)
_SAMPLES = 2**15
_KERNEL = """
kernel void width{width}(global {kind} *xs, global {kind} *ys, global int{suffix} *ns,
                         global {kind} *results) {{
    const size_t i = get_global_id(0);
    {kind} x = xs[i], y = ys[i], second = 0;
    int{suffix} n = ns[i];
    results[i] = {call};
    results[i + get_global_size(0)] = second;
}}"""


class _Function(NamedTuple):
    name: str
    scalar: str  # the type that it works on

    @property
    def call(self) -> str | None:
        """Return the text of a call, or None if the function cannot be tested."""
        given = [text for names, text in _ARGUMENTS.items() if re.fullmatch(names, self.name)]
        return f"{self.name}({given[0]})" if given and self.scalar in _DTYPES else None


_answers: dict[object, bool] = {}  # by device, options and function


def check(kernel: Kernel, device: Device) -> None:
    """Raise Unproved if a kernel calls a math function that may round differently once merged."""
    if device.compiler.has_one_math_library:
        return
    functions = _functions_in(kernel.nodes())
    untestable = [f for f in functions if not (f.call and device.compiler.has_math_by_width)]
    for function in untestable or functions:
        if untestable or not _is_steady(function, device, kernel.options.carried):
            raise Unproved(
                f"it calls {function.name}, which this driver may round differently once merged"
            )


def _functions_in(nodes: Iterable[AstNode]) -> list[_Function]:
    calls = (n for n in nodes if n.kind is AstKind.BUILTIN and builtins.LIBRARY.fullmatch(n.name))
    return sorted({_Function(each.name, min(each.type.scalars)) for each in calls})


def _is_steady(function: _Function, device: Device, options: tuple[str, ...]) -> bool:
    key = device.handle, options, function
    if key not in _answers:
        try:
            _answers[key] = len(_results(function, device, options)) == 1
        except cl.Error:
            return False
    return _answers[key]


def _results(function: _Function, device: Device, options: tuple[str, ...]) -> set[bytes]:
    """Return the different results that a function's variants give for the same samples."""
    source = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" * (function.scalar == "double")
    for width in _WIDTHS:
        suffix = str(width) * (width > 1)
        kind = function.scalar + suffix
        source += _KERNEL.format(width=width, suffix=suffix, kind=kind, call=function.call)
    program, queue = programs.build(device, source, options), device.side_queue
    random, dtype = np.random.default_rng(0), _DTYPES[function.scalar]
    exponents = random.integers(-8, 9, _SAMPLES, np.int32)
    operands = [
        cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each)
        for each in (_samples(random, dtype), _samples(random, dtype), exponents)
    ]
    values, found = np.empty(2 * _SAMPLES, dtype), set()
    results = cl.Buffer(device.context, cl.mem_flags.WRITE_ONLY, values.nbytes)
    # Work-items run as scalars in groups of 1, and the driver makes vectors of a larger group.
    for width, group in (*((each, 1) for each in _WIDTHS), (1, 64)):
        kernel = cl.Kernel(program, f"width{width}")
        kernel(queue, (_SAMPLES // width,), (group,), *operands, results)
        cl.enqueue_copy(queue, values, results)
        values[np.isnan(values)] = np.nan  # whose sign and payload are left open
        found.add(values.tobytes())
    return found


def _samples(random: np.random.Generator, dtype: type[np.floating]) -> np.ndarray:
    """Return ordinary numbers, special ones, and random bits, in a random order."""
    special = [
        0.0,
        -0.0,
        0.5,
        1,
        -1,
        2,
        -3,
        np.inf,
        -np.inf,
        np.nan,
        np.finfo(dtype).smallest_subnormal,
    ]
    samples = np.frombuffer(random.bytes(_SAMPLES * np.dtype(dtype).itemsize), dtype).copy()
    half, few = _SAMPLES // 2, _SAMPLES // 16
    samples[:half] = random.standard_normal(half) * 2.0 ** random.integers(-6, 7, half)
    samples[-few:] = random.choice(np.array(special, dtype), few)
    return random.permutation(samples)
