"""GNU Radio's serialised polymorphic types (PMTs), which are big-endian throughout.

nil is None, a symbol is a str, a vector is a list and a uniform vector is a NumPy array.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from argand.errors import ArgandError

MAX_DEPTH = 32
MAX_VALUES = 2**16  # in one message; a uniform vector counts as one

_TRUE, _FALSE, _SYMBOL, _INT32, _DOUBLE, _COMPLEX, _NIL, _PAIR = range(8)
_VECTOR, _DICT, _UNIFORM, _UINT64, _TUPLE, _INT64 = range(8, 14)
_CONSTANTS = {_TRUE: True, _FALSE: False, _NIL: None}
_NUMBERS = {_INT32: ">i", _INT64: ">q", _DOUBLE: ">d"}
_ELEMENTS = [
    np.dtype(f">{code}")
    for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8", "c8", "c16")
]


class UInt64(int):
    """GNU Radio keeps unsigned integers apart from signed ones."""


class Pair(NamedTuple):
    """A PDU is a pair of a metadata dict and a uniform vector."""

    first: Any
    second: Any


def serialise(value: Any) -> bytes:
    """A Python value in GNU Radio's PMT wire format. An empty dict is nil, as it is there."""
    match value:
        case None | {} if not value:
            return bytes([_NIL])
        case bool():
            return bytes([_TRUE if value else _FALSE])
        case str():
            return struct.pack(">BH", _SYMBOL, len(value.encode())) + value.encode()
        case UInt64():
            return struct.pack(">BQ", _UINT64, value)
        case int():
            small = -(2**31) <= value < 2**31
            return struct.pack(">Bi", _INT32, value) if small else struct.pack(">Bq", _INT64, value)
        case float():
            return struct.pack(">Bd", _DOUBLE, value)
        case complex():
            return struct.pack(">Bdd", _COMPLEX, value.real, value.imag)
        case Pair():
            return bytes([_PAIR]) + serialise(value.first) + serialise(value.second)
        case dict():
            cells = (bytes([_DICT]) + serialise(Pair(*cell)) for cell in reversed(value.items()))
            return b"".join(cells) + bytes([_NIL])
        case tuple() | list():
            code = _TUPLE if isinstance(value, tuple) else _VECTOR
            return struct.pack(">BI", code, len(value)) + b"".join(map(serialise, value))
        case np.ndarray():
            element = value.dtype.newbyteorder(">")
            head = struct.pack(">BBIBB", _UNIFORM, _ELEMENTS.index(element), value.size, 1, 0)
            return head + value.astype(element).tobytes()
    raise TypeError(f"{type(value).__name__} has no PMT form")


class Reader:
    """Reads values from the front of a message, and never past its end."""

    def __init__(self, message: bytes | memoryview) -> None:
        self.rest = memoryview(message)
        self._values = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """Read the fields of a `struct` format."""
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def value(self, depth: int = 0) -> Any:
        """Read one PMT, as a Python value. `depth` is how deeply it is nested."""
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise ArgandError(
                f"a message has PMTs over {MAX_DEPTH} deep, or over {MAX_VALUES} of them"
            )
        code = self._take(1)[0]
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return self.unpack(_NUMBERS[code])[0]
        if code == _UINT64:
            return UInt64(*self.unpack(">Q"))
        if code == _COMPLEX:
            return complex(*self.unpack(">dd"))
        if code == _SYMBOL:
            return str(self._take(*self.unpack(">H")), "utf-8", "replace")
        if code == _PAIR:
            return Pair(self.value(depth + 1), self.value(depth + 1))
        if code in (_VECTOR, _TUPLE):
            values = [self.value(depth + 1) for _ in range(*self.unpack(">I"))]
            return tuple(values) if code == _TUPLE else values
        if code == _DICT:
            return self._dict(depth)
        if code == _UNIFORM:
            element, count, padding = self.unpack(">BIB")
            if element < len(_ELEMENTS):
                self._take(padding)
                dtype = _ELEMENTS[element]
                return np.frombuffer(self._take(count * dtype.itemsize), dtype).astype(
                    dtype.newbyteorder("=")
                )
        raise ArgandError(f"a message holds an unknown PMT (type {code:#04x})")

    def _dict(self, depth: int) -> dict[Any, Any]:
        cells = []
        following = _DICT
        while following == _DICT:
            cells.append(self.value(depth + 1))
            following = self._take(1)[0]
        if following != _NIL or not all(
            isinstance(c, Pair) and isinstance(c.first, str | int) for c in cells
        ):
            raise ArgandError("a message holds a malformed PMT dict")
        return dict(reversed(cells))

    def _take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise ArgandError("a message is truncated inside its tags or PMT")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken
