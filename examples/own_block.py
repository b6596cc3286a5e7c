"""A block of your own. docs/flowgraphs.md shows how to register it."""

from collections.abc import Iterator
from dataclasses import replace

from argand.graphs import block_type
from argand.stream import Block, Samples


@block_type(takes="samples", gives="samples")
class Gain(Block):
    """Scales the samples by a gain in dB."""

    def __init__(self, gain_db: float = 0.0) -> None:
        self.factor = 10 ** (gain_db / 20)

    def process(self, item: Samples) -> Iterator[Samples]:
        yield replace(item, values=item.values * self.factor)
