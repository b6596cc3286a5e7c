"""Loading a user's networks from their Python file, so that a mistake in one names its line."""

import runpy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from argand.errors import ArgandError
from argand.models.networks import Classes
from argand.phy.detection import Detection, Observation


def load_classes(code: Path | None) -> Classes:
    """Run the file, and return the modules that it defines."""
    if code is None:
        return {}
    if not code.is_file():
        raise ArgandError(f"the code file {code} does not exist")
    with _blaming(code):
        defined = runpy.run_path(str(code), run_name=code.stem)
    return {
        name: _watched(value, code)
        for name, value in defined.items()
        if isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == code.stem
    }


@contextmanager
def _blaming(code: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        stack = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in stack if frame.filename == str(code)]
        text = " ".join(str(error).split())
        raise ArgandError(f"{code}{''.join(lines[-1:])}: {type(error).__name__}: {text}") from error


def _watched(kind: Any, code: Path) -> type:
    class Watched(kind):
        def __init__(self, **options: int) -> None:
            with _blaming(code):
                super().__init__(**options)
            if any(map(nn.parameter.is_lazy, self.parameters())):
                raise ArgandError(f"{kind.__name__} has a lazy layer; give it its sizes")

        @wraps(kind.forward)  # its signature says what it is to be given
        def forward(self, *inputs: Any) -> Any:
            with _blaming(code):
                result = super().forward(*inputs)
            if isinstance(inputs[0], Observation):
                _check_detection(kind.__name__, inputs[0], result)
            return result

    Watched.__name__ = kind.__name__
    return Watched


def _check_detection(name: str, seen: Observation, result: Any) -> None:
    frames, _, streams, elements = seen.h.shape
    shape = (frames, streams, elements)
    bits = max(constellation.bits for constellation in seen.constellations)
    wanted = [(shape, True), (shape, False), ((frames, streams, bits, elements), False)]
    parts = result if isinstance(result, Detection) else ()
    if [(part.shape, part.is_complex()) for part in parts if isinstance(part, Tensor)] != wanted:
        raise ArgandError(
            f"{name} must return a Detection: complex symbols and real error_var "
            "[frame, stream, element], and llr [frame, stream, bit, element]"
        )
