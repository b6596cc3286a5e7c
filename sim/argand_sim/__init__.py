"""Channels, simulated streams and training for Argand. The receiver never imports this."""
