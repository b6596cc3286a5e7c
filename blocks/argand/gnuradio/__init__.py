"""Blocks for GNU Radio Companion, and the process that they talk to. See docs/gnuradio.md."""
