"""The block types that a graph can start with."""

import io
from itertools import chain, islice, repeat

from argand.errors import ArgandError, check_range
from argand.graphs.setup import Setup, block_type
from argand.graphs.stages import equaliser, synchroniser
from argand.io.payloads import read_payloads
from argand.io.sigmf.source import SigmfSource
from argand.io.zeromq.fan_out import WorkSource
from argand.io.zeromq.sockets import Listener
from argand.io.zeromq.sources import ZmqFrameSource, ZmqPduSource, ZmqSource
from argand.runtime.block import SampleSource
from argand.stream import Source


def _offer_integers(setup: Setup, source: SampleSource) -> None:
    if all(reader.maker is synchroniser for reader in setup.readers):
        setup.graph.for_gpu.append(source.keep_integers)


@block_type(gives="samples")
def recording(
    setup: Setup,
    path: str | list[str],
    antennas: int | None = None,
    datatype: str | None = None,
    sample_rate_hz: float | None = None,
    samples: int | None = None,
) -> Source:
    """Read SigMF, WAV, NumPy, MATLAB or raw files. Several are taken side by side as antennas."""
    paths = [path] if isinstance(path, str) else path
    if not paths:
        raise ArgandError("path is an empty list")
    source = SigmfSource([setup.path(name) for name in paths], antennas, datatype)
    if any(reader.maker is synchroniser for reader in setup.readers):
        source.run_values *= 2  # its cost for each run is serial, and so worth the memory
    _offer_integers(setup, source)
    source.altered = any("samples" in reader.maker.gives for reader in setup.readers)
    return source.warn().limit(samples).at_rate(sample_rate_hz)


@block_type(gives="samples")
def samples_in(
    setup: Setup,
    url: str | list[str],
    socket: str = "sub",
    antennas: int | None = None,
    datatype: str = "cf32_le",
    sample_rate_hz: float | None = None,
    key: str | None = None,
    tags: bool | None = None,
    samples: int | None = None,
    timeout_s: float | None = None,
    bind: bool = False,
    ends: bool = False,
) -> Source:
    """Read samples from GNU Radio's ZeroMQ sinks: one URL for all antennas, or one for each.

    Without `antennas`, a single URL is taken to carry one antenna per stream of the waveform.
    """
    if antennas is None and isinstance(url, list) and len(url) != 1:
        antennas = len(url)
    if antennas is None and setup.graph.waveform is None:
        raise ArgandError("a socket does not tell its number of antennas; give --antennas")
    if antennas is None:
        is_received = any(reader.maker is synchroniser for reader in setup.readers)
        antennas = setup.waveform.layout.streams if is_received else setup.waveform.streams
    source = ZmqSource(
        url,
        antennas,
        datatype=datatype,
        tags=tags,
        socket=socket,
        key=key,
        bind=bind,
        ends=ends,
        timeout_s=timeout_s,
        gather_s=setup.graph.latency_s,
    )
    _offer_integers(setup, source)
    return source.limit(samples).at_rate(sample_rate_hz)


@block_type(gives="estimates symbols")
def frames_in(
    setup: Setup,
    url: str,
    socket: str = "pull",
    antennas: int | None = None,
    timeout_s: float | None = None,
    bind: bool = False,
    ends: bool = True,
) -> Source:
    """Read frames, estimates or symbols from frame messages.

    `antennas` only says what to compile for, as each message gives its number of antennas.
    """
    waveform = setup.fixed_waveform("frames-in")
    carry = {reader.kind for reader in setup.readers}
    if "symbols" in carry and len(carry) > 1:
        raise ArgandError("its readers take both symbols and frames, and a socket carries only one")
    waveform.check_source(waveform.layout.streams if antennas is None else antennas, None)
    listener = Listener(url, socket, bind=bind, ends=ends, timeout_s=timeout_s, backlog=4)
    source = ZmqFrameSource(listener, waveform, carry)
    source.antennas = antennas
    return source


@block_type(gives="frames")
def worker_in(setup: Setup, url: str, antennas: int | None = None, ends: bool = False) -> Source:
    """Take frames from a `fan-out` in another process. `antennas` says what to compile for."""
    waveform = setup.fixed_waveform("a worker")
    waveform.check_source(waveform.layout.streams if antennas is None else antennas, None)
    demodulator = None
    if not setup.feeds_only("frames", equaliser):
        from argand.stream.sync.demodulation import FrameDemodulator

        demodulator = FrameDemodulator(setup.waveform)
        setup.graph.warm_ups.append(demodulator.warm_up)
    source = WorkSource(url, setup.waveform, ends, demodulator)
    source.antennas = antennas
    return source


@block_type(gives="payloads")
def pdus_in(
    url: str,
    socket: str = "sub",
    timeout_s: float | None = None,
    bind: bool = False,
    ends: bool = False,
) -> Source:
    """Read payloads from the PDUs of GNU Radio's ZeroMQ message sinks."""
    return ZmqPduSource(Listener(url, socket, bind=bind, ends=ends, timeout_s=timeout_s))


@block_type(gives="payloads")
def file(
    setup: Setup, path: str, packet_bytes: int | None = None, packets: int | None = None
) -> Source:
    """Cut a file, or standard input for "-", into payloads. By default each fills a frame.

    A write to a pipe is sent when it comes, even if it does not fill one.
    """
    most = setup.waveform.payload_bytes if packet_bytes is None else packet_bytes
    check_range("the packet size in bytes", most, 1, setup.waveform.payload_bytes)
    # Past a waveform's last payload, one byte more shows its transmitter that the file is too long.
    sizes = chain((min(size, most) for size in setup.waveform.payload_sizes()), repeat(1))
    check_range("packets", packets or 0, 0, 2**62)
    opened = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(setup.input(path))
    payloads = read_payloads(opened, sizes, setup.waveform.pads_payloads)
    return Source([payload] for payload in islice(payloads, packets))
