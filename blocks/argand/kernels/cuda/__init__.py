"""The backend for NVIDIA GPUs. `stages` and `ldpc` need the `cuda` extra."""
