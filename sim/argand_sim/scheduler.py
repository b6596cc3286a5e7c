"""Grants from a scheduler that decides at random, for simulating a cell."""

from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from argand.errors import ArgandError, check_choice, check_range
from argand.waveform.nr.carrier import BLOCK_BINS, SYMBOLS
from argand.waveform.nr.grants import FRAME_NUMBERS, Grant
from argand.waveform.nr.scheduled import NrCell

FEATURES = ("short", "overlap", "harq", "control", "transform-precoding")
_FIRST_RNTI = 0x4601
_PROCESSES = 8
_CHANCE = 1 / 3  # that a grant has each feature that is asked for
_NEXT_VERSION = {0: 2, 2: 3, 3: 1}
_MOST_TRIES = 100


class Scheduler:
    """In every slot, it deals the carrier out among its users, each with a new MCS.

    Args:
        layers: of each user.
        mcs: the lowest and the highest, of table 1.
        least_share: of the carrier that a slot's users get together.
        features: some of FEATURES.
    """

    def __init__(
        self,
        cell: NrCell,
        *,
        users: int = 2,
        layers: int = 1,
        mcs: tuple[int, int] = (0, 20),
        least_share: float = 0.5,
        features: Collection[str] = (),
        seed: int = 0,
    ) -> None:
        self._cell, self._blocks = cell, cell.carrier.bins // BLOCK_BINS
        check_range("layers", layers, 1, 4)
        check_range("users", users, 1, min(self._blocks, 16 // layers))
        check_range("the lowest MCS", mcs[0], 0, 28)
        check_range("the highest MCS", mcs[1], mcs[0], 28)
        check_range("the least share", least_share, 0, 1)
        for feature in features:
            check_choice("a feature", feature, FEATURES)
        if "overlap" in features:
            check_range("with overlap, layers", layers, 1, 2)
        self._users, self._layers, self._mcs = users, layers, mcs
        self._least_blocks = max(users, round(least_share * self._blocks))
        self._features, self._rng = features, np.random.default_rng(seed)
        self._last: dict[tuple[int, int], Grant] = {}

    def grants(self, slots: int) -> Iterator[Grant]:
        """In time order, from a frame that is drawn too."""
        per_frame = self._cell.carrier.slots
        first = self._between(0, FRAME_NUMBERS * per_frame - 1)
        for number in range(first, first + slots):
            sfn, slot = divmod(number % (FRAME_NUMBERS * per_frame), per_frame)
            spans, overlaps = self._spans(), self._has("overlap") and self._users > 1
            if overlaps:  # two users whose pilots are orthogonal, and share some resource blocks
                spans[0] = range(spans[0].start, self._between(spans[1].start + 1, spans[1].stop))
            users = self._rng.permutation(self._users).tolist()
            for place, (user, span) in enumerate(zip(users, spans, strict=True)):
                port = self._layers * (overlaps and place == 1)
                ports = tuple(range(port, port + self._layers))
                plain = Grant(sfn, slot, _FIRST_RNTI + user, span.start, len(span), 0, ports)
                plain = replace(plain, harq_id=number % _PROCESSES)
                yield self._completed(plain, is_alone=not overlaps or place > 1)

    def _spans(self) -> list[range]:
        width = self._between(self._least_blocks, self._blocks)
        cuts = 1 + np.sort(self._rng.choice(width - 1, self._users - 1, replace=False))
        edges = self._between(0, self._blocks - width) + np.r_[0, cuts, width]
        return [range(*pair) for pair in pairwise(edges.tolist())]

    def _completed(self, plain: Grant, is_alone: bool) -> Grant:
        """Draw until the keys fit together, and a new block fits its allocation."""
        problem: object = "its block does not fit"
        for _ in range(_MOST_TRIES):
            try:
                grant = replace(plain, **self._coding(plain), **self._shape(plain, is_alone))
                self._cell.check(grant)
                pusch = self._cell.pusch(grant)
            except ArgandError as error:
                problem = error
                continue
            block = pusch.codeword.block
            is_crowded = grant.ack_bits and block.blocks * block.block_bits > block.coded_bits * 0.7
            if (pusch.stands_alone and not is_crowded) or not grant.new_data:
                sizes = {"tbs_bits": block.payload_bits, "base_graph": block.ldpc.graph}
                self._last[grant.process] = replace(grant, **sizes)
                return grant
        raise ArgandError(f"no such grant fits this cell: {problem}")

    def _coding(self, plain: Grant) -> dict[str, Any]:
        keys: dict[str, Any] = {"mcs": self._between(*self._mcs)}
        last = self._last.get(plain.process)
        if last and last.rv in _NEXT_VERSION and self._has("harq"):
            keys |= {"new_data": False, "rv": _NEXT_VERSION[last.rv]}
            keys |= {"tbs_bits": last.tbs_bits, "base_graph": last.base_graph}
        if self._has("control"):
            keys |= {"uci_alpha": 0.5, "beta_ack": 20.0, "beta_csi1": 6.25, "beta_csi2": 6.25}
            for name in ("ack_bits", "csi1_bits", "csi2_bits")[: self._between(1, 3)]:
                keys[name] = round(2 ** self._rng.uniform(0, 5.5))
            if keys["ack_bits"] <= 2:  # these puncture the second part, and may leave none of it
                keys.pop("csi2_bits", None)
        return keys

    def _shape(self, plain: Grant, is_alone: bool) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        if is_alone and self._has("short"):
            count = self._between(2, SYMBOLS - 1)
            start = self._between(0, SYMBOLS - count)
            keys = {"mapping_type": "B", "symbol_start": start, "symbol_count": count}
        is_regular = not 2**9 * 3**6 * 5**4 % plain.rb_count  # as the standard's DFTs must be
        if is_alone and is_regular and self._layers == 1 and self._has("transform-precoding"):
            keys["transform_precoding"] = True
        return keys

    def _has(self, feature: str) -> bool:
        return feature in self._features and self._rng.random() < _CHANCE

    def _between(self, low: int, high: int) -> int:
        return int(self._rng.integers(low, high + 1))
