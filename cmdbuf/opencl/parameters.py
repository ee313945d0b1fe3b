"""What a kernel's parameters take, as far as the driver will say."""

import re
from enum import Enum

import attrs
import pyopencl as cl

from cmdbuf.errors import Error
from cmdbuf.opencl import driver, optional
from cmdbuf.opencl.driver import PrivateKernel

HANDLE_BYTES = 8
OPAQUE_TYPES = re.compile(r"\b(image[123]d\w*_t|sampler_t|queue_t)\b")
_NOT_A_TYPEDEF = re.compile(r"|\w+ .*|(u?(char|short|int|long)|half|float|double)\d*")


class Kind(Enum):
    POINTER = "a buffer, SVM or None"
    LOCAL = "LocalMemory"
    VALUE = "a scalar, vector or struct"
    IMAGE = "an image"
    SAMPLER = "a sampler"
    QUEUE = "a device-side queue"
    OPAQUE = "a value, image or sampler"  # where neither source nor driver says which


@attrs.frozen
class Parameter:
    kind: Kind
    type_name: str = ""
    is_read_only: bool = False
    is_write_only: bool = False

    @property
    def hides_its_kind(self) -> bool:
        """Whether it is an image or a sampler under another name."""
        return self.kind in (Kind.IMAGE, Kind.SAMPLER) and not OPAQUE_TYPES.match(self.type_name)


def may_be_sampler(parameter: Parameter) -> bool:
    return parameter.kind is Kind.VALUE and not _NOT_A_TYPEDEF.fullmatch(parameter.type_name)


def described(kernel: PrivateKernel, count: int) -> tuple[Parameter, ...] | None:
    """From the kernel's argument info; None if the build did not keep it."""
    try:
        return tuple(_parameter(kernel.handle, index) for index in range(count))
    except Error:
        return None


def probed(kernel: PrivateKernel, index: int, otherwise: Kind) -> Parameter:
    """Pointers and local memory may be given no value; of those, only a pointer a null."""
    if driver.set_kernel_argument(kernel.handle, index, HANDLE_BYTES, None):
        return Parameter(otherwise)
    is_local = driver.set_kernel_argument(kernel.handle, index, HANDLE_BYTES, bytes(HANDLE_BYTES))
    return Parameter(Kind.LOCAL if is_local else Kind.POINTER)


def _parameter(kernel: int, index: int) -> Parameter:
    subject, names = (driver.get_argument_info, kernel, index), cl.kernel_arg_info
    spaces, accesses = cl.kernel_arg_address_qualifier, cl.kernel_arg_access_qualifier
    space = driver.query_number(*subject, names.ADDRESS_QUALIFIER)
    type_name = driver.query_text(*subject, names.TYPE_NAME)
    qualifiers = driver.query_number(*subject, names.TYPE_QUALIFIER)
    access = driver.query_number(*subject, names.ACCESS_QUALIFIER)
    only = access == accesses.READ_ONLY, access == accesses.WRITE_ONLY
    if opaque := OPAQUE_TYPES.fullmatch(type_name.split(" ")[-1]):
        kind = {"sampler_t": Kind.SAMPLER, "queue_t": Kind.QUEUE}.get(opaque[0], Kind.IMAGE)
        return Parameter(kind, opaque[0], *only)
    if qualifiers & optional.ARGUMENT_IS_PIPE:
        return Parameter(Kind.OPAQUE, type_name)
    if access != accesses.NONE and space == spaces.GLOBAL and "*" not in type_name:
        return Parameter(Kind.IMAGE, type_name, *only)  # by a typedef
    if space in (spaces.GLOBAL, spaces.CONSTANT):
        is_const = space == spaces.CONSTANT or qualifiers & cl.kernel_arg_type_qualifier.CONST
        return Parameter(Kind.POINTER, type_name, bool(is_const))
    return Parameter(Kind.LOCAL if space == spaces.LOCAL else Kind.VALUE, type_name)
