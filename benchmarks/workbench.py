"""What the one-call API, the extra outputs and data sets cost, on small and large inputs."""

import contextlib
import io
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.utils.data import DataLoader

import argand
from argand.graphs import Graph
from argand.models.networks import Design, Networks
from argand.waveform import load_waveform
from argand_sim.cli.recipes import dataset
from argand_sim.datasets import DataSet
from argand_sim.training.loop import Plan, Trainer
from argand_sim.training.sources import material_of

RECIPES = Path(__file__).parents[1] / "datasets"
WAVEFORMS = "burst-2x2", "wifi", RECIPES / "urban-uplink.waveform.toml"
DATA_SETS = {"flat-8x8": 100_000, "flat-16x64": 40_000, "indoor-2x2": 1000}
FRAMES = 1, 1000


def best_ms(work, repeats=5):
    times_s = []
    for _ in range(repeats):
        start_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - start_s)
    return 1e3 * min(times_s)


def on_air(sent, rng):
    """Two antennas at about 30 dB."""
    mixed = sent @ np.array([[1, 0.3j], [0.4, 0.9]])[: sent.shape[1]]
    return np.complex64(mixed + 0.005 * rng.standard_normal((len(sent), 4)).view(complex))


def time_calls(folder, waveform, frames, rng):
    link = load_waveform(waveform)
    payloads = [rng.bytes(min(link.payload_bytes, 300)) for _ in range(frames)]
    air = on_air(argand.transmit(payloads, waveform), rng)
    np.save(path := folder / "air.npy", air)
    everything = dict.fromkeys(("symbols", "llrs", "channel"), True)
    assert len(argand.receive(air, waveform, **everything).payloads) >= frames

    def by_new_graph(*contents):
        graph = Graph(waveform).add("recording", path=path)
        graph.add("synchroniser").add("equaliser").add("decoder")
        for content in contents:
            graph.add("sigmf", content, content=content, path=folder / content)
        graph.build(force=True)
        graph.run()

    return (
        best_ms(lambda: argand.transmit(payloads, waveform)),
        best_ms(lambda: argand.receive(air, waveform)),
        best_ms(by_new_graph),
        best_ms(lambda: argand.receive(air, waveform, **everything)),
        best_ms(lambda: by_new_graph(*everything)),
    )


def time_data_set(folder, name, frames):
    """Frames a second: read through a shuffling loader, read as training does, and trained on."""
    text = (RECIPES / f"{name}.toml").read_text().replace("frames = ", "# ")
    (recipe := folder / f"{name}.toml").write_text(f"frames = {frames}\n{text}")
    with contextlib.redirect_stdout(io.StringIO()):
        dataset(recipe)
    data, rng = DataSet(folder / name), torch.Generator()
    material = material_of(data, networks := Networks(Design()), torch.device("cpu"))
    trainer = Trainer(networks, material, Plan([], ["detector"], 100, 0, 1e-3, None))
    loader = DataLoader(data, material.frames, shuffle=True)
    times_ms = (
        best_ms(lambda: sum(1 for _ in loader), 2) / len(loader),
        best_ms(lambda: data.pick(material.frames, rng, False), 50),
        best_ms(lambda: trainer._step(1), 20),
    )
    return [1e3 * material.frames / each for each in times_ms]


def main():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as name:
        print("| ms | frames | transmit | receive | a new graph | all arrays | all files |")
        for waveform in WAVEFORMS:
            for frames in FRAMES:
                cells = (f"{ms:.1f}" for ms in time_calls(Path(name), waveform, frames, rng))
                print(f"| {Path(waveform).stem} | {frames} | {' | '.join(cells)} |", flush=True)
        print("\n| frames a second | DataLoader | train's reading | train |")
        for recipe, frames in DATA_SETS.items():
            cells = (f"{rate:,.0f}" for rate in time_data_set(Path(name), recipe, frames))
            print(f"| {recipe} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
