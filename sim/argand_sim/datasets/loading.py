"""A recipe of either kind, from its file or from a data set that was drawn from it."""

from pathlib import Path

from argand.errors import ArgandError
from argand.settings import read_toml
from argand_sim.datasets.flat import FlatRecipe
from argand_sim.datasets.recipes import Recipe
from argand_sim.datasets.shards import WAVEFORM_FILE, DataSet


def load_recipe(path: Path) -> Recipe | FlatRecipe:
    """`path` is a recipe's file, or a data set's folder."""
    if not path.is_dir():
        table = read_toml(path)
    elif not (table := dict(DataSet(path).table or {})):
        raise ArgandError(f"the data set {path} does not hold its recipe")
    elif any("file" in channel for channel in table["channel"]):
        raise ArgandError(
            f"the data set {path} does not hold its file of channels; give its recipe"
        )
    elif "waveform" in table:
        table["waveform"] = str((path / WAVEFORM_FILE).absolute())
    if "waveform" in table:
        return Recipe(path, table)
    if "streams" not in table:
        raise ArgandError(
            f"{path}: a recipe needs the key waveform, or streams and modulation for flat channels"
        )
    return FlatRecipe(path, table)
