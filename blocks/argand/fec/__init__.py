"""The LDPC codes and transport blocks of 5G NR (3GPP TS 38.212), which `burst` uses too."""

from argand.fec.ldpc import LdpcCode
from argand.fec.transport import Decoded, TransportBlock, transport_block_bits

__all__ = ["Decoded", "LdpcCode", "TransportBlock", "transport_block_bits"]
