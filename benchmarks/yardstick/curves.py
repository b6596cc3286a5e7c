"""Plots a case's block errors against SNR, for Argand and three of Sionna's receivers.

python curves.py cases/two-by-two.toml FOLDER PICTURE.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from yardstick import peer_payloads, receive

BINS = 10

case, folder, picture = map(Path, sys.argv[1:])
peer = peer_payloads(case, folder)
curves = {
    "Sionna's default": peer["ls+lmmse"],
    "Sionna, iterative": peer["lmmse+idd"],
    "Sionna, iterative, given the true channel": peer["known+idd"],
    "Argand, blind": set(receive("argand receive", folder / "air.sigmf-meta").payloads),
}
truth = json.loads((folder / "truth.json").read_text())
figure = Figure(figsize=(7, 3.6), layout="constrained")
axes = figure.subplots()
snr_db = np.reshape(truth["snr_db"], (BINS, -1)).mean(1)
for (name, found), colour in zip(curves.items(), ("0.6", "C2", "C1", "C0"), strict=True):
    failed = np.reshape(
        [[payload not in found for payload in slot] for slot in truth["payloads"]], (BINS, -1)
    )
    axes.plot(snr_db, 100 * failed.mean(1), "o-", color=colour, label=name)
axes.set(title=f"5G NR uplink, {case.stem}: {failed.shape[1]} blocks a point")
axes.set(xlabel="SNR, dB", ylabel="block errors, %")
axes.grid(alpha=0.3)
axes.legend()
figure.savefig(picture, dpi=100)
