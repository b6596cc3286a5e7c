import numpy as np
import pytest
import torch
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

from argand.fec import LdpcCode, TransportBlock
from argand.fec.ldpc import LIFTING_SIZES
from argand.kernels import compiled
from argand.nn import bit_cross_entropy
from argand.phy.decoding.ldpc import CHANNEL_LIMIT, STEPS_PER_NAT, LdpcDecoder


def words_and_llr(code, columns, snr_db, count, fading=False):
    """BPSK words [word, column, z] as signs, and their LLRs in nats."""
    rng = np.random.default_rng(code.z)
    signs = 1.0 - 2 * code.encode(
        rng.integers(2, size=(count, code.info_columns * code.z)), columns
    )
    snr = 10 ** (snr_db / 10) * (rng.exponential(size=signs.shape) if fading else 1)
    llr = 4 * snr * signs + np.sqrt(8 * snr) * rng.standard_normal(signs.shape)
    llr[:, :2] = 0
    return torch.from_numpy(signs), torch.from_numpy(llr).float()


def steps(llr):
    return (llr * STEPS_PER_NAT).round().clamp(-CHANNEL_LIMIT, CHANNEL_LIMIT).to(torch.int8)


@pytest.mark.parametrize("graph", [1, 2])
def test_every_lifting_size_encodes_and_decodes(graph):
    assert len(LIFTING_SIZES) == 51
    for z in LIFTING_SIZES:
        code = LdpcCode(graph, z)
        signs, llr = words_and_llr(code, code.columns, 1, 3)
        for row in code.rows:
            assert (
                torch.stack([signs[:, c].roll(-s, 1) for c, s in row.tolist()]).prod(0) == 1
            ).all()
        assert ((compiled(LdpcDecoder(code))(steps(llr)) < 0) == (signs < 0)).all()


@pytest.mark.parametrize("z", [2, 15, 60, 64, 72, 208, 384])  # around the vector width
@pytest.mark.parametrize(("graph", "columns", "snr_db"), [(1, 26, 3), (1, 68, -4), (2, 21, -1)])
def test_the_kernel_equals_its_twin_bit_for_bit(z, graph, columns, snr_db):
    code = LdpcCode(graph, z)
    llr = words_and_llr(code, columns, snr_db, 3)[1] * torch.tensor([0.5, 1, 30])[:, None, None]
    assert (compiled(LdpcDecoder(code, 5))(steps(llr)) == LdpcDecoder(code, 5)(steps(llr))).all()


@pytest.mark.parametrize(
    ("graph", "z", "columns", "snr_db"), [(2, 96, 52, -6.9), (1, 64, 43, -1.4), (1, 64, 27, 3.1)]
)
def test_it_is_within_0_15_db_of_sionnas_sum_product(graph, z, columns, snr_db):
    code = LdpcCode(graph, z)
    k = code.info_columns * z
    peer = LDPC5GDecoder(
        LDPC5GEncoder(k, (columns - 2) * z, bg=f"bg{graph}"), cn_update="boxplus", num_iter=20
    )
    signs, llr = words_and_llr(code, columns, snr_db, 60)
    bits = signs.flatten(1)[:, :k] < 0
    theirs = peer(-llr[:, 2:].flatten(1)) > 0
    llr = words_and_llr(code, columns, snr_db + 0.15, 60)[1]
    ours = compiled(LdpcDecoder(code))(steps(llr)).flatten(1)[:, :k] < 0
    assert (ours != bits).any(1).sum() < (theirs != bits).any(1).sum() < 45


def test_confidently_wrong_bits_cause_no_error_floor():
    code = LdpcCode(1, 128)
    signs, llr = words_and_llr(code, 43, 5, 300, fading=True)
    decoded = compiled(LdpcDecoder(code, 50))(steps(1.6 * llr))
    assert ((decoded < 0) == (signs < 0))[:, :22].all()


def test_a_failed_word_does_not_overstate_what_it_knows():
    code = LdpcCode(1, 128)
    signs, llr = words_and_llr(code, 43, -0.2, 20, fading=True)
    added = (compiled(LdpcDecoder(code))(steps(llr)).float() - steps(llr)) / STEPS_PER_NAT
    honest, *others = (bit_cross_entropy(scale * added, signs) for scale in (1, 0, 0.5, 0.8))
    assert 0.3 < honest < min(others)


@pytest.mark.parametrize("bits", [24, 3824, 16896])
def test_silence_and_a_wrong_bit_fail_the_crc(bits):
    coding = TransportBlock(bits, 0.5, bits, 1, 4)
    payload = np.random.default_rng(0).bytes(bits // 8)
    llr = 1 - 2 * coding.words([payload] * 3).astype(np.int8)
    llr[1], llr[2, -1, 0, 0] = 0, -llr[2, -1, 0, 0]
    payloads, right = coding.check(llr)
    assert payloads[0] == payload
    assert right.all(1).tolist() == [True, False, False]
