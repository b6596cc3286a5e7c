"""Frame layouts, constellations, and the waveform kinds that map bytes onto them."""

from argand.waveform.base import Payload, Waveform
from argand.waveform.burst import BurstWaveform
from argand.waveform.constellation import Constellation
from argand.waveform.files import load_waveform, preset_names
from argand.waveform.format import FrameFormat, UserFormat
from argand.waveform.grid import GridWaveform
from argand.waveform.layout import FrameLayout, Schedule
from argand.waveform.nr import NrUser, NrWaveform

__all__ = [
    "BurstWaveform",
    "Constellation",
    "FrameFormat",
    "FrameLayout",
    "GridWaveform",
    "NrUser",
    "NrWaveform",
    "Payload",
    "Schedule",
    "UserFormat",
    "Waveform",
    "load_waveform",
    "preset_names",
]
