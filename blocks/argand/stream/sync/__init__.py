"""The synchronisers, which turn a stream of samples into frames."""
