"""The OpenCL loader layer: cl_khr_command_buffer for programs in any language."""
