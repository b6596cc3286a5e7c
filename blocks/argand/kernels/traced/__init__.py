"""Per-element steps, each written once and traced into CPU vectors or CUDA threads."""
