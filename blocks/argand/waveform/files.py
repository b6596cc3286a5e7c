"""Waveform files and presets."""

import inspect
import zipfile
import zlib
from contextlib import suppress
from copy import deepcopy
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from argand.errors import ArgandError, about, check_choice
from argand.settings import check_version, convert_settings, drop_features, read_toml
from argand.waveform.base import Waveform
from argand.waveform.layout import MAX_ELEMENTS, MAX_STREAMS, FrameLayout
from argand.waveform.nr import NrWaveform

FORMAT_VERSION = 1
_BUILT_IN = {  # by name, so that the kernels, which import this file, do not depend on them
    "burst": "argand.waveform.burst:BurstWaveform",
    "grid": "argand.waveform.grid:GridWaveform",
    "gr-ofdm": "argand.waveform.gr_ofdm:GrOfdmWaveform",
    "nr-pusch": "argand.waveform.nr:NrWaveform",
    "wifi": "argand.waveform.wifi.kind:WifiWaveform",
}
_PRESETS = Path(__file__).with_name("presets")
NPZ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)
"""What reading a damaged or unfitting .npz file can raise."""
_MAX_LAYOUT_BYTES = 32 * MAX_STREAMS * MAX_ELEMENTS


def preset_names() -> list[str]:
    """The waveforms that ship with Argand."""
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load_waveform(name: str | Path, sample_rate_hz: float | None = None) -> Waveform:
    """Load a preset by its name, or a TOML file whose keys are its kind's arguments.

    `sample_rate_hz` is the source's rate. It is used if the file has none and the kind allows it.
    """
    path = _PRESETS / f"{name}.toml" if name in preset_names() else Path(name)
    if not path.is_file():
        presets = ", ".join(preset_names())
        raise ArgandError(f"waveform {name} is neither a file nor a preset ({presets})")
    table = read_toml(path)
    if sample_rate_hz and "sample_rate_hz" not in table:
        with suppress(ArgandError):  # at any other rate, the source is resampled
            if _find_kind(table.get("kind")).adopts_rate:
                return _build(deepcopy(table) | {"sample_rate_hz": sample_rate_hz}, path)
    with about(str(path)):
        return _build(table, path)


def _find_kind(name: object) -> type[Waveform]:
    """One of ours, or a class in the `argand.waveforms` entry point group of any package."""
    if str(name) in _BUILT_IN:
        return resolve_name(_BUILT_IN[str(name)])
    kinds = entry_points(group="argand.waveforms")
    names = [*_BUILT_IN, *sorted(kinds.names - _BUILT_IN.keys())]
    if name is None:
        raise ArgandError(f"the key kind is missing; a waveform's is one of {', '.join(names)}")
    check_choice("kind", str(name), names)
    try:
        kind = kinds[str(name)].load()
        _check_kind(kind)
    except Exception as error:  # importing another package can raise anything
        raise ArgandError(f"the kind {name} is installed but broken: {error}") from error
    return kind


def _check_kind(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Waveform)):
        raise TypeError(f"{kind!r} is not a Waveform class")
    if missing := sorted(kind.__abstractmethods__):
        raise TypeError(f"{kind.__name__} lacks {', '.join(missing)}")
    inspect.signature(kind, eval_str=True)  # its annotations must name types that exist


def _build(table: dict[str, Any], path: Path) -> Waveform:
    check_version(table, FORMAT_VERSION)
    kind = _find_kind(table.pop("kind", None))
    if kind is NrWaveform and "grants" in table:
        return _build_scheduled(table, path)
    return _build_kind(kind, table, path)


def _build_scheduled(table: dict[str, Any], path: Path) -> Waveform:
    # Here, so that the kernels, which import this file, do not depend on it.
    from argand.waveform.nr.scheduled import NrCell

    if "user" in table:
        raise ArgandError("grants takes the place of the [[user]] tables; give only one of them")
    if isinstance(name := table["grants"], str) and "://" not in name:
        table["grants"] = str(path.parent / name)
    return _build_kind(NrCell, table, path)


def _build_kind(kind: type[Waveform], table: dict[str, Any], path: Path) -> Waveform:
    parameters = dict(inspect.signature(kind, eval_str=True).parameters)
    drop_features(table, kind.unsupported, kind.ignored)
    if "layout" in parameters:
        parameters["layout"] = parameters["layout"].replace(annotation=str)
    table = convert_settings(table, parameters)
    files = [path]
    if "layout" in table:
        files.append(path.parent / table["layout"])
        table["layout"] = _load_layout(files[1])
    waveform = kind(**table)
    waveform.files = (*files, *waveform.files)
    return waveform


def _load_layout(path: Path) -> FrameLayout:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_LAYOUT_BYTES:
                raise ValueError(f"it unpacks to over {_MAX_LAYOUT_BYTES >> 20} MiB")
        with np.load(path, allow_pickle=False) as arrays:
            known, data, prefix = (arrays[key] for key in ("known", "data", "prefix_samples"))
        if not np.isin(data, (0, 1)).all() or (prefix % 1).any():
            raise ValueError("data must be true or false, and prefix_samples whole numbers")
        known, data, prefix = known.astype(np.complex64), data.astype(bool), prefix.astype(int)
    except NPZ_ERRORS as error:
        raise ArgandError(f"cannot read the layout {path}: {error}") from None
    return FrameLayout(known=known, data=data, prefix_samples=prefix)
