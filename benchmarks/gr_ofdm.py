"""Packet errors of GNU Radio's stock OFDM: Argand beside `ofdm_rx`, on the same samples.

`ofdm_tx` makes the packets, with its defaults. Each gets its own phase, and a carrier offset of up
to a third of a subcarrier, or also its own multipath. The SNR is over the whole sample rate.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from rich import box, print
from rich.table import Table

from argand.cli.tuning import tune_process
from argand.graphs import Graph, block_type
from argand.stream.meters import Tap
from argand.waveform import load_waveform

PEER = ["/usr/bin/python3", Path(__file__).parents[1] / "tests" / "ofdm_peer.py"]
PAYLOAD_BYTES, GAP_SAMPLES = 96, 500
SNRS_DB = {"flat": [6, 8, 10, 12, 14, 16, 20], "multipath": [15, 20, 25, 30]}


def noise(rng, count):
    return rng.standard_normal((count, 2)).view(complex)[:, 0] / 2**0.5


def on_air(frames, channel, snr_db, rng):
    parts = [np.zeros(GAP_SAMPLES)]
    for frame in frames:
        taps = (
            noise(rng, 6) * np.exp(-np.arange(6) / 2) if channel == "multipath" else noise(rng, 1)
        )
        faded = np.convolve(np.pad(frame, (0, GAP_SAMPLES)), taps / np.linalg.norm(taps))
        parts.append(faded * np.exp(2j * np.pi * rng.uniform(-1, 1) / 192 * np.arange(len(faded))))
    clean = np.concatenate([*parts, np.zeros(20 * GAP_SAMPLES)]) / np.std(frames)
    return (clean + 10 ** (-snr_db / 20) * noise(rng, len(clean))).astype(np.complex64)


def by_argand(path):
    """The payloads as hex, and the CPU seconds."""
    packets = []
    graph = Graph("gr-ofdm").add("recording", path=str(path), antennas=1)
    graph.add("synchroniser").add("equaliser").add("decoder")
    graph.add(block_type(takes="packets")(lambda: Tap(packets.extend)), "keep").prepare()
    began_s = time.process_time()
    graph.run()
    return [each.payload.hex() for each in packets if each.crc_ok], time.process_time() - began_s


def by_gnu_radio(path):
    result = subprocess.run([*PEER, "receive", path, "{}"], capture_output=True, check=True)
    return json.loads(result.stdout.splitlines()[-1]).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packets", type=int, default=1000)
    count, rng = parser.parse_args().packets, np.random.default_rng(0)
    tune_process()
    payloads = [rng.bytes(PAYLOAD_BYTES).hex() for _ in range(count)]
    columns = "channel", "SNR, dB", "Argand", "ofdm_rx", "its CPU time over ours"
    table = Table(*columns, box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as folder:
        (listed := Path(folder, "payloads.json")).write_text(json.dumps(payloads))
        subprocess.run(
            [*PEER, "transmit", listed, "{}", path := Path(folder, "air.cf32")], check=True
        )
        frame_samples = len(load_waveform("gr-ofdm").transmit([bytes(PAYLOAD_BYTES)])[0])
        frames = np.fromfile(path, np.complex64).reshape(count, frame_samples)
        for channel, snrs_db in SNRS_DB.items():
            for snr_db in snrs_db:
                on_air(frames, channel, snr_db, rng).tofile(path)
                (ours, our_s), (theirs, their_s) = by_argand(path), by_gnu_radio(path)
                lost = (f"{len({*payloads} - {*found}) / count:.1%}" for found in (ours, theirs))
                table.add_row(channel, str(snr_db), *lost, f"{their_s / our_s:.1f}")
    print(table)


if __name__ == "__main__":
    main()
