"""PyOpenCL's allocations and enqueues, and the limits of following its Python."""
