"""`argand receive` at twice the rate that it sustains, from a sender that is killed and restarted.

    python benchmarks/soak.py [SECONDS [SENDERS]]

Prints what came out as JSON. It reads /proc, and so needs Linux.
"""

import json
import multiprocessing
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from argand.io.zeromq.sinks import ZmqSampleSink
from argand.stream import Samples
from argand.stream.transmitting import Transmitter
from argand.waveform import load_waveform

WAVEFORM = "burst-2x2"
CYCLE = 64
PERIOD = Transmitter(load_waveform(WAVEFORM)).period_samples


class Row(NamedTuple):
    """One received packet. `sender` is -1 if it failed its CRC; `wrong` if it passed in error."""

    sender: int
    sample: int
    frame: int
    wrong: bool
    latency_ms: float
    arrival_s: float


def payload(sender, frame):
    """A text that names its sender and frame, so that a packet can be checked."""
    return f"sender {sender}, frame {frame}".encode()


def send(url, sender, rate_hz, ready):
    """Send for ever at `rate_hz`. Like a radio's PUB sink, it drops what is not taken in time."""
    sent = Transmitter(load_waveform(WAVEFORM)).run([[payload(sender, n) for n in range(CYCLE)]])
    x = np.concatenate([run.values for run in sent])
    x += 0.01 * np.random.default_rng(0).standard_normal((len(x), 4), np.float32).view(np.complex64)
    sink = ZmqSampleSink(url, paced=True, lossless=False)
    ready.value = began = time.monotonic()
    for first in count(0, len(x) // 8):
        time.sleep(max(0, began + first / rate_hz - time.monotonic()))
        sink.process(Samples(x[first % len(x) :][: len(x) // 8], first))


def sustainable_hz():
    """The sample rate that one thread sustains when it is fed from memory."""
    from argand.receivers import load_receiver
    from argand_sim.bench import Bench

    waveform = load_waveform(WAVEFORM)
    return Bench(
        waveform, load_receiver("neural", waveform, packets_only=True), 2, 30, 1, 0
    ).flat_out_hz(1)


def listen(receiver, rows):
    """Append a `Row` for each packet that the receiver prints."""
    for line in receiver.stdout:
        packet = json.loads(line)
        text = bytes.fromhex(packet["payload"])
        sender = int(text.split()[1][:-1]) if packet["crc_ok"] else -1
        wrong = packet["crc_ok"] and text != payload(sender, packet["frame"])
        rows.append(
            Row(
                sender=sender,
                sample=packet["sample"],
                frame=packet["frame"] or 0,
                wrong=wrong,
                latency_ms=packet["latency_ms"],
                arrival_s=time.monotonic(),
            )
        )


def soak(seconds=600, senders=6):
    """Run one receiver against a series of senders, and return the figures of `judge`."""
    rate_hz = 2 * sustainable_hz()
    rows = []
    readies = []
    memory_mb = []
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        words = [
            "receive",
            url := f"ipc://{folder}/air",
            "-w",
            WAVEFORM,
            "--packets=-",
            "--threads=1",
        ]
        command = [sys.executable, "-m", "argand", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as receiver:
            (listener := threading.Thread(target=listen, args=(receiver, rows))).start()
            try:
                for sender in range(senders):
                    readies.append(processes.Value("d", 0, lock=False))
                    process = processes.Process(
                        target=send, args=(url, sender, rate_hz, readies[-1]), daemon=True
                    )
                    process.start()
                    while receiver.poll() is None and sender not in (
                        row.sender for row in rows[-99:]
                    ):
                        time.sleep(0.01)
                    time.sleep(seconds / senders)
                    status = Path(f"/proc/{receiver.pid}/status").read_text()
                    memory_mb.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10)
                    process.kill()
                    process.join()
            finally:
                receiver.send_signal(signal.SIGINT)
            listener.join()
        log.seek(0)
        summary = log.read().splitlines()[-1]
    return {"rate_hz": round(rate_hz), "memory_mb": memory_mb, **judge(rows, readies, summary)}


def judge(rows, readies, summary):
    """Check the packets for errors, repeats and gaps, and against the receiver's summary line."""

    def counted(pattern):
        return (
            int(match[1].replace(",", ""))
            if (match := re.search(pattern.replace("N", r"([\d,]+)"), summary))
            else 0
        )

    good = [row for row in rows if row.sender >= 0]
    steps = [
        (round((b.sample - a.sample) / PERIOD), b.frame - a.frame)
        for a, b in pairwise(good)
        if a.sender == b.sender
    ]
    firsts = {row.sender: row.arrival_s for row in reversed(good)}
    searched = counted("N samples") - counted("N samples skipped")
    found = counted("N frames") + counted("N dropped")
    return {
        "summary": summary,
        "packets": len(good),
        "failed": len(rows) - len(good),
        "wrong": sum(row.wrong for row in rows),
        "repeated_or_misplaced": sum(by < 1 or (by - step) % CYCLE != 0 for by, step in steps)
        + sum(a.sender > b.sender for a, b in pairwise(good)),
        "restarts": counted("restarts N"),
        "skipped_samples": counted("N samples skipped"),
        "uncounted_packets": counted("N frames") - len(rows),
        # Each break cuts up to two frames, whose parts were searched but cannot be found.
        "frames_searched_but_not_found": round(searched / PERIOD) - found,
        "breaks": sum(by > 1 for by, _ in steps) + len(readies),
        "worst_latency_ms": max(row.latency_ms for row in rows),
        "slowest_resumption_s": round(
            max(firsts[n] - ready.value for n, ready in enumerate(readies) if n), 2
        ),
    }


if __name__ == "__main__":
    print(json.dumps(soak(*map(int, sys.argv[1:])), indent=1))
