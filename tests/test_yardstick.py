"""The yardstick end to end, on a small case of its own: Sionna sends, and Argand decodes."""

import json
import shlex
import subprocess
import sys

from support import ARGAND, ROOT

CASE = """seed = 1
slots = 20
first_slot = 11
snr_db = [13, 20]
cfo_hz = -9000
antennas = 4
channel = [{ model = "CDL-B", delay_spread_ns = 150, doppler_hz = 200 }]

[waveform]
kind = "nr-pusch"
carrier_frequency_hz = 1.9e9
subcarrier_spacing_hz = 30e3
resource_blocks = 11
cell_id = 44
dmrs_type = 2
dmrs_additional_position = 2
cdm_groups_without_data = 1

[[waveform.user]]
rnti = 8
dmrs_ports = [0, 1]
mcs_table = 1
mcs = 12
"""


def test_sionnas_uplink_is_decoded(tmp_path):
    (tmp_path / "case.toml").write_text(CASE)
    (tmp_path / "case.peer.json").write_text('{"first_bytes": null, "receivers": {}}')
    words = [
        sys.executable,
        ROOT / "benchmarks" / "yardstick" / "yardstick.py",
        "score",
        "case.toml",
    ]
    words += ["air", "--command", shlex.join([*ARGAND, "receive"])]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["argand"].items() >= {"delivered": 20, "wrong": 0}.items()
