"""`argand simulate` and `argand demo`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from argand.cli import options
from argand.errors import ArgandError

DelaySpread = Annotated[float, Option(help="RMS, for the multipath channels.")]
Doppler = Annotated[float, Option(help="The largest Doppler shift.")]
CarrierOffset = Annotated[float, Option(help="Carrier offset.")]


def simulate(
    waveform: options.WaveformName,
    output: options.Destination,
    frames: Annotated[
        int | None,
        Option(
            min=1,
            help="The most to send; with grants, new blocks. "
            "[default: all that are granted; or else 100 to a file, and endless to a URL]",
        ),
    ] = None,
    message: Annotated[
        str | None, Option(help="Text for every frame. [default: random bytes]")
    ] = None,
    file: Annotated[
        Path | None, Option("--input", help="A file to send once, cut into packets.")
    ] = None,
    channel: Annotated[
        str, Option(help="awgn, rayleigh, rician, tdl-a to tdl-e, or random.")
    ] = "tdl-a",
    antennas: Annotated[
        int | None, Option(help="Receive antennas. [default: one per stream]")
    ] = None,
    snr_db: Annotated[float, Option(help="Per stream and antenna; inf for no noise.")] = 35.0,
    delay_spread_ns: DelaySpread = 100.0,
    doppler_hz: Doppler = 10.0,
    k_factor_db: Annotated[float, Option(help="Direct over scattered power, for rician.")] = 10.0,
    correlation: Annotated[float, Option(help="Between neighbouring antennas, 0 to 0.999.")] = 0.0,
    redraw: Annotated[
        bool, Option("--redraw", help="Give every frame an independent channel.")
    ] = False,
    cfo_hz: CarrierOffset = 0.0,
    delay_samples: Annotated[
        float, Option(help="Before the first frame; may be fractional.")
    ] = 0.0,
    faults: Annotated[
        list[str] | None,
        Option(
            "--fault", metavar="KEY=VALUE", help="Of the receiver, such as clock_ppm=50 or dc_db=0."
        ),
    ] = None,
    transmitter_faults: Annotated[
        list[str] | None,
        Option(
            "--transmitter",
            metavar="KEY=VALUE",
            help="Its faults, such as amplifier=saleh or backoff_db=4.",
        ),
    ] = None,
    differences: Annotated[
        list[str] | None,
        Option(
            "--user",
            metavar="KEY=LIST",
            help="Each user's power_db, cfo_hz or delay_samples, such as power_db=[0,-6].",
        ),
    ] = None,
    gap_samples: options.Gap = None,
    seed: Annotated[int, Option(min=0, help="Fixes payloads, channel and noise.")] = 0,
    socket: options.SendSocket = options.OutSocket.pub,
    tags: options.SendTags = True,
    paced: options.Paced = True,
    force: options.Force = False,
) -> None:
    """Send frames through a simulated channel, to a recording or a socket."""
    from argand.cli.sourcing import send_samples
    from argand.cli.status import run_graph
    from argand.graphs import Graph
    from argand.io.zeromq.sockets import is_url
    from argand.settings import parse_setting
    from argand.waveform import load_waveform
    from argand.waveform.nr.scheduled import NrCell
    from argand_sim import blocks

    if file and message is not None:
        raise ArgandError("give --message or --input, not both")
    link = load_waveform(waveform)
    has_grants = isinstance(link, NrCell)
    if frames is None and not (file or is_url(output) or has_grants):
        frames = 100
    graph = Graph(link)
    if file:
        graph.add("file", path=file, packets=frames)
    else:
        graph.add(blocks.payloads, message=message, frames=frames, seed=seed)
    graph.add("transmitter", gap_samples=gap_samples)
    if transmitter_faults:
        settings = dict(map(parse_setting, transmitter_faults))
        graph.add(blocks.amplifiers, faults={"seed": seed} | settings)
    if differences:
        graph.add(blocks.users, differences=dict(map(parse_setting, differences)))
    graph.add(
        blocks.channel,
        model=channel,
        antennas=antennas,
        snr_db=snr_db,
        delay_spread_ns=delay_spread_ns,
        doppler_hz=doppler_hz,
        k_factor_db=k_factor_db,
        correlation=correlation,
        redraw=redraw,
        cfo_hz=cfo_hz,
        delay_samples=delay_samples,
        seed=seed,
    )
    if faults:
        graph.add(blocks.radio, faults={"seed": seed} | dict(map(parse_setting, faults)))
    send_samples(graph, output, force, socket=socket, tags=tags, paced=paced)
    run_graph(
        graph, None if has_grants else frames and frames * graph["transmitter"].period_samples
    )


def demo(
    message: Annotated[str, Option(help="The text to send.")] = "Hello from the complex plane.",
    plot: Annotated[
        Path | None,
        Option(help="The picture to save. [default: argand-demo.png, or the next free name]"),
    ] = None,
    snr_db: Annotated[float, Option(help="Per stream and antenna.")] = 14.0,
    force: options.Force = False,
) -> None:
    """Send a message over a fading 2x2 channel and ZeroMQ, to two receivers, and compare them."""
    from argand_sim.demo import run_demo

    run_demo(message, plot, snr_db, force)
