"""Blocks, and the runtime that joins them. Importing this package does not import PyTorch."""

from argand.runtime.block import Block, Source
from argand.runtime.items import Frames, Packet, Samples, Symbols
from argand.runtime.scheduler import Flowgraph

__all__ = ["Block", "Flowgraph", "Frames", "Packet", "Samples", "Source", "Symbols"]
