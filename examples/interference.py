"""Two particles at -1 and +1, at three phases. Saves interference.png."""

import math

import torch
from matplotlib.figure import Figure

from argand.field import Field, GaussianKernel
from argand.field.plots import plot_field

CASES = {"aligned": (0, 4), "opposite": (math.pi, 0), "quadrature": (math.pi / 2, 2)}

figure = Figure(figsize=(9, 3.5), layout="constrained")
axes = figure.subplots(1, 2)
lines = []
for name, (phase, times_one) in CASES.items():
    weights = torch.exp(1j * torch.tensor([0, phase]))
    field = Field(GaussianKernel(1.0), torch.tensor([[-1.0], [1.0]]), weights)
    plot_field(field, [(-4, 4)], axes, label=name)
    midpoint = field.value(torch.zeros(1, 1)).item()
    lines.append(f"{name:<12}{midpoint:.4f}, derived {times_one}/e = {times_one / math.e:.4f}")
axes[0].legend()
figure.savefig("interference.png")
print("Saved interference.png. At the midpoint, |psi|^2 is:", *lines, sep="\n")
