"""Block types by name: Argand's own, and those in the `argand.blocks` entry point group."""

import inspect
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np

from argand.errors import ArgandError
from argand.graphs import recordings, sinks, sources, stages
from argand.settings import convert_settings, nearest

Maker = Callable[..., Any]
_BUILT_IN: dict[str, Maker] = {
    name.replace("_", "-"): maker
    for module in (sources, stages, sinks, recordings)
    for name, maker in vars(module).items()
    if hasattr(maker, "takes") and maker.__module__ == module.__name__
}


def type_names() -> list[str]:
    """The names of the built-in block types, and then those of installed plugins."""
    return [*_BUILT_IN, *sorted(entry_points(group="argand.blocks").names - _BUILT_IN.keys())]


def find_type(name: str) -> Maker:
    """The block type of this name. A built-in one wins over a plugin."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    for plugin in entry_points(group="argand.blocks", name=name):
        try:
            return plugin.load()
        except (ImportError, AttributeError) as error:
            raise ArgandError(f"the type {name} is installed but broken: {error}") from None
    raise ArgandError(f"unknown type {name!r}; {nearest(name, type_names(), 'types')}")


def check_settings(maker: Maker, settings: dict[str, Any]) -> dict[str, Any]:
    """Check settings against the block type's annotated parameters, and return them converted."""
    if not hasattr(maker, "takes"):
        raise ArgandError(f"{maker!r} is not marked with argand.graphs.block_type")
    parameters = dict(inspect.signature(maker, eval_str=True).parameters)
    parameters.pop("setup", None)
    return convert_settings({k: _plain(v) for k, v in settings.items()}, parameters)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, np.number | np.bool):
        return value.item()
    return str(value) if isinstance(value, str | Path) else value
