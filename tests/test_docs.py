"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest

from argand.graphs import load_graph
from argand.waveform import load_waveform
from argand_sim.datasets.recipes import Recipe
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("benchmarks/*/*.md")]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(text, id=p.stem) for p in PAGES for text in pattern.findall(p.read_text())]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run_and_check_their_results(code, tmp_path):
    assert "assert" in code
    (path := tmp_path / "example.py").write_text(code)
    runpy.run_path(str(path))


@pytest.mark.parametrize("text", [b for b in blocks("toml") if ".npz" not in b.values[0]])
def test_toml_examples_load(text, tmp_path):
    (path := tmp_path / "example.toml").write_text(text)
    if "[blocks." in text:
        load_graph(path).check()
    else:
        assert (load_waveform(path) if "kind" in text else Recipe(path).waveform).payload_bytes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
