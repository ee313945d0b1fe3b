"""Define the sizes of a kernel launch, and check them."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from cmdbuf.errors import Code, Error
from cmdbuf.opencl.functions import LaunchLimits
from cmdbuf.validation import flag, naturals


class Geometry(NamedTuple):
    """Hold a launch's global size, local size and global offset."""

    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None = None
    offset: tuple[int, ...] | None = None

    @staticmethod
    def of(global_size: Any, local_size: Any, offset: Any, g_times_l: bool = False) -> "Geometry":
        """Return the geometry for the sizes of a PyOpenCL call.

        With `g_times_l`, the global size and the offset count work-groups.
        """
        size = naturals(global_size, "global_size", Code.INVALID_GLOBAL_WORK_SIZE)
        if offset is not None:
            offset = naturals(offset, "global_offset", Code.INVALID_GLOBAL_OFFSET)
        if local_size is None:
            return _shared(size, None, offset)
        local = naturals(local_size, "local_size", Code.INVALID_WORK_GROUP_SIZE)
        if flag(g_times_l, "g_times_l"):
            dimensions = max(len(size), len(local))
            size += (1,) * (dimensions - len(size))
            local += (1,) * (dimensions - len(local))
            size = tuple(map(int.__mul__, size, local))
            if offset is not None and len(offset) == dimensions:
                offset = tuple(map(int.__mul__, offset, local))
        return _shared(size, local, offset)

    @property
    def items(self) -> int:
        return math.prod(self.global_size)

    @property
    def groups(self) -> int:
        assert self.local_size is not None
        pairs = zip(self.global_size, self.local_size, strict=True)
        return math.prod(-(-size // local) for size, local in pairs)

    @property
    def is_uniform(self) -> bool:
        """Return whether every work-group is whole."""
        return not any(map(int.__mod__, self.global_size, self.local_size or ()))

    def completed(self, limits: LaunchLimits) -> "Geometry":
        """Return the geometry with the kernel's reqd_work_group_size, if it has no local size."""
        if self.local_size is not None or limits.required_shape is None:
            return self
        return self._replace(local_size=limits.required_shape[: len(self.global_size)])

    def check(self, limits: LaunchLimits, kernel: str) -> None:
        """Raise unless a kernel with these limits can be launched with these sizes."""
        size, dimensions = self.global_size, len(self.global_size)
        if not 1 <= dimensions <= 3:
            raise Error(Code.INVALID_WORK_DIMENSION, f"global_size {size} must have 1 to 3 entries")
        for name, other in ("local_size", self.local_size), ("global_offset", self.offset):
            if other is not None and len(other) != dimensions:
                raise Error(
                    Code.INVALID_WORK_DIMENSION,
                    f"{name} {other} and global_size {size} differ in their number of entries",
                )
        if max(*size, self.items) > limits.max_index:
            raise Error(Code.INVALID_GLOBAL_WORK_SIZE, f"global_size {size} overflows size_t")
        if self.offset and max(map(int.__add__, size, self.offset)) > limits.max_index:
            raise Error(Code.INVALID_GLOBAL_OFFSET, f"global_offset {self.offset} overflows size_t")
        if self.local_size is not None:
            self._check_local(self.local_size, limits, kernel)

    def _check_local(self, local: tuple[int, ...], limits: LaunchLimits, kernel: str) -> None:
        if not 0 < math.prod(local) <= limits.group_items:
            fault = f"must make a group of 1 to {limits.group_items} work-items"
        elif limits.required_shape not in (None, (*local, 1, 1)[:3]):
            fault = f"differs from the kernel's reqd_work_group_size {limits.required_shape}"
        elif any(map(int.__gt__, local, limits.group_shape)):
            raise Error(
                Code.INVALID_WORK_ITEM_SIZE,
                f"local_size {local} of {kernel} exceeds the device's {limits.group_shape}",
            )
        elif not self.is_uniform and not limits.allows_partial_groups:
            fault = f"does not divide global_size {self.global_size}"
        else:
            return
        raise Error(Code.INVALID_WORK_GROUP_SIZE, f"local_size {local} of {kernel} {fault}")

    def __str__(self) -> str:
        parts = [("", self.global_size), ("/", self.local_size), (" from ", self.offset)]
        return "".join(mark + "x".join(map(str, sizes)) for mark, sizes in parts if sizes)


_shared = lru_cache(maxsize=256)(Geometry)
