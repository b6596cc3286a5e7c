"""All SigMF metadata that Argand writes is built and validated here, with the sigmf package."""

import json
import logging
import math
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

import jsonschema
import sigmf

from argand.errors import ArgandError
from argand.io.sigmf.dialects import START, Fields
from argand.outputs import replace_file

RECORDER = "Argand"
EXTENSION = {"name": "argand", "version": "1.1.0", "optional": True}
_MOST_INDENTED_BYTES = 2**16


def write_metadata(
    path: Path,
    about: Fields,
    captures: Iterable[Fields],
    annotations: Iterable[Fields] = (),
    *,
    datatype: str = "cf32_le",
    draft: bool = False,
    alike: bool = False,
) -> None:
    """Describe a recording. Fields that are None or NaN are left out.

    Args:
        about: the global fields. Every extension in use is declared, as optional.
        draft: it will be written again, so skip validation, which would hold up a live input.
        alike: all annotations have one form, so it is enough to validate the first.
    """
    ours = {sigmf.DATATYPE_KEY: datatype, sigmf.RECORDER_KEY: RECORDER}
    metadata = sigmf.SigMFFile(global_info=_given(about | ours)).ordered_metadata()
    # The package's add_capture and add_annotation sort the whole list for each entry.
    metadata["captures"] = [*map(_given, captures)]
    metadata["annotations"] = sorted(map(_given, annotations), key=itemgetter(START))
    _declare_extensions(metadata)
    if not draft:
        _validate(
            path, metadata | {"annotations": metadata["annotations"][:1]} if alike else metadata
        )
    text = json.dumps(metadata, separators=(",", ":"))
    if len(text) <= _MOST_INDENTED_BYTES:  # nobody reads a longer one, and indenting is slow
        text = json.dumps(metadata, indent=2)
    replace_file(path, f"{text}\n".encode())


def _given(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if _is_given(value)}


def _is_given(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None


def _declare_extensions(metadata: Fields) -> None:
    about = metadata["global"]
    stated = about.pop(sigmf.EXTENSIONS_KEY, [])
    versions = {extension["name"]: extension.get("version") for extension in stated}
    keys = set(about).union(*metadata["captures"], *metadata["annotations"])
    used = {key.partition(":")[0] for key in keys if ":" in key} - {"core"}
    if names := sorted(used | versions.keys()):
        about[sigmf.EXTENSIONS_KEY] = [
            {"name": name, "version": str(versions.get(name) or "unknown"), "optional": True}
            for name in names
        ]


def _validate(path: Path, metadata: Fields) -> None:
    """Leave out the fields that SigMF forbids: a source's odd field must not cost the recording."""
    try:
        sigmf.validate.validate(metadata)
    except jsonschema.ValidationError:
        keys = ", ".join(_drop_invalid(metadata))
        logging.getLogger("argand").warning("warning: %s leaves out an invalid %s", path, keys)
        try:
            sigmf.validate.validate(metadata)
        except jsonschema.ValidationError as error:
            raise ArgandError(f"{path} would not be valid SigMF: {error.message}") from None


def _drop_invalid(metadata: Fields) -> list[str]:
    """Remove each field that the schema refuses, and return their keys."""
    errors = jsonschema.Draft202012Validator(sigmf.schema.get_schema()).iter_errors(metadata)
    dropped = set()
    for section, *place in {tuple(error.path) for error in errors}:
        fields = metadata[section] if section == "global" else metadata[section][place.pop(0)]
        fields.pop(place[0], None)
        dropped.add(place[0])
    return sorted(dropped)
