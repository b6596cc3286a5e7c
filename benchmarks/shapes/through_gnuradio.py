"""Replay SAMPLES with WAVEFORM and ANTENNAS through the GNU Radio block, under its own Python."""

import sys

import argand_blocks
from gnuradio import blocks, gr

samples, waveform, antennas = sys.argv[1], sys.argv[2], int(sys.argv[3])
graph = gr.top_block()
source = blocks.file_source(antennas * gr.sizeof_gr_complex, samples)
split = blocks.vector_to_streams(gr.sizeof_gr_complex, antennas)
receiver = argand_blocks.Receiver(waveform, antennas, streams=0)
packets = blocks.message_debug()
graph.connect(source, split)
for rx in range(antennas):
    graph.connect((split, rx), (receiver, rx))
graph.msg_connect(receiver, "packets", packets, "store")
graph.run()
print(packets.num_messages())
