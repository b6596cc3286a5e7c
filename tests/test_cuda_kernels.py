"""CUDA kernels: that they compile within a consumer card's limits, and what checks them."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from numba import config

from argand.kernels.cuda import compiler
from argand.kernels.cuda.algebra import fft_sizes, transform
from argand.kernels.cuda.driver import gpu_for
from argand.kernels.cuda.hardware import launching
from argand.kernels.cuda.memory import Binding, Program, borrow
from argand.kernels.cuda.programs import turbo_programs
from argand.kernels.cuda.slots import Schema, Source, Step, c64, f32, given
from argand.kernels.cuda.stages import decoding_program, detection_program
from argand.kernels.cuda.sync.demodulator import demodulation_program
from argand.kernels.cuda.sync.slot_meter import meter_program
from argand.kernels.traced.ep import learned_ep
from argand.kernels.traced.lmmse import lmmse
from argand.receivers import load_receiver
from gpu_simulator import DEVICE
from support import DEADLINE_S, nr_waveform

needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="NVRTC has no build for macOS")


def every_kernel(streams):
    programs = [*turbo_programs(streams, learned_ep)]
    programs += [detection_program(streams, detector) for detector in (lmmse, learned_ep)]
    programs += [decoding_program(), demodulation_program(), meter_program()]
    return {source for program in programs for source in program.sources}


def reported(source, architecture):
    options = (b"--ptxas-options=" + each for each in (b"-v", b"-warn-double-usage"))
    return compiler.compile_afresh(source, architecture, *options)


@needs_nvrtc
@pytest.mark.parametrize(("streams", "architecture"), [(2, 75), (2, 90), (8, 75)])
def test_every_kernel_compiles_within_what_its_launch_allows(streams, architecture):
    sources = [*every_kernel(streams) - (every_kernel(2) if streams != 2 else set())]
    assert_within_limits(sources, architecture, may_spill=streams > 2)


@needs_nvrtc
def test_so_do_those_of_the_radios_model(simulated, monkeypatch):
    sources, traced = set(), launching.step_program

    def noted(*arguments):
        schema, program = traced(*arguments)
        sources.update(program.sources)
        return schema, program

    monkeypatch.setattr(launching, "step_program", noted)
    load_receiver("neural", nr_waveform(resource_blocks=2), DEVICE).warm_up(2)
    assert len(sources) == 14
    assert_within_limits([*sources], 75)


def assert_within_limits(sources, architecture, may_spill=False):
    with ThreadPoolExecutor(2) as pool:
        built = pool.map(reported, sources, [architecture] * len(sources))
    for source, (cubin, report) in zip(sources, built, strict=True):
        registers, shared, spilt = (
            int(found[1]) if (found := re.search(rf"(\d+) {words}", report)) else 0
            for words in ("registers", "bytes smem", "bytes spill stores")
        )
        assert cubin.startswith(b"\x7fELF") and f"for 'sm_{architecture}'" in report
        assert 0 < registers <= min(255, 2**16 // source.threads), source.name
        assert shared <= 48 * 1024, source.name
        assert may_spill or spilt < 256, source.name
        assert "double precision" not in report, source.name


@needs_nvrtc
def test_the_assembler_would_report_double_precision():
    text = "KERNEL(lapse, 32) { *(float *)table[0] *= 0.1; }"
    assert "double precision" in reported(Source("lapse", text, 32), 75)[1]


@needs_nvrtc
def test_cubins_are_kept_on_disk_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    afresh, made, sources = compiler.compile_afresh, [], decoding_program().sources[:1]

    def counted(source, architecture):
        made.append(architecture)
        return afresh(source, architecture)

    monkeypatch.setattr(compiler, "compile_afresh", counted)
    first = compiler.compile_all(sources, 86)
    (kept,) = tmp_path.rglob("*.cubin")
    assert compiler.compile_all(sources, 86) == first != compiler.compile_all(sources, 89)
    kept.write_bytes(kept.read_bytes()[:-9])
    assert compiler.compile_all(sources, 86) == first
    assert made == [86, 89, 86]


DRIVING = """
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
import torch
from argand.kernels.cuda.driver import Gpu
from argand.kernels.cuda.stages import decoding_program

card = SimpleNamespace(name="card", major=8, minor=6, multi_processor_count=10)
torch.cuda.get_device_properties = lambda device: card
torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0x5555555555)
gpu, sources = Gpu(torch.device("cuda", 0)), decoding_program().sources
graph = gpu.graph(sources[:2], 0x7F0012345600)
ThreadPoolExecutor().submit(gpu.replay, graph).result()
del graph
try:
    gpu.graph(2 * sources, 0)
except MemoryError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux library")
def test_the_drivers_calls_build_and_launch_a_graph(tmp_path):
    from cuda.pathfinder import find_nvidia_header_directory

    stand_in = Path(__file__).with_name("gpu_simulator") / "libcuda.c"
    headers, library = find_nvidia_header_directory("cudart"), tmp_path / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-I", headers, stand_in, "-o", library], check=True)
    compiler.compile_all(decoding_program().sources, 86)  # as NVRTC itself would load the stand-in
    result = subprocess.run(
        [sys.executable, "-u", "-c", DRIVING],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert result.stdout.splitlines() == [
        "forget_blocks 40 256 7f0012345600 0x5555555555",
        "decode_blocks 40 384 7f0012345600 0x5555555555",
        "destroyed",
        "CUDA has failed with CUDA_ERROR_OUT_OF_MEMORY; --device cpu does without it",
    ], result.stderr


class Rows(Schema):
    counts = ("fft_pieces", "fft_stages")
    x = given(c64, "row fft")
    y = given(c64, "row fft")
    sums = given(f32, "row")


def run(device, kernel, x):
    gpu, (rows, size) = gpu_for(device), x.shape
    y, sums = gpu.empty(rows, size, dtype=torch.cfloat), gpu.empty(rows, dtype=torch.float)
    binding = Binding(Rows, [], row=rows, **fft_sizes(size))
    borrow(gpu, binding, x=x.to(device), y=y, sums=sums).replay(Program(Rows, [Step(kernel)]))
    return y.cpu(), sums.cpu()


def fft(k, w):
    for row, piece in k.blocks(w.size.row, w.size.fft_pieces):
        for m, value in transform(k, w.size, piece, lambda n, row=row: w.x[row, n]):
            w.y[row, m] = value


@pytest.mark.parametrize("size", [1, 17, 64, 96, 1536, 4096, 8192])
def test_the_fft_equals_numpys(size, gpu, rng):
    x = torch.randn(2, size, dtype=torch.cfloat, generator=rng)
    np.testing.assert_allclose(run(gpu, fft, x)[0], np.fft.fft(x), atol=2e-5 * size**0.5)


def overrunning(k, w):
    for row, n in k.everywhere(w.size.row, w.size.fft):
        w.y[row, n] = w.x[row, n + 1]


def diverging(k, w):
    for row in k.blocks(w.size.row):
        with k.when(k.thread < 40):
            w.sums[row] = k.block_sum([w.x[row, 0].re])


def racing(k, w):
    for row, n in k.everywhere(w.size.row, w.size.fft):
        w.y[row, 0] = w.x[row, n]


def reading_too_soon(k, w):
    shared = k.shared(f32, 4)
    for row in k.blocks(w.size.row):
        for _ in k.threads(1):
            w.sums[row] = shared[0]


def test_the_simulator_shows_overruns_divergence_races_and_unwritten_memory(simulated, rng):
    x = torch.randn(2, 64, dtype=torch.cfloat, generator=rng)
    for kernel in (overrunning, diverging):
        with pytest.raises(RuntimeError, match=f"{kernel.__name__} overruns or diverges"):
            run(DEVICE, kernel, x)
    forwards, backwards = (run(DEVICE, racing, x)[0][0, 0] for simulated.reverse in (False, True))
    assert forwards != backwards
    assert all(part.isnan().all() for part in run(DEVICE, reading_too_soon, x))
