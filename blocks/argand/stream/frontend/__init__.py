"""Blocks that condition raw samples: rate, centre, bad values and interferers."""
