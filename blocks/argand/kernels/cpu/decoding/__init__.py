"""The twins of `argand.phy.decoding.transport`."""
