"""Complex kernel fields: psi(z) = sum over particles of c_i k(z, z_i). See docs/fields.md.

Points are [..., point, axis], real. Leading axes are batches, and broadcast.
"""

from argand.field.fitting import fit_power, fit_ridge, learn_phase, posterior
from argand.field.kernels import GaussianKernel, Kernel, LearnedPhaseKernel, SpectralKernel, waves
from argand.field.memory import Memory
from argand.field.particles import Field
from argand.field.phases import context_phase, node_pair, time_phase
from argand.field.policies import ascend, boltzmann

__all__ = [
    "Field",
    "GaussianKernel",
    "Kernel",
    "LearnedPhaseKernel",
    "Memory",
    "SpectralKernel",
    "ascend",
    "boltzmann",
    "context_phase",
    "fit_power",
    "fit_ridge",
    "learn_phase",
    "node_pair",
    "posterior",
    "time_phase",
    "waves",
]
