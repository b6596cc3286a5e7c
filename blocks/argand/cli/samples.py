"""`argand record`, `replay` and `transmit`: the commands that only move samples."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Annotated

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError


def record(
    sources: options.Sources,
    output: Annotated[Path, Option("--output", "-o", help="The .sigmf-meta file to write.")],
    socket: options.Socket = options.InSocket.sub,
    antennas: options.Antennas = None,
    datatype: options.DatatypeName = "cf32_le",
    key: options.Key = None,
    tags: options.Tags = None,
    samples: options.SampleLimit = None,
    timeout: options.Timeout = None,
    force: options.Force = False,
) -> None:
    """Save any source as one cf32_le SigMF recording, with its gaps marked."""
    from argand.cli.endpoints import open_input
    from argand.cli.status import run_chain
    from argand.io.file_sinks import SigmfSink
    from argand.io.outputs import check_outputs

    air = open_input(
        sources,
        antennas,
        None,
        samples,
        socket=socket,
        datatype=datatype,
        key=key,
        tags=tags,
        timeout_s=timeout,
    )
    sink = SigmfSink(output, air.antennas)
    check_outputs(sink.files, air.files, force)
    run_chain(air.source, [sink], air.samples)


def replay(
    recordings: Annotated[
        list[str], Argument(metavar="RECORDING...", help="SigMF; several: one per antenna.")
    ],
    url: Annotated[str, Argument(help="Where to bind, such as tcp://127.0.0.1:5555.")],
    socket: options.SendSocket = options.OutSocket.pub,
    tags: options.SendTags = True,
    paced: options.Paced = True,
    antennas: options.Antennas = None,
    samples: options.SampleLimit = None,
) -> None:
    """Send a recording over ZeroMQ as cf32_le. Waits for a reader, and drops nothing."""
    from argand.cli.endpoints import open_input, open_sample_output
    from argand.cli.status import run_chain
    from argand.io.zmq_source import is_url

    if not is_url(url) or any(map(is_url, recordings)):
        raise ArgandError("replay takes recordings, and then a URL such as tcp://127.0.0.1:5555")
    air = open_input(recordings, antennas, None, samples)
    sink = open_sample_output(
        url, air.antennas, [], force=False, socket=socket, tags=tags, paced=paced, recorded=True
    )
    run_chain(air.source, [sink], air.samples)


def transmit(
    file: Annotated[Path, Argument(help="The bytes to send, or - for standard input.")],
    waveform: options.WaveformName,
    output: options.Destination,
    packet_bytes: Annotated[
        int | None, Option(help="The most in one packet. [default: a full frame]")
    ] = None,
    gap_samples: options.Gap = None,
    socket: options.SendSocket = options.OutSocket.pub,
    tags: options.SendTags = True,
    paced: options.Paced = False,
    force: options.Force = False,
) -> None:
    """Turn bytes into I/Q, one channel per stream."""
    from argand.cli.endpoints import open_sample_output
    from argand.cli.status import run_chain
    from argand.errors import check_range
    from argand.stream import Source
    from argand.stream.transmitting import Transmitter
    from argand.waveform import load_waveform

    link = load_waveform(waveform)
    size = link.payload_bytes if packet_bytes is None else packet_bytes
    check_range("--packet-bytes", size, 1, link.payload_bytes)
    transmitter = Transmitter(link, gap_samples)
    with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as data:
        sink = open_sample_output(
            output,
            link.layout.streams,
            [file, *link.files],
            force=force,
            socket=socket,
            tags=tags,
            paced=paced,
        )
        run_chain(Source(read_payloads(data, size)), [transmitter, sink])


def read_payloads(file: IO[bytes], size: int) -> Iterator[list[bytes]]:
    """Cut a file into payloads of `size` bytes, and a shorter last one."""
    while payload := file.read(size):
        yield [payload]
