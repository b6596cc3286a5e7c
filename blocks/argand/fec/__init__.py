"""Forward error correction: the `Code` interface, and the LDPC transport blocks of 5G NR."""

from argand.fec.code import Code, Decoded
from argand.fec.ldpc import LdpcCode
from argand.fec.transport import TransportBlock, transport_block_bits

__all__ = ["Code", "Decoded", "LdpcCode", "TransportBlock", "transport_block_bits"]
