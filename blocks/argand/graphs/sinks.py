"""The block types that a graph can end with."""

from functools import partial

from argand.errors import ArgandError
from argand.graphs.setup import Setup, block_type
from argand.inspection.watching import Watch
from argand.io import file_sinks
from argand.io.payload_sink import PayloadSink
from argand.io.pcap.nr import NrMacSink
from argand.io.pcap.radiotap import RadiotapSink
from argand.io.pcap.sink import PcapSink
from argand.io.zeromq import sinks as zmq_sinks
from argand.io.zeromq.fan_out import WorkSink, WorkSource
from argand.io.zeromq.serving import SampleServer
from argand.io.zeromq.sockets import is_url
from argand.outputs import check_picture
from argand.stream import Block
from argand.stream.doubt import Doubts
from argand.stream.meters import Tap
from argand.waveform.headers import HeaderWaveform
from argand.waveform.nr import NrWaveform
from argand.waveform.nr.scheduled import NrCell
from argand.waveform.wifi.kind import WifiWaveform


def _doubts(setup: Setup) -> Doubts:
    """Of the frames on their way here, if they have no CRC. A fan-out's workers judge their own."""
    doubts = Doubts()
    if "symbols" not in setup.upstream:
        setup.graph.load.doubters.append(doubts.samples.update)
    elif not setup.waveform.has_crc:
        setup.lookouts.append(("symbols", Tap(partial(doubts.judge, setup.waveform))))
    return doubts


def _lossless(setup: Setup, asked: bool | None) -> bool:
    return not setup.graph.source.live if asked is None else asked


def needs_samples(setup: Setup) -> None:
    """Refuse a block that taps the samples, where its packets come from none."""
    if "samples" not in setup.upstream:
        raise ArgandError("it needs the samples too, and these packets do not come from any")


@block_type(takes="packets")
def packet_log(setup: Setup, path: str) -> Block:
    """Write one JSON line per packet, to a file or to standard output for "-"."""
    return file_sinks.PacketLogSink(None if path == "-" else setup.path(path))


@block_type(takes="packets")
def payload_file(setup: Setup, path: str, keep_doubtful: bool = False) -> Block:
    """Write good payloads to a file, or to standard output for "-". Fail if any are left out.

    Without a CRC, a frame that probably has wrong bits is left out, unless `keep_doubtful`.
    """
    if is_url(path):
        raise ArgandError("payloads go to a file; to send them as PDUs, give the URL to --packets")
    doubts = Doubts() if keep_doubtful else _doubts(setup)
    check_bytes = 0 if setup.graph.waveform is None else setup.waveform.check_bytes
    target = None if path == "-" else setup.path(path)
    sink = PayloadSink(target, setup.loss_tracker(), doubts, check_bytes)
    setup.graph.after_end.append(sink.check_whole)
    return sink


@block_type(takes="packets")
def pcap(setup: Setup, path: str, offset_hz: float | None = None) -> Block:
    """Write Wi-Fi's MPDUs or NR's blocks for Wireshark, to a file or to standard output for "-".

    `offset_hz` must be the synchroniser's.
    """
    waveform, target = setup.waveform, None if path == "-" else setup.path(path)
    rate_hz = waveform.sample_rate_hz
    sink: PcapSink
    if isinstance(waveform, WifiWaveform):
        sink = RadiotapSink(target, rate_hz, waveform.carrier_frequency_hz, offset_hz or 0)
    elif isinstance(waveform, NrCell | NrWaveform):
        rntis = waveform.rntis if isinstance(waveform, NrWaveform) else ()
        sink = NrMacSink(target, rate_hz, is_tdd=waveform.spacing_hz > 15e3, rntis=rntis)
    else:
        raise ArgandError("a capture holds 802.11 or NR, so it needs a wifi or nr-pusch waveform")
    setup.lookouts.append(("samples", Tap(sink.see_samples)))
    return sink


@block_type(takes="samples")
def samples_served(url: str | list[str]) -> Block:
    """Serve samples as a virtual radio of srsRAN or OCUDU does, with one URL for each antenna."""
    return SampleServer([url] if isinstance(url, str) else url)


@block_type(takes="samples")
def samples_out(
    url: str,
    socket: str = "pub",
    tags: bool = True,
    paced: bool = False,
    recorded: bool = False,
    bursts: bool = False,
    lossless: bool = True,
    bind: bool = True,
    ends: bool = False,
) -> Block:
    """Send samples over ZeroMQ in GNU Radio's stream format. See `ZmqSampleSink`."""
    shape = {"tags": tags, "paced": paced, "recorded": recorded, "bursts": bursts}
    return zmq_sinks.ZmqSampleSink(url, socket, **shape, lossless=lossless, bind=bind, ends=ends)


@block_type(takes="frames symbols")
def frames_out(
    setup: Setup,
    url: str,
    socket: str = "push",
    lossless: bool | None = None,
    bind: bool = True,
    ends: bool = True,
) -> Block:
    """Send frames, estimates or symbols over ZeroMQ as frame messages."""
    if setup.graph.waveform is not None:
        setup.fixed_waveform("frames-out")
    return zmq_sinks.ZmqFrameSink(url, socket, _lossless(setup, lossless), bind=bind, ends=ends)


@block_type(takes="symbols")
def symbols_out(
    setup: Setup,
    url: str,
    socket: str = "pub",
    content: str = "symbols",
    tags: bool = True,
    lossless: bool | None = None,
    bind: bool = True,
    ends: bool = False,
) -> Block:
    """Send symbols, llrs or the channel over ZeroMQ, in GNU Radio's stream format."""
    return zmq_sinks.ZmqSymbolSink(
        url,
        socket,
        content=content,
        sample_axes=setup.sample_axes(content),
        tags=tags,
        lossless=_lossless(setup, lossless),
        bind=bind,
        ends=ends,
    )


@block_type(takes="packets")
def pdus_out(
    setup: Setup,
    url: str,
    socket: str = "pub",
    measurements: bool = False,
    lossless: bool | None = None,
    bind: bool = True,
    ends: bool = False,
) -> Block:
    """Send packets as GNU Radio PDUs or, with `measurements`, a PMT dict for each frame."""
    kind = zmq_sinks.ZmqMeasurementSink if measurements else zmq_sinks.ZmqPacketSink
    return kind(url, socket, _lossless(setup, lossless), bind=bind, ends=ends)


@block_type(takes="packets")
def worker_out(setup: Setup) -> Block:
    """Return a worker's packets to the `fan-out` that sent its frames."""
    if not isinstance(setup.graph.source, WorkSource):
        raise ArgandError("it answers a worker-in, which the graph must start with")
    return WorkSink(setup.graph.source, _doubts(setup))


@block_type(takes="packets")
def diagnosis(setup: Setup, offset_hz: float | None = None) -> Block:
    """Log the likely cause if nothing decodes. `offset_hz` must be the synchroniser's."""
    needs_samples(setup)
    waveform = setup.waveform
    waveform = waveform.listening if isinstance(waveform, HeaderWaveform) else waveform
    watch = Watch(waveform, setup.graph.source, offset_hz, setup.graph.explainers)
    setup.taps["samples"] = Tap(watch.see_samples)
    setup.graph.before_start.append(watch.start)
    setup.graph.after_end.append(watch.conclude)
    return watch


@block_type(takes="packets")
def report(setup: Setup, path: str) -> Block:
    """Save a picture of the spectrum, constellations, channel and errors after the run."""
    check_picture(setup.path(path))

    from argand.inspection.report import Report

    block = Report(setup.path(path), setup.waveform)
    setup.taps["samples"] = Tap(block.see_samples)
    if setup.upstream & {"frames", "estimates"}:
        setup.ask_for_channel()
    setup.taps["symbols"] = Tap(block.see_symbols)
    setup.graph.after_end.append(block.save)
    return block
