"""Reading TOML files of settings, and checking them against the parameters that they are for."""

import difflib
import re
import tomllib
from collections.abc import Collection, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any

import msgspec

from argand.errors import ArgandError, about

_MAX_FILE_CHARACTERS = 2**20
_MAX_DEPTH = 32
_TOO_DEEP = f"its lists or tables are nested over {_MAX_DEPTH} deep"
_TOO_LARGE = "a whole number in it needs over 64 bits"
_KEY_PART = r"""[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*(?:{_KEY_PART})[ \t]*){{{_MAX_DEPTH}}}")
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a real number",
    "str": "quoted text",
    "bool": "true or false",
    "array": "a [list]",
    "object": "a table",
}


def read_toml(path: Path) -> dict[str, Any]:
    """Read a UTF-8 TOML file of at most 1 MiB."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)  # a pipe or a device states no size
        if len(text) > _MAX_FILE_CHARACTERS:
            raise ArgandError(f"{path} is over 1 MiB, too large for a file of settings")
        with about(str(path)):
            return _parse(text)
    except UnicodeDecodeError:
        raise ArgandError(f"{path} is not UTF-8 text; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ArgandError(f"{path} is not TOML: {error}") from None


def parse_setting(text: str) -> tuple[str, Any]:
    """KEY=VALUE. A value that is not TOML is text, so that names need no quotes."""
    key, _, value = text.partition("=")
    try:
        with about(key.strip()):
            return key.strip(), _parse(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


def _parse(text: str) -> dict[str, Any]:
    """TOML whose every value is safe to print, copy and turn into a float."""
    if _DEEP_KEY.search(text):  # tomllib's memory grows as the square of a dotted key's length
        raise ArgandError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise ArgandError(_TOO_DEEP) from None
    except ValueError:  # Python's own limit on digits
        raise ArgandError(_TOO_LARGE) from None
    _check_size(table, depth=0)
    return table


def _check_size(value: Any, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ArgandError(_TOO_DEEP)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ArgandError(_TOO_LARGE)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_size(inner, depth + 1)


def nearest(name: str, known: Collection[str], plural: str) -> str:
    """A hint for a mistyped name: the closest known one, or else all of them, called `plural`."""
    near = difflib.get_close_matches(name.lower(), known, 1)
    near = near or [other for other in known if other.startswith(f"{name}_")]  # it lacks its unit
    if near:
        return f"did you mean {near[0]}?"
    return f"the {plural} are {', '.join(known)}" if known else f"there are no {plural} here"


def check_keys(table: Collection[str], known: Collection[str]) -> None:
    """Refuse a key that is not known, and suggest the nearest that is."""
    for key in table:
        if key not in known:
            raise ArgandError(f"unknown key {key!r}; {nearest(key, known, 'keys')}")


def check_version(table: dict[str, Any], readable: int) -> None:
    """Remove the `version` key, and refuse any but `readable`. A file without one is version 1."""
    if (version := table.pop("version", 1)) != readable:
        raise ArgandError(f"version is {version!r}, but this Argand reads {readable}")


def drop_features(table: dict[str, Any], unsupported: dict[str, str], ignored: str | None) -> None:
    """Refuse a key, here or in a list of tables, that turns on a missing feature.

    One that turns it off is removed, and so is any that is `ignored`. `unsupported` maps patterns
    of keys to their features' names.
    """
    for key, value in list(table.items()):
        if ignored and re.search(ignored, key):
            del table[key]
        elif asked := [name for pattern, name in unsupported.items() if re.search(pattern, key)]:
            if table.pop(key):
                raise ArgandError(f"{asked[0]} is not supported (the key {key})")
        elif isinstance(value, list):
            for inner in value:
                if isinstance(inner, dict):
                    drop_features(inner, unsupported, ignored)


def convert(value: Any, kind: Any) -> Any:
    """As msgspec does, but a mistyped key in a table is named with the nearest right one."""
    _check_tables(value, msgspec.inspect.type_info(kind))
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        text = re.sub(
            r"(?<!at )`([a-z |]+)`", _in_words, str(error).replace("Expected", "expected")
        )
        raise ArgandError(text.replace("`$.", "`").replace("`$[", "`[")) from None


def _in_words(types: re.Match[str]) -> str:
    words = [_TYPE_WORDS.get(name, f"`{name}`") for name in types[1].split(" | ") if name != "null"]
    return " or ".join(words) or "None"


def convert_settings(table: dict[str, Any], parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Convert each value to its parameter's annotated type. Refuse unknown and missing keys."""
    check_keys(table, parameters)
    converted = {}
    for key, value in table.items():
        kind = parameters[key].annotation
        try:
            converted[key] = value if kind is Parameter.empty else convert(value, kind)
        except ArgandError as error:
            raise ArgandError(f"{key}: {error}") from None
    for key, parameter in parameters.items():
        if key not in table and parameter.default is parameter.empty:
            raise ArgandError(f"the key {key} is missing")
    return converted


def _check_tables(value: Any, kind: Any) -> None:
    if isinstance(value, dict) and isinstance(kind, msgspec.inspect.StructType):
        fields = {field.encode_name: field.type for field in kind.fields}
        check_keys(value, fields)
        for key, inner in value.items():
            _check_tables(inner, fields[key])
    elif isinstance(value, list) and isinstance(kind, msgspec.inspect.ListType):
        for inner in value:
            _check_tables(inner, kind.item_type)
    elif isinstance(kind, msgspec.inspect.UnionType):
        for option in kind.types:
            _check_tables(value, option)
