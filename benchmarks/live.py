"""Packets that the 2x2 burst link delivers near its threshold, live and from its recording."""

import argparse
import json
import math
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from argand_sim.pacing import send

ARGAND = [sys.executable, "-m", "argand"]
FRAMES = 200


def record(folder, snr_db, rate_hz):
    """Simulate a short signal, and return its samples."""
    waveform = folder / "waveform.toml"
    waveform.write_text(
        f'kind = "burst"\nstreams = 2\nmodulation = "qam16"\nsample_rate_hz = {rate_hz}'
    )
    channel = [f"--frames={FRAMES}", "--redraw", f"--snr-db={snr_db}"]
    simulate = [*ARGAND, "simulate", "-w", waveform, "-o", folder / "air.sigmf-meta", *channel]
    subprocess.run(simulate, check=True, capture_output=True)
    return np.fromfile(folder / "air.sigmf-data", "<c8").reshape(-1, 2)


def delivered(source, folder, *options):
    receive = [*ARGAND, "receive", source, "-w", folder / "waveform.toml", "--force", *options]
    subprocess.run([*receive, "--packets", folder / "packets.jsonl"], check=True)
    lines = (folder / "packets.jsonl").read_text().splitlines()
    return sum(json.loads(line)["crc_ok"] for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snr-db", type=float, default=6.7, help="one pass delivers about half")
    parser.add_argument("--rate-hz", type=float, default=5e6)
    parser.add_argument("--seconds", type=float, default=10.0)
    args, options = parser.parse_known_args()  # the rest are for the live receiver
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        signal = record(folder, args.snr_db, args.rate_hz)
        one_pass = delivered(folder / "air.sigmf-meta", folder, "--rounds=0")
        recorded = delivered(folder / "air.sigmf-meta", folder)
        repeats = math.ceil(args.seconds * args.rate_hz / len(signal))
        pipe, far_end = multiprocessing.Pipe()
        arguments = far_end, signal, args.rate_hz, repeats
        multiprocessing.Process(target=send, args=arguments, daemon=True).start()
        live = delivered(pipe.recv(), folder, "--antennas=2", "--timeout=2", *options) / repeats
    print(f"Of {FRAMES} packets: {one_pass} in one pass, {recorded} from the recording,")
    print(f"and {live:.1f} live, which is {live / recorded:.1%} of that.")


if __name__ == "__main__":
    main()
