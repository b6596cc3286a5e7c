"""Formats in which each user has an allocation of its own, and those may overlap.

    subcarriers ->  | user 0 | users 0 and 1 | user 1 |
                     patch 0      patch 1      patch 2

A patch is a run of subcarriers that has the same users throughout, so it is an ordinary uncoded
`FrameFormat`. A user's `Codeword` runs through its shares of the patches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from argand.fec import TransportBlock
from argand.fec.control import ControlCode
from argand.waveform.constellation import Constellation
from argand.waveform.format import FrameFormat
from argand.waveform.sequences import scrambling_signs


class ControlField(NamedTuple):
    """Some bits that ride beside a transport block, on all layers of their own `elements`."""

    name: str
    code: ControlCode
    elements: np.ndarray


@dataclass(frozen=True, eq=False)
class Codeword:
    """What one user sends on its data elements. Soft bits are [layer, bit, element].

    Attributes:
        spread_bins: with transform precoding, the size of the DFT that each symbol's data take.
        block_elements: those that carry the block; None if there are no control fields.
        puncturing: the name of a field that takes the place of whatever else lies on its elements.
    """

    block: TransportBlock
    elements: int
    spread_bins: int = 0
    block_elements: np.ndarray | None = None
    control: tuple[ControlField, ...] = ()
    puncturing: str | None = None

    @cached_property
    def constellation(self) -> Constellation:
        """Of all its symbols, before any DFT."""
        return Constellation(self.block.bits_per_symbol)

    def encode(self, payload: bytes, control: Mapping[str, np.ndarray], seed: int) -> np.ndarray:
        """The block's bytes, and each field's bits -> symbols [element, layer]."""
        flips = self._flips(seed, slice(self.elements))
        bits = flips.copy()
        # A copy, as the code's large tables for encoding would stay in the caches with it.
        coded = replace(self.block).encode([payload]).reshape(-1, *flips.shape[1:])
        bits[slice(None) if self.block_elements is None else self.block_elements] ^= coded
        for name, code, elements in sorted(self.control, key=lambda f: f.name == self.puncturing):
            its_flips = flips[elements].reshape(code.symbols, -1)
            bits[elements] = code.encode(control[name], its_flips).reshape(-1, *flips.shape[1:])
        return self.spread(self.constellation.map(bits).T).T

    def spread(self, symbols: np.ndarray) -> np.ndarray:
        """[..., element] from the constellation -> what goes on the subcarriers."""
        if not self.spread_bins:
            return symbols
        by_symbol = symbols.reshape(-1, self.spread_bins)
        return np.fft.fft(by_symbol, norm="ortho").reshape(symbols.shape)

    def block_llr(self, llr: np.ndarray, seed: int) -> np.ndarray:
        """The LLRs of all elements -> those of the block's, descrambled."""
        assert self.block_elements is not None
        descrambled = llr * self._signs(seed)[..., : self.elements]
        return self._punctured(descrambled).take(self.block_elements, -1)

    def prior(self, block_prior: np.ndarray, seed: int) -> np.ndarray:
        """The reverse of `block_llr`, with zeros on the control fields."""
        prior = np.zeros((*block_prior.shape[:2], self.elements), np.float32)
        prior[..., self.block_elements] = block_prior
        return self._punctured(prior) * self._signs(seed)[..., : self.elements]

    def decode_control(self, llr: np.ndarray, seed: int) -> dict[str, np.ndarray | None]:
        """Each field's bits, or None where they are in doubt."""
        fields = {}
        for name, code, elements in self.control:
            seen = llr if name == self.puncturing else self._punctured(llr.copy())
            its_llr = np.nan_to_num(np.moveaxis(seen[..., elements], -1, 0)).reshape(
                code.symbols, -1
            )
            fields[name] = code.decode(its_llr, self._flips(seed, elements).reshape(its_llr.shape))
        return fields

    def _punctured(self, soft_bits: np.ndarray) -> np.ndarray:
        """The same array, with zeros on the field that punctures."""
        for name, _, elements in self.control:
            if name == self.puncturing:
                soft_bits[..., elements] = 0
        return soft_bits

    def _signs(self, seed: int) -> np.ndarray:
        return scrambling_signs(seed, self.block.layers, self.block.bits_per_symbol, self.elements)

    def _flips(self, seed: int, elements: slice | np.ndarray) -> np.ndarray:
        """[element, layer, bit] uint8"""
        return np.moveaxis(self._signs(seed)[..., elements] < 0, -1, 0).astype(np.uint8, order="C")


class Patch(NamedTuple):
    """Some symbols and subcarriers, and what is sent on them.

    Attributes:
        symbols: of the slot.
        bins: counted from the lowest of all patches.
        users: those of `JointFormat.shares` that are the format's, in its order.
        is_sent: [stream, symbol] bool; None if all streams last from its first symbol to its last.
    """

    format: FrameFormat
    symbols: slice
    bins: slice
    users: tuple[int, ...]
    is_sent: np.ndarray | None = None


class Share(NamedTuple):
    """One user's streams in one patch, where its own `elements` lie on the patch's `places`.

    Both are None if the patch has just the user's elements.
    """

    patch: int
    streams: range
    elements: np.ndarray | None = None
    places: np.ndarray | None = None


class JointFormat(NamedTuple):
    """Patches, and each user's shares of them."""

    patches: tuple[Patch, ...]
    shares: tuple[tuple[Share, ...], ...]
