"""Flowgraph files."""

import inspect
from pathlib import Path
from typing import Any

from argand.errors import ArgandError, about
from argand.graphs.building import Graph
from argand.settings import check_keys, check_version, convert, convert_settings, read_toml
from argand.waveform import preset_names

FORMAT_VERSION = 1
_SETTINGS = ("device", "threads", "latency_ms", "max_delay_ms")


def load_graph(path: Path | str) -> Graph:
    """Read a TOML flowgraph and check its wiring and settings. No block is opened yet."""
    table = read_toml(Path(path))
    folder = Path(path).parent
    with about(str(path)):
        check_version(table, FORMAT_VERSION)
        check_keys(table, ["waveform", *_SETTINGS, "blocks"])
        blocks = table.pop("blocks", None)
        waveform = table.pop("waveform", None)
        if not isinstance(blocks, dict):
            raise ArgandError("there are no blocks; each is a table such as [blocks.air]")
        with about("waveform"):
            if waveform is not None and convert(waveform, str) not in preset_names():
                waveform = folder / waveform
        parameters = inspect.signature(Graph).parameters
        settings = convert_settings(table, {key: parameters[key] for key in _SETTINGS})
        graph = Graph(waveform, **settings, path=Path(path))
        for name, block_table in blocks.items():
            with about(f"block {name}"):
                block_table = convert(block_table, dict[str, Any])
                if "type" not in block_table:
                    raise ArgandError("the key type is missing")
                kind = convert(block_table.pop("type"), str)
                feed = convert(block_table.pop("input", None), str | None)
            graph.add(kind, name, feed, **block_table)
        graph.check()
    return graph
