"""Seeing what a source holds and what the receiver made of it."""
