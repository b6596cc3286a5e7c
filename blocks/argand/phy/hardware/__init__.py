"""What real radios add to y = H x + n, learnt from each frame that needs it."""
