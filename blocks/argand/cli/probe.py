"""`argand probe`"""

import time
from typing import Annotated

from typer import Option

from argand.cli import options

_WAIT_S = 5.0


def probe(
    sources: options.Sources,
    waveform: Annotated[
        str | None,
        Option("--waveform", "-w", help="Measure the skew on its frames, not by correlation."),
    ] = None,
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
    """Show a source's format, rate and loss, and each antenna's level, clipping, DC and skew."""
    from argand.cli.sourcing import add_source
    from argand.graphs import Graph, block_type
    from argand.inspection.probing import Probe
    from argand.io.zeromq.sockets import is_url
    from argand.io.zeromq.sources import UnknownSource
    from argand.waveform import load_waveform

    graph = Graph()
    if antennas is None and len(sources) == 1 and is_url(sources[0]):
        listening = {"socket": socket, "key": key, "tags": tags, "timeout_s": timeout}
        air = UnknownSource(sources[0], datatype=datatype or "cf32_le", **listening)
        graph.add(block_type(gives="samples")(lambda: air.limit(samples).at_rate(sample_rate_hz)))
    else:
        add_source(
            graph, sources, socket, antennas, datatype, key, tags, samples, timeout, sample_rate_hz
        )
    graph.add(block_type(takes="samples")(Probe), "probe")
    graph.build()
    frames_of = load_waveform(waveform, graph.source.sample_rate_hz) if waveform else None
    if frames_of:
        frames_of.require_fixed_format("probe's --waveform")
    seen: Probe = graph["probe"]
    began = None
    for run in graph.source:
        if run is not None:
            seen.process(run)
            began = began or time.monotonic()
        if graph.source.live and began and time.monotonic() - began > seconds:
            break
    print(*seen.describe(graph.source, frames_of), sep="\n")
    if antennas is None and (graph.source.format.startswith("raw") or not graph.source.shows_loss):
        print("\nThis source does not tell how many antennas it interleaves; give --antennas.")
