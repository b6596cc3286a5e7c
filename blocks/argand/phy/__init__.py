"""Receiver maths as batched PyTorch. Axes and signs are fixed in docs/conventions.md."""
