"""From the names on a command line to training material."""

from pathlib import Path

import torch

from argand.errors import ArgandError
from argand.models.networks import Networks
from argand.waveform import Waveform
from argand_sim.datasets.flat import FlatRecipe
from argand_sim.datasets.loading import load_recipe
from argand_sim.datasets.recipes import Recipe
from argand_sim.datasets.shards import DataSet
from argand_sim.training.end_to_end import NetworkMaterial
from argand_sim.training.flat import FlatMaterial
from argand_sim.training.material import Draw, FrameMaterial, Material
from argand_sim.training.recordings import LabelledRecordings
from argand_sim.training.wide import WideMaterial

Simulated = DataSet | Recipe | FlatRecipe


def open_simulated(names: list[str]) -> Simulated:
    """The data set or recipe that is the only name."""
    path = Path(names[0])
    if not path.exists():
        raise ArgandError(f"{path} does not exist")
    if len(names) > 1 or not (path.is_dir() or path.suffix == ".toml"):
        raise ArgandError(
            "give one data set's folder, one .toml recipe, or recordings and --waveform"
        )
    return DataSet(path) if path.is_dir() else load_recipe(path)


def material_of(
    source: Simulated | LabelledRecordings | None, networks: Networks, device: torch.device
) -> Material:
    """With no source, the wide random mix."""
    if source is None:
        return WideMaterial(networks, device)
    if isinstance(source, LabelledRecordings):
        return _of_frames(networks, device, source.waveform, source.pick, source.about, True)
    about = {"data_recipe": source.table}
    if source.waveform is None:
        assert not isinstance(source, Recipe)
        return FlatMaterial(networks, device, source.constellations[0], source.pick, about)
    is_distorted = "transmitter" in (source.table or ())
    return _of_frames(networks, device, source.waveform, source.pick, about, is_distorted)


def _of_frames(
    networks: Networks,
    device: torch.device,
    waveform: Waveform,
    draw: Draw,
    about: dict,
    may_be_distorted: bool,
) -> Material:
    waveform.require_fixed_format("argand train")
    if waveform.format.symbol_constellations:
        raise ArgandError("training needs a waveform that has one modulation on all symbols")
    if networks.network is not None:
        return NetworkMaterial(networks.network, device, waveform, draw, about)
    return FrameMaterial(networks, device, waveform, draw, about, may_be_distorted)
