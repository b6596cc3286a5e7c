"""Formats that change from frame to frame, with a user's codes among them."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from numba.core import event

from argand.errors import ArgandError
from argand.fec import Code, Decoded
from argand.io.zeromq.frame_messages import pack_frames, unpack_frames
from argand.receivers import decoding_backend, load_receiver
from argand.runtime.load import LoadShedder
from argand.stream import Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.stream.stages import Decoder, Detector, Estimator
from argand.waveform import (
    Constellation,
    FrameFormat,
    NrUser,
    NrWaveform,
    UserFormat,
)
from argand.waveform.nr import nr_format
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.datasets.responses import synchronised
from argand_sim.stream import Channel
from support import cut, nr_waveform

BPSK, QPSK = Constellation.named("bpsk"), Constellation.named("qpsk")
LINK = nr_waveform()
MODEL = ChannelModel(name="tdl-a", delay_spread_s=100e-9, doppler_hz=20)


@dataclass(frozen=True)
class Repetition(Code):
    """The payload and its CRC-32, sent over and over until the bits are used up."""

    size: int
    length: int

    @property
    def payload_bytes(self):
        return self.size

    @property
    def coded_bits(self):
        return self.length

    @property
    def source(self):
        return np.arange(self.length) % (8 * self.size + 32)

    def encode(self, payloads):
        words = [list(payload + zlib.crc32(payload).to_bytes(4)) for payload in payloads]
        return np.unpackbits(np.array(words, np.uint8), 1)[:, self.source]

    def decode(self, llr):
        sums = np.array([np.bincount(self.source, row) for row in llr])
        words = [row.tobytes() for row in np.packbits(sums < 0, 1)]
        crc_ok = [[zlib.crc32(word[:-4]).to_bytes(4) == word[-4:]] for word in words]
        return Decoded([word[:-4] for word in words], np.array(crc_ok)), sums[:, self.source] - llr


def allocation(first, resource_blocks, layout=LINK.layout):
    """The layout on some of its resource blocks."""
    block = (np.arange(layout.fft_size) - layout.band.start) // 12
    inside = (first <= block) & (block < first + resource_blocks)
    return replace(layout, known=layout.known * inside, data=layout.data & inside)


def slot(layout=LINK.layout, mcs=13, rnti=3):
    return nr_format(layout, [NrUser(rnti, [*range(layout.streams)], mcs)], cell_id=9)


def repeated(layout, stream, constellation, size=20):
    code = Repetition(size, layout.data_elements * constellation.bits)
    return UserFormat(range(stream, stream + 1), constellation, code, scrambling_seed=stream + 1)


def formats():
    """Made anew by each call. All lie within LINK's band."""
    layout = LINK.layout
    short = {"known": layout.known[:, :12], "data": layout.data[:12]}
    users = [NrUser(3, [0], 4), NrUser(4, [1], 18)]
    return {
        "usual": slot(),
        "modulation": slot(mcs=20),
        "code rate": slot(mcs=10),
        "sub-band": slot(allocation(3, 6), mcs=5),
        "more pilots": slot(nr_waveform(dmrs_additional_position=2).layout),
        "two users": nr_format(layout, users, cell_id=9),
        "one stream": slot(replace(layout, known=layout.known[:1])),
        "fewer symbols": slot(replace(layout, **short, prefix_samples=layout.prefix_samples[:12])),
        "mixed codes": FrameFormat(
            layout, (repeated(layout, 0, BPSK), nr_format(layout, users, cell_id=9).users[1])
        ),
    }


def grids(frame_format, count, snr_db, rng):
    """Received grids over LINK's band on two antennas, and the payloads [user][frame] on them."""
    layout, link, draw = frame_format.layout, LINK.layout, np.random.default_rng(0)
    users = frame_format.users
    payloads = [[draw.bytes(user.code.payload_bytes) for _ in range(count)] for user in users]
    symbols = [
        user.encode(sent).reshape(count, -1, len(user.streams))
        for user, sent in zip(users, payloads, strict=True)
    ]
    x = torch.zeros(count, 2, link.symbols, len(link.subcarriers), dtype=torch.cfloat)
    filled = layout.fill(np.concatenate(symbols, -1))[..., link.band]
    x[:, : layout.streams, : layout.symbols] = torch.from_numpy(filled)
    h = MODEL.draw(count, 2, 2, rng).on_grid(link, LINK.sample_rate_hz)
    return receive_grid(synchronised(h, link), x, 10 ** (-snr_db / 10), rng), payloads


def assert_decoded(result, payloads):
    assert all(user.crc_ok.all() for user in result.decoded)
    assert [user.payloads for user in result.decoded] == payloads


@pytest.mark.parametrize(
    ("name", "packets_only"), [("neural", False), ("neural", True), ("ls-lmmse", False)]
)
def test_one_receiver_takes_each_format_in_turn(name, packets_only, rng):
    receiver = load_receiver(name, LINK, packets_only=packets_only)
    for frame_format in [*formats().values()] * 2:
        y, payloads = grids(frame_format, 2, 35, rng)
        result = receiver(y, frame_format=frame_format)
        assert_decoded(result, payloads)
        streams, bits, elements = frame_format.llr_shape
        assert result.llr.shape == (2, elements, streams, bits)


def test_a_result_does_not_depend_on_the_formats_before_it(rng):
    wanted, receiver = formats()["sub-band"], load_receiver("neural", LINK)
    y, _ = grids(wanted, 8, 0, rng)
    first = receiver(y, frame_format=wanted)
    for other in (slot(wanted.layout, mcs=20), *formats().values()):
        receiver(grids(other, 2, 5, rng)[0], frame_format=other)
    assert first.rounds.any()
    assert torch.equal(receiver(y, frame_format=wanted).llr, first.llr)


def test_what_lies_outside_an_allocation_is_ignored(rng):
    frame_format, receiver = formats()["sub-band"], load_receiver("neural", LINK)
    y, _ = grids(frame_format, 2, 10, rng)
    crowded = 100 * torch.randn(y.shape, dtype=torch.cfloat, generator=rng)
    crowded[..., 36:108] = y[..., 36:108]
    alone, beside = (receiver(each, frame_format=frame_format) for each in (y, crowded))
    assert torch.equal(alone.llr, beside.llr)


def test_equal_formats_share_a_plan_and_others_do_not():
    backend = load_receiver("neural", LINK).backend
    plans, again = ([backend.plan(each, 2) for each in formats().values()] for _ in range(2))
    assert all(first is second for first, second in zip(plans, again, strict=True))
    assert plans[0] is backend.plan(LINK.format, 2)
    negated = replace(LINK.layout, known=-LINK.layout.known)
    plans += [backend.plan(each, 2) for each in (slot(rnti=4), slot(negated))]
    assert len({*map(id, plans)}) == len(plans)


def test_a_format_not_seen_before_compiles_nothing(rng):
    receiver = load_receiver("neural", LINK, packets_only=True)
    receiver.warm_up(antennas=2)
    unseen = [each for each in formats().values() if each.layout.streams == 2]
    unseen += [slot(allocation(1, 2), mcs=0), slot(allocation(0, 9), mcs=28)]
    unseen += [slot(nr_waveform(dmrs_type=2).layout), slot(nr_waveform(dmrs_length=2).layout)]
    batches = [grids(each, 3, snr_db, rng)[0] for each in unseen for snr_db in (0, 10)]
    # The lock is also taken to load a kernel from the disk, so a warm cache hides nothing.
    with event.install_recorder("numba:compiler_lock") as recorder:
        results = [receiver(y, frame_format=unseen[n // 2]) for n, y in enumerate(batches)]
    assert recorder.buffer == []
    assert any(result.rounds.any() for result in results)
    for frame_format in unseen:
        stages = receiver.backend.plan(frame_format, 2).describe()
        assert stages["estimation"].startswith("compiled")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"resource_blocks": 12}, "within the waveform's band"), ({"resource_blocks": 24}, "FFT")],
)
def test_a_format_that_does_not_fit_the_link_is_refused(change, cause, rng):
    y, _ = grids(LINK.format, 1, 20, rng)
    with pytest.raises(ArgandError, match=cause):
        load_receiver("neural", LINK)(y, frame_format=nr_waveform(**change).format)


@pytest.mark.parametrize(
    ("users", "cause"),
    [
        ([UserFormat(range(1), QPSK)], "2 streams in order"),
        ([UserFormat(range(1, 2), QPSK), UserFormat(range(1), QPSK)], "2 streams in order"),
        ([UserFormat(range(2), QPSK, Repetition(4, 100))], "a code gives 100 bits"),
    ],
)
def test_users_that_do_not_fill_the_layout_are_refused(users, cause):
    with pytest.raises(ArgandError, match=cause):
        FrameFormat(LINK.layout, tuple(users))


class Scheduled(NrWaveform):
    """LINK, whose slots take each of the formats twice running."""

    def __init__(self):
        vars(self).update(vars(LINK))
        self.formats = [*formats().values()]

    def format_of(self, number):
        return self.formats[(number or 0) // 2 % len(self.formats)]


@pytest.fixture(scope="module")
def scheduled():
    """The waveform, runs of samples of over a radio frame, and each packet's slot, user, bytes."""
    waveform, draw = Scheduled(), np.random.default_rng(0)
    slots = [
        [draw.bytes(user.code.payload_bytes) for user in waveform.format_of(n % 20).users]
        for n in range(26)
    ]
    sent = np.concatenate(waveform.transmit([*map(b"".join, slots)])).astype(np.complex64)
    air = Channel(waveform, MODEL, antennas=2, snr_db=35, cfo_hz=900, delay_samples=70)
    packets = [
        (n % 20, user, payload)
        for n, users in enumerate(slots)
        for user, payload in enumerate(users)
    ]
    return waveform, [*cut(air.run([Samples(sent)]), 50_000)], packets


def through_messages(waveform, items):
    for item in items:
        for header, *arrays in pack_frames(item):
            yield unpack_frames([header, *(array.tobytes() for array in arrays)], waveform)


@pytest.mark.parametrize("path", ["frames", "raw frames", "messages", "stages"])
def test_a_stream_follows_the_waveforms_formats(scheduled, path):
    waveform, runs, expected = scheduled
    receiver = load_receiver("neural", waveform)
    items = synchroniser_for(waveform, raw=path == "raw frames").run(runs)
    if path == "stages":
        items = Estimator(receiver, LoadShedder()).run(items)
        items = Detector(receiver, LoadShedder()).run(through_messages(waveform, items))
        items = Decoder(waveform, decoding_backend("cpu")).run(items)
    elif path == "messages":
        items = Equaliser(receiver).run(through_messages(waveform, items))
        items = Deframer(waveform).run(through_messages(waveform, items))
    else:
        items = Deframer(waveform).run(Equaliser(receiver).run(items))
    packets = [packet for batch in items for packet in batch]
    assert [(packet.frame, packet.user, packet.payload) for packet in packets] == expected
    assert all(packet.crc_ok for packet in packets)


def test_runs_end_where_the_format_changes_and_count_past_a_cycle():
    waveform = Scheduled()
    first, second, *_ = waveform.formats
    assert [*waveform.runs(range(18, 25))] == [
        (first, slice(0, 4)),
        (second, slice(4, 6)),
        (waveform.formats[2], slice(6, 7)),
    ]


@pytest.mark.parametrize(
    ("name", "packets_only"), [("neural", False), ("neural", True), ("kernel-ep", False)]
)
def test_a_users_code_decodes_what_the_detector_alone_gets_wrong(name, packets_only, rng):
    frame_format = FrameFormat(LINK.layout, tuple(repeated(LINK.layout, n, QPSK) for n in (0, 1)))
    y, payloads = grids(frame_format, 4, 6, rng)
    receiver = load_receiver(name, LINK, packets_only=packets_only)
    result = receiver(y, frame_format=frame_format)
    assert_decoded(result, payloads)
    sent = torch.from_numpy(frame_format.users[0].encode(payloads[0]))
    assert (result.llr[:, :, 0, 0] * sent.real < 0).sum() > 50

    noise = torch.randn(y.shape, dtype=torch.cfloat, generator=rng)
    assert not any(user.crc_ok.any() for user in receiver(noise, frame_format=frame_format).decoded)


class Silent(Repetition):
    """Its decoder has no soft output."""

    def decode(self, llr):
        return super().decode(llr)[0], np.zeros_like(llr)


@pytest.mark.parametrize("packets_only", [False, True])
def test_a_users_code_drives_the_turbo_iterations(packets_only, rng):
    """This code's extrinsic LLRs reach hundreds of nats, far past those of the LDPC decoder."""
    users = tuple(repeated(LINK.layout, n, QPSK, size=56) for n in (0, 1))
    frame_format = FrameFormat(LINK.layout, users)
    y, _ = grids(frame_format, 100, 6, rng)
    once, again = (
        load_receiver("neural", LINK, rounds=rounds, packets_only=packets_only)(
            y, frame_format=frame_format
        )
        for rounds in (0, None)
    )
    first, later = (sum(user.crc_ok.sum() for user in each.decoded) for each in (once, again))
    assert later >= first + 15
    assert abs((again.snr_db - once.snr_db).mean()) < 0.3


def test_a_user_who_has_passed_is_cancelled_even_if_the_code_has_no_soft_output(rng):
    strong = UserFormat(range(1), QPSK, Silent(8, 2 * LINK.layout.data_elements), 1)
    frame_format = FrameFormat(LINK.layout, (strong, formats()["two users"].users[1]))
    y, _ = grids(frame_format, 100, 8, rng)
    once, again = (
        load_receiver("neural", LINK, rounds=rounds)(y, frame_format=frame_format)
        for rounds in (0, None)
    )
    rescued = again.decoded[1].crc_ok.sum() - once.decoded[1].crc_ok.sum()
    assert once.decoded[0].crc_ok.all()
    assert rescued >= 14  # the other user's own iterations rescue 5
