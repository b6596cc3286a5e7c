"""The 5G NR uplink shared channel (PUSCH). All of the standard's rules for it are in this folder.

Its channel codes are in `argand.fec`. The receiver sees only the formats that are made here.
"""

from argand.waveform.nr.fixed import NrUser, NrWaveform, nr_format

__all__ = ["NrUser", "NrWaveform", "nr_format"]
