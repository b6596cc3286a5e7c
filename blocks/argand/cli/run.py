"""`argand run`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from argand.cli import options


def run(
    file: Annotated[Path, Argument(metavar="FLOWGRAPH.toml")], force: options.Force = False
) -> None:
    """Run the blocks that a flowgraph file names."""
    from argand.cli.status import run_graph
    from argand.graphs import load_graph

    graph = load_graph(file)
    graph.build(force)
    for name, url in graph.urls.items():
        print(f"{name} is on {url}", file=sys.stderr, flush=True)
    run_graph(graph)
