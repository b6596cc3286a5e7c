"""The optimisation loop, with validation and checkpoints."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from argand.errors import ArgandError
from argand.models.networks import Networks
from argand.models.weights import read_tensors, with_later_networks, write_tensors
from argand_sim.placing import simulating_on
from argand_sim.training import processes
from argand_sim.training.material import Material

_VERSION_KEY, _VERSION = "argand_checkpoint", "1"
_WARM_UP_STEPS = 100
_REPORTS = 10
_MOST_STEPS_UNREPORTED = 500
_VALIDATION_BATCHES = 24
# Factors on the learning rate. A part's place here also seeds its batches.
_SPEEDS = {"estimator": 1, "detector": 2.5, "amplifier": 2.5, "beams": 2, "network": 1}


class Plan(NamedTuple):
    """All that a run's result depends on, beside its design. `parts` names what is trained.

    A step averages `batches` batches, however many processes share them.
    """

    data: list[str]
    parts: list[str]
    steps: int
    seed: int
    learning_rate: float
    start: str | None
    batches: int = 1


class Report(NamedTuple):
    """Mean losses of each part: in training since the last report, and in validation."""

    step: int
    training: dict[str, float]
    validation: dict[str, float]


def parts_in(checkpoint: Path) -> list[str] | None:
    """The parts that a stopped run was training."""
    return json.loads(read_tensors(checkpoint)[1].get("run", "{}")).get("parts")


class Trainer:
    """Adam under a cosine schedule. Each step's randomness follows from the seed and its number."""

    def __init__(self, networks: Networks, material: Material, plan: Plan) -> None:
        self.networks = networks
        self.material = material
        self.plan = plan
        self.history: list[Report] = []
        if not all(hasattr(material, f"{name}_loss") for name in plan.parts):
            raise ArgandError(material.limit)
        self.parts = {name: networks.get_submodule(name) for name in plan.parts}
        networks.requires_grad_(False).eval()
        for name, part in self.parts.items():
            if not list(part.requires_grad_(True).parameters()):
                raise ArgandError(f"the {name} has no parameters to train")
        self.optimiser = torch.optim.Adam([{"params": p.parameters()} for p in self.parts.values()])
        self._device = next(networks.parameters()).device
        self._losses = processes.sharing_gradients(networks, self._batch_losses)

    def run(self) -> Iterator[Report]:
        """Train from the last report to the plan's last step, and yield each new report."""
        plan = self.plan
        recent = []
        every = min(_MOST_STEPS_UNREPORTED, max(1, plan.steps // _REPORTS))
        if not self.history:
            self.history.append(Report(0, {}, self._validate()))
            yield self.history[-1]
        for step in range(self.history[-1].step + 1, plan.steps + 1):
            recent.append(self._step(step))
            if step % every == 0 or step == plan.steps:
                means = dict(zip(self.parts, np.mean(recent, 0).tolist(), strict=True))
                self.history.append(Report(step, means, self._validate()))
                recent.clear()
                yield self.history[-1]

    def save(self, path: Path) -> None:
        """Write a checkpoint of the weights, the optimiser's state and the history."""
        tensors = {f"weights.{name}": tensor for name, tensor in self.networks.state_dict().items()}
        for number, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"adam.{number}.{name}": tensor for name, tensor in state.items()}
        about = {"run": self._identity(), "history": json.dumps(self.history)}
        write_tensors(path, tensors, {_VERSION_KEY: _VERSION, **about})

    def resume(self, path: Path) -> None:
        """Load a checkpoint. One from a run with other settings is refused."""
        tensors, about = read_tensors(path)
        if about.get(_VERSION_KEY) != _VERSION:
            raise ArgandError(f"{path} is not a checkpoint that this Argand reads")
        then = {"batches": 1} | json.loads(about["run"])  # the format leaves that key optional
        now = json.loads(self._identity())
        if changed := [key for key in now | then if then.get(key) != now.get(key)]:
            raise ArgandError(f"{path} is from a run with other settings: {', '.join(changed)}")
        weights = {}
        adam = self.optimiser.state_dict()
        for key, value in tensors.items():
            kind, name = key.split(".", 1)
            if kind == "weights":
                weights[name] = value
            else:
                number, name = name.split(".")
                adam["state"].setdefault(int(number), {})[name] = value
        self.networks.load_state_dict(with_later_networks(weights))
        self.optimiser.load_state_dict(adam)
        self.history = [Report(*report) for report in json.loads(about["history"])]

    def _identity(self) -> str:
        design = msgspec.structs.asdict(self.networks.design)
        return json.dumps({**design, **self.plan._asdict(), **self.material.about})

    def _loss(self, part: str, number: int, held_out: bool, batch: int = 0) -> Tensor:
        place = [*_SPEEDS].index(part)
        entropy = [self.plan.seed, number, held_out, 2 * batch + place % 2] + [1] * (place // 2)
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        self.parts[part].train(not held_out)
        with torch.random.fork_rng(devices=[]), simulating_on(self._device):
            torch.manual_seed(seed + 1)  # for a user's network that has dropout
            loss = getattr(self.material, f"{part}_loss")(
                torch.Generator(self._device).manual_seed(seed), held_out
            )
        self.parts[part].eval()
        return loss

    def _step(self, step: int) -> list[float]:
        share = min(
            step / _WARM_UP_STEPS, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / self.plan.steps)
        )
        self.optimiser.zero_grad()
        batches = range(processes.rank(), self.plan.batches, processes.count())
        losses = []
        for batch in batches:  # one at a time, so that gradients add up as they do across processes
            losses.append(self._losses(step, batch) / len(batches))
            losses[-1].sum().backward()
        groups = self.optimiser.param_groups
        for (name, part), group in zip(self.parts.items(), groups, strict=True):
            group["lr"] = share * self.plan.learning_rate * _SPEEDS[name]
            if not torch.nn.utils.clip_grad_norm_(part.parameters(), 0.5).isfinite():
                part.zero_grad()
        self.optimiser.step()
        return (processes.summed(torch.stack(losses).detach().sum(0)) / processes.count()).tolist()

    def _batch_losses(self, step: int, batch: int) -> Tensor:
        """[part], on one of a step's batches."""
        return torch.stack([self._loss(name, step, False, batch) for name in self.parts])

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        batches = range(processes.rank(), _VALIDATION_BATCHES, processes.count())
        local_sums = [sum(self._loss(name, n, True).item() for n in batches) for name in self.parts]
        total = processes.summed(torch.tensor(local_sums, dtype=torch.double, device=self._device))
        losses = dict(zip(self.parts, (total / _VALIDATION_BATCHES).tolist(), strict=True))
        for name, loss in losses.items():
            if not math.isfinite(loss):
                raise ArgandError(
                    f"the {name}'s validation loss is {loss}; check its output for a division by "
                    "zero, or lower --learning-rate"
                )
        return losses
