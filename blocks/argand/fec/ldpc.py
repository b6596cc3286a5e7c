"""The quasi-cyclic LDPC codes of TS 38.212 section 5.3.2."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

_SET_OF_SIZE = {
    base << doublings: index
    for index, base in enumerate((2, 3, 5, 7, 9, 11, 13, 15))
    for doublings in range(8)
    if base << doublings <= 384
}
LIFTING_SIZES = sorted(_SET_OF_SIZE)
LIFTS_PER_SPARED_CHECK = 16
"""A right payload may have a few wrong parity bits, so z / 16 checks of the core may fail."""
CORE_ROWS = 4
"""These checks tie the information to four parity columns. Each later one adds a column."""
PUNCTURED_COLUMNS = 2


@cache
def _base_graph(number: int) -> np.ndarray:
    return np.loadtxt(Path(__file__).with_name(f"base_graph_{number}.txt"), int)


@cache
def _lifted(graph: int, z: int) -> tuple[np.ndarray, np.ndarray]:
    table = _base_graph(graph)
    edges = np.stack([table[:, 1], table[:, 2 + _SET_OF_SIZE[z]] % z], 1)
    return edges, np.cumsum(np.bincount(table[:, 0]))


def _parity(words: np.ndarray, row: np.ndarray) -> np.ndarray:
    """The sum [block, z] of the bits [block, column, z] that a row's edges cover."""
    return np.bitwise_xor.reduce([np.roll(words[:, c], -shift, -1) for c, shift in row])


@dataclass(frozen=True)
class LdpcCode:
    """A base graph lifted by `z`. Words are [..., column, z], the punctured columns included."""

    graph: int
    z: int

    @property
    def info_columns(self) -> int:
        return 22 if self.graph == 1 else 10

    @property
    def core_rows(self) -> int:
        return CORE_ROWS

    @property
    def columns(self) -> int:
        return self.info_columns + len(self.row_ends)

    @property
    def edges(self) -> np.ndarray:
        """[edge, (column, shift)], row after row. A row's check i covers bit (i + shift) % z."""
        return _lifted(self.graph, self.z)[0]

    @property
    def row_ends(self) -> np.ndarray:
        """[row]: the index in `edges` just past each row's last."""
        return _lifted(self.graph, self.z)[1]

    @property
    def rows(self) -> list[np.ndarray]:
        """`edges`, cut into rows."""
        return np.split(self.edges, self.row_ends[:-1])

    def edge_count(self, columns: int) -> int:
        """Of the rows that check a word which is cut short at `columns`."""
        return int(self.row_ends[columns - self.info_columns - 1])

    def core_holds(self, words: np.ndarray) -> np.ndarray:
        """Whether bits [block, column, z] satisfy nearly all checks of the core: [block]."""
        failed = np.sum([_parity(words, row) for row in self.rows[:CORE_ROWS]], (0, 2))
        return failed <= self.z // LIFTS_PER_SPARED_CHECK

    def encode(self, info: np.ndarray, columns: int | None = None) -> np.ndarray:
        """Bits [block, info_columns * z] -> words [block, column, z], cut short at `columns`."""
        first, rows = self.info_columns, self.rows
        word = np.zeros((len(info), columns or self.columns, self.z), np.uint8)
        word[:, :first] = info.reshape(len(info), first, self.z)
        check = partial(_parity, word)
        # The core's rows add up to one shift of its first parity column; all else cancels in pairs.
        core = rows[: self.core_rows]
        shifts = np.array([shift for row in core for column, shift in row if column == first])
        word[:, first] = np.roll(
            np.bitwise_xor.reduce([*map(check, core)]), np.bitwise_xor.reduce(shifts), -1
        )
        # Every other parity column is the last, unshifted entry of some row.
        for row in [*core[:-1], *rows[len(core) : word.shape[1] - first]]:
            word[:, row[-1, 0]] = check(row[:-1])
        return word
