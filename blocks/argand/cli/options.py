"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from argand.runtime.load import MAX_ROUNDS
from argand.runtime.scheduler import MAX_LATENCY_MS, MAX_THREADS


class InSocket(StrEnum):
    """The ZeroMQ socket types that can read a source."""

    sub = "sub"
    pull = "pull"
    req = "req"


class OutSocket(StrEnum):
    """The ZeroMQ socket types that can send an output."""

    pub = "pub"
    push = "push"


class Device(StrEnum):
    """Where the receiver runs. `auto` takes the GPU if there is one."""

    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE...",
        help="A recording (SigMF, WAV, .npy, .mat or raw) or a ZeroMQ URL. "
        "Several: one per antenna.",
    ),
]
WaveformName = Annotated[
    str,
    Option(
        "--waveform",
        "-w",
        metavar="W",
        help="wifi, gr-ofdm, burst-1x1, -2x2 or -4x4, or a TOML file.",
    ),
]
Socket = Annotated[
    InSocket, Option(help="For a URL: sub, pull or req, to read a PUB, PUSH or REP sink.")
]
Antennas = Annotated[int | None, Option(help="Antennas in the source, where it does not tell.")]
DatatypeName = Annotated[
    str | None,
    Option(help="Of a URL or a raw file, such as ci16_le. [default: cf32_le, or by suffix]"),
]
SampleRate = Annotated[
    float | None,
    Option(help="Of a source that does not tell its own."),
]
Key = Annotated[str | None, Option(help="For a URL: the sender's PUB key.")]
Tags = Annotated[
    bool | None,
    Option(
        "--tags/--no-tags",
        help="For a URL: whether the sender passes tags. Recognised if not given.",
    ),
]
SampleLimit = Annotated[int | None, Option(min=1, help="Stop after this many time steps.")]
Timeout = Annotated[
    float | None,
    Option(min=0, metavar="SECONDS", help="For a URL: stop once nothing has come for this long."),
]
Force = Annotated[bool, Option("--force", help="Replace existing output files.")]

Destination = Annotated[
    str,
    Option("--output", "-o", metavar="TARGET", help="A .sigmf-meta file, or a ZeroMQ URL to bind."),
]
SendSocket = Annotated[
    OutSocket, Option(help="For a URL: pub for SUB readers, push for a PULL reader.")
]
SendTags = Annotated[
    bool, Option("--tags/--no-tags", help="For a URL: send GNU Radio's tag header.")
]
Paced = Annotated[bool, Option("--paced/--flat-out", help="For a URL: keep to the sample rate.")]
Gap = Annotated[
    int | None, Option(help="Silence after each frame. [default: 256; 320 in Wi-Fi, none in NR]")
]

DeviceName = Annotated[Device, Option(help="auto takes the GPU if there is one.")]
Rounds = Annotated[
    int | None,
    Option(min=0, max=MAX_ROUNDS, help="The most turbo iterations. [default: 16; 0 for a pair]"),
]
Code = Annotated[
    Path | None, Option(metavar="FILE.py", help="Run this, for networks that you have written.")
]
ReceiverName = Annotated[
    str,
    Option(
        help="neural, a .safetensors file, or a pair such as ls-lmmse: "
        "ls, kernel or neural, and then zf, lmmse, ep, kbest, ml or neural."
    ),
]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_THREADS,
        help="That share the signal processing. [default: the cores, plus one unless live]",
    ),
]
LatencyMs = Annotated[
    float, Option(min=0, max=MAX_LATENCY_MS, help="When live: how long to wait for a fuller batch.")
]
