"""The CUDA path: what can be checked without a GPU, and then the rest."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from argand.fec.transport_decoder import dematch
from argand.kernels.cpu.workspace import LayoutPlan
from argand.kernels.cuda import backend as cuda_backend
from argand.kernels.traced import fitting
from argand.kernels.traced.detection import detect_observed, traced_twin
from argand.models.weights import load_weights
from argand.phy.backend import Effort
from argand.phy.decoding import TorchUserDecoder
from argand.phy.detection import Observation
from argand.phy.ofdm.demodulator import Demodulator
from argand.phy.reference import TorchBackend
from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.waveform import Constellation, load_waveform
from support import DEADLINE_S, ROOT, nr_waveform, receive, simulate
from twin_support import format_of, pretended_graphs, received, transmitted

WAVEFORMS = {"burst": load_waveform("burst-2x2"), "nr": nr_waveform()}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("simulated", ["1", pytest.param("0", marks=needs_gpu)])
def test_kernels_agree_with_their_twins(simulated):
    result = subprocess.run(
        [sys.executable, ROOT / "tests" / "cuda_checks.py"],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": simulated},
        capture_output=True,
        text=True,
        timeout=3 * DEADLINE_S,
    )
    assert result.stdout == "agreed\n", result.stderr


def assert_compiles_in_single_precision(function, *arguments):
    from numba import cuda, typeof

    signature = tuple(typeof(each.numpy() if torch.is_tensor(each) else each) for each in arguments)
    ptx, _ = cuda.compile_ptx(function, signature, cc=(9, 0), device=False)
    assert ".target sm_90" in ptx
    assert ".f64" not in ptx


def assert_step_compiles(step, work, *settings):
    from argand.kernels.cuda.stages import kinds_of, named_tensors
    from argand.kernels.cuda.threads import trace

    function, some = trace(step, kinds_of(work), *settings), torch.arange(2)
    tensors = (tensor for _, tensor in named_tensors(work))
    assert_compiles_in_single_precision(function, some, some, 16, *tensors)


def detector_arrays(effort):
    from argand.kernels.cuda.stages import CudaDetector

    networks = load_weights()
    twin = traced_twin(TorchBackend(networks.estimator_for, networks.detector).detectors[effort])
    h = torch.zeros(2, 4, 2, 16, dtype=torch.cfloat)
    seen = Observation(h[:, :, 0], h, torch.ones(2, 16), [Constellation(4)] * 2)
    return twin, CudaDetector(twin).arrays(seen)


@pytest.mark.parametrize("effort", Effort)
def test_detectors_compile_for_sm_90_in_single_precision(effort):
    twin, work = detector_arrays(effort)
    assert_step_compiles(detect_observed, work, 2, twin.detect)


@pytest.mark.parametrize("name", ["observe", "decide", "step_channel", "subtract_signal"])
def test_fitting_steps_compile_for_sm_90_in_single_precision(name):
    with LayoutPlan(WAVEFORMS["nr"].layout, 2).memory() as work:
        equations = torch.from_numpy(work.detector.equations)
        detector = detector_arrays(Effort.LINEAR)[1].detector._replace(equations=equations)
        tensors = type(work)(*map(torch.from_numpy, work[:-1]), detector)
    assert_step_compiles(getattr(fitting, name), tensors, 1)


def test_the_ldpc_decoder_compiles_for_sm_90_in_single_precision():
    from argand.kernels.cuda.ldpc import decode

    code, words = WAVEFORMS["nr"].format.users[0].code.ldpc, np.zeros((2, 2, 2), np.int8)
    tables = code.edges, code.row_ends
    assert_compiles_in_single_precision(decode, words, words, words[0, 0], *tables, 20)


def backend_on_the_cpu():
    networks = load_weights()
    return cuda_backend.CudaBackend(networks.estimator_for, networks.detector, "cpu")


def grids(frames, rng):
    waveform = WAVEFORMS["nr"]
    return received(waveform, transmitted(format_of(waveform.layout, (4,)), frames)[1], 15, rng)


def test_graphs_serve_all_batch_sizes_and_all_formats_of_a_layout(rng):
    backend, layout, y = backend_on_the_cpu(), WAVEFORMS["nr"].layout, grids(7, rng)
    plans = [backend.plan(format_of(layout, (bits,)), 4) for bits in (2, 6)]
    with pretended_graphs() as captured, torch.no_grad():
        batches = y[:3], y[3:], y[6:], y[2:5]
        fits = [plan.first_fit(batch) for plan, batch in zip(2 * plans, batches, strict=True)]
        assert captured == [4, 1]
        for fit, batch in zip(fits, batches, strict=True):  # later replays have left them alone
            torch.testing.assert_close(fit[:5], plans[0].fitter(batch)[:5], rtol=1e-3, atol=1e-4)


def test_a_plan_prepares_a_graph_for_each_size_of_batch(rng, monkeypatch):
    y = grids(1, rng)
    monkeypatch.setattr(cuda_backend, "_LARGEST_BATCH", 5 * y.numel())
    with pretended_graphs() as captured:
        backend_on_the_cpu().plan(WAVEFORMS["nr"].format, 4).prepare(y)
    assert captured == [2, 4]


def test_a_graph_that_replays_wrongly_is_dropped_with_one_warning(rng):
    plan, y = backend_on_the_cpu().plan(WAVEFORMS["nr"].format, 4), grids(2, rng)
    with pretended_graphs(replays=False), pytest.warns(match="without a CUDA graph") as warned:
        plan.first_fit(0 * y)
        fit = plan.first_fit(y)
    assert len(warned) == 1
    torch.testing.assert_close(fit.estimate.h, plan.fitter(y).estimate.h)


def test_without_the_cuda_extra_pytorch_stands_in_and_the_plan_says_so(monkeypatch):
    monkeypatch.setattr(cuda_backend, "find_spec", lambda name: None)
    backend, frame_format = backend_on_the_cpu(), WAVEFORMS["nr"].format
    stages = backend.plan(frame_format, 4).describe()
    assert stages["detection"] == stages["decoding"]
    assert stages["detection"].endswith("as the cuda extra is not installed")
    assert type(backend.detectors[Effort.FULL]) is type(load_weights().detector)
    assert type(backend.decoder(*frame_format.users, 1)) is TorchUserDecoder


class NoCopies(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not any(torch.is_tensor(value) and value.is_cpu for value in (*args, result)), (
            function
        )
        return result


@pytest.mark.parametrize("name", ["neural", "ls-lmmse", "kernel-ep"])
@pytest.mark.parametrize("kind", WAVEFORMS)
def test_a_batch_makes_no_cpu_tensor_and_reads_no_value(name, kind):
    """Tensors on the meta device have no values, so a stage that waited for one would raise."""
    waveform = WAVEFORMS[kind]
    receiver, demodulator = (
        load_receiver(name, waveform, "meta"),
        Demodulator(waveform.layout).to("meta"),
    )
    samples, starts = (
        torch.empty(shape, dtype=t, device="meta")
        for shape, t in (((9000, 4), torch.cfloat), (3, torch.long))
    )

    plan, frames = receiver.backend.plan(waveform.format, 4), np.arange(3)
    layout, code = waveform.layout, waveform.format.coded_users[0].code

    def run():
        y = samples.new_empty(3, 4, layout.symbols, len(layout.subcarriers))
        demodulator(samples, starts, torch.empty(3, device="meta"), y)
        with plan.estimate(y, None, out := plan.outputs(3)) as work:
            work.detect(frames, Effort.LINEAR)
            work.refit(frames, interference=np.ones(3, bool))
            work.detect(frames, Effort.FULL)
            work.snr_db()
        seen = receiver.fitter.observe(receiver.fitter(y), prior=out.llr)
        for detector in receiver.backend.detectors.values():
            llr = detector(seen).llr
        return dematch(code, llr.flatten(1)[:, : code.coded_bits])

    run()  # constants go up once
    with NoCopies():
        assert run().shape[:2] == (3, code.blocks)


@needs_gpu
@pytest.mark.filterwarnings("error:running without a CUDA graph")
@pytest.mark.parametrize("kind", WAVEFORMS)
def test_a_gpu_delivers_what_the_cpu_does(kind):
    waveform = WAVEFORMS[kind]
    samples = simulate(waveform, 40, "tdl-a", snr_db=9, redraw=True, cfo_hz=2e4)
    items = [Samples(samples)]
    for block in (
        synchroniser_for(waveform, "cuda"),
        Equaliser(load_receiver("neural", waveform, "cuda")),
        Deframer(waveform),
    ):
        items = block.run(items)
    ours, theirs = [p for batch in items for p in batch], receive(waveform, samples)
    assert [p.sample for p in ours] == [p.sample for p in theirs]
    assert any(p.rounds for p in ours)
    assert len({p.payload for p in ours if p.crc_ok} ^ {p.payload for p in theirs if p.crc_ok}) <= 1
