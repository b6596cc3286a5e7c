"""Hand-written vector kernels, and the CPU backend of the turbo loop."""
