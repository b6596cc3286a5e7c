"""Frame layouts, constellations, and the waveform kinds that map bytes onto them."""

from argand.waveform.base import CodedUser, Payload, Waveform
from argand.waveform.burst import BurstWaveform
from argand.waveform.constellation import Constellation
from argand.waveform.files import load_waveform, preset_names
from argand.waveform.grid import GridWaveform
from argand.waveform.layout import FrameLayout, Schedule
from argand.waveform.nr import NrUser, NrWaveform

__all__ = [
    "BurstWaveform",
    "CodedUser",
    "Constellation",
    "FrameLayout",
    "GridWaveform",
    "NrUser",
    "NrWaveform",
    "Payload",
    "Schedule",
    "Waveform",
    "load_waveform",
    "preset_names",
]
