"""Running a flowgraph under a status line."""

import gc
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from argand.cli.tuning import tune_process
from argand.graphs import Graph
from argand.io.payload_sink import LeftOut

_REFRESH_S = 0.25
_LOG_PERIOD_S = 5.0  # between lines, when standard error is not a terminal


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances a bar on standard error, where that is a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        yield lambda amount: progress.advance(task, amount)


def describe(graph: Graph) -> str:
    """The status line: counts of samples, frames and losses so far."""
    samples = graph.samples
    packets = graph.packets
    load = graph.load
    parts = []
    if samples:
        rate = f" at {samples.rate_hz / 1e6:.2f} MS/s" if samples.rate_hz else ""
        parts.append(f"{samples.samples:,} samples{rate}")
    if packets:
        parts.append(f"{packets.frames:,} frame{'s' * (packets.frames != 1)}")
        if packets.frames:
            parts.append(f"SNR {packets.snr_db:.1f} dB")
        if packets.checked:
            parts.append(f"CRC ok {packets.passed:,} ({packets.passed / packets.checked:.1%})")
        if packets.unused_grants:
            parts.append(f"grants with nothing sent {packets.unused_grants:,}")
        if packets.missing:
            parts.append(f"packets missing {packets.missing:,}")
        if packets.latency_ms is not None:
            parts.append(f"delay {packets.latency_ms:.0f} ms")
    if samples:
        parts.append(f"{samples.lost_samples:,} samples lost")
    if load.hurried_frames or load.dropped_frames or load.dropped_samples:
        parts.append(
            f"too slow: {load.hurried_frames:,} frames hurried, {load.dropped_frames:,} dropped, "
            f"{load.dropped_samples:,} samples skipped"
        )
    if load.orphaned_frames:
        parts.append(f"lost with workers {load.orphaned_frames:,} frames")
    if load.broken_samples:
        parts.append(f"bad samples {load.broken_samples:,}")
    if load.broken_frames:
        parts.append(f"broken frames {load.broken_frames:,}")
    if samples and samples.restarts:
        parts.append(f"restarts {samples.restarts}")
    parts += [f"{name} {count:,}" for name, count in graph.counts.items() if count]
    if graph.source.malformed:
        parts.append(f"malformed messages {graph.source.malformed:,}")
    for name, sink in graph.slowly_read.items():
        count = f"{'' if sink.unread_is_exact else 'at least '}{sink.unread:,} {sink.unread_unit}"
        parts.append(f"{count} lost to a slow reader of {name}")
    return " | ".join(parts) or "no counts"


@contextmanager
def _stopping(graph: Graph) -> Iterator[None]:
    """Have the first signal stop a live graph by a flag, as ZeroMQ may swallow an exception."""

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def stop(*_: object) -> None:
        restore()
        graph.build().stop()

    numbers = (signal.SIGINT, signal.SIGTERM) if graph.source.live else ()
    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        restore()


def run_graph(graph: Graph, total: int | None = None, quiet: bool = False) -> bool:
    """Show progress towards `total` samples on standard error, and a summary at the end.

    Ctrl-C is the normal end of a stream. It is passed on only when a total was not reached.
    Payloads that were left out are an error however the stream ends.
    Returns whether the source ended by itself.
    """
    graph.build()
    tune_process()
    graph.prepare()
    total = total or graph.source.samples
    samples = graph.samples
    gc.freeze()  # a full collection over PyTorch's and Numba's objects would stall a stream
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True, quiet=quiet)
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
    task = progress.add_task("", total=total)
    done = threading.Event()

    def refresh() -> None:
        logged = time.monotonic()
        while not done.wait(_REFRESH_S):
            count = samples.samples if samples else 0
            line = describe(graph) if count or not samples else "waiting for the other end"
            progress.update(task, description=line, completed=count, refresh=True)
            if not console.is_terminal and time.monotonic() - logged > _LOG_PERIOD_S:
                console.print(line)
                logged = time.monotonic()

    display = threading.Thread(target=refresh, daemon=True)
    interrupted = left_out = None
    with progress:
        display.start()
        try:
            with _stopping(graph):
                graph.run()
        except KeyboardInterrupt as error:
            interrupted = error
        except LeftOut as error:
            left_out = error
        finally:
            done.set()
            display.join()
    console.print(describe(graph))
    if left_out:
        raise left_out
    if interrupted and total:
        raise interrupted
    return not interrupted
