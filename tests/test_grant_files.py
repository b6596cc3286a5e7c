"""Grants as people save them, base stations' logs, and the commands around a cell."""

import codecs
import json
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.io.zeromq import pmt
from argand.io.zeromq.sockets import Listener
from argand.stream import Samples
from argand.waveform import load_waveform
from argand.waveform.nr.gnb_logs import read_gnb_log
from argand.waveform.nr.grants import grant_of
from argand_sim.datasets.shards import DataSet
from cell_support import (
    blocks_of,
    cell_of,
    delivered,
    grant,
    on_air,
    random_grants,
    receive_cell,
    write_cell,
)
from support import (
    ANY_PORT,
    ARGAND,
    DEADLINE_S,
    ROOT,
    add,
    argand,
    assert_refused,
    nr_waveform,
    read_packets,
    tshark,
    write_recipe,
)

OCUDU_INFO = (
    "2026-05-04T10:00:00.123456 [PHY     ] [I] [   258.{slot}] PUSCH: rnti=0x4601 harq_id=3 "
    "prb=[4, 11) symb=[0, 14) mod=16QAM rv={rv} tbs=277 crc={crc} iter=2.0 {uci}sinr=21.3dB\n"
)
OCUDU_DETAILS = """
    bwp=[2, 25) oack=2 ocsi1=7 part2=entries=0 alpha=0.8 betas=[12.625,_6.25,_6.25] tcr=0.6016
    bg=BG2 new_data=true n_id=5 dmrs_mask={2,_11} tbs_lbrm=159749bytes slot=258.8 nof_layers=2
    n_scr_id=6 n_scid=true n_cdm_g_wd=1 dmrs_type=1
"""
OAI = (
    "\x1b[0m[NR_MAC] ULSCH/PUSCH:  258. 2 RNTI 4601 UL sched  258. 8 DCI L 2 start  4 RBS   7 "
    "startSymbol  0 nb_symbol 13 dmrs_pos 421 MCS Table  3 MCS 15 nrOfLayers  1 "
    "num_dmrs_cdm_grps_no_data  2 TBS  277 HARQ PID  3 round 1 RV 2 NDI 1 est    900 sched    277\n"
)


def ocudu(slot=8, rv=0, crc="OK", uci=""):
    return OCUDU_INFO.format(slot=slot, rv=rv, crc=crc, uci=uci)


def converted(*lines):
    entries = [*read_gnb_log("".join(lines).splitlines(keepends=True))]
    return [grant_of(entry.keys) for entry in entries], entries[-1].lacking


def test_ocudus_info_lines_give_the_mcs_by_size_and_retransmissions_by_crc():
    decided = "[SCHED] [I] [258.4] Slot decisions: UL: ue=0 rnti=0x4601 h_id=3 newtx=true rv=0\n"
    lines = ocudu(5, crc="KO"), ocudu(6, crc="KO"), decided, ocudu(7), ocudu(8, uci="ack=10 ")
    grants, lacking = converted(*lines)
    assert [each.new_data for each in grants] == [True, False, True, True]
    usual = {"rnti": 0x4601, "rb_start": 4, "rb_count": 7, "mcs": 15, "harq_id": 3}
    control = {"ack_bits": 2, "uci_alpha": 1, "beta_ack": 20}
    assert grants[3] == grant(258 * 20 + 8, tbs_bits=2216, **usual, **control)
    assert {"new_data", "dmrs_ports", "mapping_type", "beta_ack"} <= lacking.keys()


def test_ocudus_debug_lines_give_everything_else():
    details = [
        f"  {field.replace('_6', ' 6').replace('_11', ' 11')}\n" for field in OCUDU_DETAILS.split()
    ]
    (found,), lacking = converted(ocudu(), *details, "2026 [MAC] [D] something else\n")
    wanted = {
        "rb_start": 6,
        "mcs": 15,
        "dmrs_ports": (0, 1),
        "ack_bits": 2,
        "csi1_bits": 7,
        "uci_alpha": 0.8,
        "beta_ack": 12.625,
        "base_graph": 2,
        "tbs_lbrm_bits": 8 * 159749,
        "data_scrambling_id": 5,
        "dmrs_scrambling_id": 6,
        "dmrs_nscid": 1,
        "cdm_groups_without_data": 1,
        "dmrs_additional_position": 1,
    }
    assert {key: getattr(found, key) for key in wanted} == wanted
    assert lacking.keys() == {"mcs and mcs_table", "mapping_type", "dmrs_ports"}


def test_openairinterfaces_lines_give_the_scheduled_slot_and_mapping_type_b():
    (found,), lacking = converted(OAI)
    assert (found.sfn, found.slot, found.rnti, found.tbs_bits) == (258, 8, 0x4601, 2216)
    assert (found.mapping_type, found.dmrs_additional_position) == ("B", 2)
    assert (found.mcs_table, found.transform_precoding, found.new_data) == (1, True, False)
    assert any("ack_bits" in name for name in lacking)


def test_a_piped_logs_grant_does_not_wait_for_the_next_line():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*ARGAND, "grants", "-"], **pipes) as process:
        print(ocudu(), end="", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["sfn"] == 258
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_S) == 130


def test_a_log_converts_past_its_bad_lines_and_then_decodes(tmp_path):
    lines = [ocudu(1), ocudu(2).replace("prb=[4, 11) ", ""), "noise\xff\n", ocudu(3), ocudu(4)[:90]]
    (tmp_path / "gnb.log").write_text("".join(lines), "latin-1", newline="\r\n")
    words = "grants", tmp_path / "gnb.log", "-o", tmp_path / "grants.jsonl", "--bwp-start", 3
    said = argand(*words, "--set", "dmrs_ports=[2]").stderr
    assert "line 2 is skipped: it has no prb" in said
    assert "line 5 is skipped" in said
    assert "lacks new_data" in said
    assert "lacks dmrs_ports" not in said
    keys = {"rnti": 0x4601, "rb_start": 7, "rb_count": 7, "mcs": 15, "dmrs_ports": (2,)}
    sender = cell_of(tmp_path / "sender", [grant(n, **keys) for n in (1, 3)])
    cell = load_waveform(write_cell(tmp_path))
    assert delivered(receive_cell(cell, on_air(sender))) == blocks_of(sender)
    assert_refused(argand(*words, check=False), "exists")
    assert_refused(argand("grants", tmp_path / "cell.toml", check=False), "no usable PUSCH")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not JSON"),
        (b"[1]", "table"),
        (b"x" * 9000, "bytes long"),
        ({"rb_cuont": 3}, "rb_count"),
        ({"rb_start": 20}, "the carrier has 24"),
        ({"slot": 20}, "slot"),
        ({"mcs": 30}, "mcs"),
        ({"mcs": 30, "new_data": False, "harq_id": 7}, "tbs_bits"),
        ({"symbol_start": 4, "symbol_count": 6}, "mapping type A"),
        ({"dmrs_ports": [0, 0]}, "differ"),
        ({"dmrs_ports": [-1]}, "dmrs_ports"),
        ({"mapping_type": "B", "symbol_count": 1, "dmrs_type": 2, "dmrs_ports": [3]}, "group 0"),
        ({"ack_bits": 3}, "uci_alpha"),
        ({"frequency_hopping": True}, "hopping"),
        ({"version": 2}, "version"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grant_is_named_by_its_line_and_the_rest_decodes(line, cause, tmp_path, caplog):
    grants = [grant(0), grant(2)]
    sender = cell_of(tmp_path / "sender", grants)
    if isinstance(line, dict):
        line = json.dumps(msgspec.to_builtins(grant(1)) | line).encode()
    first, last = map(msgspec.json.encode, grants)
    cell = cell_of(tmp_path, [])
    (tmp_path / "grants.jsonl").write_bytes(
        codecs.BOM_UTF8 + b"\r\n".join([first, b"", line, last])
    )
    assert delivered(receive_cell(cell, on_air(sender))) == blocks_of(sender)
    (message,) = caplog.messages
    assert "line 3 is skipped" in message
    assert cause in message


@pytest.mark.parametrize(
    "stages",
    [
        ["synchroniser", "estimator", "equaliser", "decoder"],
        ["synchroniser", "equaliser", "decoder", ("frames-out", {"url": "inproc://unused"})],
    ],
    ids=["estimator", "frames-out"],
)
def test_blocks_that_need_one_format_refuse_grants(stages, tmp_path):
    graph = add(Graph(write_cell(tmp_path, [grant(0)])), "payloads", "transmitter")
    for stage in stages:
        kind, settings = (stage, {}) if isinstance(stage, str) else stage
        graph.add(kind, **settings)
    with pytest.raises(ArgandError, match="not one with grants"):
        graph.build()


def test_a_simulated_cell_goes_from_its_schedule_to_wireshark(tmp_path):
    cell = write_cell(tmp_path)
    argand("schedule", cell, "--slots", 12, "--with", "harq", "--with", "control", "--mcs", 8, 16)
    sizes = [*load_waveform(cell).payload_sizes()]
    # A short buffer status report, and then padding.
    pdus = [bytes([0x3D, n, 0x3F]).ljust(size, b"\0") for n, size in enumerate(sizes)]
    (tmp_path / "pdus").write_bytes(b"".join(pdus))
    air = tmp_path / "air.sigmf-meta"
    argand(
        "simulate", "-w", cell, "-o", air, "--input", tmp_path / "pdus", "--user", "cfo_hz=[0,500]"
    )
    outputs = {"pcap": "c.pcap", "packets": "p.jsonl", "payloads": "b", "report": "r.png"}
    words = [f"--{option}={tmp_path / name}" for option, name in outputs.items()]
    argand("receive", air, "-w", cell, *words, "--annotate", "--symbols", tmp_path / "s.sigmf-meta")
    assert (tmp_path / "b").read_bytes() == b"".join(pdus)
    good = [packet for packet in read_packets(tmp_path / "p.jsonl") if packet["crc_ok"]]
    fields = "rnti", "sfn", "slot", "harqid", "control.bsr.bs-lcg0"
    rows = tshark(tmp_path / "c.pcap", *(f"mac-nr.{name}" for name in fields), "_ws.malformed")
    assert [[int(value, 0) for value in row[:-1]] for row in rows] == [
        [p["rnti"], p["sfn"], p["slot"], p["harq_id"], n] for n, p in enumerate(good)
    ]
    assert not any(row[-1] for row in rows)
    marks = json.loads((tmp_path / "air.annotated.sigmf-meta").read_text())["annotations"]
    assert len(marks) == 24
    symbols = np.fromfile(tmp_path / "s.sigmf-data", np.complex64)
    assert np.mean(abs(symbols) ** 2) == pytest.approx(1, abs=0.05)

    (tmp_path / "pdus").write_bytes(b"".join(pdus) + b"!")
    too_much = argand("transmit", tmp_path / "pdus", "-w", cell, "-o", air, "--force", check=False)
    assert_refused(too_much, f"room for only {len(pdus)} payloads")


def test_a_cells_pdus_carry_their_grant_and_leave_repeats_behind(tmp_path):
    control = {"ack_bits": 3, "uci_alpha": 1, "beta_ack": 8}
    path = write_cell(tmp_path, [grant(0, **control), grant(1, new_data=False), grant(2)])
    graph = add(Graph(path), "payloads", "transmitter", "channel", "synchroniser", "equaliser")
    graph.add("decoder").add("pdus-out", url=ANY_PORT, socket="push", ends=True).build()
    listener = Listener(graph.urls["pdus-out"], "pull", ends=True)
    with ThreadPoolExecutor() as pool:
        messages = pool.submit(lambda: [*filter(None, listener)])
        graph.run()
        facts = [pmt.Reader(parts[-1]).value()[0] for parts in messages.result()]
    assert [(each["slot"], len(each.get("ack", ""))) for each in facts] == [(0, 3), (2, 0)]


def test_fixed_users_go_to_wireshark_too_and_other_waveforms_are_refused(tmp_path):
    def capture(waveform):
        graph = Graph(waveform).add("payloads", frames=3, message="?").add("transmitter")
        add(graph, "channel", "synchroniser", "equaliser", "decoder")
        graph.add("pcap", path=tmp_path / "c.pcap").run()

    with pytest.raises(ArgandError, match="nr-pusch"):
        capture("burst-1x1")
    capture(nr_waveform())
    rows = tshark(tmp_path / "c.pcap", "mac-nr.rnti", "frame.time_relative")
    assert [(int(rnti, 0), round(1e4 * float(s))) for rnti, s in rows] == [(3, 0), (3, 5), (3, 10)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"cell_id": 78}, "No pilots"), ({"data_scrambling_id": 1}, "Wrong grants")],
)
def test_a_cell_that_does_not_decode_is_diagnosed(keys, cause, tmp_path):
    path = write_cell(tmp_path, random_grants(tmp_path, 30, users=3, features=["short"]))
    argand("simulate", "-w", path, "-o", air := tmp_path / "air.sigmf-meta")
    assert cause in argand("receive", air, "-w", write_cell(tmp_path, **keys)).stderr


def test_a_block_counts_as_lost_only_if_no_transmission_delivers_it(tmp_path):
    grants = [
        grant(0, mcs=16),
        grant(1, mcs=16, rv=2, new_data=False),
        grant(2, mcs=27),
        grant(3, mcs=2),
    ]
    path = write_cell(tmp_path, grants)
    air = tmp_path / "air.sigmf-meta"
    argand("simulate", "-w", path, "-o", air, "--channel", "awgn", "--snr-db", 6)
    result = argand("receive", air, "-w", path, "--payloads", tmp_path / "b", check=False)
    assert result.returncode == 1
    assert "lacks packets: 1 failed the CRC" in result.stderr


def test_a_data_set_of_a_cell_is_y_equals_hx_plus_n_and_decodes(tmp_path):
    keys = {"subcarrier_spacing_hz": 15e3, "frequency_shift_7p5khz": True}
    grants = random_grants(tmp_path, 8, keys, features=["harq", "short"], mcs=(0, 9))
    write_cell(tmp_path, grants, **keys)
    recipe = write_recipe(tmp_path, "cell.toml", "frames = 8\nframes_per_shard = 5")
    argand("dataset", recipe, "-o", tmp_path / "set")
    (tmp_path / "grants.jsonl").unlink()
    data = DataSet(tmp_path / "set")
    y, x, h, noise_power = data.read([*range(8)])[:4]
    left = (y - (h * x[:, None]).sum(2)).abs().square().mean()
    assert float(left / noise_power.mean()) == pytest.approx(1, abs=0.05)
    shards = sorted((tmp_path / "set").glob("shard-?????.sigmf-data"))
    samples = np.concatenate([np.fromfile(path, np.complex64) for path in shards]).reshape(-1, 2)
    packets = receive_cell(data.waveform, [Samples(samples)])
    assert len(delivered(packets)) == sum(each.new_data for each in grants)
    assert_refused(
        argand("train", tmp_path / "set", "-o", tmp_path / "w.safetensors", check=False), "grants"
    )


def test_nothing_compiles_or_loads_once_a_stream_has_started(tmp_path):
    script = f"""
        from pathlib import Path
        from numba.core.dispatcher import Dispatcher
        from argand.graphs import Graph, block_type
        from argand.stream import Samples, Source
        from argand_sim.scheduler import FEATURES
        from cell_support import *
        from support import Keep, add

        folder = Path({str(tmp_path)!r})
        cell = cell_of(folder, random_grants(folder, 80, users=3, features=FEATURES, mcs=(0, 28)))
        users = {{"cfo_hz": (0, 600, -600), "delay_samples": (0, 30, 5)}}
        source = Source([Samples(on_air(cell, snr_db=16, users=users))], live=True)
        source.antennas = 2
        graph = Graph(cell).add(block_type(gives="samples")(lambda: source))
        add(graph, "synchroniser", "equaliser", "decoder", Keep).prepare()
        compile = Dispatcher.compile
        Dispatcher.compile = lambda self, types: print(self) or compile(self, types)
        graph.run()
        print(sorted({{packet.outcome for packet in graph["Keep"].packets}}))
    """
    words = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(words, cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.stdout == "['failed', 'ok', 'repeat']\n", result.stderr
