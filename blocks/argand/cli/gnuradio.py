"""`argand gnuradio`"""

import logging
import os
import sys
import threading
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from argand.cli import options
from argand.errors import ArgandError
from argand.gnuradio import installing
from argand.runtime.load import MAX_DELAY_S

gnuradio = Typer(help="Argand's blocks for GNU Radio Companion.", no_args_is_help=True)
_Folder = Annotated[
    Path | None, Option(help="One that Companion searches. [default: that for its user's blocks]")
]


class Role(StrEnum):
    """The Companion block that a process serves."""

    receiver = "receiver"
    transmitter = "transmitter"
    channel = "channel"


@gnuradio.command()
def install(folder: _Folder = None) -> None:
    """Add the blocks to Companion. Run it again after moving or upgrading Argand."""
    target = installing.install(folder or installing.default_folder())
    print(f"Installed into {target}. Restart Companion, and look under Argand.")


@gnuradio.command()
def uninstall(folder: _Folder = None) -> None:
    """Take the blocks out again."""
    folder = folder or installing.default_folder()
    print(f"{'Removed from' if installing.uninstall(folder) else 'Nothing to remove in'} {folder}.")


@gnuradio.command()
def serve(
    role: Role,
    url: Annotated[str, Argument(help="To bind, with the next six ports: tcp://127.0.0.1:5560.")],
    waveform: options.WaveformName,
    antennas: Annotated[int | None, Option(help="[default: one per stream]")] = None,
    live: Annotated[
        bool, Option("--live", help="Drop what is late, rather than hold the flowgraph up.")
    ] = False,
    symbols: Annotated[bool, Option(help="Send soft symbols. Packets alone are faster.")] = True,
    channel: Annotated[bool, Option("--channel", help="Send channel estimates.")] = False,
    llrs: Annotated[bool, Option("--llrs", help="Send soft bits.")] = False,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Of the equaliser, transmitter or channel."),
    ] = None,
    device: options.DeviceName = options.Device.auto,
    threads: options.Threads = None,
    attached: Annotated[bool, Option(hidden=True, help="End when standard input does.")] = False,
) -> None:
    """Be the other end of a Companion block that is set to connect, for one run after another."""
    from argand.cli.status import run_graph
    from argand.gnuradio.serving import Announcer, Endpoints, build_graph
    from argand.graphs import Graph
    from argand.settings import parse_setting
    from argand.waveform import load_waveform

    endpoints = Endpoints.at(url)
    if attached:
        threading.Thread(target=_end_with_input, daemon=True).start()
    link = load_waveform(waveform)
    block_settings = dict(map(parse_setting, settings or []))
    facts: dict[str, Any] = {"live": live, "symbols": symbols, "channel": channel, "llrs": llrs}
    facts["antennas"] = link.layout.streams if antennas is None else antennas
    announcer = None
    ended = True
    try:
        while ended:
            graph = Graph(link, device=device, threads=threads, max_delay_ms=1e3 * MAX_DELAY_S)
            build_graph(role, endpoints, graph, **facts, settings=block_settings)
            graph.prepare()
            if announcer is None:
                logging.getLogger("argand").addHandler(
                    announcer := Announcer(endpoints, role, link, **facts)
                )
                threading.Thread(target=_keep_greeting, args=[announcer], daemon=True).start()
                print(f"Argand's {role} is ready{'' if attached else f' on {url}'}.", flush=True)
            ended = run_graph(graph, quiet=role != Role.receiver)
    except ArgandError as error:
        if announcer:
            announcer.handle(logging.makeLogRecord({"msg": str(error), "levelno": logging.ERROR}))
        raise
    finally:
        if announcer:
            announcer.close()


def _keep_greeting(announcer: Any) -> None:
    while True:
        announcer.greet()
        time.sleep(0.05)


def _end_with_input() -> None:
    """The flowgraph has stopped or was killed. Nothing here writes a file, so nothing is lost."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)
