"""Describe kernel functions: their source, their parameters, and how they may be launched."""

import re
import threading
import time
import weakref
from functools import cached_property, partial
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver, programs
from cmdbuf.opencl.build_options import noted_build, noted_options, reported_options
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.internals import remembered_source, unmarked
from cmdbuf.opencl.parameters import (
    HANDLE_BYTES,
    OPAQUE_TYPES,
    Parameter,
    ParameterKind,
    described,
    has_plain_parameters,
    may_be_sampler,
    probed,
)
from cmdbuf.opencl.presets import handle_of
from cmdbuf.validation import shown

STARTED = time.time()  # a header that is newer may not be the one that a program was built with
_OWN_HEADER = re.compile(r"#\s*include(?!\s*.pyopencl)")


@attrs.frozen
class LaunchLimits:
    """Hold what a kernel allows on one device, as the checks of a launch need it."""

    group_items: int
    group_shape: tuple[int, ...]
    required_shape: tuple[int, ...] | None
    local_bytes: int
    allows_partial_groups: bool
    max_index: int


class _Twin:
    """Hold a second build of a program, with argument info, while any of its Functions lives."""

    def __init__(self, device: Device, source: str, options: list[str]) -> None:
        # Not from PyOpenCL's cache, which loses argument info.
        self.program = programs.build(
            device, source, [*options, "-cl-kernel-arg-info"], cached=False
        )


_twins: weakref.WeakValueDictionary[object, _Twin] = weakref.WeakValueDictionary()


class Function:
    """Describe a kernel function, apart from any arguments.

    All kernels of one program and name share one Function.
    """

    def __init__(self, kernel: cl.Kernel, program: cl.Program | None, device: Device) -> None:
        self.name = kernel.function_name
        device.require_context(kernel.context.int_ptr, f"kernel {self.name}")
        self.program = program
        self._device = device
        self._built_with = reported_options(program, device.cl)
        # While a kernel of it lives, the driver refuses to build the program into something else.
        self._template = (
            PrivateKernel.clone(handle_of(kernel)) if program is None else self.instantiate()
        )
        self.context_handle = kernel.context.int_ptr
        own_source = program and program.source
        self._has_own_source = bool(own_source)
        self.source = unmarked(own_source) if own_source else remembered_source(kernel)
        self._noted_options, self.build = noted_options(kernel), noted_build(kernel)
        has_options = own_source or self._noted_options.get(device.handle)
        self._usual_options = "" if has_options else programs.array_kernel_options(kernel)
        self.argument_count = kernel.num_args
        self._argument_names = [f"argument {i} of {self.name}" for i in range(self.argument_count)]
        self.passed_checks: set[object] = set()  # for Launch.check
        self._limits: dict[int, LaunchLimits] = {}
        self._valid_sizes: set[tuple[int, int]] = set()
        self.parameters = self._with_samplers(self._find_parameters())
        if program is None:  # the user's arguments came along, and may be freed before next time
            self._blank(self._template)

    def name_of(self, index: int) -> str:
        """Return what an error message calls the argument at `index`."""
        return self._argument_names[index]

    def instantiate(self) -> PrivateKernel:
        """Return a new kernel of this function, whose arguments can be set freely."""
        if self.program is None:
            return PrivateKernel.clone(self._template.handle)
        if (
            reported_options(self.program, self._device.cl) != self._built_with
        ):  # Oclgrind allows it
            raise Error(
                Code.INVALID_PROGRAM_EXECUTABLE,
                f"the program of kernel {self.name} has been built again with other options. "
                "Make a new Program for each set of options",
            )
        return PrivateKernel.create(self.program.int_ptr, self.name)

    def options(self, device: Device) -> list[str] | None:
        """Return the build options, or None if the driver has lost them."""
        options = (
            reported_options(self.program, device.cl)
            or self._noted_options.get(device.handle)
            or self._usual_options
        )
        # PyOpenCL always passes some, so rusticl has dropped them if a cached build has none.
        return programs.split_options(options) if options or self._has_own_source else None

    def limits(self, device: Device) -> LaunchLimits:
        """Return the function's limits on a device, or raise if it cannot run there."""
        if device.context_handle != self.context_handle:
            device.require_context(self.context_handle, f"kernel {self.name}")
        if device.handle not in self._limits:
            self._limits[device.handle] = self._find_limits(device)
        return self._limits[device.handle]

    def check_value_size(self, index: int, size: int) -> None:
        """Raise unless the parameter at `index` takes a value of `size` bytes."""
        if (index, size) in self._valid_sizes:
            return
        accepts = partial(_takes_zeros, self.instantiate(), index)
        expected: int | None = size
        if self.parameters[index].kind is ParameterKind.OPAQUE and size == HANDLE_BYTES:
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

    def check_exec_info(self, name: int, data: bytes) -> None:
        """Raise unless the driver takes this execution info for the kernel."""
        kernel = self.instantiate()
        if code := driver.set_exec_info(kernel.handle, name, len(data), data):
            raise Error(code, f"the driver refuses {len(data)} bytes for {name:#x} in exec_info")

    @cached_property
    def described_parameters(self) -> tuple[Parameter, ...] | None:
        """Return the parameters as the driver describes them, or None if it cannot.

        If the program's own build did not keep that information, it is built a second time.
        """
        parameters = self._describe(self.instantiate())
        options = self.options(self._device)
        if parameters is None and self.source and options is not None:
            key = self._device.context_handle, self._device.handle, self.source, *options
            try:
                self._twin = twin = _twins.get(key) or _twins.setdefault(
                    key, _Twin(self._device, self.source, options)
                )
                return self._describe(PrivateKernel.create(twin.program.int_ptr, self.name))
            except cl.Error:
                return None
        return parameters

    def _find_parameters(self) -> tuple[Parameter, ...]:
        kernel = self.instantiate()
        if parameters := self._describe(kernel):
            return parameters
        has_header = self._mentions(_OWN_HEADER)
        # The second build may take seconds, so it is not made for the sake of another kernel.
        has_opaque_types = self._mentions(OPAQUE_TYPES) and (
            has_header or not self._is_declared_plainly()
        )
        if (has_opaque_types or has_header) and self.described_parameters:
            return self.described_parameters
        otherwise = (
            ParameterKind.VALUE if self.source and not has_opaque_types else ParameterKind.OPAQUE
        )
        return tuple(probed(kernel, index, otherwise) for index in range(self.argument_count))

    def _is_declared_plainly(self) -> bool:
        options = " ".join(self.options(self._device) or ())
        return has_plain_parameters(self.source, options, self.name, self.argument_count)

    def _with_samplers(self, parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
        """Return the parameters, with each typedef of sampler_t marked as a sampler.

        Argument info does not tell such a typedef from a struct, so the compiler is asked.
        """
        has_image = any(each.kind is ParameterKind.IMAGE for each in parameters)
        if not has_image and not self._mentions(OPAQUE_TYPES):
            return parameters

        def resolved(parameter: Parameter) -> Parameter:
            answer = self._ask(f"__builtin_types_compatible_p({parameter.type_name}, sampler_t)")
            kinds = {0: ParameterKind.VALUE, 1: ParameterKind.SAMPLER, None: ParameterKind.OPAQUE}
            return attrs.evolve(parameter, kind=kinds[answer])

        return tuple(resolved(each) if may_be_sampler(each) else each for each in parameters)

    def _mentions(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, [self.source, *(self.options(self._device) or ())]))

    def _describe(self, kernel: PrivateKernel) -> tuple[Parameter, ...] | None:
        return described(kernel, self.argument_count) if self._device.version >= (1, 2) else None

    def _measure(self, index: int) -> int | None:
        """Return the size of a parameter's type, if the compiler can be asked."""
        parameters = self.described_parameters
        return self._ask(f"sizeof({parameters[index].type_name})") if parameters else None

    def _ask(self, expression: str) -> int | None:
        """Return the value of a C expression in this program, or None if it fails to build."""
        options = self.options(self._device)
        if not self.source or options is None:
            return None
        try:
            return programs.evaluate(self._device, self.source, options, [expression])[0]
        except cl.Error:
            return None

    def _blank(self, kernel: PrivateKernel) -> None:
        """Set each argument to null or zero. Images and samplers have no such value."""
        for index, parameter in enumerate(self.parameters):
            if parameter.kind in (ParameterKind.IMAGE, ParameterKind.SAMPLER, ParameterKind.QUEUE):
                continue
            code = driver.set_kernel_argument(kernel.handle, index, HANDLE_BYTES, None)
            if code in (Code.INVALID_ARG_VALUE, Code.INVALID_ARG_SIZE):
                any(_takes_zeros(kernel, index, size) for size in range(1, 129))

    def _allows_partial_groups(self, device: Device, group: tuple[int, ...]) -> bool:
        if device.version >= (3, 0) and not device.cl.non_uniform_work_group_support:
            return False
        if device.version >= (2, 1) and not self._has_own_source:
            # Its options are not those that it was compiled with. An empty range runs nothing,
            # but its other dimensions are checked.
            size = [each + 1 for each in group]
            size[group.index(min(group))] = 0
            self._blank(kernel := self.instantiate())
            code = kernel.launch(device.side_queue, size, group)
            return code != Code.INVALID_WORK_GROUP_SIZE
        options = " ".join(self.options(device) or ())
        is_recent = re.search(r"-cl-std=CL([23]|C\+\+)", options)
        return bool(is_recent) and "-cl-uniform-work-group-size" not in options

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
        shape = tuple(required) if any(required) else None
        return LaunchLimits(
            group_items=group_items,
            group_shape=tuple(device.cl.max_work_item_sizes),
            required_shape=shape,
            local_bytes=driver.query_number(*subject, names.LOCAL_MEM_SIZE),
            allows_partial_groups=self._allows_partial_groups(device, shape or (2, 1, 1)),
            max_index=2**device.cl.address_bits - 1,
        )


def _takes_zeros(kernel: PrivateKernel, index: int, size: int) -> bool:
    return not driver.set_kernel_argument(kernel.handle, index, size, bytes(size))


_functions: weakref.WeakValueDictionary[object, Function] = weakref.WeakValueDictionary()
_registry = threading.RLock()
_CACHE = "_cmdbuf_function"


def function_of(kernel: Any, device: Device) -> Function:
    """Return the Function of a PyOpenCL kernel."""
    if not isinstance(kernel, cl.Kernel):
        raise Error(Code.INVALID_KERNEL, f"kernel must be a pyopencl.Kernel, not {shown(kernel)}")
    function: Function | None = getattr(kernel, _CACHE, None)
    if function is None:
        try:
            program = kernel.program
        except cl.LogicError:  # Intel forgets a released program, even if its kernels live on
            program = None
        handle = program.int_ptr if program else handle_of(kernel)
        key = (handle, kernel.function_name, reported_options(program, device.cl))
        with _registry:
            function = _functions.get(key) or Function(kernel, program, device)
            if program is not None:
                _functions[key] = function
        setattr(kernel, _CACHE, function)  # beside PyOpenCL's own cached answers
    return function
