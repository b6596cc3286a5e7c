"""Coverage-guided fuzzing of one parser under a memory cap. It needs `pip install atheris`.

    python tests/fuzz.py pmt|stream|frames SECONDS

Anything but a result or an ArgandError is a crash.
"""

import sys
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import atheris
import numpy as np
import torch

with atheris.instrument_imports(include=["argand.io"]):
    from argand.errors import ArgandError
    from argand.io.datatypes import Datatype
    from argand.io.zeromq import pmt
    from argand.io.zeromq.frame_messages import pack_frames, unpack_frames
    from argand.io.zeromq.wire import StreamDecoder
    from argand.stream import Frames, Symbols
    from argand.waveform import FrameLayout, GridWaveform, Schedule

SEPARATOR = b"<part>"
SENT = [
    path.read_bytes()[:600] for path in sorted((Path(__file__).parent / "data/zmq").glob("*.bin"))
]
KNOWN, DATA = np.zeros((1, 2, 16)), np.zeros((2, 16), bool)
KNOWN[0, 0, 7:9] = DATA[1, 7:9] = 1
TINY = GridWaveform(
    layout=FrameLayout(known=KNOWN, data=DATA, prefix_samples=np.array([2, 2])),
    modulation="qpsk",
    sample_rate_hz=1e6,
)
TINY.schedule = Schedule(np.array([0]), 36, np.ones((1, 2, 2), np.complex64))


def read_pmt(data):
    pmt.Reader(data).value()


def read_stream(data):
    decoder = StreamDecoder(2, Datatype("cf32_le"), None)
    for message in data.split(SEPARATOR):
        with suppress(ArgandError):
            decoder.feed(message)
    decoder.release()


def read_frames(data):
    unpack_frames(data.split(SEPARATOR), TINY)


def frame_messages():
    h, soft = torch.ones(1, 1, 1, 2, 2, dtype=torch.cfloat), np.ones((1, 2, 1))
    facts = {"sample": [0], "cfo_hz": [0.0], "number": [0]}
    known = {"channel": h, "channel_var": h[0].real, "noise_cov": h[0, ..., 0, :1]}
    rest = {"llr": np.ones((1, 2, 1, 2)), "decoded": [], "snr_db": [0.0], "rounds": [0]}
    items = Frames(h[0], **facts, **known), Symbols(values=soft, error_var=soft, **facts, **rest)
    return [SEPARATOR.join(map(bytes, parts)) for item in items for parts in pack_frames(item)]


def main(name, seconds):
    read, seeds = {
        "pmt": (read_pmt, SENT),
        "stream": (read_stream, [*SENT, *map(SEPARATOR.join, pairwise(SENT))]),
        "frames": (read_frames, frame_messages()),
    }[name]

    def attempt(data):
        with suppress(ArgandError):
            read(data)

    assert seeds
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        limits = "-rss_limit_mb=1024", "-malloc_limit_mb=256", "-timeout=5"
        atheris.Setup([sys.argv[0], corpus, f"-max_total_time={seconds}", *limits], attempt)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
