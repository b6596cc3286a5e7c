"""What real radios do to a signal: on a stream of samples, and on frames for training."""
