"""Decides which tensor of the reference is which of the candidate. `pairing.py` leads."""
