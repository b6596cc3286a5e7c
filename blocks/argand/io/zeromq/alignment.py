"""One stream from several sockets that each carry one antenna, lined up by their offsets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from argand.io.zeromq.wire import Message

_MOST_STALE = 512  # messages; more than that cannot have been waiting


class _Piece(NamedTuple):
    offset: int
    tags: list
    items: np.ndarray

    def since(self, offset: int) -> "_Piece | None":
        rest = self.items[offset - self.offset :]
        return _Piece(offset, self.tags, rest) if len(rest) else None


def aligned(
    streams: Sequence[Iterator[Message | None]], item_bytes: int
) -> Iterator[Message | None]:
    """Merge one message stream per antenna into messages of [time, antenna] items.

    Samples that one socket has lost are left out of all, and show as a jump in the offset. None is
    yielded while a socket has nothing to read. Only a socket that is behind is read, so the others
    wait in their bounded queues.
    """
    pieces: list[_Piece | None] = [None] * len(streams)
    ends = [0] * len(streams)
    discarded = 0
    stale: list[float] = [np.inf] * len(streams)  # offsets from here on are of an earlier run
    while True:
        if held := [piece for piece in pieces if piece]:
            first = max(piece.offset for piece in held)
            pieces = [piece and piece.since(first) for piece in pieces]
        if None not in pieces:
            held = [piece for piece in pieces if piece]
            count = min(len(piece.items) for piece in held)
            tags = [tag for tag in held[0].tags if str(tag.key) != "antennas"]
            items = np.stack([piece.items[:count] for piece in held], 1)
            yield Message(first, tags, items.view(np.uint8).reshape(-1).data)
            pieces = [piece.since(first + count) for piece in held]
            continue
        n = pieces.index(None)
        if (message := next(streams[n], False)) is False:
            return
        if not isinstance(message, Message):
            yield None
            continue
        items = np.frombuffer(message.payload, f"V{item_bytes}")
        if message.offset < ends[n] and stale[n] == np.inf:  # the first to show a restart
            pieces = [None] * len(streams)
            stale = [min(ends)] * len(streams)
            stale[n] = np.inf
            discarded = 0
        elif message.offset < max(ends[n], stale[n]) or discarded > _MOST_STALE:
            stale[n] = np.inf
        discarded += message.offset >= stale[n]
        ends[n] = message.offset + len(items)
        if len(items) and message.offset < stale[n]:
            pieces[n] = _Piece(message.offset, message.tags, items)
