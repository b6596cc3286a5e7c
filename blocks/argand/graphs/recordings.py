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


@block_type(takes="samples symbols")
def sigmf(setup: Setup, path: str, content: str = "symbols") -> Block:
    """Record samples as SigMF. Of symbols, it records this `content`: symbols, llrs or channel."""
    from argand.io.sigmf.frames import FrameRecorder
    from argand.io.sigmf.sinks import SigmfSink

    if setup.fed == "symbols":
        return FrameRecorder(setup.path(path), content, setup.sample_axes(content), setup.waveform)
    if content != "symbols":
        raise ArgandError("content is for symbols, and its input is samples")
    if isinstance(source := setup.feed, SigmfSource):
        original = Original(source.recordings, source.antennas)
        return SigmfSink(setup.path(path), source.antennas, original=original)
    return SigmfSink(setup.path(path), setup.antennas or 1)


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
