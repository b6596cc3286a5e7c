"""Channel, phase and noise estimation, from pilots and then from soft decisions."""
