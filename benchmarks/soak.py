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

import numpy as np

from argand.io.zeromq.sinks import ZmqSampleSink
from argand.stream import Samples
from argand.stream.transmitting import Transmitter
from argand.waveform import load_waveform

WAVEFORM, CYCLE = "burst-2x2", 64
PERIOD = Transmitter(load_waveform(WAVEFORM)).period_samples


def payload(sender, frame):
    return f"sender {sender}, frame {frame}".encode()


def send(url, sender, rate_hz, ready):
    """As a radio's PUB sink does, it keeps its pace and drops what is not taken."""
    sent = Transmitter(load_waveform(WAVEFORM)).run([[payload(sender, n) for n in range(CYCLE)]])
    x = np.concatenate([run.values for run in sent])
    x += 0.01 * np.random.default_rng(0).standard_normal((len(x), 4), np.float32).view(np.complex64)
    sink = ZmqSampleSink(url, paced=True, lossless=False)
    ready.value = began = time.monotonic()
    for first in count(0, len(x) // 8):
        time.sleep(max(0, began + first / rate_hz - time.monotonic()))
        sink.process(Samples(x[first % len(x) :][: len(x) // 8], first))


def sustainable_hz():
    from argand.receivers import load_receiver
    from argand_sim.bench import Bench

    waveform = load_waveform(WAVEFORM)
    return Bench(
        waveform, load_receiver("neural", waveform, packets_only=True), 2, 30, 1, 0
    ).flat_out_hz(1)


def listen(receiver, rows):
    for line in receiver.stdout:
        own = json.loads(line)
        text = bytes.fromhex(own["payload"])
        sender = int(text.split()[1][:-1]) if own["crc_ok"] else -1
        wrong = own["crc_ok"] and text != payload(sender, own["frame"])
        rows.append(
            (sender, own["sample"], own["frame"] or 0, wrong, own["latency_ms"], time.monotonic())
        )


def soak(seconds=600, senders=6):
    rate_hz, rows, readies, memory_mb = 2 * sustainable_hz(), [], [], []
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
                    while receiver.poll() is None and sender not in (own[0] for own in rows[-99:]):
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
    def counted(pattern):
        return (
            int(own[1].replace(",", ""))
            if (own := re.search(pattern.replace("N", r"([\d,]+)"), summary))
            else 0
        )

    good = [own for own in rows if own[0] >= 0]
    steps = [
        (round((b[1] - a[1]) / PERIOD), b[2] - a[2]) for a, b in pairwise(good) if a[0] == b[0]
    ]
    firsts = {own[0]: own[5] for own in reversed(good)}
    searched = counted("N samples") - counted("N samples skipped")
    found = counted("N frames") + counted("N dropped")
    return {
        "summary": summary,
        "packets": len(good),
        "failed": len(rows) - len(good),
        "wrong": sum(own[3] for own in rows),
        "repeated_or_misplaced": sum(by < 1 or (by - step) % CYCLE != 0 for by, step in steps)
        + sum(a[0] > b[0] for a, b in pairwise(good)),
        "restarts": counted("restarts N"),
        "skipped_samples": counted("N samples skipped"),
        "uncounted_packets": counted("N frames") - len(rows),
        # Each break cuts up to two frames, whose parts were searched but cannot be found.
        "frames_searched_but_not_found": round(searched / PERIOD) - found,
        "breaks": sum(by > 1 for by, _ in steps) + len(readies),
        "worst_latency_ms": max(own[4] for own in rows),
        "slowest_resumption_s": round(
            max(firsts[n] - own.value for n, own in enumerate(readies) if n), 2
        ),
    }


if __name__ == "__main__":
    print(json.dumps(soak(*map(int, sys.argv[1:])), indent=1))
