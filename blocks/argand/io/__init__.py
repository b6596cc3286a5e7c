"""Transport and storage: ZeroMQ, PMT, SigMF and weights."""
