"""Grants from the logs of base stations: OCUDU's (formerly srsRAN's), and OpenAirInterface's.

Their forms are those of the programs' source code. Both give a block's size in bytes.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, product
from typing import Any, NamedTuple

from argand.errors import ArgandError
from argand.waveform.nr.carrier import SYMBOLS
from argand.waveform.nr.dmrs import Dmrs
from argand.waveform.nr.mcs import MCS_TABLES, block_bits, mcs_rows

_OCUDU_PUSCH = re.compile(r"\[\s*(\d+)\.(\d+)\]\s+PUSCH: ")
_OCUDU_DECISION = re.compile(r"(?:UL|UE PUSCH): [^\n]*?rnti=(0x\w+) h_id=(\d+)(.*?)(?=UL: |$)")
_OCUDU_FIELD = re.compile(r"(\w+)=(\[[^\])]*[\])]|\{[^}]*\}|\S+)")
_OAI_PUSCH = re.compile(r"ULSCH/PUSCH:.* UL sched ")
_OAI_FIELD = re.compile(
    r"\b(RNTI|start|RBS|startSymbol|nb_symbol|dmrs_pos|MCS Table|MCS|nrOfLayers"
    r"|num_dmrs_cdm_grps_no_data|TBS|HARQ PID|round|RV) +([0-9a-fA-F]+)\b"
)
_OAI_TABLES = {0: (1, False), 1: (2, False), 2: (3, False), 3: (1, True), 4: (3, True)}
_BITS = {"QPSK": 2, "16QAM": 4, "64QAM": 6, "256QAM": 8}
_UNLIMITED_BYTES = 3168  # what OCUDU logs as tbs_lbrm where it limits nothing
_USUAL_BETAS, _FIELDS = (20.0, 6.25, 6.25), ("ack", "csi1", "csi2")
_MOST_ENTRY_LINES = 200
_FROM_WAVEFORM = "taken from the waveform"


class Entry(NamedTuple):
    """What one PUSCH's lines say.

    Attributes:
        line: the number of the first.
        keys: its grant's; or why it has none.
        lacking: the keys that the log does not state, and what stands in for each.
    """

    line: int
    keys: dict[str, Any] | ArgandError
    lacking: dict[str, str]


def read_gnb_log(lines: Iterable[str | None]) -> Iterator[Entry]:
    """Each PUSCH in a log of either kind. All other lines are passed over.

    None among the lines says that their writer has paused, and so has ended an entry.
    """
    ocudu = _Ocudu()
    for number, text in _joined(lines):
        lacking: dict[str, str] = {}
        try:
            keys = _oai(text, lacking) if _OAI_PUSCH.search(text) else ocudu.read(text, lacking)
        except ArgandError as error:
            yield Entry(number, error, {})
        except KeyError as error:
            yield Entry(number, ArgandError(f"it has no {error.args[0]}"), {})
        except (ValueError, OverflowError) as error:
            yield Entry(number, ArgandError(f"a field cannot be read: {error}"), {})
        else:
            if keys:
                yield Entry(number, keys, lacking)


def _joined(lines: Iterable[str | None]) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. One of OCUDU's PUSCHs takes in the indented ones after it."""
    number, first, held = 0, 0, list[str]()
    for given in chain(lines, [None]):
        number, line = number + (given is not None), given or "pause"
        if held and line[0] in " \t" and len(held) < _MOST_ENTRY_LINES:
            held.append(line.strip())
            continue
        if held:
            yield first, " ".join(held)
        first, held = number, [line.strip()] if _OCUDU_PUSCH.search(line) else []
        if not held:
            yield number, line


def _numbers(text: str) -> list[float]:
    return [float(each) for each in re.findall(r"\d+\.?\d*", text)]


def _span(text: str) -> tuple[int, int]:
    """The start and the length of a range such as [4, 11)."""
    first, end = map(int, _numbers(text))
    return first, end - first


class _Ocudu:
    """At the info level, the scheduler's lines and earlier CRCs fill in for the PHY's."""

    def __init__(self) -> None:
        self._decided: dict[tuple[int, int], dict[str, str]] = {}
        self._failed_bits: dict[tuple[int, int], int] = {}

    def read(self, text: str, lacking: dict[str, str]) -> dict[str, Any] | None:
        if not (head := _OCUDU_PUSCH.search(text)):
            for rnti, harq_id, rest in _OCUDU_DECISION.findall(text):
                process = int(rnti, 16) % 2**16, int(harq_id) % 32
                self._decided[process] = dict(_OCUDU_FIELD.findall(rest))
            return None
        said = dict(_OCUDU_FIELD.findall(text, head.end()))
        keys: dict[str, Any] = {"sfn": int(head[1]), "slot": int(head[2])}
        keys["rnti"] = int(said["rnti"], 16)
        keys["harq_id"] = int(said.get("h_id") or said["harq_id"])
        process = keys["rnti"], keys["harq_id"]
        decided = self._decided.pop(process, {})
        keys["rb_start"], keys["rb_count"] = _span(said["prb"])
        keys["rb_start"] += _span(said["bwp"])[0] if "bwp" in said else 0
        keys["symbol_start"], keys["symbol_count"] = _span(said["symb"])
        keys["rv"], keys["tbs_bits"] = int(said["rv"]), _payload_bits(said.get("tbs", "0"))
        keys["new_data"] = self._is_new(said | decided, keys, lacking)
        self._failed_bits[process] = keys["tbs_bits"] * (said.get("crc") != "OK")
        keys["dmrs_ports"] = _ports(said.get("nof_layers") or decided.get("nof_layers"), lacking)
        keys |= _ocudu_pilots(said, keys, lacking) | _ocudu_control(said, lacking)
        return keys | _ocudu_coding(said, keys, lacking)

    def _is_new(self, said: dict[str, str], keys: dict[str, Any], lacking: dict[str, str]) -> bool:
        if flag := said.get("new_data") or said.get("newtx"):
            return flag.startswith("true")
        if "nrtx" in said:
            return not int(said["nrtx"])
        lacking["new_data"] = "inferred from rv, and from the process's last size and CRC"
        last_bits = self._failed_bits.get((keys["rnti"], keys["harq_id"]))
        return not keys["rv"] and last_bits != keys["tbs_bits"]


def _payload_bits(size: str) -> int:
    if not (bits := 8 * int(size)):
        raise ArgandError("a PUSCH without data is not supported")
    return bits


def _ports(layers: str | None, lacking: dict[str, str]) -> list[int]:
    lacking["dmrs_ports"] = "one for each layer, from 0 up" if layers else "one layer, on port 0"
    return [*range(min(int(layers or 1), 5))]


def _ocudu_pilots(
    said: dict[str, str], keys: dict[str, Any], lacking: dict[str, str]
) -> dict[str, Any]:
    if "dmrs_mask" not in said:
        lacking |= {"mapping_type": "A, if the symbols allow it", "transform_precoding": "false"}
        lacking |= {"the other dmrs_* keys and data_scrambling_id": _FROM_WAVEFORM}
        lacking |= {"the bandwidth part": "taken to start at resource block 0"}
        return {"mapping_type": "AB"[keys["symbol_start"] > 0 or keys["symbol_count"] < 4]}
    mask = said["dmrs_mask"]
    is_list = mask.startswith(("{", "["))
    symbols = _numbers(mask) if is_list else [n for n in range(SYMBOLS) if int(mask, 2) >> n & 1]
    found = _pilot_keys(tuple(symbols), keys["symbol_start"], keys["symbol_count"], lacking)
    names = {
        "n_id": "data_scrambling_id",
        "n_scr_id": "dmrs_scrambling_id",
        "n_cdm_g_wd": "cdm_groups_without_data",
        "dmrs_type": "dmrs_type",
        "n_rs_id": "dmrs_identity",
    }
    for name in names.keys() & said.keys():
        found[names[name]] = int(said[name].lower().removeprefix("type"))
    if "n_scid" in said:
        found["dmrs_nscid"] = int(said["n_scid"] in ("true", "1"))
    return found | {"transform_precoding": "n_rs_id" in said}


def _ocudu_control(said: dict[str, str], lacking: dict[str, str]) -> dict[str, Any]:
    """A size that is not stated is that of the bits which the base station has read."""
    keys: dict[str, Any] = {}
    betas = _numbers(said["betas"]) if "betas" in said else _USUAL_BETAS
    for name in _FIELDS:
        if bits := int(said.get(f"o{name}") or len(said.get(name, ""))):
            if f"o{name}" not in said and said[name].strip("0123"):
                raise ArgandError(f"it does not tell the size of {name}")
            keys[f"{name}_bits"] = bits
    if keys:
        keys["uci_alpha"] = float(said.get("alpha", 1))
        for name, beta in zip(_FIELDS, betas, strict=True):
            if name == "ack" or f"{name}_bits" in keys:
                keys[f"beta_{name}"] = beta
    if keys and "betas" not in said:
        lacking |= {key: f"{value:g}" for key, value in keys.items() if not key.endswith("_bits")}
    return keys


def _ocudu_coding(
    said: dict[str, str], keys: dict[str, Any], lacking: dict[str, str]
) -> dict[str, Any]:
    if not (bits := _BITS.get(said["mod"])):
        raise ArgandError(f"the modulation {said['mod']} is not supported")
    if "tcr" in said:
        lacking["mcs and mcs_table"] = "looked up from the modulation and the rate"
        table, mcs = _nearest_mcs(bits, float(said["tcr"]), keys["transform_precoding"])
    else:
        lacking["mcs and mcs_table"] = "looked up from the modulation and the block's size"
        shape = keys["rb_count"], keys["symbol_count"], len(keys["dmrs_ports"])
        table, mcs = _mcs_of_size(bits, keys["tbs_bits"], *shape)
    found: dict[str, Any] = {"mcs": mcs, "mcs_table": table}
    if "bg" in said:
        found["base_graph"] = int(said["bg"][-1])
    limit_bytes = int(said.get("tbs_lbrm", "0").removesuffix("bytes"))
    if limit_bytes not in (0, _UNLIMITED_BYTES):
        found["tbs_lbrm_bits"] = 8 * limit_bytes
    return found


def _rated(bits: int, is_spread: bool) -> Iterator[tuple[int, int, float]]:
    """The table, index and rate of each MCS that has this modulation."""
    for table in MCS_TABLES:
        for index, row in enumerate(mcs_rows(table, is_spread)):
            if row.bits == bits and row.rate:
                yield table, index, row.rate


def _nearest_mcs(bits: int, rate: float, is_spread: bool) -> tuple[int, int]:
    return min(_rated(bits, is_spread), key=lambda row: abs(row[2] - rate))[:2]


@lru_cache(4096)
def _mcs_of_size(bits: int, size: int, blocks: int, symbols: int, layers: int) -> tuple[int, int]:
    """The first that gives the size with a likely number of pilot symbols, or else the nearest."""
    if blocks < 1 or not 1 < symbols <= SYMBOLS:
        raise ArgandError("its prb or symb leaves no room for a block")
    elements = [12 * blocks * (symbols - pilots) for pilots in (3, 2, 1, 4) if pilots < symbols]
    for count, (table, index, rate) in product(elements, _rated(bits, False)):
        if block_bits(bits, rate, layers, blocks, count) == size:
            return table, index
    return _nearest_mcs(bits, size / (elements[0] * bits * layers), False)


def _pilot_keys(
    symbols: tuple[float, ...], start: int, count: int, lacking: dict[str, str]
) -> dict[str, Any]:
    lacking["mapping_type"] = "inferred from the pilots' symbols"
    if not (keys := _placing(symbols, start, count)):
        raise ArgandError(f"no setting puts pilots on the symbols {[*map(int, symbols)]}")
    return dict(keys)


@lru_cache(256)
def _placing(symbols: tuple[float, ...], start: int, count: int) -> dict[str, Any] | None:
    """Settings that put the pilots there. Any that do are as good as the cell's own."""
    for mapping_type, length, first, added in product("AB", (1, 2), (2, 3), range(4)):
        keys = {
            "dmrs_length": length,
            "dmrs_first_symbol": first,
            "dmrs_additional_position": added,
        }
        with suppress(ArgandError):
            if Dmrs(**keys).symbols(mapping_type, start, count) == symbols:
                return {"mapping_type": mapping_type, **keys}
    return None


def _oai(text: str, lacking: dict[str, str]) -> dict[str, Any]:
    said = dict(_OAI_FIELD.findall(text))
    if not (when := re.search(r"UL sched +(\d+)\. *(\d+)", text)):
        raise ArgandError("it has no slot after UL sched")
    table, is_spread = _OAI_TABLES.get(int(said.get("MCS Table", 0)), (0, False))
    start, count = int(said["startSymbol"]), int(said["nb_symbol"])
    mask = int(said["dmrs_pos"], 16)
    keys = {
        "sfn": int(when[1]),
        "slot": int(when[2]),
        "rnti": int(said["RNTI"], 16),
        "rb_start": int(said["start"]),
        "rb_count": int(said["RBS"]),
        "mcs": int(said["MCS"]),
        "mcs_table": table,
        "dmrs_ports": _ports(said.get("nrOfLayers"), lacking),
        "symbol_start": start,
        "symbol_count": count,
        "transform_precoding": is_spread,
        "harq_id": int(said["HARQ PID"]),
        "new_data": not int(said["round"]),
        "rv": int(said["RV"]),
        "tbs_bits": _payload_bits(said["TBS"]),
    }
    keys |= _pilot_keys(tuple(n for n in range(SYMBOLS) if mask >> n & 1), start, count, lacking)
    if groups := said.get("num_dmrs_cdm_grps_no_data"):
        keys["cdm_groups_without_data"] = int(groups)
    else:
        lacking["cdm_groups_without_data"] = _FROM_WAVEFORM
    if "MCS Table" not in said:
        lacking["mcs_table"] = "1"
    if table == 2 or "MCS Table" not in said:
        lacking["transform_precoding"] = "false"
    lacking["ack_bits, csi1_bits and csi2_bits"] = "0, so a block with control bits may fail"
    lacking["dmrs_type, dmrs_scrambling_id, dmrs_nscid and data_scrambling_id"] = _FROM_WAVEFORM
    lacking["the bandwidth part"] = "taken to start at resource block 0"
    return keys
