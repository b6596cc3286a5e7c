"""Two contexts, each with its own goal, learned from experience. Saves gridworld.png.

An episode ends at either goal, and only its context's is rewarded. Memories hold positions and
discounted returns. The agent steps to the neighbour that its memory values most.
"""

import torch
from matplotlib.figure import Figure

from argand.field import Field, GaussianKernel, Memory, boltzmann, context_phase
from argand.field.plots import plot_field

SEEDS, EPISODES, STEPS, DISCOUNT, PARTICLES = 20, 80, 30, 0.8, 24
LENGTH, RIDGE, KEEP, BETA = 2.0, 1.0, 0.99, 30
CORNER = torch.tensor([4.0, 3.0]).double()
GOALS = torch.tensor([[3.0, 0], [-3, 0]]).double()
MOVES = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
CELLS = torch.cartesian_prod(*(torch.arange(-own, own + 1) for own in CORNER))
STARTS = CELLS[(CELLS[:, None] != GOALS).any(2).all(1)]


def play(field, phase, z, context, beta, rng):
    """From cells z [..., seed, axis]: each step's cell and return, and whether it was taken."""
    visited, going = [z], [torch.ones(z.shape[:-1], dtype=torch.bool)]
    while len(visited) <= STEPS and (on := (z[..., None, :] != GOALS).any(-1).all(-1)).any():
        options = (z[..., None, :] + MOVES).clamp(-CORNER, CORNER)
        choice = boltzmann(field, options, beta, rng, phase=phase)
        z = options.take_along_dim(choice[..., None, None], -2)[..., 0, :].where(on[..., None], z)
        visited, going = [*visited, z], [*going, on]
    taken, won = torch.stack(going, -1), (z == GOALS[context]).all(-1, keepdim=True)
    left = taken.sum(-1, keepdim=True) - 1 - torch.arange(len(going))
    return torch.stack(visited, -2), won * DISCOUNT**left * taken, taken


def learn(memories, phases):
    """Returns each context's share of right goals: starting between the goals, and anywhere."""
    rng = torch.Generator().manual_seed(0)
    for episode in range(EPISODES):
        for context, (memory, phase) in enumerate(zip(memories, phases, strict=True)):
            start = STARTS[torch.randint(len(STARTS), (SEEDS,), generator=rng)]
            z, returns, taken = play(memory.field, phase, start, context, BETA * episode / EPISODES, rng)
            memory.update(z, returns, phase, taken)
    starts = STARTS[:, None].expand(-1, SEEDS, -1)
    wins = [play(own.field, phases[n], starts, n, BETA, rng)[1][..., 0] > 0 for n, own in enumerate(memories)]
    return [own[some].double().mean() for some in (STARTS[:, 0].abs() < 3, ...) for own in wins]


def memory(particles=PARTICLES):
    return Memory(GaussianKernel(LENGTH), 2, particles, batch=[SEEDS], ridge=RIDGE, keep=KEEP)


opposite = memory()
results = {
    "complex, at phases 0 and pi": learn([opposite] * 2, context_phase(torch.arange(2), 2)),
    "complex, at 0 and pi/2": learn([memory()] * 2, context_phase(torch.arange(2), 4)),
    "one real memory": learn([memory()] * 2, [0, 0]),
    "a real memory per context": learn([memory(), memory()], [0, 0]),
}
figure = Figure(figsize=(10, 3.4), layout="constrained")
first = Field(opposite.field.kernel, opposite.field.positions[0], opposite.field.weights[0])
plot_field(first, [(-4, 4), (-3, 3)], figure.subplots(1, 2))
figure.savefig("gridworld.png")
print(f"Saved gridworld.png. Episodes that reach the right goal, over {SEEDS} seeds:")
print(f"{'from':<28}{'between: A':>12}{'B':>8}{'anywhere: A':>14}{'B':>8}")
for name, shares in results.items():
    print("{:<28}{:>12.1%}{:>8.1%}{:>14.1%}{:>8.1%}".format(name, *shares))
