"""What the stages are for a waveform with headers."""

from functools import partial
from typing import TYPE_CHECKING

from argand.graphs.setup import Setup
from argand.runtime.parallel import default_threads, in_parallel
from argand.stream import Block
from argand.waveform.headers import HeaderWaveform

if TYPE_CHECKING:
    from argand.phy.turbo import Receiver


def header_synchroniser(setup: Setup, waveform: HeaderWaveform, offset_hz: float | None) -> Block:
    """The shipped estimator reads the headers, whatever the equaliser's is."""
    from argand.receivers import load_receiver
    from argand.stream.headers.receiving import HeaderSynchroniser
    from argand.stream.headers.warming import warm_up_finder

    graph = setup.graph
    backend = graph.keep(load_receiver, "neural", waveform).backend
    block = HeaderSynchroniser(waveform, backend, graph.load, offset_hz)
    graph.warm_ups.append(partial(warm_up_finder, waveform, backend))
    graph.counters.append(lambda: dict(block.finder.counts))
    graph.explainers.append(block.explain)
    return block


def header_equaliser(
    setup: Setup, waveform: HeaderWaveform, receiver: "Receiver", threads: int
) -> list[Block]:
    """A recording can wait for the kernels of a new number of streams, if it has any."""
    from argand.stream.headers.receiving import HeaderEqualiser
    from argand.stream.headers.warming import warm_up_bodies

    graph = setup.graph
    if graph.source.live:
        graph.warm_ups.append(partial(warm_up_bodies, waveform, receiver, setup.antennas or 1))
    # A live stream leaves no core free here, as a busy channel needs two.
    threads = threads if graph.threads else default_threads(live=False)
    return in_parallel(HeaderEqualiser(receiver, graph.load), threads, joins=graph.source.live)
