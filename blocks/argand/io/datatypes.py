"""SigMF's complex sample formats, which also name what a socket carries."""

import re

import numpy as np

from argand.errors import ArgandError


class Datatype:
    """Converts I/Q bytes to complex64, with integers scaled to +-1."""

    def __init__(self, name: str) -> None:
        if re.fullmatch(r"r[fiu]\d+(_[lb]e)?", name):
            raise ArgandError(f"the datatype {name} is real-valued, and Argand needs complex I/Q")
        match = re.fullmatch(r"c(?:([iu])(8)|([fiu])(32|(?<!f)16|(?<=f)64)_([lb])e)", name)
        if not match:
            raise ArgandError(
                f"unknown datatype {name!r}; examples are cf32_le, ci16_le, ci8 and cu8"
            )
        kind, bits = match[1] or match[3], int(match[2] or match[4])
        self.name = name
        self._part = np.dtype(f"{'>' if match[5] == 'b' else '<'}{kind}{bits // 8}")
        self.sample_bytes = 2 * self._part.itemsize

    def decode(self, raw: bytes | memoryview, antennas: int) -> np.ndarray:
        """Interleaved I/Q bytes as complex64 [time, antenna], which may be a view of `raw`."""
        parts = np.frombuffer(raw, self._part)
        if self._part.kind == "f":
            parts = parts.astype(np.float32, copy=False)
        else:
            parts = np.multiply(parts, 2.0 ** (1 - 8 * self._part.itemsize), dtype=np.float32)
        if self._part.kind == "u":
            parts -= 1
        return parts.view(np.complex64).reshape(-1, antennas)
