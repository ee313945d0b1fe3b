"""Kernel functions: their source, their parameters, and how they may be launched."""

import re
import shlex
import threading
import time
import weakref
from functools import cached_property
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver, programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.internals import remembered_source
from cmdbuf.opencl.parameters import HANDLE_BYTES, OPAQUE_TYPES, Kind, Parameter, described, probed

STARTED = time.time()  # a header that is newer may not be the one that a program was built with


@attrs.frozen
class LaunchLimits:
    group_items: int
    group_shape: tuple[int, ...]
    required_shape: tuple[int, ...] | None
    local_bytes: int
    allows_partial_groups: bool
    max_index: int


class Function:
    """A kernel function, apart from any arguments. Kernels of one program and name share it."""

    def __init__(self, kernel: cl.Kernel, program: cl.Program | None, device: Device) -> None:
        self.name = kernel.function_name
        device.require_context(kernel.context.int_ptr, f"kernel {self.name}")
        self.program = program
        self._template = PrivateKernel.clone(kernel.int_ptr) if program is None else None
        self.context_handle = kernel.context.int_ptr
        self.source = (program and program.source) or remembered_source(kernel)
        self.argument_count = kernel.num_args
        self.passed_checks: set[object] = set()  # for Launch.check
        self._device = device
        self._limits: dict[int, LaunchLimits] = {}
        self._valid_sizes: set[tuple[int, int]] = set()
        self.parameters = self._find_parameters()
        for index, parameter in enumerate(self.parameters):
            if self._template and parameter.kind in (Kind.POINTER, Kind.LOCAL):
                # The user's arguments came along, and may be freed before the next clone.
                driver.set_kernel_argument(self._template.handle, index, HANDLE_BYTES, None)

    def name_of(self, index: int) -> str:
        return f"argument {index} of {self.name}"

    def instantiate(self) -> PrivateKernel:
        if self.program is not None:
            return PrivateKernel.create(self.program.int_ptr, self.name)
        assert self._template is not None
        return PrivateKernel.clone(self._template.handle)

    def options(self, device: Device) -> list[str] | None:
        """The build options; None if they are lost."""
        if self.program is None:
            return None
        options = self.program.get_build_info(device.cl, cl.program_build_info.OPTIONS)
        # PyOpenCL always passes some, so rusticl has dropped them if a cached build has none.
        return shlex.split(options, posix=False) if options or self.program.source else None

    def limits(self, device: Device) -> LaunchLimits:
        device.require_context(self.context_handle, f"kernel {self.name}")
        if device.handle not in self._limits:
            self._limits[device.handle] = self._find_limits(device)
        return self._limits[device.handle]

    def check_value_size(self, index: int, size: int) -> None:
        if (index, size) in self._valid_sizes:
            return
        kernel = self.instantiate()

        def accepts(size: int) -> bool:
            return not driver.set_kernel_argument(kernel.handle, index, size, bytes(size))

        expected: int | None = size
        if self.parameters[index].kind is Kind.OPAQUE and size == HANDLE_BYTES:
            pass  # a null image or sampler can crash the driver
        elif not size or not accepts(size):
            expected = next(filter(accepts, range(128, 0, -1)), None)  # PoCL also takes 3/4
        elif accepts(size + 1):  # PoCL takes any size for a struct or a typedef
            expected = self._measure(index) or size
        if expected != size:
            raise Error(
                Code.INVALID_ARG_SIZE,
                f"{self.name_of(index)} has {size} bytes, but the kernel takes "
                f"{expected or 'another size'}. Pass a numpy scalar of the parameter's type",
            )
        self._valid_sizes.add((index, size))

    @cached_property
    def described_parameters(self) -> tuple[Parameter, ...] | None:
        """The driver's own account, from a second build if the first did not keep it."""
        parameters = self._describe(self.instantiate())
        options = self.options(self._device)
        if parameters is None and self.source and options is not None:
            try:  # not from PyOpenCL's cache, which loses argument info
                twin = programs.build(
                    self._device, self.source, [*options, "-cl-kernel-arg-info"], cached=False
                )
                return self._describe(PrivateKernel.create(twin.int_ptr, self.name))
            except cl.Error:
                return None
        return parameters

    def _find_parameters(self) -> tuple[Parameter, ...]:
        kernel = self.instantiate()
        if parameters := self._describe(kernel):
            return parameters
        has_opaque_types = OPAQUE_TYPES.search(self.source)
        if has_opaque_types and self.described_parameters:
            return self.described_parameters
        otherwise = Kind.VALUE if self.source and not has_opaque_types else Kind.OPAQUE
        return tuple(probed(kernel, index, otherwise) for index in range(self.argument_count))

    def _describe(self, kernel: PrivateKernel) -> tuple[Parameter, ...] | None:
        return described(kernel, self.argument_count) if self._device.version >= (1, 2) else None

    def _measure(self, index: int) -> int | None:
        options = self.options(self._device)
        if not self.source or options is None or not self.described_parameters:
            return None
        expression = f"sizeof({self.described_parameters[index].type_name})"
        try:
            return programs.evaluate(self._device, self.source, options, [expression])[0]
        except cl.Error:
            return None

    def _is_built_for(self, device: Device) -> bool:
        if self.program is None:
            return True
        devices = self.program.devices
        if len(devices) > 1 and device.cl in devices:
            # PoCL 3 claims success for a device left out of the build, and then crashes on it.
            sizes = self.program.binary_sizes
            return any(sizes[devices.index(device.cl) :][:1])
        return device.cl in devices

    def _find_limits(self, device: Device) -> LaunchLimits:
        kernel, names = self.instantiate(), cl.kernel_work_group_info
        subject = (driver.get_work_group_info, kernel.handle, device.handle)
        try:
            is_built = self._is_built_for(device)
            group_items = driver.query_number(*subject, names.WORK_GROUP_SIZE)
        except cl.Error:
            is_built = False
        if not is_built:
            raise Error(
                Code.INVALID_PROGRAM_EXECUTABLE,
                f"the program of kernel {self.name} was not built for {device.name}",
            )
        if device.quirks.understates_work_group_size:
            group_items = device.cl.max_work_group_size
        required = memoryview(driver.query(*subject, names.COMPILE_WORK_GROUP_SIZE)).cast("P")
        options = " ".join(self.options(device) or ())
        return LaunchLimits(
            group_items=group_items,
            group_shape=tuple(device.cl.max_work_item_sizes),
            required_shape=tuple(required) if any(required) else None,
            local_bytes=driver.query_number(*subject, names.LOCAL_MEM_SIZE),
            allows_partial_groups=bool(re.search(r"-cl-std=CL[23]", options))
            and "-cl-uniform-work-group-size" not in options
            and (device.version < (3, 0) or bool(device.cl.non_uniform_work_group_support)),
            max_index=2**device.cl.address_bits - 1,
        )


_functions: weakref.WeakValueDictionary[tuple[int, str], Function] = weakref.WeakValueDictionary()
_registry = threading.RLock()
_CACHE = "_cmdbuf_function"


def function_of(kernel: Any, device: Device) -> Function:
    if not isinstance(kernel, cl.Kernel):
        raise Error(Code.INVALID_KERNEL, f"expected a pyopencl.Kernel, not {kernel!r}")
    function: Function | None = getattr(kernel, _CACHE, None)
    if function is None:
        try:
            program = kernel.program
        except cl.LogicError:  # Intel forgets a released program, even if its kernels live on
            program = None
        key = ((program or kernel).int_ptr, kernel.function_name)
        with _registry:
            function = _functions.get(key) or Function(kernel, program, device)
            if program is not None:
                _functions[key] = function
        setattr(kernel, _CACHE, function)  # beside PyOpenCL's own cached answers
    return function
