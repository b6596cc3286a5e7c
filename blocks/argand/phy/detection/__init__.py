"""MIMO detectors: modules that map an `Observation` to a `Detection`."""

from argand.phy.detection.base import Detection, LinearDetector, Observation

__all__ = ["Detection", "LinearDetector", "Observation"]
