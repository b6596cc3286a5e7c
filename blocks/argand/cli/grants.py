"""`argand grants`"""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError

if TYPE_CHECKING:
    from argand.waveform.nr.gnb_logs import Entry

_MOST_LINE_CHARACTERS = 2**14
_MOST_COMPLAINTS = 20
_WAITING_LINES, _PAUSE_S = 1024, 0.03


def grants(
    log: Annotated[
        Path, Argument(help="OCUDU's or OpenAirInterface's, or - to read one as it is written.")
    ],
    output: Annotated[
        str,
        Option("--output", "-o", metavar="TARGET", help="A file, -, or a ZeroMQ URL to bind."),
    ] = "-",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="For every grant, such as beta_ack=12.625."),
    ] = None,
    bwp_start: Annotated[
        int, Option(help="The resource block from which a log counts, if it does not say.")
    ] = 0,
    force: options.Force = False,
) -> None:
    """Turn a base station's log into grants, and name each field that it lacks."""
    from argand.settings import parse_setting
    from argand.waveform.nr.gnb_logs import read_gnb_log

    given = dict(map(parse_setting, settings or []))
    is_piped = str(log) == "-"
    # A pipe is left open, as closing it would wait for the thread that reads it.
    file = open(0 if is_piped else log, encoding="utf-8-sig", errors="replace")  # noqa: SIM115, PTH123
    with (
        nullcontext() if is_piped else file,
        _writer(output, [] if is_piped else [log], force) as write,
    ):
        lines = iter(partial(file.readline, _MOST_LINE_CHARACTERS), "")
        entries = read_gnb_log(_with_pauses(lines) if is_piped else lines)
        if not sum(write(line) is None for line in _lines(entries, given, bwp_start)):
            raise ArgandError(
                f"{log} has no usable PUSCH; OCUDU needs phy_level at info or debug, "
                "OpenAirInterface needs NR_MAC at debug, and the text must be UTF-8"
            )


def _with_pauses(lines: Iterator[str]) -> Iterator[str | None]:
    """The same, with None whenever their writer has paused."""
    waiting = queue.Queue[str](_WAITING_LINES)

    def read() -> None:
        try:
            for line in lines:
                waiting.put(line)
        finally:
            waiting.put("")

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            line = waiting.get(timeout=_PAUSE_S)
        except queue.Empty:
            yield None
            line = waiting.get()
        if not line:
            return
        yield line


def _lines(entries: Iterable["Entry"], given: dict[str, Any], bwp_start: int) -> Iterator[bytes]:
    """Each entry's grant. What is wrong or lacking goes to standard error as soon as it is met."""
    import msgspec

    from argand.errors import about
    from argand.waveform.nr.grants import grant_of

    with about("--set"):
        anything = dict.fromkeys(["sfn", "slot", "rnti", "rb_start", "rb_count", "mcs"], 1)
        grant_of(anything | {"dmrs_ports": [0]} | given)
    named, good, bad = {*given}, 0, 0
    for line, keys, lacking in entries:
        try:
            if isinstance(keys, ArgandError):
                raise keys
            if "the bandwidth part" in lacking and bwp_start:
                keys["rb_start"] += bwp_start
                del lacking["the bandwidth part"]
            grant = grant_of(keys | given)
        except ArgandError as error:
            if (bad := bad + 1) <= _MOST_COMPLAINTS:
                print(f"argand: line {line} is skipped: {error}", file=sys.stderr)
            continue
        for name in (name for name in lacking if name not in named):
            print(f"argand: the log lacks {name}: {lacking[name]}", file=sys.stderr)
        named, good = named | lacking.keys(), good + 1
        yield msgspec.json.encode(grant) + b"\n"
    if good or bad:
        print(f"{good:,} grants | {bad:,} lines skipped", file=sys.stderr)


@contextmanager
def _writer(target: str, inputs: list[Path], force: bool) -> Iterator[Callable[[bytes], None]]:
    from argand.io.file_sinks import FileSink
    from argand.io.zeromq.sockets import Sender, is_url
    from argand.outputs import check_outputs

    sink: Sender | FileSink
    if is_url(target):
        sink = Sender(target)
        print(f"Sending on {sink.url}", file=sys.stderr)
    else:
        sink = FileSink(None if target == "-" else Path(target))
        check_outputs(sink.files, inputs, force)
    try:
        yield sink.send if isinstance(sink, Sender) else sink.write
    except BaseException:
        sink.interrupt()
        sink.close(failed=True)
        raise
    sink.close()
