"""Provide cl_khr_command_buffer to programs in any language, as an OpenCL loader layer."""
