"""Record unmodified PyOpenCL code while it runs."""
