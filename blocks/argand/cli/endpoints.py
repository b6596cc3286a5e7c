"""From the names on a command line to sources and sinks."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from argand.errors import ArgandError
from argand.io.file_sinks import SigmfSink
from argand.io.outputs import check_outputs
from argand.io.sigmf_source import SigmfSource
from argand.io.zmq_sinks import ZmqSampleSink
from argand.io.zmq_source import ZmqSource, is_url
from argand.stream import Block, Samples, Source


class Input(NamedTuple):
    """A source, and what is known of it before it is read."""

    source: Source
    antennas: int
    sample_rate_hz: float | None
    samples: int | None
    files: list[Path]


def open_input(
    names: list[str],
    antennas: int | None,
    default_antennas: int | None,
    limit: int | None,
    **socket: Any,
) -> Input:
    """`socket` holds the arguments of `ZmqSource`, and `limit` the most samples to read."""
    if not any(map(is_url, names)):
        recording = SigmfSource(names, antennas)
        for warning in recording.warnings:
            print(f"argand: warning: {warning}", file=sys.stderr)
        total = min(recording.samples, limit or recording.samples)
        source = Source(_first(recording, limit))
        return Input(source, recording.antennas, recording.sample_rate_hz, total, recording.files)
    if len(names) > 1:
        raise ArgandError("a URL must be the only source; send all antennas as one vector stream")
    antennas = default_antennas if antennas is None else antennas
    if antennas is None:
        raise ArgandError("a socket does not tell its number of antennas; give --antennas")
    return Input(
        Source(_first(ZmqSource(names[0], antennas, **socket), limit), live=True),
        antennas,
        None,
        None,
        [],
    )


def open_sample_output(
    target: str,
    channels: int,
    inputs: Iterable[Path],
    *,
    force: bool,
    socket: str,
    tags: bool,
    paced: bool,
    recorded: bool = False,
) -> Block:
    if is_url(target):
        sender = ZmqSampleSink(target, socket, tags=tags, paced=paced, recorded=recorded)
        print(f"Sending on {sender.url}", flush=True)
        return sender
    writer = SigmfSink(Path(target), channels)
    check_outputs(writer.files, inputs, force)
    return writer


def _first(runs: Iterable[Samples | None], count: int | None) -> Iterator[Samples | None]:
    for run in runs:
        if run is not None and count is not None:
            if len(run.values) >= count:
                yield replace(run, values=run.values[:count])
                return
            count -= len(run.values)
        yield run
