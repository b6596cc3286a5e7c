"""Send frames that you have synchronised yourself to a `frames-in` block that binds.

    python examples/send_frames.py FRAMES.npz tcp://127.0.0.1:5570

The file holds `grid`, and may hold `channel` and `noise_cov`. This needs only numpy and pyzmq.
"""

import json
import sys

import numpy as np
import zmq

with np.load(sys.argv[1]) as file:
    arrays = {name: np.ascontiguousarray(file[name], "<c8") for name in file}
header = {"argand_frames": 1, "arrays": {name: array.shape for name, array in arrays.items()}}

with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
    socket.connect(sys.argv[2])
    socket.send_multipart([json.dumps(header).encode(), *arrays.values()])
    socket.send(b"")  # the end of the stream
