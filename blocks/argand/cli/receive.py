"""`argand receive`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from argand.cli import options
from argand.stream.load import MAX_DELAY_S, LoadShedder
from argand.stream.runtime import LATENCY_S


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
    payloads: Annotated[
        str | None,
        Option(
            metavar="FILE", help="A file, or -, for the bytes of the packets that pass their CRC."
        ),
    ] = None,
    receiver: options.ReceiverName = "neural",
    rounds: options.Rounds = None,
    code: options.Code = None,
    device: options.DeviceName = options.Device.auto,
    threads: options.Threads = None,
    latency_ms: options.LatencyMs = 1e3 * LATENCY_S,
    max_delay_ms: Annotated[
        float, Option(min=1, help="When live: drop frames that are this late; inf never drops.")
    ] = 1e3 * MAX_DELAY_S,
    socket: options.Socket = options.InSocket.sub,
    antennas: options.Antennas = None,
    datatype: options.DatatypeName = "cf32_le",
    key: options.Key = None,
    tags: options.Tags = None,
    samples: options.SampleLimit = None,
    timeout: options.Timeout = None,
    output_socket: Annotated[
        options.OutSocket, Option(help="For outputs that are URLs.")
    ] = options.OutSocket.pub,
    output_tags: Annotated[bool, Option(help="Send symbols with GNU Radio's tag header.")] = True,
    force: options.Force = False,
) -> None:
    """Find and decode frames in a recording or a live stream."""
    from argand.cli.endpoints import open_input
    from argand.cli.status import run_with_status
    from argand.errors import ArgandError
    from argand.io.file_sinks import PacketLogSink, PayloadSink, SigmfSink
    from argand.io.outputs import check_outputs
    from argand.io.zmq_sinks import ZmqPacketSink, ZmqSymbolSink
    from argand.io.zmq_source import is_url
    from argand.stream import Block, Flowgraph
    from argand.stream.meters import PacketMeter, SampleMeter
    from argand.waveform import load_waveform

    link = load_waveform(waveform)
    streams = link.layout.streams
    air = open_input(
        sources,
        antennas,
        streams,
        samples,
        socket=socket,
        datatype=datatype,
        key=key,
        tags=tags,
        timeout_s=timeout,
        gather_s=latency_ms / 1e3,
    )
    if air.sample_rate_hz not in (None, link.sample_rate_hz):
        link = load_waveform(waveform, air.sample_rate_hz)
    link.check_source(air.antennas, air.sample_rate_hz)

    if packets == payloads == "-":
        raise ArgandError("--packets and --payloads cannot both go to standard output")
    if payloads and is_url(payloads):
        raise ArgandError(
            "--payloads takes a file; to send payloads as PDUs, give the URL to --packets"
        )
    lossless = not air.source.live
    symbol_sinks: list[Block] = []
    packet_sinks: list[Block] = []
    if symbols and is_url(symbols):
        symbol_sinks.append(ZmqSymbolSink(symbols, output_socket, lossless, tags=output_tags))
    elif symbols:
        layout = f"Soft symbols, one channel per stream, {link.layout.data_elements} to a frame"
        symbol_sinks.append(SigmfSink(Path(symbols), streams, layout))
    if packets and is_url(packets):
        packet_sinks.append(ZmqPacketSink(packets, output_socket, lossless))
    elif packets:
        packet_sinks.append(PacketLogSink(None if packets == "-" else Path(packets)))
    if payloads:
        packet_sinks.append(PayloadSink(None if payloads == "-" else Path(payloads)))
    written = [path for sink in symbol_sinks + packet_sinks for path in sink.files]
    check_outputs(
        written,
        [*air.files, *link.files, Path(receiver), *filter(None, [code])],
        force,
        air.source.live,
    )

    # Everything that can be wrong has been checked before these imports, which take seconds.
    from argand.cli.tuning import tune_process
    from argand.io.weights import load_classes
    from argand.receivers import choose_device, load_receiver
    from argand.stream.receiving import connect_receiver

    cores, place, own = tune_process(air.source.live), choose_device(device), load_classes(code)
    model = load_receiver(receiver, link, place, rounds=rounds, own=own, packets_only=not symbols)
    graph, load = Flowgraph(air.source, latency_ms / 1e3), LoadShedder(max_delay_ms / 1e3)
    equaliser, deframer = connect_receiver(graph, link, model, air.antennas, load, threads or cores)
    sample_meter, packet_meter = SampleMeter(), PacketMeter()
    graph.connect(air.source, sample_meter)
    graph.connect(deframer, packet_meter)
    for feed, sinks in ((equaliser, symbol_sinks), (deframer, packet_sinks)):
        for sink in sinks:
            graph.connect(feed, sink)
            if isinstance(sink, ZmqSymbolSink | ZmqPacketSink):
                print(
                    f"Sending {'packets' if feed is deframer else 'symbols'} on {sink.url}",
                    file=sys.stderr,
                )
    run_with_status(graph, sample_meter, packet_meter, air.samples, load)
