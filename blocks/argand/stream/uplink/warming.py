"""Compiling every kernel that a cell's grants may call for, before its stream starts."""

import numpy as np
import torch

from argand.phy.turbo import Receiver
from argand.runtime.items import Samples
from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.frontend.cleaner import Cleaner
from argand.stream.frontend.resampler import Resampler
from argand.stream.uplink.reading import SlotReader
from argand.stream.uplink.slots import GrantedSlot, SlotMeter
from argand.waveform.nr.carrier import SYMBOLS
from argand.waveform.nr.dmrs import Dmrs
from argand.waveform.nr.fixed import NrUser, nr_format
from argand.waveform.nr.grants import Grant
from argand.waveform.nr.scheduled import NrCell


def warm_up_cell(cell: NrCell, receiver: Receiver, antennas: int, hardware: bool) -> None:
    """`hardware` is as for `Receiver.warm_up`."""
    dmrs, carrier = Dmrs(dmrs_length=2), cell.carrier
    for layers in range(1, 1 + min(antennas, cell.log.most_layers())):
        ports = range(layers)
        layout = carrier.slot_layout(*dmrs.pattern(ports, dmrs.symbols(), SYMBOLS, carrier.bins))
        users = [NrUser(rnti=port, dmrs_ports=[port], mcs=4) for port in ports]
        receiver.warm_up(antennas, hardware=hardware, frame_format=nr_format(layout, users, 0))

    rng = np.random.default_rng(0)
    noise = rng.standard_normal((4 * cell.period_samples, 2 * antennas), np.float32)
    samples = Samples(noise.view(np.complex64))
    # A constant is a fault to clean, and an offset needs the resampler.
    list(Cleaner(cell).run(Resampler(cell, 1e-3).run([Samples(samples.values + 9)])))
    (buffer := SampleBuffer()).add(samples)
    meter = SlotMeter(cell)
    slot = meter.slot(buffer, 0, 0, 0.0, 0.0)
    puschs = [cell.pusch(_grant(port)) for port in range(min(antennas, cell.log.most_layers(), 2))]
    claims = {"sigmas": 9.0, "snr": 1.0, "pairs": 1e6}  # so that the noise is taken for users
    sightings = [meter.sight(slot, pusch)._replace(**claims) for pusch in puschs]  # type: ignore[arg-type]
    granted = GrantedSlot(slot, puschs, sightings, [])
    with torch.inference_mode():
        SlotReader(receiver, meter, granted, [None] * len(puschs)).read()


def _grant(port: int) -> Grant:
    """One that any carrier could have, and that leaves the plainest path."""
    return Grant(
        sfn=0,
        slot=0,
        rnti=port,
        rb_start=0,
        rb_count=1,
        mcs=4,
        dmrs_ports=(port,),
        symbol_count=SYMBOLS - port,
        transform_precoding=True,
        tbs_lbrm_bits=2**20,
        dmrs_length=1,
        dmrs_first_symbol=2,
        dmrs_additional_position=1,
    )
