"""Measuring a radio's own faults in raw samples."""
