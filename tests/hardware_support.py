"""Links whose radios have faults that only the turbo loop's model of them can mend."""

import numpy as np

from argand.stream import Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import BurstWaveform, NrUser
from argand_sim.channels import ChannelModel
from argand_sim.payloads import batches
from argand_sim.radio.amplifiers import TransmitterFaults
from argand_sim.radio.stream import Faults, Radio
from argand_sim.radio.transmitter import Amplifiers
from argand_sim.stream import Channel
from scenes import default_receiver
from support import joined, nr_waveform, payload_of

NR = nr_waveform(resource_blocks=8, user=[NrUser(3, [0, 1], 24)])
BURST_SETTINGS = {"streams": 2, "modulation": "qam64", "code_rate": 0.75, "sample_rate_hz": 1e7}
BURST = BurstWaveform(**BURST_SETTINGS, data_symbols=12)
HOT = TransmitterFaults(backoff_db=0, am_pm_deg=12, image_db=-26)
LINEAR = TransmitterFaults(amplifier="linear")


def radiated(waveform, frames, transmitter):
    """Samples [time, stream], with frame n carrying `payload_of(waveform)(n)`."""
    sent = Transmitter(waveform).run(batches(payload_of(waveform), frames))
    return joined(Amplifiers(waveform.layout.streams, transmitter, 0).run(sent))


def through_air(waveform, x, snr_db, model="awgn", antennas=2, **receiver_faults):
    """With a carrier offset, and a new channel for every frame."""
    channel = Channel(
        waveform,
        ChannelModel(name=model),
        antennas=antennas,
        snr_db=snr_db,
        cfo_hz=4e3,
        redraw_samples=Transmitter(waveform).period_samples,
    )
    radio = Radio(waveform, antennas, Faults(**receiver_faults))
    return joined(radio.run(channel.run([Samples(x)])))


def frames_of(waveform, air):
    return list(synchroniser_for(waveform).run([Samples(air.astype(np.complex64))]))


def packets_from(waveform, frames, receiver=None):
    symbols = Equaliser(receiver or default_receiver(waveform)).run(frames)
    return [packet for batch in Deframer(waveform).run(symbols) for packet in batch]


def delivered(waveform, packets):
    """The numbers of the frames that passed, which must all be right."""
    sent, period = payload_of(waveform), Transmitter(waveform).period_samples
    passed = {round(p.sample / period): p.payload for p in packets if p.crc_ok}
    assert all(payload == sent(number) for number, payload in passed.items())
    return set(passed)
