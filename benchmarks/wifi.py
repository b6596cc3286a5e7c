"""How fast a busy two-antenna Wi-Fi channel decodes, from a file and live.

Frames follow each other after 16 us. Each has its own channel, carrier offset and level.
"""

import argparse
import gc
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import zmq
from rich import box, print
from rich.table import Table

from argand.cli.tuning import tune_process
from argand.graphs import Graph, block_type
from argand.stream.meters import Tap
from argand.waveform.wifi.kind import WifiWaveform

RATE_HZ, ANTENNAS, GAP_SAMPLES = 20e6, 2, 320
MESSAGE_SAMPLES = 2**14
DISTINCT_S = 0.1  # of each signal, which then repeats
ACK = {"format": "legacy", "mcs": 4, "mpdu_bytes": 10}
BLOCK_ACK = ACK | {"mpdu_bytes": 28}


def mixed(rng):
    """MCS 0 to 15 and both guard intervals, with 14 to 1500 bytes."""
    keys = {"mcs": int(rng.integers(16)), "short_guard": bool(rng.integers(2))}
    return [keys | {"mpdu_bytes": int(rng.integers(10, 1497))}, ACK]


def download(rng, **keys):
    """A-MPDUs of 1500-byte packets at MCS 15, which is the most that two antennas can get."""
    return [{"mcs": 15, "short_guard": True, "mpdus": int(rng.integers(8, 33)), **keys}, BLOCK_ACK]


TRAFFIC = {
    "mixed": mixed,
    "short frames": lambda rng: [{"mcs": 7, "mpdu_bytes": 100}, ACK],
    "download": download,
    "download, LDPC": lambda rng: download(rng, ldpc=True),
    "beacons": lambda rng: [{"format": "legacy", "mpdu_bytes": 300}],
}


def noise(rng, *shape):
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0] / 2**0.5


def faded(frame, rng):
    """Rayleigh paths of 50 ns RMS spread, and an offset of up to 100 kHz. The mean power is one."""
    frame = np.pad(frame / np.linalg.norm(frame) * len(frame) ** 0.5, [(0, GAP_SAMPLES), (0, 0)])
    share = np.exp(-np.arange(7.0))
    paths = enumerate(np.sqrt(share / share.sum()))
    clean = sum(np.roll(frame, n, 0) @ (a * noise(rng, frame.shape[1], ANTENNAS)) for n, a in paths)
    cycles = rng.uniform(-1e5, 1e5) / RATE_HZ * np.arange(len(frame))
    return clean * np.exp(2j * np.pi * cycles)[:, None]


def busy_channel(traffic, snr_db, seed):
    """Samples as 16-bit integers, and how many MPDUs they hold. Levels spread over 10 dB."""
    rng, frames, mpdus = np.random.default_rng(seed), [], 0
    while sum(map(len, frames)) < DISTINCT_S * RATE_HZ:
        for keys in traffic(rng):
            waveform = WifiWaveform(**keys)
            (frame,) = waveform.transmit([rng.bytes(waveform.payload_bytes)], len(frames))
            frames.append(faded(frame, rng) * 10 ** (rng.uniform(0, 10) / 20))
            mpdus += keys.get("mpdus", 1)
    air = np.concatenate(frames)
    air = 1000 * (air + 10 ** (-snr_db / 20) * noise(rng, *air.shape))
    return np.stack([air.real, air.imag], -1).round().astype("<i2"), mpdus


def from_a_file(path, threads):
    """Wall and CPU seconds, and the packets that pass."""
    graph = Graph("wifi", threads=threads)
    graph.add("recording", path=str(path), antennas=ANTENNAS, datatype="ci16_le")
    graph.add("synchroniser").add("equaliser").add("decoder").add(
        "pcap", path="/dev/null"
    ).prepare()
    gc.freeze()  # as in receive
    began = time.perf_counter(), time.process_time()
    graph.run()
    return time.perf_counter() - began[0], time.process_time() - began[1], graph.packets.passed


def send(parts, repeats, url):
    """As a radio would: at the full rate, and without waiting for anybody."""
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.bind(url)
        socket.recv()
        due_s = time.perf_counter()
        for _ in range(repeats):
            for first in range(0, len(parts), MESSAGE_SAMPLES):
                socket.send(message := parts[first : first + MESSAGE_SAMPLES], copy=False)
                due_s += len(message) / RATE_HZ
                time.sleep(max(0, due_s - time.perf_counter()))


def live(parts, repeats, url, threads):
    """The packets that pass, and their median delay in ms. The sender shares the same cores."""
    delays_ms = []

    @block_type(takes="packets")
    def delays():
        return Tap(lambda packets: delays_ms.append(packets[-1].latency_ms))

    graph = Graph("wifi", threads=threads)
    shape = {"antennas": ANTENNAS, "datatype": "ci16_le", "samples": repeats * len(parts)}
    graph.add("samples-in", url=url, tags=False, timeout_s=10, **shape)
    graph.add("synchroniser").add("equaliser").add("decoder").add(delays)
    graph.add("pcap", path="/dev/null").prepare()
    sender = get_context("spawn").Process(target=send, args=(parts, repeats, url))
    sender.start()
    graph.run()
    sender.join()
    return graph.packets.passed, np.median(delays_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traffic", nargs="*", default=TRAFFIC)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--snr-db", type=float, default=30, help="of the weakest frames")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--live", action="store_true")
    args = parser.parse_args()
    tune_process()
    columns = ["traffic", "MPDUs per s", "wall s per s", "CPU s per s", "passed"]
    table = Table(*columns, *["passed live", "delay, ms"] * args.live, box=box.MARKDOWN)
    for name in args.traffic:
        parts, mpdus = busy_channel(TRAFFIC[name], args.snr_db, args.seed)
        repeats = round(args.seconds / DISTINCT_S)
        seconds, sent = repeats * len(parts) / RATE_HZ, repeats * mpdus
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            with (path := Path(folder, "air.sc16")).open("wb") as file:
                file.writelines([parts.data] * repeats)
            wall_s, cpu_s, passed = min(from_a_file(path, args.threads) for _ in range(3))
            cells = [f"{sent / seconds:,.0f}", f"{wall_s / seconds:.2f}", f"{cpu_s / seconds:.2f}"]
            cells.append(f"{passed / sent:.1%}")
            if args.live:
                passed, delay_ms = live(parts, repeats, f"ipc://{folder}/air", args.threads)
                cells += f"{passed / sent:.1%}", f"{delay_ms:.0f}"
        table.add_row(name, *cells)
    print(table)


if __name__ == "__main__":
    main()
