"""Wrap the driver and PyOpenCL: devices, queues, kernels and memory."""
