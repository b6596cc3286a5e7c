"""The LDPC codes and transport blocks of 5G NR (3GPP TS 38.212), which `burst` uses too."""

from argand.waveform.coding.ldpc import LdpcCode
from argand.waveform.coding.transport import Checked, TransportBlock, transport_block_bits

__all__ = ["Checked", "LdpcCode", "TransportBlock", "transport_block_bits"]
