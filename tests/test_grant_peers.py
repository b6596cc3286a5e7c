"""What grants put on the air, against Sionna, py3gpp and other people's recordings."""

import json
import os
from pathlib import Path

import numpy as np
import py3gpp
import pytest
import torch
from sionna.phy.fec.polar import Polar5GEncoder
from sionna.phy.nr import PUSCHConfig, PUSCHTransmitter
from sionna.phy.nr.utils import decode_mcs_index

from argand.fec import TransportBlock
from argand.fec.control import ControlCode
from argand.graphs import Graph
from argand.stream import Samples
from argand.waveform.nr.low_papr import GROUPS, low_papr_sequence
from argand.waveform.nr.mcs import mcs_rows
from cell_support import cell_of, delivered, grant, receive_cell
from support import ROOT, add, packets_of

UPLINKS = Path(os.environ.get("ARGAND_UPLINKS", ROOT.parent / "shared" / "uplinks"))
RECORDED = sorted(path.parent.name for path in UPLINKS.glob("*/sent.json"))


@pytest.mark.parametrize("name", RECORDED)
def test_other_transmitters_recordings_give_every_block_and_field_once(name):
    folder = UPLINKS / name
    graph = Graph(folder / "waveform.toml").add("recording", path=folder / "air.sigmf-meta")
    packets = packets_of(add(graph, "synchroniser", "equaliser", "decoder"))
    good = {packet.payload.hex(): packet for packet in packets if packet.crc_ok}
    sent = json.loads((folder / "sent.json").read_text())
    assert sorted(payload.hex() for payload in delivered(packets)) == sorted(
        block["payload"] for block in sent
    )
    for block in sent:
        packet = good[block["payload"]]
        for key in block.keys() & {"rnti", "ack", "csi1", "csi2"}:
            assert getattr(packet, key) == block[key]


def sionna_pusch(cell, keys, slot, ports=1, tpmi=None):
    """Its grid [port, symbol, subcarrier] on a carrier of the grant's width, and its block."""
    config = PUSCHConfig()
    config.carrier.subcarrier_spacing, config.carrier.n_size_grid = 30, keys["rb_count"]
    config.carrier.n_cell_id, config.carrier.slot_number, config.n_rnti = 77, slot, 9
    config.num_antenna_ports = ports
    if tpmi is not None:
        config.precoding, config.tpmi = "codebook", tpmi
    config.mapping_type = keys.get("mapping_type", "A")
    config.symbol_allocation = [keys.get("symbol_start", 0), keys.get("symbol_count", 14)]
    config.dmrs.additional_position = cell.dmrs.dmrs_additional_position
    config.dmrs.length, config.dmrs.dmrs_port_set = cell.dmrs.dmrs_length, [0]
    config.tb.mcs_table, config.tb.mcs_index = keys.get("mcs_table", 1), keys["mcs"]
    return config, *sionna_sent(config)


def sionna_sent(config):
    grid, bits = PUSCHTransmitter(config)(1)
    return grid[0, 0].numpy(), np.packbits(bits[0, 0].numpy().astype(np.uint8)).tobytes()


@pytest.mark.parametrize("seed", range(12))
def test_short_allocations_of_both_mapping_types_are_sionnas(seed, tmp_path):
    rng = np.random.default_rng(seed)
    length = 1 + (seed % 4 == 3)
    keys = {"mapping_type": "AB"[seed % 2], "symbol_count": int(rng.integers(2 + 3 * length, 15))}
    keys |= {"rb_start": 0, "rb_count": int(rng.integers(2, 25))}
    # Near a rate of 0.67, Sionna chooses the base graph by the real rate and not the nominal one.
    keys["mcs"] = int(rng.choice([6, 7, 11, 12, 18, 19, 26]))
    added = int(rng.integers(4 // length))
    cell = cell_of(
        tmp_path, [grant(seed, **keys)], dmrs_additional_position=added, dmrs_length=length
    )
    _, theirs, payload = sionna_pusch(cell, keys, seed)
    ours = cell.sent_grid(*cell.puschs(seed), payload, {})
    assert len(payload) == next(cell.payload_sizes())
    np.testing.assert_allclose(ours, theirs[:, : ours.shape[1]], atol=1e-5)


def test_sionnas_codebook_precoding_decodes_with_its_keys_in_the_files(tmp_path):
    keys = {"rb_start": 0, "rb_count": 24, "mcs": 14}
    cell = cell_of(tmp_path, [grant(n, tpmi=4, **keys) for n in range(3)], precoding="codebook")
    sent = [sionna_pusch(cell, keys, slot, ports=2, tpmi=4)[1:] for slot in range(3)]
    ports = np.concatenate([cell.transmit_slot(grid, n) for n, (grid, _) in enumerate(sent)])
    noise = 0.003 * np.random.default_rng(0).standard_normal((len(ports), 2)).view(complex)
    packets = receive_cell(cell, [Samples((ports @ [[1], [0.5]] + noise).astype(np.complex64))])
    assert delivered(packets) == [payload for _, payload in sent]


@pytest.mark.parametrize(("table", "is_spread"), [(1, 0), (2, 0), (3, 0), (1, 1), (3, 1)])
def test_mcs_tables_are_sionnas(table, is_spread):
    rows = [row for row in mcs_rows(table, bool(is_spread)) if row.rate]
    indices = torch.arange(len(rows))
    bits, rates = decode_mcs_index(
        indices, min(table, 3 - is_spread), bool(is_spread), bool(is_spread)
    )
    # Where it has pi/2-BPSK, the same efficiency is sent as QPSK.
    np.testing.assert_allclose([row.bits * row.rate for row in rows], bits * rates, rtol=1e-6)
    assert [row.bits for row in rows] == bits.clamp(min=2).tolist()


@pytest.mark.parametrize("rv", range(4))
@pytest.mark.parametrize(
    ("payload_bits", "rate", "symbols"), [(704, 0.4, 500), (3104, 0.8, 900), (9992, 0.6, 4002)]
)
def test_redundancy_versions_are_py3gpps(rv, payload_bits, rate, symbols):
    block = TransportBlock(payload_bits, rate, symbols, 1, 4, rv)
    payload = np.random.default_rng(rv).bytes(block.payload_bytes)
    info = py3gpp.nrDLSCHInfo(payload_bits, rate)
    checked = py3gpp.nrCRCEncode(np.unpackbits(np.frombuffer(payload, np.uint8)), info["CRC"])
    segments = py3gpp.nrCodeBlockSegmentLDPC(checked[:, 0], info["BGN"])
    words = py3gpp.nrLDPCEncode(segments, info["BGN"])
    theirs = py3gpp.nrRateMatchLDPC(words, block.coded_bits, rv, "16QAM", 1)
    np.testing.assert_array_equal(block.encode([payload])[0], np.ravel(theirs))


@pytest.mark.parametrize(("rv", "start_column"), [*enumerate([0, 8, 16, 28])])
def test_a_limited_buffer_is_the_standards(rv, start_column):
    """TS 38.212 section 5.4.2.1 by hand: N_cb is 12,672 of 25,344 bits, or 33 columns of 384."""
    block = TransportBlock(8424, 0.9, 7000, 1, 2, rv, limit_bits=8448)
    payload = np.random.default_rng(0).bytes(block.payload_bytes)
    word = TransportBlock(8424, 0.9, 13000, 1, 2).words([payload]).ravel()[2 * 384 :][:12672]
    selected = np.resize(np.roll(word, -384 * start_column), block.coded_bits)
    np.testing.assert_array_equal(block.encode([payload])[0], selected.reshape(2, -1).T.ravel())


@pytest.mark.parametrize(
    ("bits", "coded_bits"), [(20, 96), (40, 64), (40, 200), (100, 150), (300, 1000)]
)
def test_polar_codes_are_sionnas(bits, coded_bits):
    message = np.random.default_rng(bits).integers(2, size=bits, dtype=np.uint8)
    theirs = Polar5GEncoder(bits, coded_bits)(torch.from_numpy(message[None]).float())
    ours = ControlCode(bits, coded_bits // 2, 2).encode(
        message, np.zeros((coded_bits // 2, 2), np.uint8)
    )
    np.testing.assert_array_equal(ours.ravel(), theirs[0].numpy())


def test_the_short_block_code_has_its_known_distances():
    plain = np.zeros((16, 2), np.uint8)
    for bits, distance in ((6, 16), (10, 12), (11, 10)):
        messages = (np.arange(1, 2**bits)[:, None] >> np.arange(bits) & 1).astype(np.uint8)
        assert min(ControlCode(bits, 16, 2).encode(m, plain).sum() for m in messages) == distance


@pytest.mark.parametrize("bits", [1, 2, 3, 11, 12, 19, 20, 64, 400])
def test_control_fields_decode_in_noise_and_noise_alone_seldom_does(bits):
    rng, code = np.random.default_rng(bits), ControlCode(bits, 16 + 3 * bits, 2)
    flips, false_alarms = rng.integers(2, size=(code.symbols, 2), dtype=np.uint8), 0
    for _ in range(10):
        message, noise = rng.integers(2, size=bits, dtype=np.uint8), rng.normal(size=flips.shape)
        llr = 2 * (1 - 2.0 * code.encode(message, flips) + noise)
        np.testing.assert_array_equal(code.decode(llr, flips), message)
        false_alarms += code.decode(0.1 * noise, flips) is not None
    assert not false_alarms


def test_transform_precoding_is_py3gpps(tmp_path):
    cell = cell_of(tmp_path, [grant(0, rb_count=5, transform_precoding=True)])
    (pusch,) = cell.puschs(0)
    symbols = np.random.default_rng(0).standard_normal(2 * pusch.codeword.elements).view(complex)
    theirs = py3gpp.nrTransformPrecode(symbols, 5)
    np.testing.assert_allclose(pusch.codeword.spread(symbols), np.ravel(theirs), atol=1e-6)


@pytest.mark.parametrize("length", [6, 12, 18, 24, 30, 36, 150])
def test_every_groups_pilots_have_the_low_peaks_that_they_were_made_for(length):
    sequences = np.array([low_papr_sequence(length, group) for group in range(GROUPS)])
    powers = abs(np.fft.ifft(sequences, 8 * length)) ** 2
    assert len(np.unique(sequences.round(3), axis=0)) == GROUPS
    assert (powers.max(1) / powers.mean(1)).max() < (2.5 if length < 30 else 5.0)
