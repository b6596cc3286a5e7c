"""The CUDA path: what can be checked without a GPU, and then the rest."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from argand.kernels.traced.ep import learned_ep
from argand.kernels.traced.lmmse import lmmse
from argand.phy.ofdm.demodulator import Demodulator
from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.waveform import Constellation, load_waveform
from support import DEADLINE_S, ROOT, nr_waveform, receive, simulate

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


@pytest.mark.parametrize("name", ["lmmse", "ep", "ldpc"])
def test_kernels_compile_for_sm_90_in_single_precision(name):
    from numba import cuda, typeof

    from argand.kernels.cuda.ldpc import decode
    from argand.kernels.cuda.threads import trace

    def kinds(*specs):
        return tuple(
            typeof(np.zeros((2,) * axes, dtype)) if axes else typeof(1) for dtype, axes in specs
        )

    constellations = (Constellation(4),) * 2
    detector = [("F", 3), ("F", 4), ("f", 2), ("F", 3), ("f", 3), ("f", 4)]
    function, signature = {
        "lmmse": lambda: (trace(lmmse, 6, 4, constellations), kinds(*detector)),
        "ep": lambda: (
            trace(learned_ep, 8, 4, constellations, 4),
            kinds(*detector, ("f", 2), ("f", 4)),
        ),
        "ldpc": lambda: (decode, kinds(("b", 3), ("q", 2), ("q", 1), ("", 0), ("b", 3), ("b", 3))),
    }[name]()
    ptx, _ = cuda.compile_ptx(function, signature, cc=(9, 0), device=False)
    assert ".target sm_90" in ptx
    assert ".f64" not in ptx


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

    def run():
        y, _ = demodulator(samples, starts, torch.empty(3, device="meta"))
        detection, _ = receiver.first_try(y)
        fit = receiver.fitter.refit(receiver.fitter(y), detection.llr, detection.error_var)
        return receiver.decoders[0].collect(
            receiver.detector(receiver.fitter.observe(fit, detection.llr)).llr
        )

    run()  # constants go up once
    with NoCopies():
        assert run().shape[:2] == (3, waveform.coded[0].coding.blocks)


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
