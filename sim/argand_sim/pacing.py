"""The sender for `argand bench`. It has a process of its own, and so imports no PyTorch."""

import time
from multiprocessing.connection import Connection

import numpy as np

from argand.io.zeromq.sinks import ZmqSampleSink
from argand.stream import Samples

_MESSAGE_S = 1e-3


def send(pipe: Connection, signal: np.ndarray, rate_hz: float, repeats: int) -> None:
    """Send each sample no sooner than a radio could. Reports its URL, and then when it began."""
    sender = ZmqSampleSink("tcp://127.0.0.1:0", paced=True)
    pipe.send(sender.url)
    sender.wait_for_reader()
    size = max(1, round(_MESSAGE_S * rate_hz))
    began_s = time.monotonic()
    pipe.send(began_s)
    for start in range(0, repeats * len(signal), len(signal)):
        for first in range(0, len(signal), size):
            run = Samples(signal[first : first + size], start + first)
            time.sleep(max(0, began_s + run.end_sample / rate_hz - time.monotonic()))
            sender.process(run)
    sender.close()
