"""What all CPU kernels rest on: the cache's identity, the vector width and the matrix product."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from argand.kernels import target
from argand.kernels.cpu.algebra import convolve
from argand.kernels.lanes import WIDTH
from support import DEADLINE_S

SOURCES = {
    "argand/kernels/top.py": "from argand.kernels.inner.middle import name\n",
    "argand/kernels/inner/__init__.py": "",
    "argand/kernels/inner/middle.py": "from argand.phy.deep import (\n    first,\n    second,\n)\n",
    "argand/phy/deep/__init__.py": "",
    "argand/phy/deep/second.py": "from argand.kernels.top import name\n",
    "argand/phy/deep/unused.py": "",
}


@pytest.mark.parametrize("changed", [name for name in SOURCES if "inner/__init__" not in name])
def test_the_digest_follows_imports_into_subfolders(changed, tmp_path, monkeypatch):
    def digest(root, added):
        monkeypatch.setattr(target, "_ROOT", root)
        for name, text in SOURCES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + added * (name == changed))
        return target.source_digest(root / "argand/kernels/top.py")

    before, after = digest(tmp_path / "before", ""), digest(tmp_path / "after", "LIMIT = 2\n")
    assert (before == after) == ("unused" in changed)


def test_kernels_import_the_package_only_in_ways_that_the_digest_follows():
    package = target._ROOT / "argand"
    for source in (package / "kernels").rglob("*.py"):
        lines = source.read_text("utf-8").splitlines()
        assert not any(line.startswith(("import argand", "from .")) for line in lines), source


OTHER_WIDTH = """
import sys
import numpy as np
from numba import typeof
from argand.kernels.lanes import WIDTH
from argand.kernels.traced.detection import detect_stored
from argand.kernels.traced.equations import DetectorArrays
from argand.kernels.traced.lmmse import lmmse
from argand.kernels.tracing import ONE_ROW, compile_step

def ones(*shape, dtype=np.float32):
    return np.ones((1, 1, *shape, 19), dtype)

tables = np.array([2]), np.float32([0.5**0.5]), np.zeros((0, 0), np.float32)
work = DetectorArrays(2 * ones(3), ones(2), *tables, ones(dtype=np.complex64), ones(), ones(2))
step, arguments = compile_step(detect_stored, 1, lmmse), (np.array([[0, 0, 19]]), ONE_ROW, work)
step.compile(signature := tuple(map(typeof, arguments)))
if WIDTH == 8:
    step(*arguments)
    np.testing.assert_allclose(work.symbols, 1 + 1j, rtol=1e-5)
    np.testing.assert_allclose(work.error_var, 0.5, rtol=1e-5)
print(WIDTH, "zmm" in step.inspect_asm(signature))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has two vector widths")
def test_a_step_compiles_at_the_other_vector_width(tmp_path):
    """It is also run if that is the narrower one."""
    name, features, expected = {
        8: ("skylake-avx512", "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl", "16 True\n"),
        16: ("haswell", "+avx2,+fma", "8 False\n"),
    }[WIDTH]
    settings = {"CPU_NAME": name, "CPU_FEATURES": features, "CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", OTHER_WIDTH],
        env=os.environ | {f"NUMBA_{key}": value for key, value in settings.items()},
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert result.stdout == expected, result.stderr


@pytest.mark.parametrize("rows", [1, 4, 7])
@pytest.mark.parametrize("vectors", [1, 2, 3])
def test_convolve_equals_pytorchs(rows, vectors, rng):
    weight, values = (
        torch.randn(rows, 5, 3, generator=rng),
        torch.randn(5, vectors * WIDTH + 4, generator=rng),
    )
    out = np.empty((rows, vectors * WIDTH), np.float32)
    convolve(out, weight.permute(2, 0, 1).numpy(), values.numpy(), 2)
    np.testing.assert_allclose(
        out, torch.nn.functional.conv1d(values, weight, dilation=2), atol=1e-5
    )
