"""ZeroMQ: GNU Radio's stream and message formats, frame messages, and fan-out."""
