"""`argand receive`"""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from argand.cli import options
from argand.errors import ArgandError
from argand.runtime.load import MAX_DELAY_S
from argand.runtime.scheduler import LATENCY_S


def receive(
    sources: options.Sources,
    waveform: options.WaveformName,
    packets: Annotated[
        str | None,
        Option(
            metavar="TARGET", help="A JSON Lines file, - for standard output, or a URL for PDUs."
        ),
    ] = None,
    symbols: Annotated[
        str | None,
        Option(metavar="TARGET", help="A .sigmf-meta file or a URL, for the soft symbols."),
    ] = None,
    llrs: Annotated[
        str | None, Option(metavar="TARGET", help="The same, for the detector's soft bits.")
    ] = None,
    channel: Annotated[
        str | None, Option(metavar="TARGET", help="The same, for each frame's channel estimate.")
    ] = None,
    payloads: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A file, or -, for the bytes of the packets that pass their CRC or, with no CRC, "
            "that seem to have no wrong bit. If any are left out, it says where and exits with 1.",
        ),
    ] = None,
    pcap: Annotated[
        str | None,
        Option(metavar="FILE", help="A file, or -, for Wi-Fi or NR as Wireshark reads them."),
    ] = None,
    keep_doubtful: Annotated[
        bool,
        Option("--keep-doubtful", help="With no CRC: write payloads that seem wrong too."),
    ] = False,
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="A picture of spectrum, constellations, channel and errors."),
    ] = None,
    annotate: Annotated[
        bool,
        Option("--annotate", help="Write NAME.annotated.sigmf-meta, with each frame marked."),
    ] = False,
    receiver: options.ReceiverName = "neural",
    rounds: options.Rounds = None,
    code: options.Code = None,
    device: options.DeviceName = options.Device.auto,
    threads: options.Threads = None,
    latency_ms: options.LatencyMs = 1e3 * LATENCY_S,
    max_delay_ms: Annotated[
        float | None,
        Option(
            min=1,
            help="When live: drop frames that are this late. "
            f"[default: {1e3 * MAX_DELAY_S:g}; inf for --socket pull or req, whose senders wait]",
        ),
    ] = None,
    socket: options.Socket = options.InSocket.sub,
    antennas: options.Antennas = None,
    datatype: options.DatatypeName = None,
    sample_rate_hz: options.SampleRate = None,
    offset_hz: Annotated[
        float | None,
        Option(help="How far the signal lies above the centre. [default: as the frequencies tell]"),
    ] = None,
    key: options.Key = None,
    tags: options.Tags = None,
    samples: options.SampleLimit = None,
    timeout: options.Timeout = None,
    output_socket: Annotated[
        options.OutSocket, Option(help="For outputs that are URLs.")
    ] = options.OutSocket.pub,
    output_tags: Annotated[bool, Option(help="Send streams with GNU Radio's tag header.")] = True,
    force: options.Force = False,
) -> None:
    """Find and decode frames in a recording or a live stream."""
    from argand.cli.sourcing import add_source
    from argand.cli.status import run_graph
    from argand.graphs import Graph
    from argand.io.zeromq.sockets import is_url

    if [packets, payloads, pcap].count("-") > 1:
        raise ArgandError("only one of --packets, --payloads and --pcap can go to standard output")
    if annotate and is_url(sources[0]):
        raise ArgandError("--annotate needs a recording; make one with argand record")
    graph = Graph(
        waveform, device=device, threads=threads, latency_ms=latency_ms, max_delay_ms=max_delay_ms
    )
    add_source(
        graph, sources, socket, antennas, datatype, key, tags, samples, timeout, sample_rate_hz
    )
    graph.add("synchroniser", offset_hz=offset_hz)
    graph.add("equaliser", receiver=receiver, rounds=rounds, code=code)
    graph.add("decoder").add("diagnosis", offset_hz=offset_hz)
    for content, target in {"symbols": symbols, "llrs": llrs, "channel": channel}.items():
        if target and is_url(target):
            sending = {"url": target, "socket": output_socket, "tags": output_tags}
            graph.add("symbols-out", content, content=content, **sending)
        elif target:
            graph.add("sigmf", content, content=content, path=target)
    if packets and is_url(packets):
        graph.add("pdus-out", "packets", url=packets, socket=output_socket)
    elif packets:
        graph.add("packet-log", path=packets)
    if payloads:
        graph.add("payload-file", path=payloads, keep_doubtful=keep_doubtful)
    if pcap:
        graph.add("pcap", path=pcap, offset_hz=offset_hz)
    if report:
        graph.add("report", path=report)
    if annotate:
        name = re.sub(r"\.sigmf[-.\w]*$", "", sources[0], flags=re.IGNORECASE)
        graph.add("annotated", path=f"{name}.annotated.sigmf-meta", offset_hz=offset_hz)
    graph.build(force)
    for name, url in graph.urls.items():
        if name != "air":
            print(f"Sending {name} on {url}", file=sys.stderr)
    run_graph(graph)
