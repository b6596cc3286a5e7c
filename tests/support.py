"""Jigs that several test files share."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from argand.graphs import block_type
from argand.receivers import load_receiver
from argand.stream import Block, Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import FrameLayout, GridWaveform, NrUser, NrWaveform
from argand_sim.channels import ChannelModel
from argand_sim.payloads import batches, random_payloads
from argand_sim.stream import Channel

ROOT = Path(__file__).parents[1]
DATA, RECIPES = ROOT / "tests" / "data", ROOT / "datasets"
ARGAND = [sys.executable, "-m", "argand"]
DEADLINE_S = 120
SYSTEM_PYTHON = "/usr/bin/python3"
BURST_PRESETS = "burst-1x1", "burst-2x2", "burst-4x4"
ANY_PORT = "tcp://127.0.0.1:0"
needs_gnuradio = pytest.mark.usefixtures("gnuradio")


def cases(folder, **wanted):
    listed = json.loads((DATA / folder / "expected.json").read_text())["cases"]
    return {c["name"]: c for c in listed if all(c[key] == value for key, value in wanted.items())}


def mentions(message, case):
    return any(word.lower() in str(message).lower() for word in case["mentions_any"])


def joined(runs):
    return np.concatenate([run.values for run in runs if run is not None])


def cut(runs, longest, seed=0):
    """The same samples in pieces whose sizes spread evenly, on a log scale, from one up."""
    rng = np.random.default_rng(seed)
    for run in runs:
        first = 0
        while first < len(run.values):
            size = int(longest ** rng.random())
            yield replace(
                run, values=run.values[first : first + size], first_sample=run.first_sample + first
            )
            first += size


def simulate(
    waveform,
    frames,
    model="awgn",
    *,
    gap=None,
    redraw=False,
    antennas=None,
    snr_db=np.inf,
    **channel,
):
    """Received samples [time, antenna], with frame n carrying `payload_of(waveform)(n)`."""
    transmitter = Transmitter(waveform, gap)
    air = Channel(
        waveform,
        ChannelModel(name=model) if isinstance(model, str) else model,
        antennas=antennas or waveform.layout.streams,
        snr_db=snr_db,
        redraw_samples=transmitter.period_samples if redraw else None,
        **channel,
    )
    return joined(air.run(transmitter.run(batches(payload_of(waveform), frames))))


def nr_waveform(**changes):
    """Two layers under one cover code, on 10 resource blocks."""
    settings = {"carrier_frequency_hz": 2.6e9, "subcarrier_spacing_hz": 30e3, "resource_blocks": 10}
    return NrWaveform(**settings | {"cell_id": 9, "user": [NrUser(3, [0, 1], 13)]} | changes)


def random_nr_settings(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    kind, length, first = pick(1, 2), pick(1, 1, 2), pick(2, 2, 3)
    groups = int(rng.integers(1, 2 + kind))
    free = [p for p in range(2 * (1 + kind) * length) if p // 2 % (1 + kind) < groups]
    free, users = rng.permutation(free)[:8].tolist(), []
    blocks = [273, 1, 106, 51][seed] if seed < 4 else int(1 + 24 * rng.random() ** 2)
    for _ in range(pick(1, 2, 3) if blocks < 100 else 1):
        ports, table = sorted(free[: pick(1, 2, 3, 4) if blocks < 100 else 1]), pick(1, 2)
        del free[: len(ports)]
        # Sionna's encoder stops short of the lowest and highest rates.
        mcs = int(rng.integers(5, 28) if table == 1 else rng.integers(3, 26))
        scrambling = pick(None, int(rng.integers(1024)))
        users += [NrUser(int(rng.integers(65536)), ports, mcs, table, scrambling)] * bool(ports)
    return {
        "carrier_frequency_hz": 15e3 * int(rng.integers(40_000, 400_000)),
        "subcarrier_spacing_hz": pick(15e3, 30e3, 60e3),
        "resource_blocks": blocks,
        "cell_id": int(rng.integers(1008)),
        "dmrs_type": kind,
        "dmrs_length": length,
        "dmrs_first_symbol": first,
        "dmrs_additional_position": int(rng.integers(2 if length == 2 else 6 - first)),
        "cdm_groups_without_data": groups,
        "dmrs_scrambling_id": pick(None, int(rng.integers(65536))),
        "dmrs_nscid": pick(0, 1),
        "user": users,
    }


def wifi_like():
    """Each of two streams trains in turn; then data, with four pilots that they share."""
    known, data = np.zeros((2, 34, 64)), np.zeros((34, 64), bool)
    used, pilots = np.r_[6:32, 33:59], [11, 25, 39, 53]
    known[0, :2, used] = known[1, 2:4, used] = np.random.default_rng(0).choice([-1, 1], (52, 1))
    known[:, 4:, pilots] = 1
    data[4:, np.setdiff1d(used, pilots)] = True
    layout = FrameLayout(known=known, data=data, prefix_samples=np.r_[32, 0, 32, 0, [16] * 30])
    return GridWaveform(layout=layout, modulation="qam16", sample_rate_hz=5e6)


def qam_error_rate(bits, snr):
    per_axis = 2 * (1 - 2 ** (-bits / 2)) * stats.norm.sf(np.sqrt(3 * snr / (2**bits - 1)))
    return 1 - (1 - per_axis) ** 2


def write_recipe(folder, waveform="burst-2x2", settings="", channel='model = "tdl-a"', snr_db=25):
    text = f'waveform = "{waveform}"\nsnr_db = {snr_db}\n{settings}\n[[channel]]\n{channel}\n'
    (folder / "recipe.toml").write_text(text)
    return folder / "recipe.toml"


def write_flat_recipe(folder, channel='model = "rayleigh"', **changes):
    keys = {"streams": 2, "modulation": "qam16", "snr_db": 15} | changes
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None)
    (folder / "flat.toml").write_text(f"{''.join(lines)}[[channel]]\n{channel}\n")
    return folder / "flat.toml"


def payload_of(waveform):
    return random_payloads(waveform.payload_bytes, seed=7)


def detect(waveform, runs, receiver="neural"):
    if isinstance(runs, np.ndarray):
        runs = [Samples(runs.astype(np.complex64))]
    if isinstance(receiver, str):
        receiver = load_receiver(receiver, waveform)
    return Equaliser(receiver).run(synchroniser_for(waveform).run(runs))


def receive(waveform, runs, receiver="neural"):
    return [p for batch in Deframer(waveform).run(detect(waveform, runs, receiver)) for p in batch]


@block_type(takes="packets")
class Keep(Block):
    def __init__(self):
        self.packets = []

    def process(self, item):
        self.packets += item
        return ()


def add(graph, *stages):
    for stage in stages:
        graph.add(stage)
    return graph


def packets_of(graph):
    graph.add(Keep).run()
    return graph["Keep"].packets


def argand(*words, check=True, **options):
    command = [*ARGAND, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


@contextmanager
def background(*words):
    command = [*ARGAND, *map(str, words)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def sending(*words):
    """Run a command that binds ANY_PORT, and give the URL that it got."""
    with background(*words) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield line.split()[-1]


def assert_refused(result, cause):
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert cause in result.stderr


def tshark(path, *fields):
    if not (os.environ.get("CI") or shutil.which("tshark")):
        pytest.skip("tshark is not installed")
    words = ["tshark", "--enable-heuristic", "mac_nr_udp", "-o", "wlan.check_checksum:TRUE"]
    words += ["-r", path, "-T", "fields", *(word for field in fields for word in ("-e", field))]
    text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    return [line.split("\t") for line in text.splitlines()]


def read_packets(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
