"""The simulator's block types, which reach flowgraphs as anybody's do: through entry points."""

import inspect
from itertools import islice
from typing import Any

from argand.errors import check_range
from argand.graphs import Setup, block_type
from argand.settings import convert_settings
from argand.stream import Block, Source
from argand.waveform import Waveform
from argand_sim.payloads import in_lists, random_payloads
from argand_sim.users import Differences, Users


@block_type(gives="payloads")
def payloads(
    setup: Setup, message: str | None = None, frames: int | None = None, seed: int = 0
) -> Source:
    """The message, or else random bytes, so many times or for as long as the link lasts."""
    check_range("the seed", seed, 0, 2**62)
    check_range("frames", frames or 0, 0, 2**62)
    sizes = islice(setup.waveform.payload_sizes(), frames)
    if message is None:
        return Source(in_lists(random_payloads(size, seed)(n) for n, size in enumerate(sizes)))
    text = message.encode(errors="surrogateescape")
    check_range("the message's length in bytes", len(text), 0, setup.waveform.payload_bytes)
    return Source(in_lists(text for _ in sizes))


@block_type(takes="samples", gives="samples")
def users(setup: Setup, differences: dict[str, Any]) -> Block:
    """Give each user a power, a carrier offset and a delay of its own."""
    _streams(setup)
    settings = convert_settings(differences, inspect.signature(Differences).parameters)
    return Users(setup.waveform, Differences(**settings), _period_samples(setup))


@block_type(takes="samples", gives="samples")
def amplifiers(setup: Setup, faults: dict[str, Any]) -> Block:
    """A transmitting radio with faults: compression, AM/PM, memory, an I/Q image and leakage."""
    from argand_sim.radio.amplifiers import TransmitterFaults
    from argand_sim.radio.transmitter import Amplifiers

    settings = convert_settings(faults, inspect.signature(TransmitterFaults).parameters)
    return Amplifiers(_streams(setup), TransmitterFaults(**settings), _period_samples(setup))


@block_type(takes="samples", gives="samples")
def channel(
    setup: Setup,
    model: str = "tdl-a",
    antennas: int | None = None,
    snr_db: float = 35.0,
    delay_spread_ns: float = 100.0,
    doppler_hz: float = 10.0,
    k_factor_db: float = 10.0,
    correlation: float = 0.0,
    redraw: bool = False,
    cfo_hz: float = 0.0,
    delay_samples: float = 0.0,
    seed: int = 0,
) -> Block:
    """A fading MIMO channel, with delay, carrier offset and noise.

    In a graph with no waveform, `snr_db` is that of a signal at full scale, over the sample rate.
    """
    from argand_sim.channels import ChannelModel
    from argand_sim.stream import Channel, Link

    if redraw and setup.graph.transmitter:  # or the channel would change within a frame
        setup.graph.transmitter.is_regular = True
    rate_hz = setup.graph.source.sample_rate_hz
    if setup.graph.waveform is None and rate_hz and setup.antennas:
        waveform: Waveform | Link = Link(rate_hz, streams := setup.antennas)
    else:
        waveform, streams = setup.waveform, _streams(setup)
    return Channel(
        waveform,
        ChannelModel(
            name=model.lower(),
            delay_spread_s=delay_spread_ns * 1e-9,
            doppler_hz=doppler_hz,
            k_factor_db=k_factor_db,
            correlation=correlation,
        ),
        antennas=streams if antennas is None else antennas,
        snr_db=snr_db,
        cfo_hz=cfo_hz,
        delay_samples=delay_samples,
        redraw_samples=_period_samples(setup) if redraw else None,
        seed=seed,
    )


@block_type(takes="samples", gives="samples")
def radio(setup: Setup, faults: dict[str, Any]) -> Block:
    """A receiving radio with faults, such as clock error, DC and clipping."""
    from argand_sim.radio.stream import Faults, Radio

    checked = Faults(**convert_settings(faults, inspect.signature(Faults).parameters))
    return Radio(setup.waveform, setup.antennas or setup.waveform.layout.streams, checked)


def _streams(setup: Setup) -> int:
    """The waveform's, which a block's input must have."""
    streams = setup.waveform.streams
    check_range("the number of channels in its input", setup.antennas or streams, streams, streams)
    return streams


def _period_samples(setup: Setup) -> int:
    return getattr(setup.feed, "period_samples", setup.waveform.period_samples)
