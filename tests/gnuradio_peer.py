"""Stock GNU Radio blocks at the far end of our sockets. Runs under GNU Radio's own Python."""

import json
import sys
import time

import numpy as np
import pmt
from gnuradio import blocks, gr, zeromq

ITEM = gr.sizeof_gr_complex


def send(path, antennas):
    """One file source's antennas through a tag-passing PUSH sink, until standard input closes."""
    graph, antennas = gr.top_block(), int(antennas)
    sink = zeromq.push_sink(ITEM, antennas, "tcp://127.0.0.1:0", 100, True)
    graph.connect(blocks.file_source(ITEM * antennas, path), sink)
    print(sink.last_endpoint(), flush=True)
    graph.start()
    sys.stdin.read()


def listen(symbols_url, packets_url, frames):
    graph = gr.top_block()
    symbols, packets = blocks.vector_sink_c(2), blocks.message_debug()
    graph.connect(zeromq.sub_source(ITEM, 2, symbols_url, 100, True), symbols)
    graph.msg_connect(zeromq.sub_msg_source(packets_url, 100, False), "out", packets, "store")
    graph.start()
    while packets.num_messages() < int(frames) or len(symbols.data()) < 8000 * int(frames):
        time.sleep(0.1)
    graph.stop()
    graph.wait()
    pdus = [packets.get_message(n) for n in range(packets.num_messages())]
    result = {
        "is_pdu": all(map(pmt.is_pdu, pdus)),
        "texts": [bytes(pmt.u8vector_elements(pmt.cdr(pdu))).decode() for pdu in pdus],
        "frames": [pmt.to_python(pmt.car(pdu))["frame"] for pdu in pdus],
        "starts": [tag.offset for tag in symbols.tags() if pmt.to_python(tag.key) == "packet_len"],
        "power": float(np.mean(np.abs(symbols.data()) ** 2)),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    {"send": send, "listen": listen}[sys.argv[1]](*sys.argv[2:])
