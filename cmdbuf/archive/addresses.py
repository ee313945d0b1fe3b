"""Find addresses of shared virtual memory (SVM) in saved data, since they cannot travel."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cmdbuf.errors import Code, Error
from cmdbuf.ir.launch import Launch
from cmdbuf.kernels import Unproved, has_compiler
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Storage
from cmdbuf.opencl.parameters import ParameterKind

_POINTER_TO_NUMBERS = re.compile(r"((unsigned |u)?(short|int)|half|float|double)\d* ?\*")


def may_load_addresses(launch: Launch, device: Device) -> bool:
    """Return whether a kernel may follow an address that it finds in memory.

    Its source tells, or failing that, whether it has a pointer to anything that could hold one.
    """
    if launch.exec_info:
        return True
    if has_compiler():
        from cmdbuf.kernels.effects import ANY
        from cmdbuf.kernels.source import kernel_of

        with suppress(Unproved):
            touches = kernel_of(launch.function, device).effects.touches
            return any(each.parameter == ANY for each in touches)
    parameters = launch.function.described_parameters or launch.function.parameters
    pointers = (each.type_name for each in parameters if each.kind is ParameterKind.POINTER)
    return not all(map(_POINTER_TO_NUMBERS.fullmatch, pointers))


class AddressFinder:
    """Look for the addresses of some pieces of SVM."""

    def __init__(self, targets: Sequence[Storage]) -> None:
        ranges = np.array(sorted((e.start, e.start + e.size) for e in targets), np.uintp)
        self._starts, self._stops = ranges[:, 0], np.maximum.accumulate(ranges[:, 1])

    def checked(self, pieces: Iterable[Any], what: str) -> Iterator[Any]:
        """Yield the pieces of some data, and raise at one that has such an address."""
        for piece in pieces:
            self.refuse_any(piece, what)
            yield piece

    def refuse_any(self, data: Any, what: str) -> None:
        """Raise if an aligned word of the data is such an address."""
        given = np.frombuffer(data, np.uint8)
        words = given[: len(given) - len(given) % self._starts.itemsize].view(np.uintp)
        words = words[(words >= self._starts[0]) & (words <= self._stops[-1])]
        if (words <= self._stops[np.searchsorted(self._starts, words, "right") - 1]).any():
            raise Error(
                Code.INVALID_OPERATION,
                f"{what} holds an address in SVM, which would mean nothing in another process. "
                "Store offsets instead",
            )
