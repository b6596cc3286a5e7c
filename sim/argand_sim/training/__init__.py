"""Training of the `neural` receiver's two networks, straight from the simulator."""

from argand_sim.training.loop import train

__all__ = ["train"]
