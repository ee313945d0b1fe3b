"""Calls on the system's loader, which stand for those of a C library."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

LOADER = ctypes.CDLL("libOpenCL.so.1")
SOURCE = b"""#ifndef OFFSET
#define OFFSET 1
#endif
kernel void axpb(global float *out, global float *x, float a) {
    out[get_global_id(0)] = a * x[get_global_id(0)] + OFFSET;
}"""
READ_WRITE, COPY_HOST_PTR, REGION, BYTES = 1, 32, 0x1220, 32


def call(name, *arguments):
    """Returns the handle that a clCreate function makes."""
    function = getattr(LOADER, f"cl{name}")
    function.restype = c_void_p if name.startswith("Create") else ctypes.c_int
    handles = (getattr(each, "int_ptr", each) for each in arguments)
    result = function(*(c_void_p(each) if type(each) is int else each for each in handles))
    assert bool(result) == name.startswith("Create"), (name, result)
    return result


def enqueue(name, queue, *operands, after=None):
    waits = (1, byref(c_void_p(after))) if after else (0, 0)
    call(f"Enqueue{name}", queue, *operands, *waits, byref(event := c_void_p()))
    return event.value


def sizes(*numbers):
    return (c_size_t * len(numbers))(*numbers)
