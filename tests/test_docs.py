"""The manual's examples run, its links lead somewhere, and its API reference is up to date."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from argand.graphs import load_graph
from argand.waveform import load_waveform
from argand_sim.cli.recipes import dataset
from argand_sim.datasets.loading import load_recipe
from support import DEADLINE_S, ROOT, argand, tshark, write_recipe

DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *sorted(DOCS.glob("*.md")), *ROOT.glob("benchmarks/*/*.md")]
FOLLOWED = DOCS / "tutorial.md", DOCS / "sounding.md"  # from top to bottom, as a reader would
_BLOCK = re.compile(r"(?:as\s+`(?P<file>[\w.]+)`:\s+)?```(?P<language>\w*)\n(?P<text>.*?)```", re.S)


def blocks(language):
    pages = (page for page in PAGES if page not in FOLLOWED)
    found = ((page, block) for page in pages for block in _BLOCK.finditer(page.read_text()))
    return [pytest.param(b["text"], id=page.stem) for page, b in found if b["language"] == language]


def follow(page, folder):
    """Save its files and run its commands, on a socket of this test's own. Returns their output."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = ""
    for block in _BLOCK.finditer(page.read_text()):
        if block["language"] != "sh":
            (folder / block["file"]).write_text(block["text"])
            continue
        script = block["text"].replace("tcp://127.0.0.1:5555", "ipc://air") + "wait"
        options = {"cwd": folder, "env": environment, "timeout": 2 * DEADLINE_S, "text": True}
        result = subprocess.run(["bash", "-ec", script], capture_output=True, **options)
        assert result.returncode == 0, result.stderr
        printed += result.stdout + result.stderr
    return printed


def test_the_tutorial_does_what_it_says(tmp_path):
    printed = follow(DOCS / "tutorial.md", tmp_path)
    first, *_, last = map(float, re.findall(r"validation (\S+)", printed))
    assert last < 0.94 * first
    rows = re.findall(r"^ +10 +\S+ \[.*?\] +(\S+)", printed, re.MULTILINE)
    ours, start, given, _ = map(float, rows)  # the symbol error rates at 10 dB
    assert given <= ours < 0.9 * start
    assert printed.count("hello ") == 200 and "CRC ok 200 (100.0%)" in printed
    assert (tmp_path / "curves.png").exists()


def test_a_channel_is_sounded_as_described(tmp_path):
    follow(DOCS / "sounding.md", tmp_path)
    assert (tmp_path / "channel.png").exists()


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run_and_check_their_results(code, tmp_path, monkeypatch):
    assert "assert" in code
    monkeypatch.chdir(tmp_path)
    if "indoor/" in code:
        dataset(write_recipe(tmp_path, settings="frames = 3"), Path("indoor"))
    (path := tmp_path / "example.py").write_text(code)
    runpy.run_path(str(path))
    if "beacons.npy" in code:
        argand("receive", "beacons.npy", "-w", "wifi", "--pcap", "beacons.pcap")
        fields = "wlan.ssid", "wlan.fcs.status", "_ws.malformed"
        assert tshark("beacons.pcap", *fields) == [[b"Argand".hex(), "1", ""]] * 10


@pytest.mark.parametrize("text", [b for b in blocks("toml") if ".npz" not in b.values[0]])
def test_toml_examples_load(text, tmp_path):
    (path := tmp_path / "example.toml").write_text(text)
    if "[blocks." in text:
        load_graph(path).check()
    elif "kind" in text:
        assert load_waveform(path).payload_bytes
    else:
        assert load_recipe(path).antennas


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_api_reference_is_that_of_the_docstrings():
    reference = runpy.run_path(str(DOCS / "make_api.py"))["reference"]()
    assert (DOCS / "api.md").read_text() == reference, "run python docs/make_api.py"
