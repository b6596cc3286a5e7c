"""Finished parts of a run, kept on disk so that it can go on after a stop."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from argand.errors import ArgandError


class Journal:
    """A progress file: one JSON line that identifies the run, then one for each finished part.

    Attributes:
        done: the parts that the same run, on unchanged input files, had finished.
    """

    def __init__(
        self, path: Path, run: dict[str, Any], inputs: Iterable[Path], force: bool
    ) -> None:
        stamps = [file.stat().st_mtime_ns for file in inputs if file.is_file()]
        self._head = json.dumps({"argand_progress": 1, **run, "inputs": stamps}).encode()
        self.path = path
        self.done = dict[int, Any]()
        head, *lines = path.read_bytes().split(b"\n") if path.exists() else [self._head]
        if head != self._head and not force:
            raise ArgandError(
                f"{path} is from an unfinished run with other settings or inputs; "
                "start again with --force"
            )
        for line in lines if head == self._head else ():
            with suppress(ValueError):  # a kill cut it short
                number, result = json.loads(line)
                self.done[number] = result

    def begin(self) -> None:
        """Start the file afresh, unless this run is being resumed."""
        if not self.done:
            self.path.write_bytes(self._head)

    def add(self, number: int, result: Any = None) -> None:
        """Record a finished part. Its result must be JSON-serialisable."""
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps([number, result])}")

    def end(self) -> None:
        """Delete the file, as the run is complete."""
        self.path.unlink()
