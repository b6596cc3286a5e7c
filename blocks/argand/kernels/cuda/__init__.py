"""Twins for NVIDIA GPUs. `graphs` needs only PyTorch; the rest need the `cuda` extra."""
