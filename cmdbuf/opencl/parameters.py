"""Find out what a kernel's parameters take, as far as the driver will say."""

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
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_PLAIN_PARAMETER = re.compile(
    r"[\w\s]+\*[\w\s*]+"
    r"|\s*((const|unsigned|(__)?private|(u?(char|short|int|long)|half|float|double)\d*)\s+)+\w+\s*"
)


class ParameterKind(Enum):
    """List what a parameter can take. Each value is the phrase that error messages use."""

    POINTER = "a buffer, SVM or None"
    LOCAL = "LocalMemory"
    VALUE = "a scalar, vector or struct"
    IMAGE = "an image"
    SAMPLER = "a sampler"
    QUEUE = "a device-side queue"
    OPAQUE = "a value, image or sampler"  # where neither source nor driver says which


@attrs.frozen
class Parameter:
    """Describe one parameter of a kernel."""

    kind: ParameterKind
    type_name: str = ""
    is_read_only: bool = False
    is_write_only: bool = False

    @property
    def hides_its_kind(self) -> bool:
        """Return whether the parameter is an image or a sampler behind a typedef."""
        return self.kind in (ParameterKind.IMAGE, ParameterKind.SAMPLER) and not OPAQUE_TYPES.match(
            self.type_name
        )


def may_be_sampler(parameter: Parameter) -> bool:
    """Return whether a parameter that looks like a value has a type that may be a typedef."""
    return parameter.kind is ParameterKind.VALUE and not _NOT_A_TYPEDEF.fullmatch(
        parameter.type_name
    )


def has_plain_parameters(source: str, options: str, name: str, count: int) -> bool:
    """Return whether a kernel's text shows `count` parameters, each a pointer or a number.

    Where a macro or a typedef could hide an image or a sampler, the answer is no.
    """
    text = _COMMENT.sub(" ", source.replace("\\\n", ""))
    macros = set(re.findall(r"(?:#\s*define\s|-D)\s*(\w+)", f"{text}\n{options}"))
    lists = re.findall(rf"\b{re.escape(name)}\s*\(([^)]*)", text)

    def is_plain(parameter: str) -> bool:
        has_macro = "*" not in parameter and not macros.isdisjoint(parameter.split())
        return bool(_PLAIN_PARAMETER.fullmatch(parameter)) and not has_macro

    declared = [each.split(",") for each in lists]
    is_declared = bool(declared) and name not in macros
    return is_declared and all(len(e) == count and all(map(is_plain, e)) for e in declared)


def described(kernel: PrivateKernel, count: int) -> tuple[Parameter, ...] | None:
    """Return the parameters from the kernel's argument info, or None if the build dropped that."""
    try:
        return tuple(_parameter(kernel.handle, index) for index in range(count))
    except Error:
        return None


def probed(kernel: PrivateKernel, index: int, otherwise: ParameterKind) -> Parameter:
    """Return what a parameter is, judged by the arguments that the driver accepts for it.

    Only pointers and local memory may be given no value, and of those only a pointer takes a null.
    """
    if driver.set_kernel_argument(kernel.handle, index, HANDLE_BYTES, None):
        return Parameter(otherwise)
    is_local = driver.set_kernel_argument(kernel.handle, index, HANDLE_BYTES, bytes(HANDLE_BYTES))
    return Parameter(ParameterKind.LOCAL if is_local else ParameterKind.POINTER)


def _parameter(kernel: int, index: int) -> Parameter:
    subject, names = (driver.get_argument_info, kernel, index), cl.kernel_arg_info
    spaces, accesses = cl.kernel_arg_address_qualifier, cl.kernel_arg_access_qualifier
    space = driver.query_number(*subject, names.ADDRESS_QUALIFIER)
    type_name = driver.query_text(*subject, names.TYPE_NAME)
    qualifiers = driver.query_number(*subject, names.TYPE_QUALIFIER)
    access = driver.query_number(*subject, names.ACCESS_QUALIFIER)
    only = access == accesses.READ_ONLY, access == accesses.WRITE_ONLY
    if opaque := OPAQUE_TYPES.fullmatch(type_name.split(" ")[-1]):
        kind = {"sampler_t": ParameterKind.SAMPLER, "queue_t": ParameterKind.QUEUE}.get(
            opaque[0], ParameterKind.IMAGE
        )
        return Parameter(kind, opaque[0], *only)
    if qualifiers & optional.ARGUMENT_IS_PIPE:
        return Parameter(ParameterKind.OPAQUE, type_name)
    if access != accesses.NONE and space == spaces.GLOBAL and "*" not in type_name:
        return Parameter(ParameterKind.IMAGE, type_name, *only)  # by a typedef
    if space in (spaces.GLOBAL, spaces.CONSTANT):
        is_const = space == spaces.CONSTANT or qualifiers & cl.kernel_arg_type_qualifier.CONST
        return Parameter(ParameterKind.POINTER, type_name, bool(is_const))
    return Parameter(
        ParameterKind.LOCAL if space == spaces.LOCAL else ParameterKind.VALUE, type_name
    )
