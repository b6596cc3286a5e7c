"""Replay RECORDING with WAVEFORM through the Python API, and print how many packets passed."""

import sys

from argand.graphs import Graph

recording, waveform = sys.argv[1:]
graph = Graph(waveform).add("recording", path=recording)
graph.add("synchroniser").add("equaliser").add("decoder").run()
print(graph.packets.passed)
