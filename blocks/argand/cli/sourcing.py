"""From the names on a command line to a graph's first and last blocks."""

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.io.zeromq.sockets import is_url


def add_source(
    graph: Graph,
    names: list[str],
    socket: str = "sub",
    antennas: int | None = None,
    datatype: str | None = None,
    key: str | None = None,
    tags: bool | None = None,
    samples: int | None = None,
    timeout_s: float | None = None,
    sample_rate_hz: float | None = None,
) -> None:
    """Start the graph with a block named "air" that reads these recordings or URLs."""
    shared = {"antennas": antennas, "samples": samples, "sample_rate_hz": sample_rate_hz}
    if not any(map(is_url, names)):
        graph.add("recording", "air", path=names, datatype=datatype, **shared)
    elif all(map(is_url, names)):
        listening = {"socket": socket, "key": key, "tags": tags, "timeout_s": timeout_s}
        graph.add(
            "samples-in", "air", url=names, datatype=datatype or "cf32_le", **listening, **shared
        )
    else:
        raise ArgandError("the sources must be all recordings or all URLs")


def send_samples(graph: Graph, target: str, force: bool, **sending: object) -> None:
    """End the graph in a recording or a socket, and build it."""
    if is_url(target):
        graph.add("samples-out", "output", url=target, **sending).build(force)
        print(f"Sending on {graph.urls['output']}", flush=True)
    else:
        graph.add("sigmf", "output", path=target).build(force)
