"""What a new allocation and MCS in every slot cost, against fixed ones, on a 20 MHz carrier.

    python benchmarks/grants.py speed [SLOTS]
    python benchmarks/grants.py soak [SECONDS]

`speed` runs the graph of `argand receive` on one thread, on samples that are in memory. Fixed
grants have the changing ones' mean width and MCS. All take turns, and each one's best run counts.
`soak` feeds the command from two sockets and prints its memory. It reads /proc, so it needs Linux.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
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
SCHEDULES = {  # users, and the least share of the carrier
    "one user, on 75 to 100% of the carrier": (1, 0.75),
    "one user, on any width": (1, 0),
    "two users, who fill the carrier": (2, 1),
    "four users, who fill the carrier": (4, 1),
}
STRETCHES, STRETCH_FRAMES = 24, 10


class Held(SampleSource):
    antennas = ANTENNAS

    def __init__(self, runs):
        super().__init__(runs)
        self.sample_rate_hz = runs[0].sample_rate_hz

    def runs(self):
        return iter(self._items)


def on_air(path, frames=None, antennas=ANTENNAS):
    """Runs of samples, of the size that a recording is read in."""
    runs = []
    graph = Graph(path).add("payloads", frames=frames).add("transmitter")
    graph.add("channel", model="tdl-a", antennas=antennas, snr_db=25, cfo_hz=400)
    graph.add(block_type(takes="samples")(lambda: Tap(runs.append))).run()
    values, size = np.concatenate([run.values for run in runs]), 2**18
    rate_hz = runs[0].sample_rate_hz
    return [Samples(values[n : n + size], n, rate_hz) for n in range(0, len(values), size)]


def cell_in(folder, name, grants=()):
    path = folder / f"{name}.toml"
    path.write_text(f'{CARRIER}grants = "{name}.jsonl"\n')
    path.with_suffix(".jsonl").write_bytes(msgspec.json.Encoder().encode_lines(grants))
    return path, load_waveform(path)


def links(folder, slots):
    """Each one's name, waveform, resource elements and samples."""
    path = folder / "user.toml"
    path.write_text(f"{CARRIER}[[user]]\nrnti = 1\ndmrs_ports = [0, 1]\nmcs = {FIXED_MCS}\n")
    yield "[[user]]", path, slots * BLOCKS * 168, on_air(path, slots)
    for number, (name, (users, least_share)) in enumerate(SCHEDULES.items()):
        choices = {"users": users, "least_share": least_share, "layers": LAYERS, "mcs": MCS}
        changing = [*Scheduler(cell_in(folder, "any")[1], **choices).grants(slots)]
        width = round(np.mean([grant.rb_count for grant in changing]) - 0.49)
        fixed = [
            replace(grant, rb_start=n % users * width, rb_count=width, mcs=FIXED_MCS)
            for n, grant in enumerate(changing)
        ]
        for kind, grants in (("fixed", fixed), ("changing", changing)):
            path, _ = cell_in(folder, f"{kind}{number}", grants)
            yield name, path, sum(168 * grant.rb_count for grant in grants), on_air(path)


def receive(path, runs):
    """Seconds of processor time from the first sample to the last packet, and the blocks."""
    graph = Graph(path, device="cpu", threads=1)
    graph.add(block_type(gives="samples")(lambda: Held(runs)), "air")
    graph.add("synchroniser").add("equaliser").add("decoder").prepare()
    began = time.process_time()
    graph.run()
    return time.process_time() - began, f"{graph.packets.passed} of {graph.packets.checked}"


def times(path, runs):
    """The seconds of the first third and of the whole, and the share that lies between them."""
    start, _ = receive(path, runs[: len(runs) // 3])
    whole, blocks = receive(path, runs)
    share = sum(len(run.values) for run in runs[len(runs) // 3 :]) / runs[-1].end_sample
    return start, whole, share, blocks


def speed(slots=1500):
    with tempfile.TemporaryDirectory() as folder:
        made = [*links(Path(folder), slots)]
        tune_process()
        results = [[times(path, runs) for _, path, _, runs in made] for _ in range(RUNS)]
    best = [[*map(min, zip(*each, strict=True))] for each in zip(*results, strict=True)]
    seconds = [(whole - start) / share for start, whole, share, _ in best]
    blocks = [each[-1] for each in best]
    costs = [each / elements for each, (_, _, elements, _) in zip(seconds, made, strict=True)]
    print(f"[[user]]: {1e3 * seconds[0] / slots:.2f} ms a slot, {blocks[0]} blocks")
    print(
        "| grants | blocks | ms a slot | an element, over fixed grants | over `[[user]]` | start |"
    )
    print("|---|---|---|---|---|---|")
    for n in range(2, len(made), 2):
        ratios = f"{costs[n] / costs[n - 1]:.2f} | {costs[n] / costs[0]:.2f}"
        start = f"{best[n][1] - seconds[n]:.1f} s"
        print(
            f"| {made[n][0]} | {blocks[n]} | {1e3 * seconds[n] / slots:.2f} | {ratios} | {start} |"
        )


def soak(seconds=600):
    """So many seconds of air. Its stretches recur, but hold more formats than any cache."""
    memory_mb, sent = [], 0
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
        folder = Path(name)
        stretches = [_stretch(folder, seed) for seed in range(STRETCHES)]
        air, feed = ZmqSampleSink(f"ipc://{name}/air", "push"), Sender(f"ipc://{name}/grants")
        (folder / "live.toml").write_text(f'{CARRIER}grants = "{feed.url}"\n')
        words = ["receive", air.url, "-w", folder / "live.toml", "--socket=pull", "--timeout=20"]
        command = [sys.executable, "-m", "argand", *words, "--antennas=2", "--threads=1"]
        with subprocess.Popen(command, stderr=log) as receiver:
            for number in range(count := 100 * seconds // STRETCH_FRAMES):
                grants, values = stretches[number % STRETCHES]
                first_sfn = number * STRETCH_FRAMES
                moved = [replace(g, sfn=(first_sfn + g.sfn) % FRAME_NUMBERS) for g in grants]
                feed.send(msgspec.json.Encoder().encode_lines(moved))
                air.process(Samples(values, number * len(values)))
                sent += sum(grant.new_data for grant in grants)
                if 10 * (number + 1) >= count * (len(memory_mb) + 1):
                    status = Path(f"/proc/{receiver.pid}/status").read_text()
                    memory_mb.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10)
                    print(memory_mb, file=sys.stderr)
        air.close()
        feed.close()
        log.seek(0)
        summary = log.read().splitlines()[-1]
    print(json.dumps({"memory_mb": memory_mb, "blocks_sent": sent, "summary": summary}, indent=1))


def _stretch(folder, seed):
    """Grants from frame 0 on, and their samples. One in six has two users, and every feature."""
    users, slots = 1 + (seed % 6 == 5), STRETCH_FRAMES * FRAME_SLOTS
    choices = {"users": users, "least_share": 0, "features": FEATURES * (users - 1), "seed": seed}
    grants = []
    for n, grant in enumerate(Scheduler(cell_in(folder, "any")[1], **choices).grants(slots)):
        sfn, slot = divmod(n // users, FRAME_SLOTS)
        grants.append(replace(grant, sfn=sfn, slot=slot, rnti=grant.rnti + 2 * seed))
    path, cell = cell_in(folder, "stretch", grants)
    values = np.concatenate([run.values for run in on_air(path, antennas=2)])
    return grants, values[: slots * cell.period_samples]


if __name__ == "__main__":
    {"speed": speed, "soak": soak}[sys.argv[1]](*map(int, sys.argv[2:]))
