"""Blocks, and the runtime that joins them. Importing this package does not import PyTorch."""

from argand.stream.block import Block, Source
from argand.stream.items import Frames, Packet, Samples, Symbols
from argand.stream.runtime import Flowgraph

__all__ = ["Block", "Flowgraph", "Frames", "Packet", "Samples", "Source", "Symbols"]
