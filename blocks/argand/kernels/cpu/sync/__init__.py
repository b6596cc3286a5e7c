"""The twins of `argand.phy.sync` and `argand.phy.ofdm.demodulator`."""
