"""Score `argand receive` beside Sionna's receivers on the very same samples. See README.md."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

NOISE_RMS_COUNTS = 60  # leaves 16-bit headroom at 35 dB
LEAD_SAMPLES = 3217


class Run(NamedTuple):
    """One run of a receiver: the payloads that passed their CRC, in hex, and the time taken."""

    payloads: list[str]
    cpu_s: float
    wall_s: float


def load_case(path):
    """Read a case. Measured channels are not shipped, so ARGAND_MEASURED says where they are."""
    case = tomllib.loads(path.read_text())
    for spec in case["channel"]:
        if "file" in spec:
            spec["file"] = path.parent / spec["file"]
            if folder := os.environ.get("ARGAND_MEASURED"):
                spec["file"] = Path(folder, spec["file"].name)
            if not spec["file"].exists():
                raise SystemExit(f"Set ARGAND_MEASURED to the folder with {spec['file'].name}.")
    return case


def to_hex(blocks):
    """Pack each block's bits into a hex string, as `argand receive` prints payloads."""
    return [np.packbits(bits).tobytes().hex() for bits in blocks.numpy().astype(np.uint8)]


def record(case_path, folder):
    """Write the recording, its waveform file and the truth; return each slot's grid and channel."""
    import sionna.phy
    from uplink import Uplink

    case = load_case(case_path)
    link = Uplink(case)
    slots = case["slots"]
    sionna.phy.config.seed = case["seed"]
    rng = np.random.default_rng(case["seed"])
    snr_db = np.linspace(*case["snr_db"], slots)[::-1]
    size = link.slot_samples
    air = np.zeros((case["antennas"], (slots + 2) * size), np.complex64)
    payloads = [None] * slots
    channel = [None] * slots
    for number in range(link.slots_per_frame):
        which = link.slots_numbered(number)
        grids, bits = link.transmitter(number)(len(which))
        gains, delays = link.paths(len(which))
        gains = gains * (10 ** (snr_db[which] / 20)).astype(np.float32)[:, None, None, None, None]
        responses = link.response(gains, delays)
        for row, i in enumerate(which):
            sent = link.modulate(grids[row].flatten(0, 1).numpy(), number)
            air[:, i * size + size // 2 :][:, : 2 * size] += link.propagate(
                sent, gains[row], delays[row]
            )
            payloads[i] = to_hex(bits[row])
            channel[i] = responses[row]
    for antenna in air:
        antenna += rng.standard_normal(2 * len(antenna), np.float32).view(np.complex64) * 0.5**0.5
    grids = [
        link.demodulate(air[:, (i + 1) * size :], i + case["first_slot"]) for i in range(slots)
    ]

    air = air[:, size - LEAD_SAMPLES % size :]
    air *= NOISE_RMS_COUNTS * np.exp(
        2j * np.pi * case["cfo_hz"] / link.rate_hz * np.arange(air.shape[1])
    )
    counts = np.ascontiguousarray(air.T).view(np.float32).round().clip(-32767, 32767)
    folder.mkdir(parents=True, exist_ok=True)
    counts.astype("<i2").tofile(folder / "air.sigmf-data")
    (folder / "air.sigmf-meta").write_text(
        json.dumps(
            {
                "global": {
                    "core:datatype": "ci16_le",
                    "core:version": "1.2.0",
                    "core:sample_rate": link.rate_hz,
                    "core:num_channels": case["antennas"],
                },
                "captures": [{"core:sample_start": 0, "core:frequency": link.carrier_hz}],
                "annotations": [],
            },
            indent=1,
        )
    )
    table = case_path.read_text().split("[waveform]\n")[1]
    (folder / "waveform.toml").write_text(table.replace("[[waveform.user]]", "[[user]]"))
    (folder / "truth.json").write_text(
        json.dumps(
            {"snr_db": snr_db.tolist(), "payloads": payloads, "air_s": air.shape[1] / link.rate_hz}
        )
    )
    return np.array(grids, np.complex64), channel


def peer_payloads(case_path, folder):
    """Decode with Sionna, which is told the timing, the carrier offset and the noise power."""
    import torch
    from uplink import Uplink

    case = load_case(case_path)
    link = Uplink(case)
    grids, channels = record(case_path, folder)
    covariances = link.covariances()
    decoded = {}
    for number in range(link.slots_per_frame):
        receive = link.receive(link.transmitter(number), covariances)
        for i in link.slots_numbered(number):
            results = receive(torch.from_numpy(grids[i]), torch.from_numpy(channels[i]))
            for name, bits in results.items():
                decoded.setdefault(name, set()).update(to_hex(bits[0]))
    return decoded


def run_peer(case_path, folder):
    """Score Sionna's receivers, and store their figures beside the case."""
    decoded = peer_payloads(case_path, folder)
    truth = json.loads((folder / "truth.json").read_text())
    result = {name: summarise(truth, found) for name, found in decoded.items()}
    stored = {"first_bytes": first_bytes(truth), "receivers": result}
    case_path.with_suffix(".peer.json").write_text(json.dumps(stored, indent=1) + "\n")
    return result


def first_bytes(truth):
    """Identifies a recording, which depends on the random streams of Sionna and PyTorch."""
    return truth["payloads"][-1][0][:16]


def summarise(truth, found):
    """Blocks delivered, and the SNR at 10% block errors by a probit fit (None if out of range)."""
    good = np.array([[p in found for p in slot] for slot in truth["payloads"]])
    snr_db = np.array(truth["snr_db"])[:, None]
    sign = 2.0 * good - 1

    def cost(parameters):
        middle, log_width = parameters
        return -stats.norm.logcdf(sign * (snr_db - middle) / np.exp(log_width)).sum()

    middle, log_width = optimize.minimize(cost, [snr_db.mean(), 0], method="Nelder-Mead").x
    point = middle + stats.norm.ppf(0.9) * np.exp(log_width)
    inside = good.any() and snr_db.min() <= point <= snr_db.max()
    return {
        "delivered": int(good.sum()),
        "of": good.size,
        "snr_db": round(float(point), 2) if inside else None,
    }


def receive(command, recording):
    """Run the receiver's command on a recording, and time it."""
    packets = recording.with_name("packets.jsonl")
    packets.unlink(missing_ok=True)
    before = os.times()
    subprocess.run(
        [
            *shlex.split(command),
            recording,
            "--waveform",
            recording.with_name("waveform.toml"),
            "--packets",
            packets,
        ],
        check=True,
    )
    spent = os.times_result(np.subtract(os.times(), before))
    rows = map(json.loads, packets.read_text().splitlines())
    payloads = [row["payload"] for row in rows if row["crc_ok"]]
    return Run(payloads, spent.children_user + spent.children_system, spent.elapsed)


def time_both(case_path, folder, command, repeats=40):
    """Cost per slot. Start-up is left out by subtracting a short run from a long one."""
    import torch
    from sionna.phy.nr import PUSCHReceiver
    from uplink import Uplink

    case = load_case(case_path)
    link = Uplink(case)
    grids, _ = record(case_path, folder)
    torch.set_num_threads(1)
    receiver = PUSCHReceiver(link.transmitter(0))
    peer_s = []
    for i in link.slots_numbered(0):
        start = time.process_time()
        with torch.no_grad():
            receiver(torch.from_numpy(grids[i])[None, None], 1.0)
        peer_s.append(time.process_time() - start)

    air = (folder / "air.sigmf-data").read_bytes()
    lead, body = (
        4 * case["antennas"] * n for n in (LEAD_SAMPLES, case["slots"] * link.slot_samples)
    )
    (folder / "long.sigmf-data").write_bytes(
        air[:lead] + air[lead : lead + body] * repeats + air[lead:]
    )
    shutil.copy(folder / "air.sigmf-meta", folder / "long.sigmf-meta")
    runs = {
        name: [receive(command, folder / f"{name}.sigmf-meta") for _ in range(3)]
        for name in ("air", "long")
    }
    (folder / "long.sigmf-data").unlink()
    short, long = (
        np.min([(run.cpu_s, run.wall_s) for run in runs[name]], 0) for name in ("air", "long")
    )
    cpu_s, wall_s = (long - short) / (repeats * case["slots"])
    sent = {p for slot in json.loads((folder / "truth.json").read_text())["payloads"] for p in slot}
    return {
        "delivered": sum(p in sent for p in runs["long"][-1].payloads),
        "of": len(sent) * (repeats + 1),
        "argand_cpu_ms": round(cpu_s * 1e3, 3),
        "sionna_cpu_ms": round(min(peer_s) * 1e3),
        "times_sionna": round(min(peer_s) / cpu_s),
        "times_real_time": round(link.slot_samples / link.rate_hz / wall_s, 2),
    }


def score(case_path, folder, command):
    """Argand's figures on the recording in the folder, beside Sionna's stored ones."""
    truth = json.loads((folder / "truth.json").read_text())
    found = set(receive(command, folder / "air.sigmf-meta").payloads)
    sent = {p for slot in truth["payloads"] for p in slot}
    peer = json.loads(case_path.with_suffix(".peer.json").read_text())
    if peer["first_bytes"] not in (None, first_bytes(truth)):
        raise SystemExit("The stored peer figures are for other samples: run `peer` on this case.")
    return peer["receivers"] | {"argand": summarise(truth, found) | {"wrong": len(found - sent)}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "peer", "score", "speed"])
    parser.add_argument("case", type=Path)
    parser.add_argument("folder", type=Path, help="where the recording is kept; made when missing")
    parser.add_argument("--command", default="argand receive")
    args = parser.parse_args()
    missing = not (args.folder / "truth.json").exists()
    if args.action == "record" or (args.action == "score" and missing):
        record(args.case, args.folder)
    if args.action == "peer":
        print(json.dumps(run_peer(args.case, args.folder)))
    if args.action == "score":
        print(json.dumps(score(args.case, args.folder, args.command)))
    if args.action == "speed":
        print(json.dumps(time_both(args.case, args.folder, args.command)))


if __name__ == "__main__":
    main()
