"""The `argand` command. Commands import what they need when they run, so that --help is instant.

Other packages add commands through the `argand.commands` entry point group.
"""

import logging
import signal
import sys
from importlib.metadata import entry_points

import typer

from argand.cli.gnuradio import gnuradio
from argand.cli.grants import grants
from argand.cli.probe import probe
from argand.cli.receive import receive
from argand.cli.run import run
from argand.cli.samples import record, replay, transmit
from argand.errors import ArgandError, is_out_of_memory


def main() -> None:
    """Run the command line. Bad input and system errors end it with a one-line message."""
    app = typer.Typer(
        help="A neural MIMO receiver for software-defined radio.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (receive, probe, record, replay, transmit, grants, run):
        app.command()(command)
    app.add_typer(gnuradio, name="gnuradio")
    for plugin in entry_points(group="argand.commands"):
        app.command(plugin.name)(plugin.load())
    assert logging.lastResort  # it follows sys.stderr, which a status line redirects
    logging.lastResort.setFormatter(logging.Formatter("argand: %(message)s"))
    logging.getLogger("argand").addHandler(logging.lastResort)
    # Both signals close the outputs, even in a background job, which starts with Ctrl-C ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        app(prog_name="argand")
    except ArgandError as error:
        sys.exit(f"argand: {error}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        if not any(name in str(error) for name in ("CUDA", "CUBLAS", "CUFFT")):
            sys.exit("argand: out of memory")
        sys.exit("argand: the GPU is out of memory; close what else uses it, or give --device cpu")
    except OSError as error:
        sys.exit(
            f"argand: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}"
        )
