"""Argand: a neural MIMO receiver for software-defined radio."""
