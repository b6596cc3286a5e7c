"""Jigs for cells with grants."""

import json
from dataclasses import replace

import msgspec
import numpy as np

from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.uplink.receiving import CellSynchroniser, GrantEqualiser
from argand.stream.uplink.transmitting import GrantTransmitter
from argand.waveform import load_waveform
from argand.waveform.nr.grants import Grant
from argand.waveform.nr.scheduled import simulated_control
from argand_sim.channels import ChannelModel
from argand_sim.payloads import random_payloads
from argand_sim.scheduler import Scheduler
from argand_sim.stream import Channel
from argand_sim.users import Differences, Users
from support import joined

CARRIER = {
    "kind": "nr-pusch",
    "carrier_frequency_hz": 3.5e9,
    "subcarrier_spacing_hz": 30e3,
    "resource_blocks": 24,
    "cell_id": 77,
    "dmrs_additional_position": 2,
    "grants": "grants.jsonl",
}


def grant(number, per_frame=20, **keys):
    """One in the slot of this number, counted from frame 0."""
    sfn, slot = divmod(number % (1024 * per_frame), per_frame)
    usual = {"rnti": 9, "rb_start": 2, "rb_count": 8, "mcs": 10, "dmrs_ports": (0,)}
    return Grant(sfn=sfn, slot=slot, **usual | keys)


def write_cell(folder, grants=None, **keys):
    """Returns the waveform's path."""
    folder.mkdir(exist_ok=True)
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (CARRIER | keys).items())
    (folder / "cell.toml").write_text("".join(lines))
    if grants is not None:
        (folder / "grants.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(grants))
    return folder / "cell.toml"


def cell_of(folder, grants, **keys):
    return load_waveform(write_cell(folder, grants, **keys))


def random_grants(folder, slots, keys=(), **choices):
    return [*Scheduler(cell_of(folder, None, **dict(keys)), **choices).grants(slots)]


def blocks_of(cell):
    return [random_payloads(size, 7)(n) for n, size in enumerate(cell.payload_sizes())]


def on_air(cell, model="tdl-a", *, antennas=2, snr_db=30, users=(), **channel):
    """Received samples [time, antenna], which carry `blocks_of(cell)`."""
    sent = GrantTransmitter(cell).run([blocks_of(cell)])
    sent = Users(cell, Differences(**dict(users)), cell.period_samples).run(sent)
    model = ChannelModel(name=model) if isinstance(model, str) else model
    return joined(Channel(cell, model, antennas=antennas, snr_db=snr_db, **channel).run(sent))


def receive_cell(cell, runs, name="neural", **options):
    if isinstance(runs, np.ndarray):
        runs = [Samples(runs.astype(np.complex64))]
    receiver = load_receiver(name, cell, packets_only=True, **options)
    slots = CellSynchroniser(cell, load_receiver("neural", cell, packets_only=True)).run(runs)
    return [packet for item in GrantEqualiser(cell, receiver).run(slots) for packet in item.packets]


def delivered(packets):
    return [packet.payload for packet in packets if packet.crc_ok]


def wrong_control(cell, packets):
    """The fields of delivered blocks' packets that are not what was sent."""
    puschs = {
        (pusch.grant.sfn, pusch.grant.slot, pusch.grant.rnti): pusch
        for _, sendings in cell.sendings()
        for pusch, _ in sendings
    }
    return [
        (replace(packet, payload=b""), name)
        for packet in packets
        if packet.crc_ok
        for name, bits in simulated_control(puschs[packet.sfn, packet.slot, packet.rnti]).items()
        if getattr(packet, name) != "".join(map(str, bits))
    ]
