"""The optimisation loop."""

import math
from collections.abc import Callable
from pathlib import Path

import torch

from argand.io.weights import save_weights
from argand.phy.networks import Networks
from argand_sim.training.tasks import DetectorTask, EstimatorTask

_CHECKPOINT_STEPS = 500
_WARM_UP_STEPS = 100


def train(output: Path, steps: int, seed: int, report: Callable[[int, list[float]], None]) -> None:
    """Train both networks side by side from scratch, saving them to `output` as they improve.

    `report` gets each step's number and losses.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        networks = Networks()
    rng = torch.Generator().manual_seed(seed)
    tasks: list[EstimatorTask | DetectorTask]
    tasks = [EstimatorTask(networks.spectrum, seed), DetectorTask(networks.detector)]
    optimiser = torch.optim.Adam(
        [{"params": task.network.parameters(), "lr": task.learning_rate} for task in tasks]
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda step: min((step + 1) / _WARM_UP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / steps)),
    )
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        losses = [task.loss(rng) for task in tasks]
        for task, loss in zip(tasks, losses, strict=True):
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(task.network.parameters(), 0.5).isfinite():
                task.network.zero_grad()
        optimiser.step()
        schedule.step()
        report(step, [loss.item() for loss in losses])
        if step % _CHECKPOINT_STEPS == 0 or step == steps:
            recipe = {
                "command": f"argand train --steps {steps} --seed {seed}",
                "steps_done": str(step),
            }
            save_weights(networks, output, recipe)
