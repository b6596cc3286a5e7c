"""Flowgraphs with stock blocks, and with ours. Runs under GNU Radio's own Python."""

import json
import runpy
import sys
import time

import numpy as np
import pmt
from gnuradio import blocks, channels, gr, zeromq

ITEM = gr.sizeof_gr_complex


def send(path, antennas, item=ITEM):
    """One file source's antennas through a tag-passing PUSH sink, until standard input closes."""
    graph, antennas, item = gr.top_block(), int(antennas), int(item)
    sink = zeromq.push_sink(item, antennas, "tcp://127.0.0.1:0", 100, True)
    graph.connect(blocks.file_source(item * antennas, path), sink)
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


def stored(graph, block, port):
    store = blocks.message_debug()
    graph.msg_connect(block, port, store, "store")
    return lambda: [store.get_message(n) for n in range(store.num_messages())]


def link(through, sizes):
    """Payloads of these sizes, from our transmitter to our receiver, until the streams end."""
    import argand_blocks
    from gnuradio import pdu

    rng, graph = np.random.default_rng(0), gr.top_block()
    sent = [rng.bytes(size) for size in json.loads(sizes)]
    starts = np.cumsum([0, *map(len, sent)])
    tags = [
        gr.python_to_tag([int(at), pmt.intern("size"), pmt.from_long(len(payload)), pmt.PMT_F])
        for at, payload in zip(starts, sent)  # noqa: B905
    ]
    cutter = pdu.tagged_stream_to_pdu(gr.types.byte_t, "size")
    graph.connect(blocks.vector_source_b(list(b"".join(sent)), tags=tags), cutter)
    transmitter, receiver = argand_blocks.Transmitter(), argand_blocks.Receiver(antennas=3)
    graph.msg_connect(cutter, "pdus", transmitter, "in")
    if through == "stock":
        air = blocks.multiply_matrix_cc([[1, 0.4j], [-0.5, 0.8j], [0.3, 0.7]], gr.TPP_DONT)
    else:
        air = argand_blocks.Channel(antennas=3, snr_db=25, model="tdl-b", cfo_hz=3e4)
    bursts, symbols = blocks.vector_sink_c(), blocks.vector_sink_c()
    graph.connect((transmitter, 1), bursts)
    graph.connect((receiver, 0), blocks.null_sink(ITEM))
    graph.connect((receiver, 1), symbols)
    for stream in range(2):
        graph.connect((transmitter, stream), (air, stream))
    for rx in range(3):
        model = channels.channel_model(0.01, 0.003, 1 + 1e-5, [1, 0.3j * rx, -0.2], rx + 1)
        graph.connect((air, rx), *[model] * (through == "stock"), (receiver, rx))
    packets, measured = (stored(graph, receiver, port) for port in ("packets", "measurements"))
    graph.run()
    result = {
        "intact": [bytes(pmt.u8vector_elements(pmt.cdr(packet))) for packet in packets()] == sent,
        "measured": [*map(pmt.to_python, measured())],
        "bursts": [(tag.offset, pmt.to_python(tag.value)) for tag in lengths(bursts)],
        "symbols": [tag.offset for tag in lengths(symbols)] + [len(symbols.data())],
        "error": transmitter.link.error,
    }
    print(json.dumps(result))


def lengths(sink):
    return [tag for tag in sink.tags() if str(tag.key) == "packet_len"]


def replay(path, settings):
    """Two runs, one after the other, of a recording through our receiver."""
    import argand_blocks

    graph, receiver = gr.top_block(), argand_blocks.Receiver(streams=0, **json.loads(settings))
    source, split = blocks.file_source(2 * ITEM, path), blocks.vector_to_streams(ITEM, 2)
    graph.connect(source, split)
    for rx in range(2):
        graph.connect((split, rx), (receiver, rx))
    packets = stored(graph, receiver, "packets")
    for _ in range(2):
        source.seek(0, 0)
        graph.run()
    print(json.dumps(len(packets())))


def inside(path, output, settings):
    """A recording through our receiver. Its channel and soft bits are saved, and its tags told."""
    import argand_blocks

    graph, settings = gr.top_block(), json.loads(settings)
    receiver = argand_blocks.Receiver(links=4, llrs=True, **settings)
    split = blocks.vector_to_streams(ITEM, 2)
    graph.connect(blocks.file_source(2 * ITEM, path), split)
    links, llrs = [blocks.vector_sink_c() for _ in range(4)], blocks.vector_sink_f()
    for rx in range(2):
        graph.connect((split, rx), (receiver, rx))
    for port, sink in enumerate([*links, llrs], max(1, settings["streams"])):
        graph.connect((receiver, port), sink)
    packets = stored(graph, receiver, "packets")
    graph.run()
    np.savez(output, channel=[sink.data() for sink in links], llrs=llrs.data())
    starts = [[tag.offset for tag in lengths(sink)] for sink in (links[3], llrs)]
    print(json.dumps({"starts": starts, "packets": len(packets())}))


def sound(script):
    """What the sounder's display is given for its first three frames: [link][frame][bin]."""
    from PyQt5 import Qt

    application = Qt.QApplication([])  # noqa: F841 (its widgets need one)
    graph = runpy.run_path(script)["sounder"]()
    sinks = [blocks.vector_sink_f(graph.bins) for _ in range(4)]
    for link, sink in enumerate(sinks):
        graph.connect(getattr(graph, f"db_{link}"), sink)
    graph.start()
    while min(len(sink.data()) for sink in sinks) < 3 * graph.bins:
        time.sleep(0.05)
    graph.stop()
    graph.wait()
    print(json.dumps([np.reshape(sink.data(), (-1, graph.bins))[:3].tolist() for sink in sinks]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
