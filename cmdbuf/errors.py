"""Define the exceptions, and the OpenCL codes that they carry."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import pyopencl as cl


class Code(IntEnum):
    """List the OpenCL error codes that cmdbuf raises."""

    OUT_OF_RESOURCES = -5
    OUT_OF_HOST_MEMORY = -6
    PROFILING_INFO_NOT_AVAILABLE = -7
    MEM_COPY_OVERLAP = -8
    IMAGE_FORMAT_MISMATCH = -9
    MISALIGNED_SUB_BUFFER_OFFSET = -13
    EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14
    INVALID_VALUE = -30
    INVALID_DEVICE = -33
    INVALID_CONTEXT = -34
    INVALID_COMMAND_QUEUE = -36
    INVALID_MEM_OBJECT = -38
    INVALID_SAMPLER = -41
    INVALID_PROGRAM_EXECUTABLE = -45
    INVALID_KERNEL = -48
    INVALID_ARG_INDEX = -49
    INVALID_ARG_VALUE = -50
    INVALID_ARG_SIZE = -51
    INVALID_KERNEL_ARGS = -52
    INVALID_WORK_DIMENSION = -53
    INVALID_WORK_GROUP_SIZE = -54
    INVALID_WORK_ITEM_SIZE = -55
    INVALID_GLOBAL_OFFSET = -56
    INVALID_EVENT_WAIT_LIST = -57
    INVALID_OPERATION = -59
    INVALID_GLOBAL_WORK_SIZE = -63
    INVALID_DEVICE_QUEUE = -70
    INVALID_COMMAND_BUFFER_KHR = -1138
    INVALID_SYNC_POINT_WAIT_LIST_KHR = -1139
    INCOMPATIBLE_COMMAND_QUEUE_KHR = -1140
    INVALID_MUTABLE_COMMAND_KHR = -1141


def code_name(code: int) -> str:
    """Return the name of an OpenCL error code, without `CL_`."""
    try:
        return Code(code).name
    except ValueError:
        return cl.status_code.to_string(code, "error %d")


class Error(cl.Error):
    """A call was refused, or a submission failed. `code` is the OpenCL error code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(int(code), message)

    @property
    def code(self) -> int:
        """Return the OpenCL error code."""
        return int(self.args[0])

    @property
    def what(self) -> str:
        """Return the message, without the code."""
        return str(self.args[1])

    @property
    def routine(self) -> str:
        """Return "cmdbuf", where PyOpenCL's errors name an OpenCL function."""
        return "cmdbuf"

    def __str__(self) -> str:
        return f"{self.what} [{code_name(self.code)}]"


class CapacityError(Error):
    """A command buffer, or its pool, has no room for what was asked of it."""


class SyncPointOverflowError(CapacityError):
    """A command buffer has more commands than it has sync-point ids."""


class CaptureError(Error):
    """The captured code did something that a replay would not repeat faithfully."""


def named(subject: str, error: cl.Error) -> Error:
    """Return an OpenCL error as one of ours, with what it is about ahead of its message."""
    if isinstance(error, Error):
        return type(error)(error.code, f"{subject}: {error.what}")
    return Error(getattr(error, "code", Code.INVALID_VALUE), f"{subject}: {error}")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put what a block works on ahead of the message of any OpenCL error that it raises."""
    try:
        yield
    except cl.Error as error:
        raise named(subject, error) from None
