"""Training of a receiver's networks. docs/training.md is the guide."""
