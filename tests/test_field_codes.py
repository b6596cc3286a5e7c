"""The convolutional code and 802.11's LDPC codes: against Sionna, theory and their twins."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from argand.fec.convolutional import PUNCTURING, RATES, Convolutional
from argand.fec.field_codes import to_bytes
from argand.fec.wifi_ldpc import COLUMNS, WifiLdpc, WifiMatrix
from argand.kernels.cpu.decoding.fields import decode_alike, decode_fields, field_extrinsic

rates = st.sampled_from([*PUNCTURING])


def noisy_llr(code, deviation, seed):
    rng = np.random.default_rng(seed)
    bits = rng.integers(2, size=code.data_bits, dtype=np.uint8)
    y = 1 - 2.0 * code.encode(bits) + deviation * rng.standard_normal(code.coded_bits)
    return bits, (2 * y / deviation**2).astype(np.float32)


def test_the_encoder_and_viterbis_decisions_are_sionnas():
    from sionna.phy.fec.conv import ConvEncoder, ViterbiDecoder

    code, encoder = Convolutional(300), ConvEncoder(("1011011", "1111001"), terminate=True)
    bits, llr = noisy_llr(code, deviation=1.1, seed=0)
    np.testing.assert_array_equal(code.encode(bits), encoder(torch.tensor(bits[None]).float())[0])
    llr = (8 * llr).round() / 8  # on our steps, with Sionna's ties broken by a little noise
    theirs = ViterbiDecoder(encoder=encoder)(torch.tensor(-llr[None]))[0].numpy().astype(np.uint8)
    metrics = [(1 - 2.0 * code.encode(each)) @ llr for each in (code.decode(llr), theirs, bits)]
    assert metrics[0] == metrics[1] > metrics[2]


@pytest.mark.parametrize("rate", PUNCTURING)
def test_extrinsic_llrs_are_those_of_a_search_through_all_words(rate):
    code = Convolutional(8, rate)
    llr = (8 * noisy_llr(code, deviation=1, seed=1)[1]).round() / 8
    words = np.array([code.encode(np.array(bits, np.uint8)) for bits in product((0, 1), repeat=8)])
    metric = ((1 - 2.0 * words) @ llr / 2)[:, None]
    zero, one = (np.where(words == bit, metric, -np.inf).max(0) for bit in (0, 1))
    is_free = words.any(0)
    np.testing.assert_allclose(code.extrinsic(llr)[is_free], (zero - one - llr)[is_free], atol=1e-4)


@settings(max_examples=40)
@given(st.integers(1, 1200), rates, st.sampled_from([0.03, 0.6, 1.2]))
def test_the_convolutional_twins_are_exact(data_bits, rate, deviation):
    code = Convolutional(data_bits, rate)
    _, llr = noisy_llr(code, deviation, data_bits)
    assert decode_alike(code, llr[None]) == [to_bytes(code.decode(llr))]
    ours, theirs = field_extrinsic(code, llr), code.extrinsic(llr)
    np.testing.assert_allclose(ours.clip(-30, 30), theirs.clip(-30, 30), atol=1e-3)


@pytest.mark.parametrize("code", [Convolutional(800, "3/4"), WifiLdpc(800, "1/2", 104)], ids=str)
def test_llrs_that_are_missing_or_absurd_spoil_only_their_own_field(code):
    bits, llr = noisy_llr(code, deviation=0.3, seed=0)
    wild = np.resize(np.float32([np.nan, np.inf, -np.inf, 1e38]), len(llr))
    edges = np.cumsum([0, len(llr), 0, len(llr) // 2, len(llr)]).tolist()
    found = decode_fields([code] * 4, np.r_[wild, llr[: len(llr) // 2], llr], edges)
    assert [len(each) for each in found] == [100] * 4 and found[3] == to_bytes(bits)
    assert np.isfinite(field_extrinsic(code, wild)).all()


def parity_checks(matrix):
    z, checks = matrix.z, np.zeros((len(matrix.rows), matrix.z, COLUMNS, matrix.z), np.float32)
    for row, edges in zip(checks, matrix.rows, strict=True):
        for column, shift in edges:
            row[:, column] = np.roll(np.eye(z), shift, 1)
    return checks.reshape(-1, COLUMNS * z)


def test_the_shortest_half_rate_matrix_is_sionnas():
    from sionna.phy.fec.utils import load_parity_check_examples

    np.testing.assert_array_equal(
        parity_checks(WifiMatrix(0, 27)), load_parity_check_examples(4)[0]
    )


@pytest.mark.parametrize(("graph", "z"), [*product(range(4), (27, 54, 81))])
def test_each_matrix_has_its_rate_and_checks_its_words(graph, z):
    matrix = WifiMatrix(graph, z)
    assert matrix.info_columns == COLUMNS * [*RATES.values()][graph]
    info = np.random.default_rng(z).integers(2, size=(3, matrix.info_columns * z), dtype=np.uint8)
    assert not (matrix.encode(info).reshape(3, -1) @ parity_checks(matrix).T % 2).any()


def test_the_words_of_the_standards_examples():
    """Annex I: 100 bytes at MCS 4, and 140 bytes at MCS 1 on 40 MHz with STBC."""
    first, second = WifiLdpc(816, "3/4", 208), WifiLdpc(1136, "1/2", 432)
    assert (first.matrix.z, first.sizes.tolist()) == (81, [[816, 1248]])
    assert (second.matrix.z, second.sizes.tolist()) == (54, [[568, 1296]] * 2)


@settings(max_examples=25)
@given(
    st.integers(7, 700), rates, st.sampled_from([52, 104, 312, 1248]), st.sampled_from([0.3, 0.9])
)
def test_ldpc_fills_whole_symbols_and_its_twin_is_exact(data_bytes, rate, symbol_bits, deviation):
    code = WifiLdpc(8 * data_bytes, rate, symbol_bits)
    bits, llr = noisy_llr(code, deviation, data_bytes)
    assert len(llr) % symbol_bits == 0 and code.sizes.sum(0).tolist() == [len(bits), len(llr)]
    assert decode_alike(code, llr[None]) == [to_bytes(found := code.decode(llr))]
    assert deviation > 0.5 or (found == bits).all()
    np.testing.assert_array_equal(field_extrinsic(code, llr), code.extrinsic(llr))
