"""Steering an array that can measure only each beam's power. Saves beam_alignment.png.

A beam towards u, the sine of its angle, receives psi(u) + noise, where psi is exactly a field: its
particles are the paths, and its kernel is the array's pattern. The SNR is per element.
"""

import math

import torch
from matplotlib.figure import Figure

from argand.field import Field, Memory, SpectralKernel
from argand.field.plots import plot_field

ELEMENTS = 16
PATHS = 3
SNR_DB = 20
CHANNELS = 100
PROBES = 24
MOVES = 40
PROBES_PER_MOVE = 3
DRIFT = 0.01
RNG = torch.Generator().manual_seed(0)
PATTERN = SpectralKernel(math.pi * (torch.arange(ELEMENTS) - (ELEMENTS - 1) / 2).double()[:, None])
# Power varies twice as fast as amplitude, and has this spectrum.
LAGS = torch.arange(1 - ELEMENTS, ELEMENTS).double()
POWER_PATTERN = SpectralKernel(math.pi * LAGS[:, None], (1 - LAGS.abs() / ELEMENTS) / ELEMENTS)


def beams(count):
    """`count` evenly spaced directions u in [-1, 1): [count, 1]."""
    return (2 * torch.arange(count).double() / count - 1)[:, None]


def probe(channel, u):
    """The noisy power measured by beams towards u."""
    psi = channel(u)
    noise = torch.randn(psi.shape, dtype=psi.dtype, generator=RNG)
    return (psi + noise * (10 ** (-SNR_DB / 10) / ELEMENTS) ** 0.5).abs().square()


def best(u, scores):
    """The direction with the highest score, for each channel: [channel, 1, 1]."""
    return u[scores.argmax(-1)][:, None]


def loss_db(channel, u):
    """The power lost by steering to u, against the best beam of a noiseless sweep of 64."""
    return 10 * (channel.value(beams(64)).amax(-1) / channel.value(u)[:, 0]).log10()


class Agent:
    """Chooses beams from a memory of probes: a complex field, or a real fit to the powers."""

    def __init__(self, complex_valued, keep=1.0):
        # Each has the ridge that served it best on other channels.
        if complex_valued:
            kernel, fit, ridge = PATTERN, "power", 0.1
        else:
            kernel, fit, ridge = POWER_PATTERN, "amplitude", 0.3
        self.memory = Memory(kernel, 1, PROBES, batch=[CHANNELS], fit=fit, ridge=ridge, keep=keep)
        self.phase = None if complex_valued else 0

    def learn(self, channel, u):
        """Probe the directions u, and refit the memory."""
        self.memory.update(u, probe(channel, u))

    def expected(self):
        """The predicted power of each of 256 beams."""
        return self.memory.field.value(beams(256), self.phase)

    def beam(self):
        """The direction with the most predicted power."""
        return best(beams(256), self.expected())

    def explore(self):
        """The next direction to probe: high in predicted power, and far from those tried."""
        tried = PATTERN(beams(256), self.memory.field.positions).abs().amax(-1)
        return best(beams(256), self.expected() * (1 - tried**4).sqrt())


def align(channel, complex_valued):
    """Sweep, then probe adaptively. Returns the agent, and its loss in dB by probe count."""
    agent = Agent(complex_valued)
    losses = {}
    agent.learn(channel, beams(ELEMENTS))
    for count in range(ELEMENTS, PROBES + 1):
        losses[count] = loss_db(channel, agent.beam())
        if count < PROBES:
            agent.learn(channel, agent.explore())
    return agent, losses


def moving(channel):
    """The channel after each move, as its paths drift in direction and phase."""
    velocity = DRIFT * (2 * torch.rand(channel.positions.shape, generator=RNG) - 1)
    rotation = torch.exp(0.3j * torch.randn(channel.weights.shape, generator=RNG))
    return [
        Field(PATTERN, channel.positions + n * velocity, channel.weights * rotation**n)
        for n in range(MOVES)
    ]


def follow(channels, complex_valued):
    """Losses in dB while tracking: each move probes both sides of the beam, and one other way."""
    agent = Agent(complex_valued, keep=0.6)
    losses = []
    agent.learn(channels[0], beams(PROBES))
    for n, channel in enumerate(channels):
        beside = agent.beam() + torch.tensor([[-0.6], [0.6]]) / ELEMENTS
        around = beams(ELEMENTS)[7 * n % ELEMENTS].expand(CHANNELS, 1, 1)
        agent.learn(channel, torch.cat([beside, around], 1))
        losses.append(loss_db(channel, agent.beam()))
    return torch.stack(losses)


def keep_sweeping(channels):
    """Losses in dB of the baseline, which refreshes a few beams of an even sweep at each move."""
    powers = probe(channels[0], beams(PROBES))
    losses = []
    for n, channel in enumerate(channels):
        some = (PROBES_PER_MOVE * n + torch.arange(PROBES_PER_MOVE)) % PROBES
        powers[:, some] = probe(channel, beams(PROBES)[some])
        losses.append(loss_db(channel, best(beams(PROBES), powers)))
    return torch.stack(losses)


directions = 2 * torch.rand(CHANNELS, PATHS, 1, dtype=torch.double, generator=RNG) - 1
gains = torch.randn(CHANNELS, PATHS, dtype=torch.cdouble, generator=RNG) / PATHS**0.5
channel = Field(PATTERN, directions, gains)
agent, ours = align(channel, True)
_, real = align(channel, False)
channels = moving(channel)
swept = {n: loss_db(channel, best(beams(n), probe(channel, beams(n)))) for n in ours}
rows = {
    "complex field": (ours, follow(channels, True)),
    "real kernel fit": (real, follow(channels, False)),
    "even sweep": (swept, keep_sweeping(channels)),
}

figure = Figure(figsize=(10, 6.5), layout="constrained")
top, (still, drifting) = figure.subplots(2, 2)
for field, label in ((channel, "true"), (agent.memory.field, "fitted to 24 powers")):
    plot_field(Field(PATTERN, field.positions[0], field.weights[0]), [(-1, 1)], top, label=label)
top[0].legend()
for name, (losses, following) in rows.items():
    still.plot(list(losses), [loss.quantile(0.9) for loss in losses.values()], label=name)
    drifting.plot(following.quantile(0.9, 1))
still.set(xlabel="probes", ylabel="90th percentile of the loss, dB", title="aligning")
drifting.set(xlabel="moves", title=f"following, with {PROBES_PER_MOVE} probes a move")
still.legend()
figure.savefig("beam_alignment.png")

print("Saved beam_alignment.png. Loss in dB against a 64-beam sweep, median / 90th percentile:")
print(f"{'':<16}{'16 probes':>14}{'20 probes':>14}{'24 probes':>14}{'following':>14}")
for name, (losses, following) in rows.items():
    cells = (
        f"{loss.median():.2f} / {loss.quantile(0.9):.2f}"
        for loss in (losses[16], losses[20], losses[24], following)
    )
    print(f"{name:<16}{''.join(f'{cell:>14}' for cell in cells)}")
