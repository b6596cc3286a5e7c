"""The block types that write SigMF recordings. They import the sigmf package only when made."""

from functools import cache

import numpy as np

from argand.errors import ArgandError
from argand.graphs.setup import Setup, block_type
from argand.graphs.sinks import needs_samples
from argand.io.sigmf.copies import Original
from argand.io.sigmf.source import SigmfSource
from argand.stream import Block, Samples
from argand.stream.meters import Tap
from argand.waveform.nr.scheduled import NrCell


@block_type(takes="samples symbols")
def sigmf(setup: Setup, path: str) -> Block:
    """Record samples, or soft symbols with one channel per stream, as cf32_le SigMF."""
    from argand.io.sigmf.sinks import SigmfSink

    if isinstance(source := setup.feed, SigmfSource):
        original = Original(source.recordings, source.antennas)
        return SigmfSink(setup.path(path), source.antennas, original=original)
    if setup.fed == "samples":
        return SigmfSink(setup.path(path), setup.antennas or 1)
    layout = setup.waveform.layout
    description = f"Soft symbols, one channel per stream, {layout.data_elements} to a frame"
    if isinstance(setup.waveform, NrCell):
        description = "Soft symbols, grant after grant, with each one's layers taking turns"
    elif setup.waveform.varies_by:
        description = "Soft symbols, body after body, with each one's streams taking turns"
    return SigmfSink(setup.path(path), setup.waveform.symbol_channels, description)


@block_type(takes="packets")
def annotated(setup: Setup, path: str, offset_hz: float | None = None) -> Block:
    """Copy the first antenna of a recording to SigMF, with an annotation for each frame.

    `offset_hz` must be the synchroniser's.
    """
    from argand.io.sigmf.sinks import AnnotatedSink

    needs_samples(setup)
    source = setup.graph.source
    if source.live:
        raise ArgandError("annotating needs a recording; make one with argand record")

    def tuned_hz(rate_hz: float, frequency_hz: float | None) -> float:
        from argand.stream.frontend.resampler import Resampler

        run = Samples(np.empty((0, 1), np.complex64), 0, rate_hz, frequency_hz)
        return Resampler(setup.waveform, offset_hz).tuning_for(run).shift * rate_hz

    original = None
    if isinstance(source, SigmfSource) and not source.altered:
        original = Original(source.recordings[:1], 1)
    sink = AnnotatedSink(setup.path(path), setup.waveform, cache(tuned_hz), original)
    setup.taps["samples"] = sink
    setup.graph.after_end.append(sink.write_marks)
    return Tap(sink.mark)
