"""Transport and storage: ZeroMQ, PMT, SigMF and output files."""
