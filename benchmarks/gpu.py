"""One table: a GPU beside our own CPU path and beside Sionna's default receiver on that GPU.

Two users send 16-QAM at rate 0.54 to four antennas, over a fresh TDL-C channel in each slot.
Without a GPU, its column is empty and Sionna runs on the CPU.
"""

import argparse
import gc
import sys
import tempfile
import time
import timeit
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from rich import box, print
from rich.table import Table

from argand.cli.tuning import tune_process
from argand.devices import GPU_THREADS, first_gpu
from argand.graphs import Graph
from argand.receivers import load_receiver
from argand.runtime.parallel import default_threads
from argand.stream import Samples
from argand.stream.receiving import synchroniser_for
from argand.waveform import NrUser, NrWaveform
from argand_sim.bench import Bench

ANTENNAS, MCS = 4, 14
USERS = [NrUser(17, [0], MCS), NrUser(42, [2], MCS)]
BATCHES = 1, 4, 16
HIGH_SNR_DB, THRESHOLD_DB = 14, 2.5
SHORT_FILE, LONG_FILE = 3, 23  # radio frames of 20 slots


def best_ms(function, most_s=0.5):
    """The least time of several calls, after one that warms up."""
    once_s = timeit.timeit(function, number=1)
    repeats = int(np.clip(most_s / once_s, 1, 30))
    return 1e3 * min(timeit.repeat(function, number=1, repeat=repeats))


def from_grids(rig, batch):
    """Milliseconds for a slot, from grids on the device to checked payloads on the host."""
    found = synchroniser_for(rig.waveform).run([Samples(rig.signal)])
    grids = torch.cat([frames.grid for frames in found])[: BATCHES[-1]].to(rig.receiver.device)
    batches = grids.split(batch)
    passed = np.concatenate([rig.receiver(some).passed for some in batches]).mean()
    spent_ms = best_ms(lambda: [rig.receiver(some) for some in batches])
    return f"{spent_ms / len(grids):.3f} ({passed:.0%})"


def from_a_file(rig):
    """Milliseconds of wall time for a slot. Start-up is left out by subtracting a short run."""
    parts = (2**12 * rig.signal.view(np.float32)).round().astype("<i2")
    spent_s = []
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "air.sc16")).open("wb") as file:
            file.writelines([parts.data] * LONG_FILE)
        for repeats in (SHORT_FILE, SHORT_FILE, LONG_FILE):
            graph = Graph(rig.waveform, device=rig.receiver.device.type)
            graph.add("recording", path=str(path), antennas=ANTENNAS, samples=repeats * len(parts))
            graph.add("synchroniser").add("equaliser").add("decoder").prepare()
            began_s = time.perf_counter()
            graph.run()
            spent_s.append(time.perf_counter() - began_s)
    slot_ms = 1e3 * (spent_s[2] - spent_s[1]) / ((LONG_FILE - SHORT_FILE) * rig.frames)
    return f"{slot_ms:.3f} ({graph.packets.passed / (LONG_FILE * rig.frames * len(USERS)):.0%})"


def live(rig):
    """The median latency and its 99th percentile in milliseconds, over ZeroMQ at the full rate."""
    trial = rig.trial(rig.waveform.sample_rate_hz, seconds=1.5)
    return f"{trial.median_ms:.1f}, {trial.worst_percent_ms:.1f}" if trial.kept_up else "behind"


def by_sionna(blocks, device):
    """Milliseconds for a slot at each batch size. It never iterates, so the SNR does not matter."""
    if not find_spec("sionna"):
        return dict.fromkeys(BATCHES, "not installed")
    from sionna.phy import config, nr

    config.device = "cuda:0" if device else "cpu"
    users = [nr.PUSCHConfig() for _ in USERS]
    for theirs, ours in zip(users, USERS, strict=True):
        theirs.carrier.subcarrier_spacing, theirs.carrier.n_size_grid = 30, blocks
        theirs.n_rnti, theirs.tb.mcs_index = ours.rnti, MCS
        theirs.dmrs.additional_position, theirs.dmrs.dmrs_port_set = 1, ours.dmrs_ports
    transmitter = nr.PUSCHTransmitter(users)
    receiver, times = nr.PUSCHReceiver(transmitter), {}
    for batch in BATCHES if device else BATCHES[:1]:
        x, _ = transmitter(batch)
        h = torch.randn(batch, ANTENNAS, len(USERS), dtype=x.dtype, device=x.device)
        y = torch.einsum("bru,butf->brtf", h, x[:, :, 0])[:, None]
        times[batch] = f"{best_ms(lambda y=y: receiver(y, 0.04).cpu()) / batch:.1f}"
    return times


def rows_for(blocks, gpu):
    waveform = NrWaveform(
        carrier_frequency_hz=2.14e9,
        subcarrier_spacing_hz=30e3,
        resource_blocks=blocks,
        cell_id=1,
        user=USERS,
    )
    places = [(gpu, GPU_THREADS), (torch.device("cpu"), default_threads(live=True))]
    sionna = by_sionna(blocks, gpu)
    for snr_db in (HIGH_SNR_DB, THRESHOLD_DB):
        rigs = [
            device
            and Bench(
                waveform,
                load_receiver("neural", waveform, device, packets_only=True),
                ANTENNAS,
                snr_db,
                threads + 1,
                latency_s=3e-3,
                redraw=True,
            )
            for device, threads in places
        ]
        gc.freeze()  # as in receive
        labels = str(blocks), f"{snr_db:g}"
        for batch in BATCHES:
            cells = (rig and from_grids(rig, batch) for rig in rigs)
            yield *labels, f"grids, {batch} at once", *cells, sionna.get(batch)
        yield *labels, "file to packets", *(rig and from_a_file(rig) for rig in rigs)
        if snr_db == HIGH_SNR_DB:
            yield *labels, "live latency", *(rig and live(rig) for rig in rigs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[51, 132, 273])
    blocks, gpu = parser.parse_args().blocks, first_gpu()
    tune_process()
    table = Table(
        *("blocks", "SNR dB", "", "GPU", "CPU", "Sionna"),
        title=torch.cuda.get_device_name() if gpu else "There is no GPU",
        caption="Milliseconds for a 0.5 ms slot, and the share of packets that pass. Grids take "
        "one thread, and a file all cores. Latency is the median and the 99th percentile.",
        box=box.MARKDOWN,
    )
    with torch.no_grad():
        for count in blocks:
            for row in rows_for(count, gpu):
                table.add_row(*row)
                print(*filter(None, row), sep="  ", file=sys.stderr)  # it takes minutes
    print(table)


if __name__ == "__main__":
    main()
