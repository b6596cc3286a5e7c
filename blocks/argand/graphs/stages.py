"""The block types between sources and sinks. They import PyTorch only when they are made."""

from copy import copy
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from argand.errors import ArgandError, check_range
from argand.graphs.cells import cell_synchroniser, warm_up_later
from argand.graphs.headers import header_equaliser, header_synchroniser
from argand.graphs.setup import Setup, block_type, edit_times
from argand.io.zeromq.fan_out import FanOut
from argand.runtime.load import MAX_ROUNDS
from argand.runtime.parallel import default_threads, in_parallel
from argand.stream import Block, Frames
from argand.stream.decoded import PacketTaker
from argand.stream.headers.repeats import RepeatFilter
from argand.stream.transmitting import Transmitter
from argand.stream.uplink.transmitting import GrantTransmitter
from argand.waveform import Waveform
from argand.waveform.headers import HeaderWaveform
from argand.waveform.nr.scheduled import NrCell

if TYPE_CHECKING:
    import torch

    from argand.phy.turbo import Receiver


def _device(setup: Setup) -> "torch.device":
    """The same for all of a graph's blocks."""
    import torch

    from argand.devices import choose_device

    graph, live = setup.graph, setup.graph.source.live
    if setup.waveform.varies_by:
        return torch.device("cpu")
    threads, batch_s = graph.threads or default_threads(live), graph.latency_s if live else inf
    trial = graph.device, setup.waveform, _antennas(setup), threads, batch_s
    return graph.keep(choose_device, *trial)


def _has_gpu(setup: Setup) -> bool:
    from argand.kernels.cuda.driver import gpu_for

    return gpu_for(_device(setup)) is not None


def _antennas(setup: Setup) -> int:
    return setup.antennas or setup.waveform.layout.streams


def _receiver_of(
    waveform: Waveform,
    name: str,
    code: Path | None,
    rounds: int | None,
    device: "torch.device | str",
) -> "Receiver":
    from argand.models.user_code import load_classes
    from argand.receivers import load_receiver

    return load_receiver(name, waveform, device, rounds=rounds, user_classes=load_classes(code))


def _load(
    setup: Setup, name: str, code: str | None, rounds: int | None = 0, device: str = ""
) -> "Receiver":
    weights = setup.input(name) if name.endswith(".safetensors") else None
    code_file = setup.input(code) if code else None
    choice = setup.waveform, str(weights or name), code_file, rounds, device or _device(setup)
    edits = edit_times(filter(None, [weights, code_file]))
    receiver = copy(setup.graph.keep(_receiver_of, *choice, version=edits))
    receiver.packets_only = setup.feeds_only("symbols", decoder)
    receiver.surveys = "symbols" in setup.graph.tapped  # by a report, which draws the amplifiers
    receiver.keeps_channel = setup.graph.wants_channel
    return receiver


def _rehearse(setup: Setup, block: Block) -> Block:
    """Have a silent frame passed through a stage, so that its kernels compile."""
    import torch

    layout = setup.waveform.layout
    shape = (1, _antennas(setup), layout.streams, layout.symbols, len(layout.subcarriers))
    h = torch.zeros(shape, dtype=torch.cfloat)
    silence = Frames(h[:, :, 0], [0], [0.0], [None], channel=h)
    setup.graph.warm_ups.append(lambda: list(block.process(silence)))
    return block


@block_type(takes="payloads", gives="samples")
def transmitter(setup: Setup, gap_samples: int | None = None) -> Block:
    """Encode and modulate payloads, with `gap_samples` of silence after each frame."""
    if isinstance(cell := setup.waveform, NrCell):
        check_range("this waveform's gap in samples", gap_samples or 0, 0, 0)
        return GrantTransmitter(cell)
    setup.graph.transmitter = Transmitter(setup.waveform, gap_samples)
    return setup.graph.transmitter


@block_type(takes="samples", gives="frames")
def synchroniser(setup: Setup, offset_hz: float | None = None) -> Block | list[Block]:
    """Find frames and demodulate them to grids. The signal lies `offset_hz` above the centre.

    If only equalisers and fan-outs read them, demodulation is left to their threads and workers.
    """
    waveform = setup.waveform
    waveform.check_source(_antennas(setup), setup.graph.source.sample_rate_hz)
    if waveform.varies_by and setup.graph.device == "cuda":
        raise ArgandError(
            f"a waveform with {waveform.varies_by} is received on the CPU; leave out --device cuda"
        )
    if isinstance(waveform, NrCell):
        return cell_synchroniser(setup, waveform, offset_hz)
    if isinstance(waveform, HeaderWaveform):
        return header_synchroniser(setup, waveform, offset_hz)

    from argand.stream.receiving import synchroniser_for, warm_up_synchroniser

    raw = setup.feeds_only("frames", equaliser, fan_out)
    device = "cpu" if setup.feeds_only("frames", fan_out) else _device(setup)
    if device != "cpu" and _has_gpu(setup):
        setup.graph.before_start += setup.graph.for_gpu
    setup.graph.warm_ups.append(partial(warm_up_synchroniser, waveform, device))
    return synchroniser_for(waveform, device, setup.graph.load, offset_hz, raw)


@block_type(takes="frames", gives="symbols")
def equaliser(
    setup: Setup, receiver: str = "neural", rounds: int | None = None, code: str | None = None
) -> list[Block]:
    """Estimate the channel, detect and decode, with at most `rounds` turbo iterations.

    If the graph starts from samples, one of its threads is left for the synchroniser. With only one
    thread, that runs this block too.
    """
    check_range("rounds", rounds or 0, 0, MAX_ROUNDS)

    from argand.devices import GPU_THREADS
    from argand.stream.receiving import Equaliser
    from argand.stream.stages import Estimator

    load = partial(_load, setup, receiver, code, rounds)
    synchronises = "samples" in setup.upstream
    usual = GPU_THREADS if _has_gpu(setup) else default_threads(setup.graph.source.live)
    threads = (setup.graph.threads or usual + synchronises) - synchronises
    if isinstance(cell := setup.waveform, NrCell):
        from argand.stream.uplink.receiving import GrantEqualiser

        by_grants = GrantEqualiser(cell, load(), setup.graph.load)
        warm_up_later(setup, cell, by_grants.receiver, hardware=setup.graph.source.live)
        return in_parallel(by_grants, threads)
    if isinstance(waveform := setup.waveform, HeaderWaveform):
        return header_equaliser(setup, waveform, load(), threads)
    block = Equaliser(load(), setup.graph.load, partial(load, "cpu") if _has_gpu(setup) else None)
    # A recording can wait for the kernels of the radios' model, if it turns out to need them.
    warm_up = partial(block.receiver.warm_up, _antennas(setup), hardware=setup.graph.source.live)
    setup.graph.warm_ups += [warm_up, block.demodulator.warm_up]
    if "samples" not in setup.upstream or isinstance(setup.feed, Estimator):
        setup.graph.warm_ups.append(partial(warm_up, known=True))
    return in_parallel(block, threads)


@block_type(takes="frames", gives="estimates")
def estimator(setup: Setup, receiver: str = "neural", code: str | None = None) -> Block:
    """Estimate each frame's channel, as a stage apart from detection."""
    from argand.stream.stages import Estimator

    setup.fixed_waveform("an estimator")
    return _rehearse(setup, Estimator(_load(setup, receiver, code), setup.graph.load))


@block_type(takes="estimates", gives="symbols")
def detector(setup: Setup, receiver: str = "neural", code: str | None = None) -> Block:
    """Detect symbols from frames that have a channel, in one pass and without decoding."""
    from argand.stream.stages import Detector

    return _rehearse(setup, Detector(_load(setup, receiver, code), setup.graph.load))


@block_type(takes="symbols", gives="packets")
def decoder(setup: Setup) -> Block:
    """Turn symbols into packets, running the LDPC decoder unless an equaliser has."""
    from argand.receivers import decoding_backend
    from argand.stream.stages import Decoder

    if setup.waveform.varies_by:
        return RepeatFilter() if isinstance(setup.waveform, HeaderWaveform) else PacketTaker()
    block = Decoder(setup.waveform, setup.graph.keep(decoding_backend, _device(setup)))
    setup.graph.warm_ups.append(block.warm_up)
    return block


@block_type(takes="frames", gives="packets")
def fan_out(setup: Setup, url: str) -> Block:
    """Share frames among the `worker-in` processes that connect to `url`, keeping their order."""
    return FanOut(url, setup.graph.load, setup.fixed_waveform("a fan-out"))
