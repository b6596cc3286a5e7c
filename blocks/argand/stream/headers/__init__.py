"""Receiving frames whose header sets their length and modulation, such as 802.11's.

    samples -> finder: preamble, header -> reader: demodulate, segments, turbo loop -> packets

It runs on the CPU.
"""
