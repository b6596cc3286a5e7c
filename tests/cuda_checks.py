"""CUDA kernels against their twins, on a GPU or in Numba's simulator. See test_cuda.py."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
from numba import config

from argand.fec import LdpcCode
from argand.fec.ldpc_decoder import LdpcDecoder
from argand.kernels.cpu.workspace import CompiledWorkspace
from argand.kernels.cuda import stages
from argand.kernels.cuda.backend import CudaBackend
from argand.kernels.cuda.stages import CudaDetector, CudaLdpcDecoder, named_tensors, run_step
from argand.models.weights import load_weights
from argand.phy.backend import Effort
from argand.phy.detection import Observation
from argand.phy.reference import TorchBackend
from argand.phy.turbo import Receiver
from argand.receivers import make_backend
from argand.waveform import Constellation
from support import nr_waveform
from twin_support import format_of, pretended_graphs, received, transmitted

DEVICE = "cpu" if config.ENABLE_CUDASIM else "cuda"
NETWORKS = load_weights()
BACKEND = CudaBackend(NETWORKS.estimator_for, load_weights().detector, DEVICE)
REFERENCE = TorchBackend(NETWORKS.estimator_for, NETWORKS.detector)


def check_detectors(rng):
    for bits in ((2, 6), (4, 1)):
        y = torch.randn(2, 3, 9, dtype=torch.cfloat, generator=rng)
        h = torch.randn(2, 3, 2, 9, dtype=torch.cfloat, generator=rng)
        h[..., 4] = 0  # a dead subcarrier
        noise_var, prior = torch.full((2, 9), 0.2), torch.randn(2, 2, max(bits), 9, generator=rng)
        prior[:, np.argmin(bits), min(bits) :] = 0
        for effort, given in (
            (Effort.LINEAR, None),
            (Effort.CANCELLING, prior),
            (Effort.FULL, None),
            (Effort.FULL, prior),
        ):
            seen = Observation(y, h, noise_var, [*map(Constellation, bits)], given)
            moved = Observation(*(p.to(DEVICE) if torch.is_tensor(p) else p for p in seen))
            assert type(BACKEND.detectors[effort]) is CudaDetector
            actual, expected = BACKEND.detectors[effort](moved), REFERENCE.detectors[effort](seen)
            torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2, check_device=False)


def check_decoder():
    """Words that never decode, that take a while and that pass at once; and then go on."""
    rng = np.random.default_rng(0)
    for code, columns in ((LdpcCode(1, 3), 28), (LdpcCode(2, 5), 20)):
        signs = 1.0 - 2 * code.encode(
            rng.integers(2, size=(4, code.info_columns * code.z)), columns
        )
        noise = 14 * rng.standard_normal(signs.shape)
        noisy = signs * np.array([5, 5, 25, 50])[:, None, None] + noise
        llr = torch.from_numpy(noisy.clip(-60, 60).astype(np.int8))
        twin, reference = CudaLdpcDecoder(code, 4), LdpcDecoder(code, 4)
        assert torch.equal(twin(llr.to(DEVICE)).cpu(), reference(llr))
        state = llr, llr.new_zeros(4, code.edge_count(columns), code.z)
        for patient in torch.tensor([[0, 1, 0, 0], [1, 0, 1, 0]], dtype=torch.bool):
            actual = twin.resume(*(part.to(DEVICE) for part in (*state, patient)))
            state = reference.resume(*state, patient)
            torch.testing.assert_close(actual, state, rtol=0, atol=0, check_device=False)


def copied(arrays, device):
    parts = (
        copied(part, device) if isinstance(part, tuple) else torch.tensor(part, device=device)
        for part in arrays
    )
    return type(arrays)(*parts)


def check_fitting_steps(rng):
    """Each step that the CPU's loop takes is also launched, on a copy of its arrays."""
    waveform = nr_waveform(resource_blocks=2, dmrs_type=2, cdm_groups_without_data=1)
    frame_format, elements = format_of(waveform.layout, (1, 4)), waveform.layout.data_elements
    y = received(waveform, transmitted(frame_format, 2)[1], 8, rng, antennas=2)
    on_the_cpu, taken = CompiledWorkspace._run, set()

    def on_both(work, step, frames, rows):
        ours = copied(work.arrays, DEVICE)
        lists = (torch.from_numpy(each).to(DEVICE) for each in (frames, rows))
        run_step(step, *lists, ours.trust.shape[1], ours, 2)
        on_the_cpu(work, step, frames, rows)
        expected = dict(named_tensors(copied(work.arrays, "cpu")))
        for name, actual in named_tensors(ours):
            # A CPU stores whole vectors, and so writes past the last element.
            used = ..., slice(elements if name == "detector.equations" else None)
            pair = {name: actual.cpu()[used]}, {name: expected[name][used]}
            torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-3, equal_nan=True)
        taken.add(step.__name__)

    plan, frames = make_backend(NETWORKS).plan(frame_format, 2), np.array([1])
    with (
        mock.patch.object(CompiledWorkspace, "_run", on_both),
        plan.estimate(y, None, plan.outputs(2)) as work,
    ):
        for _ in range(2):  # on the pilots' polynomials, and on the even ones
            work.detect(frames, Effort.LINEAR)
            work.decode(frames, np.zeros(1, bool))
            work.feed_back(frames)
            work.refit(frames, np.zeros(1, bool))
    assert taken == {"observe", "decide", "step_channel", "subtract_signal"}


def check_backend(rng):
    """The whole loop, on a frame that passes at once and on one that never does."""
    waveform = nr_waveform(resource_blocks=1)
    frame_format = format_of(waveform.layout, (1,))
    payloads, symbols = transmitted(frame_format, 2)
    y = torch.cat([received(waveform, symbols[[n]], snr, rng) for n, snr in enumerate((9, -15))])
    stages_run = BACKEND.plan(frame_format, 4).describe()
    assert stages_run["detection"] == stages_run["decoding"] == "a CUDA kernel"
    with (
        pretended_graphs() if config.ENABLE_CUDASIM else nullcontext(),
        mock.patch.object(stages, "_launch", wraps=stages._launch) as launch,
    ):
        ours, theirs = (
            Receiver(waveform, backend, rounds=1, packets_only=True)(
                y.to(backend.device), frame_format=frame_format
            )
            for backend in (BACKEND, REFERENCE)
        )
    assert len({call.args[0] for call in launch.call_args_list}) >= 3  # two detectors, and LDPC
    assert ours.rounds.tolist() == theirs.rounds.tolist() == [0, 1]
    for decoded, sent in zip(ours.decoded, payloads, strict=True):
        assert decoded.crc_ok.tolist() == [[True], [False]]
        assert decoded.payloads[0] == sent[0]
    torch.testing.assert_close(ours.llr[0], theirs.llr[0], rtol=1e-2, atol=1e-2)
    assert (ours.llr[1] - theirs.llr[1]).abs().mean() < 0.02 * theirs.llr[1].abs().mean()
    torch.testing.assert_close(ours.snr_db, theirs.snr_db, rtol=0, atol=0.05)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    generator = torch.Generator().manual_seed(0)
    check_detectors(generator)
    check_decoder()
    check_fitting_steps(generator)
    check_backend(generator)
    print("agreed")
