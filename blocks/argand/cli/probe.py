"""`argand probe`"""

import time
from typing import Annotated

from typer import Option

from argand.cli import options

_WAIT_S = 5.0


def probe(
    sources: options.Sources,
    seconds: Annotated[float, Option(min=0, help="For a URL: how long to listen.")] = 2.0,
    socket: options.Socket = options.InSocket.sub,
    antennas: options.Antennas = None,
    datatype: options.DatatypeName = None,
    sample_rate_hz: options.SampleRate = None,
    key: options.Key = None,
    tags: options.Tags = None,
    samples: options.SampleLimit = None,
    timeout: options.Timeout = _WAIT_S,
) -> None:
    """Show a source's format, rate and loss, and each antenna's level, clipping and DC."""
    from argand.cli.sourcing import add_source
    from argand.graphs import Graph, block_type
    from argand.inspection.probing import Probe
    from argand.io.sockets import is_url
    from argand.io.zmq_sources import count_antennas

    notes = []
    if antennas is None and len(sources) == 1 and is_url(sources[0]):
        antennas = count_antennas(sources[0], datatype or "cf32_le", socket, key, timeout)
        if antennas is None:
            notes.append("A stream without tags does not tell its antennas; give --antennas.")
        antennas = antennas or 1
    graph = Graph()
    add_source(
        graph, sources, socket, antennas, datatype, key, tags, samples, timeout, sample_rate_hz
    )
    graph.add(block_type(takes="samples")(Probe), "probe")
    graph.build()
    seen: Probe = graph["probe"]
    began = None
    for run in graph.source:
        if run is not None:
            seen.process(run)
            began = began or time.monotonic()
        if graph.source.live and began and time.monotonic() - began > seconds:
            break
    print(*seen.describe(graph.source), *notes, sep="\n")
