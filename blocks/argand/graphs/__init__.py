"""Flowgraphs of named blocks, from Python or from a file. See docs/flowgraphs.md."""

from argand.graphs.building import Graph
from argand.graphs.files import load_graph
from argand.graphs.setup import Setup, block_type

__all__ = ["Graph", "Setup", "block_type", "load_graph"]
