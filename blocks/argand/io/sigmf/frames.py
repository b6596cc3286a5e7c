"""Recordings of what the receiver finds in each frame: its symbols, soft bits or channel."""

import math
from collections.abc import Iterable
from pathlib import Path

from argand.errors import ArgandError
from argand.io.sigmf.dialects import COUNT, START, Fields
from argand.io.sigmf.sinks import SigmfPair
from argand.io.sigmf.writing import EXTENSION, write_metadata
from argand.runtime.items import CONTENT_AXES, Symbols
from argand.waveform import Waveform


class FrameRecorder(SigmfPair):
    """One content of `Symbols`, frame after frame. Each frame's annotation gives its shape.

    Args:
        content: a key of CONTENT_AXES.
        sample_axes: how many of its last axes are the recording's channels.
    """

    def __init__(self, path: Path, content: str, sample_axes: int, waveform: Waveform) -> None:
        super().__init__(path)
        self._content, self._sample_axes = content, sample_axes
        self._datatype, self._dtype = (
            ("rf32_le", "<f4") if content == "llrs" else ("cf32_le", "<c8")
        )
        self._about: Fields = {
            "core:description": f"The receiver's {content}, frame after frame",
            "core:num_channels": waveform.layout.streams**sample_axes,  # until a frame tells
            "core:extensions": [EXTENSION],
            "argand:content": content,
            "argand:axes": list(CONTENT_AXES[content]),
            "argand:subcarrier_spacing_hz": waveform.spacing_hz,
        }
        self._annotations: list[Fields] = []
        self._written = self._described = 0

    def process(self, item: Symbols) -> Iterable[None]:
        for values, facts in item.by_frame(self._content):
            count = math.prod(values.shape[: values.ndim - self._sample_axes])
            self._set_channels(values.size // count)
            self.write(values.astype(self._dtype, order="C").data)
            ours = {f"argand:{key}": value for key, value in facts.items()}
            place = {START: self._written, COUNT: count, "argand:shape": list(values.shape)}
            self._annotations.append(place | ours)
            self._written += count
        # Kept current in case we are killed, but ever less often, as each time takes longer.
        if len(self._annotations) > 2 * self._described:
            self._describe(draft=True)
        return ()

    def close(self, failed: bool = False) -> None:
        try:
            if self._annotations or not failed:
                self._describe(draft=False)
        finally:
            super().close(failed)

    def _set_channels(self, channels: int) -> None:
        if self._annotations and channels != self._about["core:num_channels"]:
            raise ArgandError(
                f"the frames' streams or antennas have changed, and {self.meta_path} has one "
                "number of channels"
            )
        self._about["core:num_channels"] = channels

    def _describe(self, draft: bool) -> None:
        sections = self._about, [{START: 0}], self._annotations
        write_metadata(self.meta_path, *sections, datatype=self._datatype, draft=draft, alike=True)
        self._described = len(self._annotations)
