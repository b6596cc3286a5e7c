"""A grant: one line of JSON that says what one user may send in one slot. See docs/cells.md."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from argand.errors import ArgandError
from argand.fec.control import MAX_CONTROL_BITS
from argand.settings import convert, drop_features
from argand.waveform.nr.carrier import MAX_RESOURCE_BLOCKS, PRECODING_KEYS, SYMBOLS, UNSUPPORTED

FRAME_NUMBERS = 1024
MAX_LINE_BYTES = 4096
MOST_PROCESSES = 4096
"""HARQ processes that are remembered, of all users together."""
_Bits = Annotated[int, Meta(ge=0, le=MAX_CONTROL_BITS)]
_Port = Annotated[int, Meta(ge=0, le=11)]
_Beta = Annotated[float, Meta(ge=0, le=126)]
_BlockBits = Annotated[int, Meta(ge=24, le=2**21, multiple_of=8)]


class Grant(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """One transmission on the shared channel. Keys that are None take the waveform's value."""

    sfn: Annotated[int, Meta(ge=0, lt=FRAME_NUMBERS)]
    slot: Annotated[int, Meta(ge=0)]
    rnti: Annotated[int, Meta(ge=0, le=65535)]
    rb_start: Annotated[int, Meta(ge=0)]
    rb_count: Annotated[int, Meta(ge=1, le=MAX_RESOURCE_BLOCKS)]
    mcs: Annotated[int, Meta(ge=0, le=31)]
    dmrs_ports: Annotated[tuple[_Port, ...], Meta(min_length=1, max_length=4)]
    mcs_table: Annotated[int, Meta(ge=1, le=3)] = 1
    symbol_start: Annotated[int, Meta(ge=0, lt=SYMBOLS)] = 0
    symbol_count: Annotated[int, Meta(ge=1, le=SYMBOLS)] = SYMBOLS
    mapping_type: Literal["A", "B"] = "A"
    transform_precoding: bool = False

    harq_id: Annotated[int, Meta(ge=0, le=31)] = 0
    new_data: bool = True
    rv: Annotated[int, Meta(ge=0, le=3)] = 0
    tbs_bits: _BlockBits | None = None
    base_graph: Literal[1, 2] | None = None
    tbs_lbrm_bits: _BlockBits | None = None

    ack_bits: _Bits = 0
    csi1_bits: _Bits = 0
    csi2_bits: _Bits = 0
    uci_alpha: Annotated[float, Meta(ge=0, le=1)] | None = None
    beta_ack: _Beta | None = None
    beta_csi1: _Beta | None = None
    beta_csi2: _Beta | None = None

    data_scrambling_id: Annotated[int, Meta(ge=0, le=1023)] | None = None
    dmrs_type: int | None = None
    dmrs_length: int | None = None
    dmrs_first_symbol: int | None = None
    dmrs_additional_position: int | None = None
    cdm_groups_without_data: int | None = None
    dmrs_scrambling_id: int | None = None
    dmrs_nscid: int | None = None
    dmrs_identity: Annotated[int, Meta(ge=0, le=1007)] | None = None

    tpmi: int | None = None  # as it is common; other keys of precoding take the slower path below
    version: Literal[1] = 1

    @property
    def process(self) -> tuple[int, int]:
        """Which user's HARQ process it belongs to."""
        return self.rnti, self.harq_id

    def shares_blocks(self, other: "Grant") -> bool:
        """Whether the two have a resource block in common."""
        return -other.rb_count < other.rb_start - self.rb_start < self.rb_count


_DECODER = msgspec.json.Decoder(Grant, strict=False)  # tables of data often hold 5 as 5.0


def parse_grant(line: bytes) -> Grant:
    """One line of JSON. What it asks for is not yet checked against any carrier."""
    if len(line) > MAX_LINE_BYTES:
        raise ArgandError(f"it is over {MAX_LINE_BYTES} bytes long; a grant is one line of JSON")
    try:
        try:
            return _DECODER.decode(line)
        except msgspec.ValidationError:
            table = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ArgandError(f"it is not JSON: {error}") from None
    return grant_of(table)


def grant_of(table: object) -> Grant:
    """From the keys of a line. An error names the key, and the nearest right one."""
    if isinstance(table, dict):
        drop_features(table, UNSUPPORTED, PRECODING_KEYS)
        table = {key: value for key, value in table.items() if value is not None}
    return convert(table, Grant)
