"""802.11a/g/n at 20 MHz. Section numbers are those of IEEE 802.11-2020."""
