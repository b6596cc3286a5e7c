"""The twin of `argand.phy.hardware`, whose shapes its complex64 and float32 arrays have."""
