"""Running a flowgraph under a status line."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from argand.stream import Block, Flowgraph, Source
from argand.stream.load import LoadShedder
from argand.stream.meters import PacketMeter, SampleMeter

_REFRESH_S = 0.25
_LOG_PERIOD_S = 5.0  # between lines, when standard error is not a terminal


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances a bar on standard error, where that is a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        yield lambda amount: progress.advance(task, amount)


def describe(samples: SampleMeter, packets: PacketMeter | None, load: LoadShedder | None) -> str:
    rate_hz = samples.rate_hz
    parts = [f"{samples.samples:,} samples" + (f" at {rate_hz / 1e6:.2f} MS/s" if rate_hz else "")]
    if packets:
        parts.append(f"{packets.frames:,} frame{'s' * (packets.frames != 1)}")
        if packets.frames:
            parts.append(f"SNR {packets.snr_db:.1f} dB")
        if packets.checked:
            parts.append(f"CRC ok {packets.passed:,} ({packets.passed / packets.checked:.1%})")
        if packets.latency_ms is not None:
            parts.append(f"delay {packets.latency_ms:.0f} ms")
    parts.append(f"{samples.lost_samples:,} lost")
    if load and (load.hurried_frames or load.dropped_frames or load.dropped_samples):
        parts.append(
            f"too slow: {load.hurried_frames:,} frames hurried, {load.dropped_frames:,} dropped, "
            f"{load.dropped_samples:,} samples skipped"
        )
    if samples.restarts:
        parts.append(f"restarts {samples.restarts}")
    return " | ".join(parts)


def run_with_status(
    graph: Flowgraph,
    samples: SampleMeter,
    packets: PacketMeter | None = None,
    total: int | None = None,
    load: LoadShedder | None = None,
) -> None:
    """Show progress on standard error, and a summary at the end.

    Ctrl-C is the normal end of a stream. It is passed on only when a `total` was not reached.
    """
    gc.freeze()  # a full collection over PyTorch's and Numba's objects would stall a stream
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    bar = [BarColumn(12), TaskProgressColumn(), TimeRemainingColumn()] if total else []
    progress = Progress(
        *bar,
        text,
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task, done = progress.add_task("", total=total), threading.Event()

    def refresh() -> None:
        logged = time.monotonic()
        while not done.wait(_REFRESH_S):
            line = (
                describe(samples, packets, load) if samples.samples else "waiting for the other end"
            )
            progress.update(task, description=line, completed=samples.samples, refresh=True)
            if not console.is_terminal and time.monotonic() - logged > _LOG_PERIOD_S:
                console.print(line)
                logged = time.monotonic()

    display = threading.Thread(target=refresh, daemon=True)
    interrupted = None
    with progress:
        display.start()
        try:
            graph.run()
        except KeyboardInterrupt as error:
            interrupted = error
        finally:
            done.set()
            display.join()
    console.print(describe(samples, packets, load))
    if interrupted and total:
        raise interrupted


def run_chain(source: Source, blocks: list[Block], total: int | None = None) -> None:
    """Run blocks that end in a sink of samples, and count what that sink has taken."""
    graph, meter = Flowgraph(source), SampleMeter()
    graph.connect(source, *blocks, meter)
    run_with_status(graph, meter, total=total)
