"""OFDM demodulation, with carrier offset and clock drift taken out."""
