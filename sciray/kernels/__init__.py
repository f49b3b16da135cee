"""Dr.Jit kernels that serve several instruments, and their bridge to torch."""
