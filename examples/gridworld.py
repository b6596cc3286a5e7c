"""Two contexts, each with its own goal, learned from experience. Saves gridworld.png.

An episode ends at either goal, and only its context's is rewarded. Memories hold positions and
discounted returns. The agent favours the neighbour that its memory values most.
"""

import torch
from matplotlib.figure import Figure

from argand.field import Field, GaussianKernel, Memory, boltzmann, context_phase
from argand.field.plots import plot_field

SEEDS = 20
EPISODES = 40
STEPS = 30
DISCOUNT = 0.5
BETA = 300
PARTICLES = 16
CORNER = torch.tensor([4.0, 3.0]).double()
GOALS = torch.tensor([[3.0, 0], [-3, 0]]).double()
MOVES = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
CELLS = torch.cartesian_prod(*(torch.arange(-limit, limit + 1) for limit in CORNER))
STARTS = CELLS[(CELLS[:, None] != GOALS).any(2).all(1)]


def play(field, phase, z, context, beta, rng):
    """Run episodes from cells z [..., seed, axis]. Returns each step's cell and its return."""
    visited, going = [z], [torch.ones(z.shape[:-1], dtype=torch.bool)]
    while len(visited) <= STEPS and (on := (z[..., None, :] != GOALS).any(-1).all(-1)).any():
        options = (z[..., None, :] + MOVES).clamp(-CORNER, CORNER)
        choice = boltzmann(field, options, beta, rng, phase=phase)
        z = options.take_along_dim(choice[..., None, None], -2)[..., 0, :].where(on[..., None], z)
        visited, going = [*visited, z], [*going, on]
    taken = torch.stack(going, -1)
    won = (z == GOALS[context]).all(-1, keepdim=True)
    left = taken.sum(-1, keepdim=True) - 1 - torch.arange(len(going))
    return torch.stack(visited, -2), won * DISCOUNT**left * taken


def learn(memories, phases):
    """Train the memories, and return each context's share of starts that reach its goal."""
    rng = torch.Generator().manual_seed(1)
    for episode in range(EPISODES):
        for context, (memory, phase) in enumerate(zip(memories, phases, strict=True)):
            start = STARTS[torch.randint(len(STARTS), (SEEDS,), generator=rng)]
            z, returns = play(memory.field, phase, start, context, BETA * episode / EPISODES, rng)
            memory.update(z, returns, phase, counts=returns)
    starts = STARTS[:, None].expand(-1, SEEDS, -1)
    tests = (
        play(memory.field, phases[n], starts, n, BETA, rng) for n, memory in enumerate(memories)
    )
    return [(returns[..., 0] > 0).double().mean() for _, returns in tests]


def memory(particles):
    """An empty memory. Its wide kernel and large ridge smooth the rewards into one hill."""
    return Memory(GaussianKernel(2.5), 2, particles, batch=[SEEDS], ridge=100)


shared = memory(PARTICLES)
results = {
    "one complex memory": learn([shared] * 2, context_phase(torch.arange(2), 2)),
    "one real memory": learn([memory(PARTICLES)] * 2, [0, 0]),
    "a real memory per context": learn([memory(PARTICLES // 2) for _ in range(2)], [0, 0]),
}
figure = Figure(figsize=(10, 3.4), layout="constrained")
first = Field(shared.field.kernel, shared.field.positions[0], shared.field.weights[0])
plot_field(first, [(-4, 4), (-3, 3)], figure.subplots(1, 2))
figure.savefig("gridworld.png")
print(f"Saved gridworld.png. Episodes that reach the right goal, over {SEEDS} seeds:")
for name, (right, left) in results.items():
    print(f"{name:<28}context A {right:.1%}   context B {left:.1%}")
