"""Where control information lies among a grant's data, by TS 38.212 sections 6.2.7 and 6.3.2.4.

It takes whole elements, spread over the band, on symbols that have no pilots. The ACK starts after
the first pilots, where the channel is best known, and the CSI at the first such symbol. A user may
have missed the downlink that it should acknowledge. So an ACK of one or two bits moves nothing: it
punctures elements that are reserved for it whether it comes or not.
"""

import math
from typing import NamedTuple

import numpy as np

from argand.errors import ArgandError, about
from argand.fec.control import ControlCode
from argand.fec.polar import crc_bits
from argand.waveform.joint import ControlField

FIELDS = ("ack", "csi1", "csi2")
_LONGEST_PUNCTURING = 2


class Uci(NamedTuple):
    """A grant's keys for its control information. The tuples follow FIELDS."""

    bits: tuple[int, int, int]
    betas: tuple[float | None, float | None, float | None]
    alpha: float | None


class Multiplex(NamedTuple):
    """As the fields of a `Codeword`."""

    block_elements: np.ndarray
    control: tuple[ControlField, ...]
    puncturing: str | None


def multiplex(
    uci: Uci, data: np.ndarray, rows: list[int], layers: int, bits: int, block_bits: int
) -> Multiplex:
    """Share out an allocation's data elements.

    Args:
        data: [symbol, subcarrier] bool.
        rows: the symbols that have pilots.
        bits: per symbol.
        block_bits: of all code blocks, with their filler.
    """
    if not uci.alpha:
        raise ArgandError("control information needs uci_alpha")
    free = data.copy()
    free[rows] = False
    after_pilots = rows[0]
    room, late_room = int(free.sum()), int(free[after_pilots:].sum())
    budget = math.ceil(round(uci.alpha * room, 6))

    def wanted(field: int, size: int, most: int) -> int:
        if not (beta := uci.betas[field]):
            raise ArgandError(f"this control information needs beta_{FIELDS[field]}")
        return min(math.ceil((size + crc_bits(size)) * beta * room / block_bits), most)

    ack_bits, csi1_bits, csi2_bits = uci.bits
    most_ack = math.ceil(round(uci.alpha * late_room, 6))
    punctures = ack_bits <= _LONGEST_PUNCTURING
    ack_count = wanted(0, max(ack_bits, _LONGEST_PUNCTURING), most_ack)
    ack = for_ack = _spread(free, after_pilots, ack_count)
    if punctures:
        ack = _spread(for_ack, 0, wanted(0, ack_bits, most_ack) if ack_bits else 0)
    csi1_count = wanted(1, csi1_bits, budget - ack_count) if csi1_bits else 0
    csi1 = _spread(free & ~for_ack, 0, csi1_count)
    taken = csi1 if punctures else csi1 | ack
    csi2_count = wanted(2, csi2_bits, budget - int(taken.sum())) if csi2_bits else 0
    csi2 = _spread(free & ~taken, 0, csi2_count)

    fields = []
    for name, size, mask in zip(FIELDS, uci.bits, (ack, csi1, csi2), strict=True):
        if size:
            elements = np.flatnonzero(mask[data])
            with about(f"{name}_bits"):
                code = ControlCode(size, len(elements) * layers, bits)
            fields.append(ControlField(name, code, elements))
    left = np.flatnonzero(~(taken | csi2)[data])
    return Multiplex(left, tuple(fields), "ack" if punctures and ack_bits else None)


def _spread(free: np.ndarray, first_symbol: int, count: int) -> np.ndarray:
    """Take `count` of the `free` elements: whole symbols, and then evenly across the last."""
    taken = np.zeros_like(free)
    for symbol in range(first_symbol, len(free)):
        if count <= 0:
            break
        places = np.flatnonzero(free[symbol])
        taken[symbol, places[:: max(1, len(places) // count)][:count]] = True
        count -= len(places)
    return taken
