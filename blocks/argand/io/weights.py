"""Weights files: safetensors, with a format version and the recipe as metadata."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from argand.errors import ArgandError
from argand.io.outputs import replace_file
from argand.phy.networks import Networks

SHIPPED = Path(__file__).parent.parent / "weights" / "neural.safetensors"
_VERSION_KEY, _VERSION = "argand_weights", "1"


def save_weights(networks: Networks, path: Path, recipe: dict[str, str]) -> None:
    tensors = {
        name: value.resolve_conj().contiguous() for name, value in networks.state_dict().items()
    }
    replace_file(path, save(tensors, {_VERSION_KEY: _VERSION, **recipe}))


def load_weights(path: Path = SHIPPED) -> Networks:
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY)
            if version is None:
                raise ArgandError(f"{path} does not hold Argand weights")
            if version != _VERSION:
                raise ArgandError(
                    f"{path} has weights format {version}; this Argand reads {_VERSION}"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ArgandError(f"cannot read weights from {path}: {error}") from None
    networks = Networks()
    wanted = networks.state_dict()
    for name in sorted(wanted.keys() | tensors.keys()):
        found, model = tensors.get(name), wanted.get(name)
        if (
            found is None
            or model is None
            or (found.shape, found.dtype) != (model.shape, model.dtype)
        ):
            raise ArgandError(f"{path}: the tensor {name} is missing or does not fit the networks")
        if not found.isfinite().all():
            raise ArgandError(f"{path}: the tensor {name} holds NaN or infinite values")
    networks.load_state_dict(tensors)
    return networks.requires_grad_(False)
