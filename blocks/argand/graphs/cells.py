"""What the stages are for a waveform with grants."""

from functools import partial
from typing import TYPE_CHECKING

from argand.graphs.setup import Setup
from argand.stream import Block
from argand.waveform.nr.grant_logs import GrantFeed
from argand.waveform.nr.scheduled import NrCell

if TYPE_CHECKING:
    from argand.phy.turbo import Receiver

_TRIAL_ROUNDS = 4  # for the blocks that confirm a lock


def cell_synchroniser(setup: Setup, cell: NrCell, offset_hz: float | None) -> list[Block]:
    """With what listens for the grants, if they are live."""
    graph, log = setup.graph, cell.log
    graph.counters.append(lambda: {"bad grants": log.bad_lines})

    from argand.io.zeromq.grants import GrantListener
    from argand.stream.uplink.receiving import CellSynchroniser

    receiver = graph.keep(_trial_receiver, cell)
    warm_up_later(setup, cell, receiver, hardware=False)  # its trials model no radios
    block = CellSynchroniser(cell, receiver, graph.load, offset_hz)
    graph.explainers.append(block.finder.search.explain)
    if not isinstance(log, GrantFeed):
        return [block]
    graph.counters.append(lambda: {"late grants": log.late})
    return [block, GrantListener(log)]


def _trial_receiver(cell: NrCell) -> "Receiver":
    from argand.receivers import load_receiver

    return load_receiver("neural", cell, rounds=_TRIAL_ROUNDS, packets_only=True)


def warm_up_later(setup: Setup, cell: NrCell, receiver: "Receiver", hardware: bool) -> None:
    """Before the stream starts. `hardware` is as for `Receiver.warm_up`."""
    from argand.stream.uplink.warming import warm_up_cell

    link = cell, receiver, setup.antennas or 1
    setup.graph.warm_ups.append(partial(warm_up_cell, *link, hardware))
