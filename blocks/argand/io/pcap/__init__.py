"""Packets as captures for Wireshark."""
