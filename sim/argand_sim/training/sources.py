"""From the names on a command line to training material."""

from pathlib import Path

import torch

from argand.errors import ArgandError
from argand.models.networks import Networks
from argand_sim.datasets.recipes import Recipe
from argand_sim.datasets.shards import DataSet
from argand_sim.training.material import FrameMaterial, Material
from argand_sim.training.recordings import LabelledRecordings
from argand_sim.training.wide import WideMaterial


def open_material(
    names: list[str], waveform: str | None, networks: Networks, device: torch.device
) -> tuple[Material, LabelledRecordings | None]:
    """Open recordings, a data set or a recipe; with no names, the wide random mix.

    The second result is the labelled recordings, where those are the source.
    """
    if waveform:
        if not names:
            raise ArgandError("--waveform goes with recordings to fine-tune on, and none is named")
        air = LabelledRecordings(names, waveform, networks)
        link = air.waveform, air.pick, {"waveform": waveform}
        return FrameMaterial(networks, device, *link, may_be_distorted=True), air
    if not names:
        return WideMaterial(networks, device), None
    path = Path(names[0])
    if not path.exists():
        raise ArgandError(f"{path} does not exist")
    if len(names) > 1 or not (path.is_dir() or path.suffix == ".toml"):
        raise ArgandError(
            "give one data set's folder, one .toml recipe, or recordings and --waveform"
        )
    source = DataSet(path) if path.is_dir() else Recipe(path)
    source.waveform.require_fixed_format("argand train")
    about = {"data_recipe": source.table}
    is_distorted = "transmitter" in (source.table or ())
    return FrameMaterial(networks, device, source.waveform, source.pick, about, is_distorted), None
