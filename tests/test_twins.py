"""The compiled turbo loop's steps, on the CPU and on a GPU, against the PyTorch reference's."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

from argand.errors import ArgandError
from argand.fec import TransportBlock
from argand.kernels.cpu.backend import COMPILED
from argand.kernels.cpu.decoding.transport import CompiledUserDecoder
from argand.kernels.cpu.workspace import CompiledPlan
from argand.kernels.cuda.decoding.arrays import UserBlocks
from argand.kernels.cuda.workspace import CudaPlan
from argand.models.weights import load_weights
from argand.nn import power
from argand.phy.backend import Effort
from argand.phy.decoding import TorchUserDecoder
from argand.phy.reference import TorchBackend, TorchPlan
from argand.phy.turbo import Receiver
from argand.receivers import make_backend
from argand.waveform import FrameFormat, FrameLayout
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.datasets.bits import bit_signs
from twin_support import WAVEFORMS, coded_user, format_of, received, transmitted, waveform_named

FRAMES = np.arange(3)
ITERATED = [*list(WAVEFORMS)[:6], "random 502", "random 505"]  # one, two and three streams


class Gaps(NamedTuple):
    """How far the twin is from the reference, in the frame where it is furthest."""

    symbols: float  # mean square, over the error variance
    error_var: float  # mean size of the log ratio
    llr: float  # mean size, over one plus the reference's
    noise_cov: float  # Frobenius norm, once whitened
    snr_db: float
    coupling_db: float


# Each limit is about 1.4 times the largest gap that was measured.
# The twin interpolates its error variance between a few bins. From about 30 dB up, the ridge that
# it needs in single precision shows too. So does its noise floor, which follows the power of the
# pilots and not of the whole grid: at 40 dB, boosted pilots lower a refit's SNR by 0.8 dB.
FIRST_FIT = {
    0: Gaps(1e-5, 0.006, 0.004, 0.001, 0.04, 0.009),
    20: Gaps(1e-4, 0.009, 0.006, 0.004, 0.06, 0.005),
    35: Gaps(0.034, 0.08, 0.005, 0.09, 0.32, 0.045),
}
REFIT = {
    0: Gaps(1e-5, 0.007, 0.003, 0.003, 0.011, 0.007),
    20: Gaps(4e-4, 0.009, 8e-4, 0.018, 0.04, 1e-4),
    35: Gaps(0.053, 0.135, 1e-4, 0.3, 0.67, 0.002),
}
WITH_PRIORS = Gaps(7e-5, 0.015, 0.005, 0.005, 0.11, 0.013)
INTERFERED = Gaps(6e-4, 0.004, 4e-4, 0.012, 0.025, 1e-4)


@cache
def backends(device="cpu"):
    networks = load_weights()
    return make_backend(load_weights(), device), TorchBackend(
        networks.estimator_for, networks.detector
    )


class Pair:
    """The compiled workspace and the reference's, which take each step together."""

    def __init__(self, workspaces, outputs, elements):
        self.workspaces, self._outputs, self._elements = workspaces, outputs, elements
        # Each has a scale of its choosing, which it must then keep.
        self._scales = [work.noise_cov(FRAMES)[:, :1, :1].real for work in workspaces]

    def detect(self, effort, frames=FRAMES):
        for work in self.workspaces:
            work.detect(frames, effort)

    def refit(self, interference, frames=FRAMES):
        for work in self.workspaces:
            work.refit(frames, np.full(len(frames), interference))

    def give_prior(self, prior):
        for work in self.workspaces:
            work.decode(FRAMES, np.zeros(len(FRAMES), bool))
            work.feed_back(FRAMES)
            work.prior[..., : self._elements] = prior.to(work.prior.device)

    def detections(self):
        self.workspaces[0].snr_db()  # a GPU puts its steps off until an answer is wanted
        return [
            type(out)(*(part[..., : self._elements].cpu() for part in out)) for out in self._outputs
        ]

    def assert_within(self, limits):
        (ours, theirs), (twin, reference) = self.detections(), self.workspaces
        llr, their_llr = ours.llr.clamp(-30, 30), theirs.llr.clamp(-30, 30)
        noise, their_noise = (
            work.noise_cov(FRAMES) / scale
            for work, scale in zip(self.workspaces, self._scales, strict=True)
        )
        change = np.linalg.solve(their_noise, noise - their_noise)
        by_frame = Gaps(
            (power(ours.symbols - theirs.symbols) / theirs.error_var).mean((1, 2)),
            (ours.error_var / theirs.error_var).log().abs().mean((1, 2)),
            ((llr - their_llr).abs() / (1 + their_llr.abs())).mean((1, 2, 3)),
            np.sqrt(abs((change * change.mT).sum((1, 2)))),
            abs(twin.snr_db() - reference.snr_db()),
            abs(twin.coupling_db(FRAMES) - reference.coupling_db(FRAMES)),
        )
        gaps = Gaps(*(float(each.max()) for each in by_frame))
        assert np.less(gaps, limits).all(), gaps


@contextmanager
def estimated(device, frame_format, y):
    plans = [backend.plan(frame_format, y.shape[1]) for backend in backends(device)]
    assert [*map(type, plans)] == [CompiledPlan if device == "cpu" else CudaPlan, TorchPlan]
    outputs = [plan.outputs(len(y)) for plan in plans]
    with (
        torch.no_grad(),
        plans[0].estimate(y.to(device), None, outputs[0]) as twin,
        plans[1].estimate(y, None, outputs[1]) as reference,
    ):
        assert all(type(each) in (CompiledUserDecoder, UserBlocks) for each in twin.decoders)
        yield Pair((twin, reference), outputs, frame_format.layout.data_elements)


def scene(name, snr_db, rng, bits=(4,), antennas=4):
    """A format, the symbols sent [frame, stream, element], and the grids received."""
    waveform = waveform_named(name)
    frame_format = format_of(waveform.layout, bits)
    symbols = transmitted(frame_format, len(FRAMES))[1]
    y = received(waveform, symbols, snr_db, rng, antennas)
    return frame_format, torch.from_numpy(symbols).mT, y


def noisy_prior(frame_format, x, rng):
    signs = bit_signs(x, frame_format.constellations)
    return signs * (2 + 2 * torch.randn(signs.shape, generator=rng))


@pytest.mark.parametrize("name", WAVEFORMS)
@pytest.mark.parametrize(("snr_db", "scale"), [(0, 1e-5), (20, 3e4), (35, 1)])
def test_the_first_fit_matches_its_twin(name, snr_db, scale, device, rng):
    frame_format, _, y = scene(name, snr_db, rng)
    with estimated(device, frame_format, scale * y) as pair:
        pair.detect(Effort.LINEAR)
        pair.assert_within(FIRST_FIT[snr_db])


@pytest.mark.parametrize(
    ("name", "bits", "antennas", "snr_db"),
    [
        ("burst", (1,), 2, 0),
        ("wifi", (2, 6), 3, 12),
        ("cover codes", (8, 1), 4, 18),
        ("data beside pilots", (4,), 7, 5),
        ("random 502", (1,), 1, 3),
        ("random 505", (6, 1, 4), 5, 12),
    ],
)
@pytest.mark.parametrize("effort", Effort)
def test_each_detector_matches_its_twin_with_priors(
    effort, name, bits, antennas, snr_db, device, rng
):
    frame_format, x, y = scene(name, snr_db, rng, bits, antennas)
    with estimated(device, frame_format, y) as pair:
        pair.detect(Effort.LINEAR if effort is Effort.CANCELLING else effort)
        pair.assert_within(WITH_PRIORS)
        pair.give_prior(noisy_prior(frame_format, x, rng))
        pair.detect(effort)
        pair.assert_within(WITH_PRIORS)
        pair.refit(interference=False)
        pair.detect(effort)
        pair.assert_within(WITH_PRIORS)


@pytest.mark.parametrize("name", ITERATED)
@pytest.mark.parametrize("snr_db", REFIT)
def test_refits_match_their_twins(name, snr_db, device, rng):
    frame_format, _, y = scene(name, snr_db, rng, bits=(4, 2))
    with estimated(device, frame_format, y) as pair:
        pair.detect(Effort.FULL)
        # The frames drift apart: some have been refitted when others have not.
        for frames, interference in ((FRAMES[::2], False), (FRAMES, [True, False, True])):
            pair.refit(interference, frames)
            pair.detect(Effort.FULL, frames)
            pair.assert_within(REFIT[snr_db])


@pytest.mark.parametrize("name", ["burst", "tiles"])
def test_detecting_only_failed_blocks_covers_them_and_leaves_the_rest(name, rng):
    waveform = waveform_named(name)
    layout, header = waveform.layout, 51
    user = coded_user(range(2), 8, layout.data_elements, 0.9, header)
    plan = backends()[0].plan(FrameFormat(layout, (user,)), 4)
    y = received(waveform, np.ones((3, layout.data_elements, 2)), 20, rng)
    with plan.estimate(y, None, out := plan.outputs(3)) as work:
        work.detect(FRAMES, Effort.FULL)
        whole = out.llr.clone()
        out.llr.fill_(torch.nan)
        passed = work.decoders[0].crc_ok
        passed[0, 1:], passed[1, :-1], passed[2, 1:-1] = True, True, True
        work.detect(FRAMES, Effort.FULL, only_failed=True)

    def by_symbol(llr):
        return llr[..., : layout.data_elements].permute(0, 3, 1, 2).flatten(1, 2)

    repeated = (by_symbol(out.llr) == by_symbol(whole)).all(2).numpy()
    wanted = np.repeat(~passed, np.array(user.code.sent_bits) // 8, 1)
    assert passed.shape[1] > 2
    assert repeated[:, :header].all()
    assert repeated[:, header:][wanted].all()
    assert repeated[:, header:][~wanted].mean() < 0.02


def interference_for(layout, antennas, rng):
    """In units of the noise: impulses in frames 0 and 2, and a narrowband interferer in 1 and 2."""
    bins = torch.from_numpy(layout.subcarriers)
    grids = torch.zeros(3, antennas, layout.symbols, len(bins), dtype=torch.cfloat)

    def random(*shape):
        return torch.randn(shape, dtype=torch.cfloat, generator=rng)

    for symbol, sample in ((-4, 5), (-2, 40)):
        impulse = torch.exp(-2j * np.pi * sample / layout.fft_size * bins)
        grids[::2, :, symbol] += 3 * random(2, antennas, 1) * impulse
    grids[1:, :, :, 18:21] += 8 * random(2, antennas, 1, 1) * random(2, 1, layout.symbols, 3)
    return grids


@pytest.mark.parametrize("name", ["burst", "cover codes", "tiles", "random 502"])
@pytest.mark.parametrize("searches", ["-", "+", "++", "+-"])
def test_refits_match_their_twins_under_interference(name, searches, device, rng):
    frame_format, _, y = scene(name, 20, rng, bits=(2,))
    with estimated(
        device, frame_format, y + 0.1 * interference_for(frame_format.layout, 4, rng)
    ) as pair:
        pair.detect(Effort.FULL)
        for search in searches:
            pair.refit(interference=search == "+")
            pair.detect(Effort.FULL)
        pair.assert_within(INTERFERED)


def test_the_search_finds_both_kinds_of_interference(device, rng):
    """Or the test above would compare two searches that do nothing."""
    frame_format, _, y = scene("burst", 20, rng, bits=(2,))
    y, snr_db = y + 0.1 * interference_for(frame_format.layout, 4, rng), []
    for search in (False, True):
        with estimated(device, frame_format, y) as pair:
            pair.detect(Effort.FULL)
            pair.refit(search)
            snr_db.append(pair.workspaces[0].snr_db())
    assert (snr_db[1] > snr_db[0] + 1.5).all()


@pytest.mark.parametrize("snr_db", [30, 35, 45])
def test_the_first_fit_does_not_break_down_on_strong_flat_channels(snr_db, device, rng):
    waveform = waveform_named("burst")
    layout, frame_format = waveform.layout, format_of(waveform.layout, (4,))
    symbols = np.tile(transmitted(frame_format, 8)[1], (12, 1, 1))
    x = torch.from_numpy(layout.fill(symbols)[..., layout.band])
    h = ChannelModel(name="awgn").draw(len(x), 2, 2, rng).on_grid(layout, 1e7)
    backend, noise_var = (
        make_backend(load_weights(), device, detector="lmmse"),
        10 ** (-snr_db / 10),
    )
    assert type(backend.plan(frame_format, 2)) is not TorchPlan
    y = receive_grid(h, x, noise_var, rng).to(device)
    found = Receiver(waveform, backend)(y, frame_format=frame_format).symbols
    assert power(found - torch.from_numpy(symbols)).mean((1, 2)).max() < 0.6 * noise_var


@pytest.mark.parametrize("name", ["burst", "cover codes"])
def test_the_steps_survive_no_noise_no_signal_and_a_dead_antenna(name, device, rng):
    frame_format, _, y = scene(name, 200, rng)
    y[1, 2], y[2] = 0, 0
    with estimated(device, frame_format, y) as pair:
        for effort in (Effort.LINEAR, Effort.FULL, Effort.FULL):
            pair.detect(effort)
            ours, theirs = pair.detections()
            assert all(part.isfinite().all() for part in (*ours, pair.workspaces[0].snr_db()))
            assert (ours.llr[:2].sign() == theirs.llr[:2].sign()).all()
            assert effort is not Effort.LINEAR or not ours.llr[2, :, :2].any()
            pair.refit(interference=True)
    with pytest.raises(ArgandError, match="grids must be"):
        Receiver(waveform_named(name), backends()[0])(y[..., :-1])


def test_a_compiled_plan_says_that_it_is():
    plan = backends()[0].plan(waveform_named("cover codes").format, 4)
    stages = "estimation", "detection", "decoding", "the radios' model"
    assert plan.describe() == dict.fromkeys(stages, COMPILED)


@pytest.mark.parametrize(
    ("stages", "known", "reasons"),
    [
        ({}, True, {"estimation": "the frames bring their channel"}),
        ({"estimator": "ls"}, False, {"estimation": "only the neural estimator is compiled"}),
        (
            {"detector": "kbest"},
            False,
            {"estimation": "the detector is not compiled", "detection": "it has no twin"},
        ),
    ],
)
def test_a_plan_names_the_reason_for_each_stage_that_is_not_compiled(stages, known, reasons):
    backend = make_backend(load_weights(), **stages)
    plan = backend.plan(waveform_named("cover codes").format, 4, known)
    assert type(plan) is TorchPlan
    for stage, how in plan.describe().items():
        assert how == (f"PyTorch on cpu, as {reasons[stage]}" if stage in reasons else COMPILED)


def test_a_band_narrower_than_a_vector_is_compiled_too(device, rng):
    known, data = np.zeros((1, 6, 64)), np.zeros((6, 64), bool)
    known[0, 0, 20:26], data[1:, 20:26] = 1, True
    layout = FrameLayout(known=known, data=data, prefix_samples=np.full(6, 8))
    y = torch.randn(3, 2, 1, 1, dtype=torch.cfloat, generator=rng).expand(-1, -1, 6, 6)
    y = y + 0.1 * torch.randn(y.shape, dtype=torch.cfloat, generator=rng)
    with estimated(device, format_of(layout, (8,)), y) as pair:
        ours, theirs = pair.workspaces
        torch.testing.assert_close(ours.snr_db(), theirs.snr_db(), atol=0.1, rtol=0)


def test_a_plan_says_when_the_pilots_couple_too_many_unknowns(monkeypatch):
    monkeypatch.setattr("argand.kernels.cpu.backend._MAX_MODES", 4)
    plan = make_backend(load_weights()).plan(waveform_named("cover codes").format, 4)
    assert type(plan) is TorchPlan
    assert plan.describe()["estimation"].endswith("as the pilots couple over 4 unknowns")


def test_a_plan_says_when_a_code_has_no_compiled_decoder():
    class OtherCode(TransportBlock):
        pass

    layout = waveform_named("random 502").layout
    (user,) = format_of(layout, (2,)).users
    code = OtherCode(user.code.payload_bits, 0.5, layout.data_elements, 1, 2)
    frame_format = FrameFormat(layout, (replace(user, code=code),))
    stages = backends()[0].plan(frame_format, 2).describe()
    assert stages["estimation"] == COMPILED != stages["decoding"]
    assert type(backends()[0].decoder(*frame_format.users, 1)) is TorchUserDecoder
