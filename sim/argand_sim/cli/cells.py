"""`argand schedule` and `argand relay`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError
from argand_sim.cli.simulate import CarrierOffset, DelaySpread, Doppler


def schedule(
    waveform: Annotated[
        Path, Argument(help="A cell's file. The grants that it names are written.")
    ],
    slots: Annotated[int, Option(min=1, max=10**8, help="Each has a grant for every user.")] = 100,
    users: Annotated[int, Option(help="They share the carrier.")] = 2,
    layers: Annotated[int, Option(help="Of each user.")] = 1,
    mcs: Annotated[tuple[int, int], Option(metavar="LOW HIGH", help="Of table 1.")] = (0, 20),
    least_share: Annotated[float, Option(help="Of the carrier that each slot uses.")] = 0.5,
    features: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="FEATURE",
            help="For a third of the grants: short, overlap, harq, control or transform-precoding.",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Fixes the grants.")] = 0,
    force: options.Force = False,
) -> None:
    """Write random grants for a cell, to simulate it by."""
    import msgspec

    from argand.outputs import check_outputs, replace_file
    from argand.waveform import load_waveform
    from argand.waveform.nr.scheduled import NrCell
    from argand_sim.scheduler import Scheduler

    cell = load_waveform(waveform)
    if not isinstance(cell, NrCell) or cell.has_live_grants:
        raise ArgandError(f"{waveform} must be an nr-pusch waveform whose grants key names a file")
    check_outputs([Path(cell.grants)], [waveform], force)
    choices = {"mcs": mcs, "least_share": least_share, "features": features or (), "seed": seed}
    grants = Scheduler(cell, users=users, layers=layers, **choices).grants(slots)  # type: ignore[arg-type]
    replace_file(Path(cell.grants), msgspec.json.Encoder().encode_lines(grants))
    print(f"Wrote {slots * users:,} grants to {cell.grants}")


def relay(
    sources: Annotated[
        list[str], Argument(metavar="URL...", help="A virtual radio's tx_port for each antenna.")
    ],
    targets: Annotated[
        list[str],
        Option("--to", metavar="URL", help="Where to bind the other end's rx_port; once for each."),
    ],
    sample_rate_hz: Annotated[float, Option(help="Of both ends.")],
    copy: Annotated[
        str | None,
        Option(metavar="TARGET", help="A .sigmf-meta file or a URL, for all that is passed on."),
    ] = None,
    channel: Annotated[
        str | None, Option(help="As for simulate. [default: none; the samples are unchanged]")
    ] = None,
    noise_dbfs: Annotated[
        float | None, Option(help="On each antenna, over the whole sample rate. [default: none]")
    ] = None,
    delay_spread_ns: DelaySpread = 100.0,
    doppler_hz: Doppler = 10.0,
    cfo_hz: CarrierOffset = 0.0,
    seed: Annotated[int, Option(min=0, help="Fixes the channel and the noise.")] = 0,
    samples: options.SampleLimit = None,
    timeout: options.Timeout = None,
    force: options.Force = False,
) -> None:
    """Stand between two virtual radios of srsRAN or OCUDU, and lose nothing."""
    import math

    from argand.cli.sourcing import add_source
    from argand.cli.status import run_graph
    from argand.graphs import Graph
    from argand.io.zeromq.sockets import is_url

    if not all(map(is_url, sources + targets)):
        raise ArgandError("a relay's ends are URLs, such as tcp://127.0.0.1:2001")
    if not channel and (len(sources) != len(targets) or noise_dbfs is not None or cfo_hz):
        raise ArgandError("noise, an offset or another number of antennas needs --channel")
    graph = Graph(latency_ms=0)  # each end waits for the other's samples, so none may be held
    limits = {"samples": samples, "timeout_s": timeout, "sample_rate_hz": sample_rate_hz}
    add_source(graph, sources, "req", len(sources), tags=False, **limits)  # type: ignore[arg-type]
    if channel:
        from argand_sim.stream import CAUSAL_DELAY_SAMPLES

        graph.add(
            "channel",
            model=channel,
            antennas=len(targets),
            snr_db=math.inf if noise_dbfs is None else -noise_dbfs,
            delay_spread_ns=delay_spread_ns,
            doppler_hz=doppler_hz,
            cfo_hz=cfo_hz,
            delay_samples=CAUSAL_DELAY_SAMPLES,
            seed=seed,
        )
    if copy and is_url(copy):
        graph.add("samples-out", "copy", url=copy, recorded=True)
    elif copy:
        graph.add("sigmf", "copy", path=copy)
    graph.add("samples-served", "samples", url=targets).build(force)
    for name, url in graph.urls.items():
        if name != "air":
            print(f"Sending {name} on {url}", flush=True)
    if copy and is_url(copy):
        print("Nothing is passed on until the copy has a reader", file=sys.stderr)
    run_graph(graph)
