"""Waveform kinds that other packages install."""

import os
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from argand.errors import ArgandError
from argand.fec.field_codes import Uncoded
from argand.waveform import (
    BurstWaveform,
    load_waveform,
)
from header_support import Listener, delivered
from support import ROOT, argand, payload_of, read_packets, receive, simulate

BEACON = """
from argand.waveform import BurstWaveform


class Beacon(BurstWaveform):
    def __init__(self, *, data_symbols: int = 20):
        super().__init__(
            streams=1, modulation="bpsk", sample_rate_hz=1e6, data_symbols=data_symbols
        )
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package that offers `Beacon` as a kind. Returns a waveform file of some keys."""

    def install(keys='kind = "beacon"', source=BEACON, name="beacon"):
        (info := tmp_path / "beacons-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: beacons\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[argand.waveforms]\n{name} = beacons:Beacon\n")
        (tmp_path / "beacons.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        (tmp_path / "w.toml").write_text(keys)
        return tmp_path / "w.toml"

    yield install
    sys.modules.pop("beacons", None)


def test_an_installed_kind_loads_from_a_file_and_carries_packets(install):
    waveform = load_waveform(install('kind = "beacon"\ndata_symbols = 30'))
    assert type(waveform).__name__ == "Beacon"
    assert waveform.layout.data.any(1).sum() == 30
    packets = receive(waveform, simulate(waveform, 2, snr_db=10))
    assert [packet.payload for packet in packets] == [*map(payload_of(waveform), range(2))]


def manuals_source():
    manual = (ROOT / "docs" / "waveforms.md").read_text().split("## A header of your own")[1]
    return re.search(r"```python\n(.*?)\ngraph = ", manual, re.DOTALL)[1]


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("(payload_bytes + 4)", "payload_bytes", "code takes 8000 bits, but its data have 1004"),
        ("after=header, ", "", "give its layout after=header"),
        ("(1, 2, 4, 6)", "(2, 3)", "a constellation's bits"),
        ("IS_USED & ~IS_PILOT", "~IS_PILOT", "training must cover"),
        ("== 0), CHIRP]", "== 0), CHIRP * (TONES % 2)]", "neighbouring bins"),
        ('"prefix_samples": 16', '"prefix_samples": 64', "a prefix"),
    ],
)
def test_mistakes_in_a_waveform_with_a_header_are_named(install, right, wrong, cause):
    with pytest.raises(ArgandError, match=cause):
        load_waveform(install(source=manuals_source().replace(right, wrong)))


def test_a_header_that_announces_no_body_is_counted(install):
    waveform = load_waveform(install(source=manuals_source()))
    air = np.vstack(waveform.transmit([b"a", b"bb", b"ccc"])).astype(np.complex64)
    whole = waveform.body_of
    waveform.body_of = lambda header: (
        replace(whole(header), code=Uncoded(0)) if header[0] == 2 else whole(header)
    )
    listener = Listener(waveform)
    assert delivered(listener(air), check_bytes=0) == [b"a", b"ccc"]
    assert listener.counts == {"frames with no body": 1}


def test_the_manuals_waveform_with_a_header_works_from_another_package(install, tmp_path):
    source = manuals_source()
    sending = install('kind = "beacon"\nbits = 6', source)
    (listening := tmp_path / "other.toml").write_text('kind = "beacon"')
    (tmp_path / "sent").write_bytes(sent := bytes(range(256)) * 9)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    air = "--input", "sent", "--cfo-hz", 40e3, "--antennas", 2, "-o", "air.sigmf-meta"
    argand("simulate", "-w", sending, *air, **there)
    outputs = "--payloads", "got", "--packets", "log.jsonl"
    argand("receive", "air.sigmf-meta", "-w", listening, *outputs, **there)
    assert (tmp_path / "got").read_bytes() == sent
    assert [packet["bits"] for packet in read_packets(tmp_path / "log.jsonl")] == [6] * 3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('kind = "beacon"\ndata_symbol = 30', "did you mean data_symbols"),
        ('kind = "beacon"\ndata_symbols = "many"', "data_symbols"),
        ('kind = "bacon"', "kind must be one of burst, grid, gr-ofdm, nr-pusch, wifi, beacon"),
    ],
)
def test_an_installed_kinds_keys_are_checked(install, keys, cause):
    with pytest.raises(ArgandError, match=cause):
        load_waveform(install(keys))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_package", "a_missing_package"),
        ("", "no attribute 'Beacon'"),
        ("class Beacon(", "never closed"),
        ("raise RuntimeError('no licence')", "no licence"),
        ("Beacon = 3", "not a Waveform"),
        ("from argand.waveform import Waveform\nclass Beacon(Waveform): ...", "decode, encode"),
        (BEACON.replace(": int", ": 'Count'"), "Count"),
    ],
    ids=["import", "name", "syntax", "raises", "no class", "abstract", "annotation"],
)
def test_a_broken_kind_is_refused_with_its_cause(install, source, cause):
    path = install(source=source)
    with pytest.raises(ArgandError, match=f"the kind beacon is installed but broken: .*{cause}"):
        load_waveform(path)
    assert load_waveform("burst-1x1").payload_bytes


def test_an_installed_kind_cannot_replace_a_built_in_one(install):
    install(name="burst")
    assert type(load_waveform("burst-1x1")) is BurstWaveform
