"""Weights files: safetensors, with a format version, the design and the recipe as metadata.

A file names its networks but holds no code, and loading it runs none that the user did not give.
"""

from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from argand.errors import ArgandError
from argand.models.networks import Classes, Design, Networks
from argand.outputs import replace_file

SHIPPED = Path(__file__).parent.parent / "weights" / "neural.safetensors"
_VERSION_KEY = "argand_weights"
_VERSION = "3"  # which added the end-to-end network
_SINCE_VERSION_2 = "amplifier.", "beams."


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically. The tensors may be on any device."""
    # safetensors would store a lazy conjugate unconjugated.
    plain = {
        name: tensor.detach().cpu().resolve_conj().contiguous().clone()
        for name, tensor in tensors.items()
    }
    replace_file(path, save(plain, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a safetensors file, on the CPU, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return tensors, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise ArgandError(f"cannot read {path}: {error}") from None


def with_later_networks(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights of format 1 have only an estimator and a detector, so they get the shipped others."""
    shipped = read_tensors(SHIPPED)[0].items()
    return {name: each for name, each in shipped if name.startswith(_SINCE_VERSION_2)} | tensors


def save_weights(networks: Networks, path: Path, recipe: dict[str, object]) -> None:
    """Write the networks with their design, and the `recipe` that says how they were trained."""
    about = {"design": networks.design, "recipe": recipe}
    metadata = {key: msgspec.json.encode(value).decode() for key, value in about.items()}
    write_tensors(path, networks.state_dict(), {_VERSION_KEY: _VERSION, **metadata})


def load_weights(path: Path = SHIPPED, user_classes: Classes | None = None) -> Networks:
    """Load networks on the CPU, frozen and ready for inference.

    `user_classes` must hold any networks that the file names which are not built in.
    """
    tensors, metadata = read_tensors(path)
    if (version := metadata.get(_VERSION_KEY)) is None:
        raise ArgandError(f"{path} does not hold Argand weights")
    if version == "1":
        tensors = with_later_networks(tensors)
    elif version not in ("2", _VERSION):
        raise ArgandError(f"{path} has weights format {version}; this Argand reads 1 to {_VERSION}")
    try:
        design = msgspec.json.decode(metadata.get("design", "{}"), type=Design)
        with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's
            networks = Networks(design, user_classes)
    except (msgspec.DecodeError, ArgandError) as error:
        raise ArgandError(f"{path}: {error}") from None
    wanted = {name: (tensor.shape, tensor.dtype) for name, tensor in networks.state_dict().items()}
    for name in sorted(wanted.keys() | tensors.keys()):
        found = tensors.get(name)
        if found is None or (found.shape, found.dtype) != wanted.get(name):
            raise ArgandError(f"{path}: the tensor {name} is missing or does not fit the networks")
        if not found.isfinite().all():
            raise ArgandError(f"{path}: the tensor {name} holds NaN or infinite values")
    networks.load_state_dict(tensors)
    return networks.requires_grad_(False).eval()
