"""`argand simulate` and `argand demo`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from argand.cli import options
from argand.errors import ArgandError, check_range


def simulate(
    waveform: options.WaveformName,
    output: options.Destination,
    frames: Annotated[
        int | None,
        Option(min=1, help="The most to send. [default: 100 to a file, endless to a URL]"),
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
    delay_spread_ns: Annotated[float, Option(help="RMS, for the multipath channels.")] = 100.0,
    doppler_hz: Annotated[float, Option(help="The largest Doppler shift.")] = 10.0,
    k_factor_db: Annotated[float, Option(help="Direct over scattered power, for rician.")] = 10.0,
    correlation: Annotated[float, Option(help="Between neighbouring antennas, 0 to 0.999.")] = 0.0,
    redraw: Annotated[
        bool, Option("--redraw", help="Give every frame an independent channel.")
    ] = False,
    cfo_hz: Annotated[float, Option(help="Carrier offset.")] = 0.0,
    delay_samples: Annotated[
        float, Option(help="Before the first frame; may be fractional.")
    ] = 0.0,
    gap_samples: options.Gap = None,
    seed: Annotated[int, Option(min=0, help="Fixes payloads, channel and noise.")] = 0,
    socket: options.SendSocket = options.OutSocket.pub,
    tags: options.SendTags = True,
    paced: options.Paced = True,
    force: options.Force = False,
) -> None:
    """Send frames through a simulated channel, to a recording or a socket."""
    from itertools import islice

    import torch

    from argand.cli.endpoints import open_sample_output
    from argand.cli.samples import read_payloads
    from argand.cli.status import run_chain
    from argand.io.zmq_source import is_url
    from argand.stream import Source
    from argand.stream.transmitting import Transmitter
    from argand.waveform import load_waveform
    from argand_sim.channels import ChannelModel
    from argand_sim.scoring import batches, random_payloads
    from argand_sim.stream import Channel

    torch.set_num_threads(1)
    link = load_waveform(waveform)
    transmitter = Transmitter(link, gap_samples)
    model = ChannelModel(
        name=channel.lower(),
        delay_spread_s=delay_spread_ns * 1e-9,
        doppler_hz=doppler_hz,
        k_factor_db=k_factor_db,
        correlation=correlation,
    )
    air = Channel(
        link,
        model,
        antennas=link.layout.streams if antennas is None else antennas,
        snr_db=snr_db,
        cfo_hz=cfo_hz,
        delay_samples=delay_samples,
        redraw_samples=transmitter.period_samples if redraw else None,
        seed=seed,
    )
    if file and message is not None:
        raise ArgandError("give --message or --input, not both")
    if frames is None and not file and not is_url(output):
        frames = 100
    with ExitStack() as stack:
        if file:
            source = Source(
                islice(
                    read_payloads(stack.enter_context(file.open("rb")), link.payload_bytes), frames
                )
            )
        elif message is not None:
            text = message.encode(errors="surrogateescape")
            check_range("the message's length in bytes", len(text), 0, link.payload_bytes)
            source = Source(batches(lambda _: text, frames))
        else:
            source = Source(batches(random_payloads(link.payload_bytes, seed), frames))
        inputs = [*link.files, *([file] if file else [])]
        sink = open_sample_output(
            output, air.antennas, inputs, force=force, socket=socket, tags=tags, paced=paced
        )
        run_chain(source, [transmitter, air, sink], frames and frames * transmitter.period_samples)


def demo(
    message: Annotated[str, Option(help="The text to send.")] = "Hello from the complex plane.",
    plot: Annotated[Path, Option(help="The picture to save.")] = Path("argand-demo.png"),
    snr_db: Annotated[float, Option(help="Per stream and antenna.")] = 14.0,
) -> None:
    """Send a message over a fading 2x2 channel and ZeroMQ, to two receivers, and compare them."""
    from argand_sim.demo import run_demo

    run_demo(message, plot, snr_db)
