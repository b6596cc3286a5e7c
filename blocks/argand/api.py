"""Receiving and transmitting NumPy arrays in one call, by the graphs that the commands build."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from argand.errors import ArgandError
from argand.graphs import Graph, Setup, block_type
from argand.graphs.setup import edit_times
from argand.io.memory import ArraySource, Collector, as_payloads
from argand.stream import Block, Packet, Source, Symbols
from argand.waveform import Waveform, load_waveform

_KEPT_WAVEFORMS = 8
_callers_lock = threading.Lock()
_threads_before: list[int] = []  # PyTorch's, once for each call that is running
ByFrame = np.ndarray | list[np.ndarray]


@dataclass(frozen=True, repr=False)
class Received:
    """What `receive` has found. An array that was not asked for is None.

    Where frames differ in their shape, as Wi-Fi's and a cell's do, each array is a list with one
    entry for each frame, and the streams of `symbols` and `llrs` are interleaved as one.

    Attributes:
        packets: every `Packet` in order, including those that failed their CRC.
        frame_samples: [frame]; where each frame of the arrays starts, as a packet's `sample` does.
        symbols: [frame, element, stream] complex; soft symbols on the unit-power constellation.
        llrs: [frame, element, stream, bit]; the detector's, before descrambling and decoding.
        channel: [frame, rx, stream, symbol, bin] complex; the channel estimate.
        frequencies_hz: [bin]; the frequencies of the channel's bins, relative to the carrier.
    """

    packets: list[Packet]
    frame_samples: np.ndarray | None = None
    symbols: ByFrame | None = None
    llrs: ByFrame | None = None
    channel: ByFrame | None = None
    frequencies_hz: ByFrame | None = None

    @property
    def payloads(self) -> list[bytes]:
        """The payloads of the packets that did not fail their CRC."""
        return [packet.payload for packet in self.packets if packet.is_delivered]

    def __repr__(self) -> str:
        return f"<Received: {len(self.packets)} packets, {len(self.payloads)} delivered>"


def receive(
    samples: ArrayLike,
    waveform: str | Path | Waveform,
    *,
    symbols: bool = False,
    llrs: bool = False,
    channel: bool = False,
    sample_rate_hz: float | None = None,
    offset_hz: float | None = None,
    receiver: str | Path = "neural",
    rounds: int | None = None,
    code: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    diagnose: bool = False,
) -> Received:
    """Find and decode the frames in an array, as `argand receive` does in a recording.

    Each call is a separate stream. The first call loads the receiver, and later calls reuse it.

    Args:
        samples: [time, antenna] complex, or [time] for one antenna, at any scale.
        waveform: a preset's name, a TOML file or a `Waveform`.
        symbols, llrs, channel: return these too. Packets alone are faster.
        sample_rate_hz: the samples' rate, if it is not the waveform's. They are then resampled.
        offset_hz: how far the signal lies above the samples' centre frequency.
        receiver: `neural`, a pair such as `ls-lmmse`, or a .safetensors file.
        rounds: the limit on turbo iterations for one frame.
        code: the Python file with your own networks, if the weights name any.
        device: `auto`, `cpu` or `cuda`.
        threads: how many share the work; by default, one for each core.
        diagnose: log the likely cause if nothing decodes. That can take seconds.
    """
    if not isinstance(sample_rate_hz or 0, Real):
        raise ArgandError(f"sample_rate_hz must be a number, got {sample_rate_hz!r}")
    source = ArraySource(samples).at_rate(sample_rate_hz)
    link, kept = _link(waveform, sample_rate_hz)
    packets, frames = Collector(), Collector()
    graph = Graph(link, device=str(device), threads=threads or source.threads, kept=kept)
    graph.add(_source(source, "samples")).add("synchroniser", offset_hz=offset_hz)
    graph.add("equaliser", receiver=receiver, rounds=rounds, code=code).add("decoder")
    graph.add(_sink(packets, "packets"), "packets")
    if symbols or llrs or channel:
        graph.add(_sink(frames, "symbols", channel), "frames")
    if diagnose:
        graph.add("diagnosis", offset_hz=offset_hz)
    with _one_torch_thread():
        graph.prepare(warm_up=False)
        graph.run()
    asked = {"symbols": symbols, "llrs": llrs, "channel": channel}
    arrays = _arrays(frames.items, link, source.antennas, [name for name in asked if asked[name]])
    return Received([packet for batch in packets.items for packet in batch], **arrays)


def transmit(
    payloads: bytes | Iterable[bytes],
    waveform: str | Path | Waveform,
    *,
    gap_samples: int | None = None,
) -> np.ndarray:
    """Encode and modulate payloads, as `argand transmit` does: [time, stream] complex64.

    Args:
        payloads: one for each frame, or a single `bytes` to be cut into full frames.
        waveform: a preset's name, a TOML file or a `Waveform`.
        gap_samples: the silence after each frame; by default the waveform's usual one.
    """
    link, _ = _link(waveform, None)
    runs = Collector()
    graph = Graph(link).add(_source(Source([as_payloads(payloads, link)]), "payloads"))
    graph.add("transmitter", gap_samples=gap_samples).add(_sink(runs, "samples")).run()
    nothing = np.zeros((0, link.streams), np.complex64)
    return np.concatenate([nothing, *(run.values for run in runs.items)], dtype=np.complex64)


def _link(
    waveform: str | Path | Waveform, sample_rate_hz: float | None
) -> tuple[Waveform, dict[Hashable, Any]]:
    """The waveform, and the cache that its graphs share. A file that has changed is read again."""
    if isinstance(waveform, Waveform):
        return waveform, _kept_for(waveform)
    if not isinstance(waveform, str | Path):
        given = type(waveform).__name__
        raise ArgandError(f"the waveform must be a name, a file or a Waveform, got {given}")
    loaded = _loaded(waveform, Path.cwd(), sample_rate_hz)
    if not loaded or edit_times(loaded[0].files) != loaded[1]:
        link = load_waveform(waveform, sample_rate_hz)
        loaded[:] = link, edit_times(link.files)
    return loaded[0], _kept_for(loaded[0])


@lru_cache(_KEPT_WAVEFORMS)
def _loaded(name: str | Path, folder: Path, sample_rate_hz: float | None) -> list[Any]:
    """Room for a waveform, and for the times of its files when it was read."""
    return []


@lru_cache(_KEPT_WAVEFORMS)
def _kept_for(waveform: Waveform) -> dict[Hashable, Any]:
    return {}


def _source(source: Source, kind: str) -> Any:
    @block_type(gives=kind)
    def array() -> Source:
        return source

    return array


def _sink(sink: Block, kind: str, with_channel: bool = False) -> Any:
    @block_type(takes=kind)
    def results(setup: Setup) -> Block:
        if with_channel:
            setup.ask_for_channel()
        return sink

    return results


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Frames run side by side, and PyTorch's own threads would only fight them for the cores."""
    import torch

    with _callers_lock:
        _threads_before.append(_threads_before[0] if _threads_before else torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _callers_lock:
            torch.set_num_threads(_threads_before.pop())


def _arrays(
    batches: list[Symbols], waveform: Waveform, antennas: int, asked: list[str]
) -> dict[str, Any]:
    """The fields of `Received` after its packets."""
    if not asked:
        return {}
    layout = waveform.layout
    streams, bits, elements = waveform.format.llr_shape
    soundings = [batch.channel for batch in batches if batch.channel]
    face = layout.symbols, len(layout.subcarriers)
    contents = {
        "symbols": ([b.values for b in batches], (elements, streams), np.complex64),
        "llrs": ([b.llr for b in batches], (elements, streams, bits), np.float32),
        "channel": ([each.h for each in soundings], (antennas, streams, *face), np.complex64),
    }
    arrays: dict[str, Any] = {
        "frame_samples": np.array([n for b in batches for n in b.sample], int)
    }
    for name in asked:
        parts, shape, dtype = contents[name]
        if waveform.varies_by or any(part.shape[1:] != shape for part in parts):
            arrays[name] = [frame for part in parts for frame in part]
        else:
            arrays[name] = np.concatenate([np.zeros((0, *shape), dtype), *parts])
    if "channel" in asked:
        by_frame = [
            (first + np.arange(h.shape[-1])) * waveform.spacing_hz for h, first in soundings
        ]
        fixed = layout.subcarriers * waveform.spacing_hz
        arrays["frequencies_hz"] = by_frame if waveform.varies_by else fixed
    return arrays
