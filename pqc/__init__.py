"""Algorithms, certificates, channels, the per-slice exchange and its key schedule."""
