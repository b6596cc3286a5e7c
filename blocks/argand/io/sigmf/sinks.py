"""Blocks that write SigMF recordings."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from argand.errors import ArgandError
from argand.io.file_sinks import FileSink
from argand.io.sigmf.copies import Original
from argand.io.sigmf.dialects import COUNT, START, Fields
from argand.io.sigmf.files import DATA, META
from argand.io.sigmf.writing import RECORDER, write_metadata
from argand.stream import Packet, Samples
from argand.stream.headers.packets import HeaderPacket
from argand.stream.uplink.packets import GrantPacket
from argand.waveform import Waveform
from argand.waveform.nr.carrier import BLOCK_BINS


class SigmfPair(FileSink):
    """Writes to the data file of a recording, whose metadata belongs at `meta_path`."""

    def __init__(self, path: Path) -> None:
        if path.suffix not in (META, DATA, "") or not path.name:
            raise ArgandError(f"the output {path} must be a file that ends in {META}")
        super().__init__(path.with_suffix(DATA))
        self.meta_path = path.with_suffix(META)
        self.files = [self.meta_path, *self.files]


class SigmfSink(SigmfPair):
    """`Samples` as cf32_le. A gap, a restart or a new frequency begins a capture.

    Args:
        channels: describes an empty recording.
        original: what the samples are a copy of. Its captures and description are then the copy's.
    """

    passes_samples = True

    def __init__(
        self,
        path: Path,
        channels: int = 1,
        description: str | None = None,
        original: Original | None = None,
    ) -> None:
        super().__init__(path)
        self._original = original
        self._about: Fields = {"core:description": description}
        self._about |= original.about if original else {}
        self._about["core:num_channels"] = channels
        self._rate_hz: float | None = None
        self._captures: list[Fields] = []
        self._written = 0
        self._expected: tuple[int, float | None] | None = None
        self._described = 0.0  # captures in the metadata on disk; a copy's are all there at once

    def process(self, item: Samples) -> Iterable[Samples]:
        if item.restarted or (item.first_sample, item.frequency_hz) != self._expected:
            self._captures.append(
                {
                    START: self._written,
                    "core:global_index": item.first_sample,
                    "core:frequency": item.frequency_hz,
                }
            )
        self._about["core:num_channels"] = item.values.shape[1]
        rate_hz = self._rate_hz
        if item.sample_rate_hz and rate_hz not in (None, item.sample_rate_hz):
            raise ArgandError(
                f"the sample rate changed from {rate_hz:.10g} to {item.sample_rate_hz:.10g} Hz, "
                "and a recording has only one"
            )
        self._rate_hz = rate_hz or item.sample_rate_hz
        if self._rate_hz:
            self._about["core:sample_rate"] = self._rate_hz
        # Kept current in case we are killed, but less often as gaps mount, or it would cause more.
        if len(self._captures) > 1.1 * self._described or rate_hz != self._rate_hz:
            write_metadata(self.meta_path, self._about, self._stated_captures(math.inf), draft=True)
            self._described = math.inf if self._original else len(self._captures)
        self.write(np.ascontiguousarray(item.values, "<c8").data)
        self._written += len(item.values)
        self._expected = (item.end_sample, item.frequency_hz)
        return [item]

    def close(self, failed: bool = False) -> None:
        try:
            if self._captures or not failed:
                self._describe(self._inherited_annotations())
        finally:
            super().close(failed)

    def _describe(self, annotations: Iterable[Fields]) -> None:
        write_metadata(
            self.meta_path, self._about, self._stated_captures(self._written), annotations
        )

    def _stated_captures(self, samples: float) -> list[Fields]:
        return self._original.captures(samples) if self._original else self._captures

    def _inherited_annotations(self) -> Iterable[Fields]:
        return self._original.annotations(self._written) if self._original else ()


class AnnotatedSink(SigmfSink):
    """The first antenna's `Samples`, and a mark for each frame: viewers show only one channel.

    Args:
        offset_hz: from the source's rate and frequency, how far above that the receiver tuned.
    """

    def __init__(
        self,
        path: Path,
        waveform: Waveform,
        offset_hz: Callable[[float, float | None], float],
        original: Original | None = None,
    ) -> None:
        super().__init__(path, 1, "The first antenna, with the frames that Argand found", original)
        self._waveform = waveform
        self._offset_hz = offset_hz
        self._packets = list[Packet]()

    def process(self, item: Samples) -> Iterable[Samples]:
        rate_hz = item.sample_rate_hz or self._waveform.sample_rate_hz
        return super().process(replace(item, values=item.values[:, :1], sample_rate_hz=rate_hz))

    def mark(self, packets: list[Packet]) -> None:
        """Note packets to annotate. Their payloads are not kept."""
        self._packets += [replace(packet, payload=b"") for packet in packets]

    def write_marks(self) -> None:
        """Rewrite the metadata with an annotation for each packet, in place of an earlier run's."""
        if self._captures:
            inherited = self._inherited_annotations()
            others = [each for each in inherited if each.get("core:generator") != RECORDER]
            self._describe([*others, *map(self._annotation, self._packets)])

    def _annotation(self, packet: Packet) -> Fields:
        """One packet's annotation. Its start leaves out lost samples, as SigMF's indices do."""
        waveform = self._waveform
        key = "core:global_index"
        place = bisect_right(self._captures, packet.sample, key=lambda capture: capture[key])
        capture = self._captures[max(0, place - 1)]
        start = capture[START] + max(0, packet.sample - capture[key])
        first_index = self._original.first_index if self._original else 0
        rate_hz = self._about["core:sample_rate"]
        frequency_hz = capture["core:frequency"]
        offset_hz = self._offset_hz(rate_hz, frequency_hz)
        centre_hz = (frequency_hz or 0) + offset_hz + packet.cfo_hz
        subcarriers, user = waveform.layout.subcarriers, f"user {packet.user}"
        outcome = {True: "ok", False: "failed", None: "found"}[packet.crc_ok]
        if isinstance(packet, GrantPacket):
            subcarriers = subcarriers.reshape(-1, BLOCK_BINS)[packet.rb_start :][: packet.rb_count]
            outcome, user = packet.outcome, f"sfn {packet.sfn}, RNTI {packet.rnti:#06x}"
        edges_hz = (subcarriers.ravel()[[0, -1]] + [-0.5, 0.5]) * waveform.spacing_hz
        seconds = waveform.layout.frame_samples / waveform.sample_rate_hz
        count = (
            packet.sample_count if isinstance(packet, HeaderPacket) else round(seconds * rate_hz)
        )
        return {
            START: first_index + start,
            COUNT: max(0, min(count, self._written - start)),
            "core:freq_lower_edge": round(centre_hz + edges_hz[0]),
            "core:freq_upper_edge": round(centre_hz + edges_hz[1]),
            "core:label": outcome if packet.frame is None else f"{packet.frame} {outcome}",
            "core:comment": f"{user}, SNR {packet.snr_db:.1f} dB",
            "core:generator": RECORDER,
        }
