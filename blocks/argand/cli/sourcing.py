"""From the names on a command line to a graph's first and last blocks."""

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.io.sockets import is_url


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
) -> None:
    if not any(map(is_url, names)):
        graph.add("recording", "air", path=names, antennas=antennas, samples=samples)
        return
    if len(names) > 1:
        raise ArgandError("a URL must be the only source; send all antennas as one vector stream")
    graph.add(
        "samples-in",
        "air",
        url=names[0],
        socket=socket,
        antennas=antennas,
        datatype=datatype or "cf32_le",
        key=key,
        tags=tags,
        samples=samples,
        timeout_s=timeout_s,
    )


def send_samples(graph: Graph, target: str, force: bool, **sending: object) -> None:
    """End the graph in a recording or a socket, and build it."""
    if is_url(target):
        graph.add("samples-out", "output", url=target, **sending).build(force)
        print(f"Sending on {graph.urls['output']}", flush=True)
    else:
        graph.add("sigmf", "output", path=target).build(force)
