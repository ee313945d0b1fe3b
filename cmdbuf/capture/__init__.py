"""Recording unmodified PyOpenCL code while it runs."""
