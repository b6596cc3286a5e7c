"""What a new allocation and MCS in every slot cost, against fixed ones, on a 20 MHz carrier.

    python benchmarks/grants.py speed [SLOTS]
    python benchmarks/grants.py soak [SECONDS]

`speed` runs the graph of `argand receive` on one thread, on samples that are in memory. Its links
take turns, and each one's best run counts. `soak` feeds the command itself from two sockets, and
prints its memory; it reads /proc, and so needs Linux.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from argand.cli.tuning import tune_process
from argand.graphs import Graph, block_type
from argand.io.zeromq.sinks import ZmqSampleSink
from argand.io.zeromq.sockets import Sender
from argand.runtime.block import SampleSource
from argand.stream import Samples
from argand.stream.meters import Tap
from argand.waveform import load_waveform
from argand.waveform.nr.grants import FRAME_NUMBERS
from argand_sim.scheduler import FEATURES, Scheduler

CARRIER = """
kind = "nr-pusch"
carrier_frequency_hz = 3.5e9
subcarrier_spacing_hz = 30e3
resource_blocks = 51
cell_id = 1
"""
ANTENNAS, LAYERS, BLOCKS, FRAME_SLOTS = 4, 2, 51, 20
MCS, FIXED_MCS = (5, 23), 14
RUNS = 5


class Held(SampleSource):
    antennas = ANTENNAS

    def __init__(self, runs):
        super().__init__(runs)
        self.sample_rate_hz = runs[0].sample_rate_hz

    def runs(self):
        return iter(self._items)


def on_air(path, frames=None):
    """Runs of samples, of the size that a recording is read in."""
    runs = []
    graph = Graph(path).add("payloads", frames=frames).add("transmitter")
    graph.add("channel", model="tdl-a", antennas=ANTENNAS, snr_db=25, cfo_hz=400)
    graph.add(block_type(takes="samples")(lambda: Tap(runs.append))).run()
    values, size = np.concatenate([run.values for run in runs]), 2**18
    rate_hz = runs[0].sample_rate_hz
    return [Samples(values[n : n + size], n, rate_hz) for n in range(0, len(values), size)]


def write_cell(folder, name, grants_of):
    path = folder / f"{name}.toml"
    path.write_text(f'{CARRIER}grants = "{name}.jsonl"\n')
    grants = grants_of(load_waveform(path))
    path.with_suffix(".jsonl").write_bytes(msgspec.json.Encoder().encode_lines(grants))
    return path, grants


def links(folder, slots):
    """Each one's name, waveform, resource elements and samples."""
    path = folder / "user.toml"
    path.write_text(f"{CARRIER}[[user]]\nrnti = 1\ndmrs_ports = [0, 1]\nmcs = {FIXED_MCS}\n")
    yield "[[user]], whole carrier", path, slots * BLOCKS * 168, on_air(path, slots)
    choices = {
        "grants, whole carrier, one MCS": {"least_share": 1, "mcs": (FIXED_MCS, FIXED_MCS)},
        "grants, new allocation of 75 to 100%": {"least_share": 0.75},
        "grants, new allocation of any width": {"least_share": 0},
        "grants, two users share it anew": {"least_share": 1, "users": 2},
        "grants, four users share it anew": {"least_share": 1, "users": 4},
    }
    for number, (name, choice) in enumerate(choices.items()):
        choice = {"users": 1, "layers": LAYERS, "mcs": MCS} | choice
        path, grants = write_cell(
            folder, f"cell{number}", lambda cell, c=choice: [*Scheduler(cell, **c).grants(slots)]
        )
        yield name, path, sum(168 * grant.rb_count for grant in grants), on_air(path)


def receive(path, runs):
    """Seconds of processor time from the first sample to the last packet, and the blocks."""
    graph = Graph(path, device="cpu", threads=1)
    graph.add(block_type(gives="samples")(lambda: Held(runs)), "air")
    graph.add("synchroniser").add("equaliser").add("decoder").prepare()
    began = time.process_time()
    graph.run()
    return time.process_time() - began, f"{graph.packets.passed} of {graph.packets.checked}"


def speed(slots=1500):
    with tempfile.TemporaryDirectory() as folder:
        made = [*links(Path(folder), slots)]
        tune_process()
        results = [[receive(path, runs) for _, path, _, runs in made] for _ in range(RUNS)]
    best = [min(each) for each in zip(*results, strict=True)]
    print("| link | blocks | ms a slot | ns a granted element | over the first |")
    print("|---|---|---|---|---|")
    for (name, _, elements, _), (seconds, blocks) in zip(made, best, strict=True):
        ratio = seconds / elements / (best[0][0] / made[0][2])
        figures = f"{1e3 * seconds / slots:.2f} | {1e9 * seconds / elements:.0f} | {ratio:.2f}"
        print(f"| {name} | {blocks} | {figures} |")


def soak(seconds=600):
    """Each stretch of slots has grants that no earlier one had, so no cache can cover them."""
    stretch_slots, memory_mb = 10 * FRAME_SLOTS, []
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
        folder = Path(name)
        air, grants = ZmqSampleSink(f"ipc://{name}/air", "push"), Sender(f"ipc://{name}/grants")
        (folder / "live.toml").write_text(f'{CARRIER}grants = "{grants.url}"\n')
        words = ["receive", air.url, "-w", folder / "live.toml", "--socket=pull", "--timeout=20"]
        command = [sys.executable, "-m", "argand", *words, f"--antennas={ANTENNAS}"]
        with subprocess.Popen(command, stderr=log) as receiver:
            began, sample, sent = time.monotonic(), 0, 0
            for seed in count():
                path, stretch = write_cell(
                    folder, "stretch", lambda cell, n=seed: _stretch(cell, n, stretch_slots)
                )
                grants.send(path.with_suffix(".jsonl").read_bytes())
                sent += sum(grant.new_data for grant in stretch)
                end = sample + stretch_slots * load_waveform(path).period_samples
                for run in on_air(path):
                    values = run.values[: end - sample]
                    air.process(Samples(values, sample, run.sample_rate_hz))
                    sample += len(values)
                if time.monotonic() - began > seconds / 10 * (len(memory_mb) + 1):
                    status = Path(f"/proc/{receiver.pid}/status").read_text()
                    memory_mb.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10)
                if len(memory_mb) == 10:
                    break
        air.close(), grants.close()
        log.seek(0)
        summary = log.read().splitlines()[-1]
    print(json.dumps({"memory_mb": memory_mb, "blocks_sent": sent, "summary": summary}, indent=1))


def _stretch(cell, number, slots):
    users = 1 + number % 4
    grants = Scheduler(cell, users=users, least_share=0, features=FEATURES, seed=number)
    places = (divmod(number * slots + n // users, FRAME_SLOTS) for n in count())
    return [
        replace(grant, sfn=sfn % FRAME_NUMBERS, slot=slot, rnti=grant.rnti + number % 5000)
        for grant, (sfn, slot) in zip(grants.grants(slots), places, strict=False)
    ]


if __name__ == "__main__":
    {"speed": speed, "soak": soak}[sys.argv[1]](*map(int, sys.argv[2:]))
