"""The driver and PyOpenCL as cmdbuf sees them: devices, queues, kernels and memory."""
