"""The driver: the generated function that places buffers, launches kernels, branches and loops."""
