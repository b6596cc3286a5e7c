"""GNU Radio's stock OFDM transmitter and receiver. Runs under GNU Radio's own Python.

Payloads are JSON lists of hex, and `keys` are the arguments of `ofdm_tx` and `ofdm_rx` as JSON.
"""

import json
import os
import sys
import time
from itertools import accumulate
from pathlib import Path

import pmt
from gnuradio import blocks, channels, digital, gr, zeromq

ITEM, LENGTH_KEY = gr.sizeof_gr_complex, "packet_length"


def arguments(keys):
    keys = json.loads(keys)
    for name in ("sync_word1", "sync_word2"):
        if name in keys:
            keys[name] = [complex(*v) if isinstance(v, list) else v for v in keys[name]]
    return keys


def transmitter(graph, payload_file, keys):
    payloads = [*map(bytes.fromhex, json.loads(Path(payload_file).read_text()))]
    starts = accumulate(map(len, payloads), initial=0)
    tags = [
        gr.tag_utils.python_to_tag((start, pmt.intern(LENGTH_KEY), pmt.from_long(len(each)), None))
        for start, each in zip(starts, payloads, strict=False)
    ]
    source = blocks.vector_source_b([*b"".join(payloads)], False, 1, tags)
    graph.connect(source, ofdm := digital.ofdm_tx(**arguments(keys)))
    graph.parts = source, ofdm
    return ofdm


def transmit(payload_file, keys, path):
    """To a cf32 file."""
    graph = gr.top_block()
    graph.connect(transmitter(graph, payload_file, keys), sink := blocks.file_sink(ITEM, path))
    graph.run()
    sink.close()


def send(payload_file, keys):
    """Through the channel model and a PUSH sink, until standard input closes."""
    graph = gr.top_block()
    channel = channels.channel_model(
        noise_voltage=0.3, frequency_offset=0.02, epsilon=1 + 2e-5, taps=[1, 0.3j, 0, -0.2]
    )
    sink = zeromq.push_sink(ITEM, 1, "tcp://127.0.0.1:0", 100, False)
    graph.connect(transmitter(graph, payload_file, keys), channel, sink)
    print(sink.last_endpoint(), flush=True)
    graph.start()
    sys.stdin.read()


def receive(path, keys):
    """Print the payloads that pass their CRC, and the CPU seconds. `ofdm_rx` may never end."""
    graph, source = gr.top_block(), blocks.file_source(ITEM, path)
    sink = blocks.tsb_vector_sink_b(1, LENGTH_KEY)
    ofdm = digital.ofdm_rx(**arguments(keys))  # the graph does not keep it alive
    graph.connect(source, ofdm, sink)
    began_s, count = time.process_time(), None
    graph.start()
    while count != (count := (source.nitems_written(0), len(sink.data()))):
        time.sleep(0.5)
    payloads = [bytes(each).hex() for each in sink.data()]
    print(json.dumps({"payloads": payloads, "cpu_s": time.process_time() - began_s}), flush=True)
    os._exit(0)  # tearing down a stuck `ofdm_rx` may abort


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
