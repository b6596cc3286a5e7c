"""Blocks, and the runtime that joins them. Only `stream.receiving` needs PyTorch."""

from argand.stream.block import Block, Source
from argand.stream.items import Frames, Packet, Samples, Symbols
from argand.stream.runtime import Flowgraph

__all__ = ["Block", "Flowgraph", "Frames", "Packet", "Samples", "Source", "Symbols"]
