"""From a frame's soft bits to checked payloads, and back to priors for the detector."""
