"""CPU time per frame near the threshold, for many shapes and through each interface.

Start-up is left out by subtracting a short replay from a long one. The peer is Sionna's default
receiver, on one thread and from grids; it has no burst link.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np

from argand.waveform import load_waveform

HERE = Path(__file__).parent
ARGAND = [sys.executable, "-m", "argand"]
FRAMES = 60  # whole radio frames, so that slot numbers go on in order when they are repeated
SYMBOLS_TO_TIME = 1.5e7
CHANNEL = ["--channel=tdl-b", "--delay-spread-ns=150", "--doppler-hz=60", "--redraw"]
NR = {
    "kind": "nr-pusch",
    "carrier_frequency_hz": 3.6e9,
    "subcarrier_spacing_hz": 30e3,
    "cell_id": 7,
    "dmrs_type": 1,
    "dmrs_additional_position": 1,
    "cdm_groups_without_data": 2,
}


def write_waveform(settings, path):
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if key != "user"]
    for user in settings.get("user", []):
        lines += ["[[user]]", *(f"{key} = {value}" for key, value in user.items())]
    path.write_text("\n".join(lines))


def record(shape, folder):
    """Write `short` and `long` recordings. Returns how many more frames the long one has."""
    waveform = load_waveform(folder / "waveform.toml")
    radio = [f"--antennas={shape['antennas']}", f"--snr-db={shape['snr_db']}", "--cfo-hz=2000"]
    files = ["-w", folder / "waveform.toml", "-o", folder / "short.sigmf-meta", "--force"]
    run([*ARGAND, "simulate", *files, f"--frames={FRAMES}", *CHANNEL, *radio])
    samples = np.fromfile(folder / "short.sigmf-data", "<c8").reshape(-1, shape["antennas"])
    symbols = FRAMES * waveform.layout.data_elements * waveform.layout.streams
    repeats = math.ceil(SYMBOLS_TO_TIME / symbols)
    with (folder / "long.sigmf-data").open("wb") as file:
        for _ in range(repeats):
            samples[: FRAMES * waveform.period_samples].tofile(file)
        samples.tofile(file)
    facts = json.loads((folder / "short.sigmf-meta").read_text())["global"]
    kept = ("core:datatype", "core:version", "core:sample_rate", "core:num_channels")
    meta = {"global": {key: facts[key] for key in kept}, "captures": [], "annotations": []}
    (folder / "long.sigmf-meta").write_text(json.dumps(meta))
    return repeats * FRAMES


def run(command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def through_command(recording, waveform, antennas):
    output = run([*ARGAND, "receive", recording, "-w", waveform, "--packets", "-"])
    return sum(json.loads(line)["crc_ok"] for line in output.splitlines())


def through_python(recording, waveform, antennas):
    return int(run([sys.executable, HERE / "through_python.py", recording, waveform]))


def through_gnuradio(recording, waveform, antennas):
    words = [recording.with_suffix(".sigmf-data"), waveform, str(antennas)]
    command = ["/usr/bin/python3", HERE / "through_gnuradio.py", *words]
    return int(run(command, PYTHONPATH=str(recording.parent / "blocks" / "argand")).split()[-1])


INTERFACES = {"command": through_command, "python": through_python, "gnuradio": through_gnuradio}


def timed(interface, *arguments):
    """The CPU seconds of all the processes that it takes, and the packets that pass."""
    before = os.times()
    passed = interface(*arguments)
    spent = os.times_result(np.subtract(os.times(), before))
    return np.array([spent.children_user + spent.children_system, passed])


def sionna_ms(settings, antennas):
    """Its time does not depend on the signal, so it is given noise."""
    import torch
    from sionna.phy.nr import PUSCHReceiver

    sys.path.append(str(HERE.parent / "yardstick"))
    from uplink import Uplink

    torch.set_num_threads(1)
    link = Uplink({"waveform": settings})
    receiver = PUSCHReceiver(link.transmitter(0))
    y = torch.randn(1, 1, antennas, 14, link.subcarriers, dtype=torch.cfloat)
    spent_s = []
    for _ in range(3):
        began = time.process_time()
        with torch.no_grad():
            receiver(y, 1.0)
        spent_s.append(time.process_time() - began)
    return 1e3 * min(spent_s)


def measure(shape, interfaces, folder):
    """One row of the table."""
    settings = shape["waveform"] if "kind" in shape["waveform"] else NR | shape["waveform"]
    write_waveform(settings, waveform := folder / "waveform.toml")
    frames = record(shape, folder)
    short, long = (
        (folder / f"{name}.sigmf-meta", waveform, shape["antennas"]) for name in ("short", "long")
    )
    through_command(*short)  # so that nothing compiles while it is timed
    row = {}
    for name in interfaces:
        spent_s, passed = timed(INTERFACES[name], *long) - timed(INTERFACES[name], *short)
        share = passed / frames / len(settings.get("user", [None]))
        row[name] = {"ms": round(1e3 * spent_s / frames, 2), "delivered": round(share, 3)}
    if "user" in settings:
        row["sionna_ms"] = round(sionna_ms(settings, shape["antennas"]))
    return row


def main():
    shapes = tomllib.loads((HERE / "shapes.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run([*ARGAND, "gnuradio", "install", "--folder", folder / "blocks"])
        for shape in args.shapes:
            print(shape, json.dumps(measure(shapes[shape], args.through, folder)), flush=True)


if __name__ == "__main__":
    main()
